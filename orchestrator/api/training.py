"""`orchestrator.train`."""

from orchestrator.api.run import Run
from orchestrator.driver import prepare
from orchestrator.driver.launch import launch
from orchestrator.job import Job
from orchestrator.telemetry.progress import Console


def train(job: Job, *, fresh: bool = False, quiet: bool = False) -> Run:
    """Run a job, or carry on from its last checkpoint. With `fresh`, start anew in a numbered sibling folder.

    Ctrl-C and SIGTERM stop it with a checkpoint, and the run's status is then `interrupted`.
    Raises `JobError` for a fault in the job or its data, and `RunError` for any other.
    """
    folder = prepare.output_of(job, fresh)
    launch(job, folder, Console(quiet=quiet))
    return Run(folder.location.uri)
