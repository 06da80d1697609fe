"""When a running job changes its size. This only decides, from what it is told, so it is tested without Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from orchestrator.cluster.capacity import Seat, Survey
from orchestrator.cluster.sizing import Request, Shape, fit, refit, shortfall
from orchestrator.text import count

_SETTLING_SECONDS = 10  # nodes that were asked for together arrive a little apart
_CONFIRMING_SECONDS = 2
_STALL_SECONDS = 60
_MEASURED_SECONDS = 15
_STARVED = 0.1


class Move(NamedTuple):
    kind: Literal["abandon", "restart", "reopen", "rebuild"]
    """Give the workers up; stop them with a checkpoint; replace the pools as they drain; replace them at once."""
    reason: str
    shape: Shape | None = None


@dataclass
class Appetite:
    """The decoding actors that the workers' measured wait calls for. It outlives a group of workers."""

    actors: int = 0
    _before: tuple[int, float] | None = None  # the actors and the rate when it last asked for more
    _sated: bool = False

    def judge(self, actors: int, rate: float, waiting: float) -> None:
        if self._before and actors > self._before[0]:
            # If more actors brought nothing, storage or the encoders set the pace, and further nodes would be wasted.
            self._sated, self._before = rate < 1.1 * self._before[1], None
        if waiting > _STARVED and not self._sated:
            self._before = self._before or (actors, rate)
            self.actors = max(self.actors, math.ceil(actors / max(0.25, 1 - waiting)))
        elif self.actors > actors:
            self.actors, self._before = actors, None


class Steering:
    """For one group of workers. Times are in seconds, on any steady clock."""

    def __init__(self, request: Request, shape: Shape, appetite: Appetite, outage_seconds: float) -> None:
        self.request, self.shape, self._appetite, self._outage_seconds = request, shape, appetite, outage_seconds
        self.workers: dict[int, Seat] = {}
        self.actors: dict[str, Seat] = {}
        self.hungry_seconds = 0.0
        """The longest that a rank has now gone without data."""
        self.worth_growing = False
        """The workers are training, and will be for longer than a restart takes."""
        self.wanted: Sequence[Mapping[str, float]] = ()
        """What to ask the autoscaler for."""
        self._asked = True  # for pools that are not open yet
        self._rebuilds = 0
        self._better: tuple[tuple[int, int], float] | None = None
        self._seconds = self._waited = self._samples = 0.0
        self._warming = _MEASURED_SECONDS / 3

    def opened(self, shape: Shape) -> None:
        self.shape, self.actors, self.hungry_seconds, self._asked = shape, {}, 0, False
        self._seconds = self._waited = self._samples = 0
        self._warming = _MEASURED_SECONDS / 3

    def stepped(self, samples: int, seconds: float, waited: float) -> None:
        self._rebuilds, self.hungry_seconds = 0, 0
        if len(self.actors) < self.shape.pooled:
            return
        if self._warming > 0:
            self._warming -= min(seconds, 1)  # the step that waited for the pool to start is no guide
            return
        self._seconds, self._waited, self._samples = (
            self._seconds + seconds,
            self._waited + waited,
            self._samples + samples,
        )
        if self._seconds >= _MEASURED_SECONDS:
            self._appetite.judge(self.shape.actors, self._samples / self._seconds, self._waited / self._seconds)
            self._seconds = self._waited = self._samples = 0

    def move(self, survey: Survey, arrived: Sequence[Seat], now: float) -> Move | None:
        """`arrived` is what the autoscaler has supplied of `wanted`."""
        move = self._move(survey, arrived, now)
        if move and move.kind in ("reopen", "rebuild") and move.shape is None:
            move = Move("restart", f"{move.reason}, and no encoder fits beside the workers")
        if move:
            self.wanted, self._better, self._asked, self.hungry_seconds = (), None, True, 0
        return move

    def _move(self, survey: Survey, arrived: Sequence[Seat], now: float) -> Move | None:
        if any(seat.node not in survey.totals for seat in self.workers.values()):
            return Move("abandon", "A worker's node is gone")
        if any(seat.node in survey.leaving for seat in self.workers.values()):
            return Move("restart", "A worker's node is being taken away")

        pooled, hunger = [*self.actors.values(), *arrived], self._appetite.actors
        capacity = survey.capacity([*self.workers.values(), *pooled])
        pools = refit(self.request, self.shape, capacity, survey.capacity(pooled).present, hunger)
        seated = len(self.actors) >= self.shape.pooled
        # Storage is retried for a while before the run stops, which a rebuild would only start again.
        if self.hungry_seconds > (_STALL_SECONDS + seated * self._outage_seconds) * 2**self._rebuilds:
            self._rebuilds += 1
            return Move("rebuild", f"No data came for {self.hungry_seconds:.0f} s", pools)
        if any(seat.node not in survey.totals for seat in self.actors.values()):
            self.actors = {}
            return Move("rebuild", "An actor's node is gone", pools)
        if self._asked:
            return None
        if any(seat.node in survey.leaving for seat in self.actors.values()):
            return Move("reopen", "An actor's node is being taken away", pools)
        if not (seated and self.worth_growing):
            self.wanted = ()
            return None

        self.wanted = shortfall(self.request, self.shape, capacity, hunger)
        whole = fit(self.request, capacity, hunger)
        size = (max(self.shape.workers, whole.workers if whole else 0), pools.pooled if pools else 0)
        if size <= (self.shape.workers, self.shape.pooled):
            self._better = None
            return None
        if self._better is None or self._better[0] != size:
            self._better = size, now
        more_workers = size[0] > self.shape.workers
        complete = size[0] == self.request.high if more_workers else len(arrived) >= len(self.wanted)
        if now - self._better[1] < (_CONFIRMING_SECONDS if complete else _SETTLING_SECONDS):
            return None
        if more_workers:
            return Move("restart", f"There is room for {count(size[0], 'worker')}")
        return Move("reopen", "There is room for more actors", pools)
