"""stopped.json: that a callback ended the run early, so that a restart or the same command does not train on."""

from dataclasses import asdict, dataclass

from orchestrator.job import Job
from orchestrator.job.code import Code
from orchestrator.runfolder import stored
from orchestrator.runfolder.folder import RunFolder, write_json
from orchestrator.runfolder.stored import Damaged


@dataclass(frozen=True)
class EarlyStop:
    step: int
    callback: str
    reason: str
    digest: str
    """Of the callback's code."""
    length: tuple[int | None, int | None]
    """The job's steps and epochs."""

    def __str__(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"The callback {self.callback} stopped the run at step {self.step}{reason}"

    def write(self, folder: RunFolder) -> None:
        write_json(folder.stopped, asdict(self))


def standing(folder: RunFolder, job: Job, step: int) -> EarlyStop | None:
    """The stop at this step, for as long as the job has that callback, unchanged, and the same length."""
    digests = [one.digest for one in job.train.callbacks if isinstance(one, Code)]
    try:
        record = stored.read_json(folder.stopped, EarlyStop) if digests else None
    except Damaged as error:
        raise Damaged(f"{error} A callback had stopped the run. Restore the file, or delete it to train on.") from None
    stop = stored.shaped(record, EarlyStop) if record else None
    holds = stop and stop.digest in digests and (stop.step, stop.length) == (step, (job.train.steps, job.train.epochs))
    return stop if holds else None
