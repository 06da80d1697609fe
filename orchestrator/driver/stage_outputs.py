"""Where a run keeps what its model stages return, and which refusals it takes over from earlier runs."""

from orchestrator.job import Job
from orchestrator.loading.config import StreamConfig
from orchestrator.runfolder import RunFolder


def opened(stream: StreamConfig, job: Job, folder: RunFolder, resume: bool) -> StreamConfig:
    return stream


def store_refused(stream: StreamConfig, folder: RunFolder) -> None:
    pass
