"""When a running job changes its size. This only decides, from what it is told, so it is tested without Ray."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from orchestrator.cluster.appetite import Appetite, Load
from orchestrator.cluster.capacity import Seat, Survey
from orchestrator.cluster.sizing import Hunger, Request, Shape, fit, refit, shortfall
from orchestrator.text import count

_SETTLING_SECONDS = 10  # nodes that were asked for together arrive a little apart
_CONFIRMING_SECONDS = 2
_STALL_SECONDS = 60


class Move(NamedTuple):
    kind: Literal["abandon", "restart", "reopen", "rebuild"]
    """Give the workers up; stop them with a checkpoint; replace the pools as they drain; replace them at once."""
    reason: str
    shape: Shape | None = None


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
        self._better: tuple[tuple[int, ...], float] | None = None

    def opened(self, shape: Shape) -> None:
        self.shape, self.actors, self.hungry_seconds, self._asked = shape, {}, 0, False
        self._appetite.reset()

    def stepped(self, load: Load) -> None:
        self._rebuilds, self.hungry_seconds = 0, 0
        if len(self.actors) >= self.shape.pooled and not self._asked:
            self._appetite.note(load, self.shape)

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

        pooled, hunger = [*self.actors.values(), *arrived], self._appetite.hunger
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
        workers, sizes = max(self.shape.workers, whole.workers if whole else 0), (pools or self.shape).sizes
        grows = any(new > old for new, old in zip(sizes, self.shape.sizes, strict=True))
        if workers == self.shape.workers and not grows and not self._has_spare(hunger):
            self._better = None
            return None
        if self._better is None or self._better[0] != (workers, *sizes):
            self._better = (workers, *sizes), now
        more_workers = workers > self.shape.workers
        complete = workers == self.request.high if more_workers else len(arrived) >= len(self.wanted)
        if now - self._better[1] < (_CONFIRMING_SECONDS if complete else _SETTLING_SECONDS):
            return None
        if more_workers:
            return Move("restart", f"There is room for {count(workers, 'worker')}")
        return Move("reopen", "There is room for more actors" if grows else "Fewer actors are enough", pools)

    def _has_spare(self, hunger: Hunger) -> bool:
        request, shape = self.request, self.shape
        pool = request.pool(shape.workers, hunger)
        decoders = bool(hunger.actors) and request.decoders(shape.workers, hunger) < shape.actors
        return decoders or bool(pool and hunger.encoders and pool.actors < shape.sizes[1])
