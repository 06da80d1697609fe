"""What a worker is given."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.job import Job
from orchestrator.models.family import Family
from orchestrator.runfolder import Checkpoint, RunFolder
from orchestrator.schedule import Cursor
from orchestrator.stream.plan import Plan


@dataclass(frozen=True)
class Assignment:
    job: Job
    """With every `auto` that shapes the run resolved, and every path absolute."""
    family: Family
    plan: Plan
    listing: str
    """The listing's fingerprint."""
    folder: RunFolder
    checkpoint: Checkpoint | None
    restarts: int = 0
    launch: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def cursor(self) -> Cursor:
        return self.checkpoint.cursor if self.checkpoint else Cursor()


class Line(Protocol):
    """A worker's line to whoever launched it."""

    stop_requested: bool
    activity: Callable[[], str] | None

    def send(self, kind: str, content: Any) -> None: ...
