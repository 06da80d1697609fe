"""What the workers and the stream's actors tell the driver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from numpy import ndarray
    from ray.actor import ActorHandle

    from orchestrator.cluster.capacity import Bundle
    from orchestrator.cluster.sizing import ScalingPlan
    from orchestrator.first_use import FastPath
    from orchestrator.telemetry.progress import Progress


class Event:
    """Besides those here, `RunStats` is an event."""


Emit = Callable[[Event], None]


class EventSink(Protocol):
    """A worker's connection to the driver."""

    stop_requested: bool
    activity: Callable[[], str] | None

    def emit(self, event: Event) -> None: ...


@dataclass
class Message(Event):
    text: str


@dataclass
class Activity(Event):
    text: str


@dataclass
class ControllerStarted(Event):
    handle: bytes


@dataclass
class WorkerPlaced(Event):
    rank: int
    bundle: Bundle


@dataclass
class StreamOpened(Event):
    coordinator: ActorHandle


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
class Starved(Event):
    seconds: float


@dataclass
class TrainingStarted(Event):
    """The model is loaded."""


@dataclass
class StepFinished(Event):
    progress: Progress


@dataclass
class StepTimed(Event):
    table: ndarray
    last: bool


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
class CompileCheckpoint(Event):
    step: int
    previous_step: int


@dataclass
class Failed(Event):
    error: Exception
