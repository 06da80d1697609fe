"""The actors that a job needs, from what each stage spends on a sample and how fast the workers could take them."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.cluster.sizing import ActorDemand, ScalingPlan
from orchestrator.cluster.stage_pools import STAGE_POOLS

STARVED = 0.02
"""The share of their time that workers may wait for data."""
_HEADROOM = 1.1
_LEAST_HEADROOM = 0.5
_BUSY = 0.8
_WARMING_SECONDS = 2
_WINDOW_SECONDS = 6
_WINDOW_STEPS = 3
_CALM_WINDOWS = 2
_PEAK_MEMORY = 5
_MOST_GROWTH = 8
_FUTILE_WINDOWS = 100


class Load(NamedTuple):
    """Over some steps, summed over the ranks and the actors."""

    steps: float
    samples: float
    seconds: float
    """Of the steps, without pauses for validation and checkpoints."""
    waited: float
    """What they would have been shorter by without waiting for the stream."""
    spent: Mapping[str, float]


def actor_seconds(spent: Mapping[str, float], prefetch: int) -> float:
    """For how long this work occupies one decoding actor: its one CPU, or else all of its places for blocks."""
    working = spent.get("decode", 0) + spent.get("stages", 0)
    return max(working, spent.get("actor_cpu", 0), (spent.get("fetch", 0) + working) / prefetch)


def enough(need: float) -> int:
    return max(1, math.ceil(_HEADROOM * need))


def _ample(need: float) -> int:
    """A tenth of a small pool is less than the need drifts by, and each resizing costs the workers a wait."""
    return max(enough(need), math.ceil(need + _LEAST_HEADROOM))


class _Pool:
    """It grows at once, and shrinks only after some calm, which doubles whenever shrinking proved wrong."""

    def __init__(self) -> None:
        self.wish = 0
        self._calm, self._calm_needed, self._shrank = list[float](), _CALM_WINDOWS, False
        self._too_few = (0, 0.0)  # a size that starved the workers, and the need at that time
        self._grown_from: tuple[int, float] | None = None  # a size, and its rate
        self._useful: int | None = None  # a size beyond which more brought nothing
        self._futile_windows, self._futile_left = _FUTILE_WINDOWS, 0

    def judge(self, size: int, busy: float, need: float, rate: float, waiting: float) -> None:
        """`busy` is the actors' share of time at work, and `need` those that workers who never wait would occupy."""
        if self._grown_from and size > self._grown_from[0]:
            # More actors that only slow each other down share one link to storage, and further nodes would be wasted.
            before, slower = self._grown_from
            hoped = min(size / before, _MOST_GROWTH) - 1
            if waiting > STARVED and hoped >= 0.5 and rate / slower - 1 < min(0.1, hoped / 4):
                self._useful, self._futile_left = before, self._futile_windows
                self._futile_windows *= 2
            self._grown_from = None
        if waiting > STARVED:
            self._calm.clear()
            if self._useful is not None and self._futile_left:  # then more are tried again, as the limit may be gone
                self.wish, self._futile_left = self._useful, self._futile_left - 1
            elif busy > _BUSY:
                self.wish = min(_MOST_GROWTH * size, max(size + 1, _ample(need)))
                # Actors seem busier than they can be while the workers use up a backlog, and that rate does not last.
                self._too_few, self._grown_from = (size, need), (size, rate / max(1, busy))
                self._calm_needed, self._shrank = self._calm_needed * (1 + self._shrank), False
            return
        self._useful, self._grown_from, self.wish = None, None, min(self.wish or size, size)
        self._calm = [*self._calm, need][-_PEAK_MEMORY * self._calm_needed :]
        peak, lately = max(self._calm), max(self._calm[-self._calm_needed :])
        need = lately if lately < peak / 2 else peak  # a smaller fall may be drift, so it has to last
        too_few, needed_then = self._too_few
        fewer = max(_ample(need), too_few + 1 if need > 0.75 * needed_then else 1)
        tolerated = max(math.ceil(need) + 1, 1.25 * math.ceil(need)) if need > 0.5 else 1
        if len(self._calm) >= self._calm_needed and size > max(tolerated, fewer):
            self.wish, self._shrank = fewer, True


def _judge(pool: _Pool, size: int, work: float, window: Mapping[str, float]) -> None:
    seconds, waiting = window["seconds"], window["waited"] / window["seconds"]
    need = work / max(seconds * (1 - waiting), 1e-3)
    pool.judge(size, work / size / seconds, need, window["samples"] / seconds, waiting)


class PoolAutoscaler:
    """It outlives a group of workers, and wishes for each worker, so the pools follow their number."""

    _POOLS = 2

    def __init__(self, demand: ActorDemand = ActorDemand()) -> None:  # noqa: B008
        self.demand = demand
        self._workers = 0
        self.reset()

    def reset(self) -> None:
        """For pools that have just started."""
        self._window, self._warming = Counter[str](), float(_WARMING_SECONDS)

    def note(self, load: Load, plan: ScalingPlan) -> None:
        if load.spent.get("resized"):
            self.reset()
        if self._warming > 0:
            self._warming -= min(load.seconds, 1)  # the step that waited for the pools to start is no guide
            return
        if plan.workers != self._workers:
            self._workers, self._pools = plan.workers, [_Pool() for _ in range(self._POOLS)]
        self._window.update({"steps": load.steps, "samples": load.samples, "seconds": load.seconds})
        self._window.update({**load.spent, "waited": load.waited})
        if self._window["seconds"] >= _WINDOW_SECONDS and self._window["steps"] >= _WINDOW_STEPS:
            self._judge(self._window, plan)
            self._window = Counter()

    def _judge(self, window: Mapping[str, float], plan: ScalingPlan) -> None:
        works = (actor_seconds(window, plan.prefetch), window["pool"])
        for pool, size, work in zip(self._pools, plan.sizes, works, strict=True):
            if size:
                _judge(pool, size, work, window)
        wishes = (pool.wish / plan.workers or old for pool, old in zip(self._pools, self.demand, strict=True))
        self.demand = ActorDemand(*wishes)


class StageAutoscaler(PoolAutoscaler):
    """For the model stages' pools. One without work is left alone, since it will end by itself."""

    _POOLS = len(STAGE_POOLS)

    def wish(self, pool: int) -> int:
        """0 before any measurement."""
        return self._pools[pool].wish if self._workers else 0

    def _judge(self, window: Mapping[str, float], plan: ScalingPlan) -> None:
        for pool, own, name in zip(self._pools, plan.stages, STAGE_POOLS, strict=False):
            if window[name]:
                _judge(pool, own.actors, window[name], window)
