"""What the workers and the stream's actors tell the driver, and what it tells the workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from numpy import ndarray
    from ray import ObjectRef

    from orchestrator.cluster.capacity import Bundle
    from orchestrator.cluster.sizing import ScalingPlan
    from orchestrator.cluster.stage_pools import StagePool
    from orchestrator.first_use import FastPath
    from orchestrator.runfolder.control import Action
    from orchestrator.telemetry.progress import Progress
    from orchestrator.telemetry.time_left import StepWork


class Event:
    """Besides those here, `RunStats` is an event."""


Emit = Callable[[Event], None]


class EventSink(Protocol):
    """A worker's connection to the driver."""

    stop_requested: bool
    activity: Callable[[], str] | None

    def emit(self, event: Event) -> None: ...

    def take_requests(self) -> list[Serve]:
        """Those since the last call."""


@dataclass
class Message(Event):
    text: str


@dataclass
class Activity(Event):
    text: str


@dataclass
class Report(Event):
    """A worker's events since its last report. One comes a few times a second, as a sign of life."""

    worker: str
    events: Sequence[Event]


@dataclass
class Ready(Event):
    """The worker is in no group, and waits for `Join`."""

    address: tuple[str, int]
    """Where it listens, should it become rank 0."""
    pid: int


@dataclass
class Survived(Event):
    """The worker has lost a peer, and waits for `Leave`."""

    step: int | None
    """The one that it can write a checkpoint of."""
    reason: str


@dataclass
class WorkerEnded(Event):
    worker: str
    error: str
    death: str | None = None
    """Ray's description, if the process died, as opposed to raising."""


@dataclass
class ExecutionOpened(Event):
    execution: int
    plan: ScalingPlan


@dataclass
class PoolsIdle(Event):
    """The cache has served every sample for a while, so the pools have ended. They start again at the next miss."""


@dataclass
class ActorPlaced(Event):
    execution: int
    actor: str
    bundle: Bundle


@dataclass
class StagePoolsChanged(Event):
    pools: tuple[StagePool, ...]
    """Those of the model stages that are starting, or none when they have ended."""


@dataclass
class StageActorPlaced(Event):
    pool: int
    actor: str
    bundle: Bundle


@dataclass
class StagesAwaited(Event):
    """Every few seconds while the model stages have work."""

    names: str


@dataclass
class Starved(Event):
    seconds: float


@dataclass
class TrainingStarted(Event):
    """The ranks have met, and the model is loaded."""


@dataclass
class StepFinished(Event):
    progress: Progress
    work: StepWork | None = None


@dataclass
class StepTimed(Event):
    table: ndarray
    last: bool


@dataclass
class GroupTimed(Event):
    """From the survivor that saves: the sum of all its group's tables, since rank 0 may have died with the last."""

    table: ndarray


@dataclass
class GpuMemory(Event):
    rank: int
    peak_and_total: tuple[int, int]


@dataclass
class FastPathUse(Event):
    rank: int
    path: FastPath
    began: bool


@dataclass
class FastPathFailed(Event):
    path: FastPath
    reason: str


@dataclass
class RegularCheckpoint(Event):
    """One that was due or asked for has been written. Others are taken because of what follows them."""

    step: int


@dataclass
class Measured(Event):
    """A step's held-out losses, scores and logged numbers, or those that were added since the last such event."""

    step: int
    values: dict[str, float]


@dataclass
class Served(Event):
    """The validation that a `Serve` asked for is done, or its checkpoint is about to be written."""

    request: str
    step: int
    metrics: dict[str, float | None]


@dataclass
class Failed(Event):
    error: Exception


class Order:
    """From the driver to one worker."""


@dataclass
class Join(Order):
    shared: ObjectRef
    """The group's `WorkerConfig`, and all ranks' ends of the stream."""
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: tuple[str, int]
    """Rank 0's."""


class Stop(Order):
    """After this step, with a checkpoint."""


@dataclass
class Serve(Order):
    """To rank 0: a request of `orchestrator control`, which all ranks act on after their next step."""

    request: str
    action: Action


class Abort(Order):
    """A peer is lost, so no collective will end."""


@dataclass
class Leave(Order):
    saving: bool
