"""The manual's second walk: `ray job submit` to a head with two nodes, with the data, the model and the run in S3.

`doctor` and `tune` start more processes than all the rest, and other tests run both on a real Ray. So here they get
only as far as their checks of the job, unless ORCHESTRATOR_TEST_WHOLE_WALKS is set.
"""

import os
import re
import shlex
import shutil
from contextlib import chdir
from unittest import mock

import torch
from diffusers import DiffusionPipeline

import orchestrator
from orchestrator import Job, Run
from orchestrator.doctor import runner
from orchestrator.driver import prepare
from testing import clusters, practice
from testing.helpers import ROOT, column, command_here, write
from tests.workflows.pages import Walk

OUTPUT = "s3://bucket/runs/million"
# The page's run lasts minutes, for a reader to type in. This one is short, and dawdles while the test has things to do.
SHORTER = "train.epochs=20 train.callbacks=[pace.py:Pace]"
PACE = """
import os, time

class Pace:
    def on_step_end(self, context):
        time.sleep(0 if os.path.exists({done!r}) else 2)
"""


def check_before_the_run(walk, submit):
    if os.environ.get("ORCHESTRATOR_TEST_WHOLE_WALKS"):
        for verb, words in (("doctor", " 0 failed"), ("tune", "forecast, not a measurement: 12,000 samples")):
            assert (submitted := submit(verb)).process.wait(clusters.WAIT_SECONDS) == 0, submitted.output
            assert words in submitted.output.lower()
        return

    def of_the_job(checks, job, _):
        found.extend(runner.run(check, job) for check in checks if check in runner.checks.JOB)
        return found

    found = []
    with (
        chdir(walk.folder),
        mock.patch.object(runner, "results", of_the_job),
        mock.patch.object(orchestrator, "tune", side_effect=lambda job, **_: prepare.prepare_trial(job)) as tune,
    ):
        for verb in ("doctor", "tune"):
            assert command_here(*shlex.split(walk.take(f"on_cluster {verb} "))[1:]) == 0
    assert [one.status for one in found] == ["passed"] * 3 and tune.called


def test_tars_in_s3_become_a_model_though_a_node_is_lost(tmp_path, monkeypatch):
    walk = Walk("cluster", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.with_name("xdg")))
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    shutil.copy(ROOT / ".gitignore", tmp_path)  # it decides what Ray uploads
    assert walk.take("python -m testing.practice ").endswith(" cluster")
    with practice.cluster(tmp_path) as cluster:
        on_cluster = walk.take("on_cluster() ")

        def submit(verb, more=""):
            # As in a new terminal, which knows of the bucket and the cluster only by that file.
            unset = [f"--unset={name}" for name in cluster.environment if name.startswith(("AWS_", "RAY_AUTH"))]
            script = "\n".join(["source practice.env", on_cluster, f"{walk.take(f'on_cluster {verb} ')} {more}"])
            return cluster.start(["env", *unset, "bash", "-ec", script], tmp_path)

        assert "12 usable and 0 skipped" in walk.here("inspect")
        walk.shell("cat > million.yaml")
        check_before_the_run(walk, submit)
        refused = cluster.command("train", tmp_path / "million.yaml", "resources.cpus_per_worker=8")
        assert (refused.process.wait(clusters.WAIT_SECONDS), refused.output.count("\n")) == (2, 1), refused.output
        assert "2 CPUs" in refused.output

        write(tmp_path / "pace.py", PACE.format(done=str(tmp_path / "done")))
        training = submit("train", SHORTER)
        training.says("step 0")
        training.until(lambda: orchestrator.status(OUTPUT)["status"] == "running")
        uploaded = list(cluster.folder.glob("ray/session_2*/**/working_dir_files/*/pace.py"))
        assert len(uploaded) == 3 and not any(one.with_name("practice.env").exists() for one in uploaded)
        assert practice.lose_a_node(cluster)
        assert "running" in walk.here("status")
        saved = int(re.search(r"step (\d+)", walk.here("control"))[1])
        walk.here("report")
        assert OUTPUT in (tmp_path / "million.html").read_text()
        training.says("An actor's node is gone. Going on with 1 CPU actor")
        write(tmp_path / "done", "")
        assert training.process.wait(clusters.WAIT_SECONDS) == 0, training.output

        run = Run(OUTPUT)
        steps, summary = run.summary["steps"], run.summary
        assert (
            f"step {steps}" in training.output.partition("Finished")[0]
            and f"Finished at step {steps}" in training.output
        )
        assert (summary["status"], summary["restarts"], summary["warnings"]) == ("finished", 0, [])
        assert summary["samples"] == (practice.PICTURES - 8) * run.job.train.epochs
        assert column(run, "step") == list(range(steps + 1)) and saved in run.saved_steps[:-1]

        walk.here("export")
        exported, trained = DiffusionPipeline.from_pretrained(tmp_path / "million-model"), run.pipeline()
        for name, weight in trained.unet.state_dict().items():
            assert torch.equal(exported.unet.state_dict()[name], weight.half().float()), name

    on_aws = ["pip install boto3", *(f"ray {verb} cluster.yaml" for verb in ("up", "dashboard", "down"))]
    assert walk.left == on_aws and (ROOT / "cluster.yaml").exists()
    assert Job.load(walk.job_at_full_size("million.yaml")).resources.workers == (1, 8)
