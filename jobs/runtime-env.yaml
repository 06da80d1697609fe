# ray job submit --working-dir . --runtime-env jobs/runtime-env.yaml -- python -m orchestrator train jobs/NAME.yaml
#
# Put no token or key here: Ray logs this file and shows it on the dashboard. Those of the head reach the other nodes.
excludes: [.git, .venv, runs]
env_vars:
  # How long `ray job stop` waits for the last checkpoint. Ray's default is three seconds.
  RAY_JOB_STOP_WAIT_TIME_S: "300"
  PYTHONUNBUFFERED: "1"
