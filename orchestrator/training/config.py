"""What a worker is given."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from orchestrator.first_use import FastPath
from orchestrator.job import Job, Train
from orchestrator.loading.config import StreamConfig
from orchestrator.models.family import Family
from orchestrator.runfolder import Checkpoint, RunFolder
from orchestrator.runfolder.folder import Fallback
from orchestrator.schedule import Cursor
from orchestrator.sources.changes import Changes


@dataclass(frozen=True)
class WorkerConfig:
    job: Job
    """With every `auto` that shapes the run resolved, and every path absolute."""
    family: Family
    stream: StreamConfig
    folder: RunFolder
    checkpoint: Checkpoint | None
    restarts: int = 0
    launch: str = field(default_factory=lambda: uuid.uuid4().hex)
    fallbacks: dict[FastPath, Fallback] = field(default_factory=dict)
    """The fast paths that have failed in this run."""
    changes: Changes | None = None
    """In the data since the checkpoint, if it was listed again."""
    changed_settings: Sequence[str] = ()
    """Warnings of what differs from the checkpoint's."""
    recomputes_all: bool = False
    """Since sharded workers ran out of memory."""

    @property
    def train(self) -> Train:
        """The job's section, without those paths. The job itself stays as the user gave it."""
        changes = {path.key: path.off for path in self.fallbacks}
        changes |= {"gradient_checkpointing": True} if self.recomputes_all else {}
        return self.job.train.model_copy(update=changes)

    @property
    def cursor(self) -> Cursor:
        return self.checkpoint.cursor if self.checkpoint else Cursor()
