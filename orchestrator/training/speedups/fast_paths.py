"""When to consider compiling, whether to overlap, and whether to take every core.

All ranks decide from the same timings, and so alike.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from orchestrator.job import Train
from orchestrator.schedule import BucketKey, Step
from orchestrator.telemetry.timings import RankTimings

_FIRST_LOOK = 20
_LAG_STEPS = 4  # timings come two steps late, and a new way's first steps are no guide
_TRIAL_STEPS = 7
_SLOW_EXCHANGE = 0.05
_CLEAR_WIN = 0.98
_TRIAL_SECONDS = 1.5
_BUSY_CORES = 0.15


class OverlapTrial:
    """Times some plain steps, then, if their exchange is slow, some overlapped ones."""

    def __init__(self, has_room: Callable[[], bool]) -> None:
        self.overlaps, self.over, self._has_room = False, False, has_room
        self._plain = 0.0
        self._steps: list[RankTimings] = []

    def note(self, timings: RankTimings) -> None:
        if timings.steps == 1 and not timings.total("startup") and not self.over:
            self._steps.append(timings)
        if len(self._steps) < _LAG_STEPS + _TRIAL_STEPS:
            return
        timed, self._steps = self._steps[_LAG_STEPS:], []
        seconds = statistics.median(one.seconds - one.cost("data_wait") - one.cost("encode") for one in timed)
        if self.overlaps:
            self.overlaps, self.over = seconds < _CLEAR_WIN * self._plain, True
        else:
            slow = statistics.median(one.cost("exchange") for one in timed) > _SLOW_EXCHANGE * seconds
            self._plain, self.overlaps = seconds, slow and self._has_room()
            self.over = not self.overlaps


class ThreadTrial:
    """For workers on CPU: times some steps on every core, and some that leave busy actors theirs.

    Each operation waits for its slowest thread, so a thread that shares its core can cost more than it adds.
    """

    def __init__(self, cores: int) -> None:
        self.threads = self._cores = cores
        self._timings, self._lag = RankTimings(), _LAG_STEPS
        self._before: tuple[int, float] | None = None  # during a trial: the other number, and its seconds an image
        self._tried_at = 0.0  # the actors' seconds an image

    def note(self, timings: RankTimings) -> None:
        if self._lag or timings.total("startup"):
            self._lag = max(0, self._lag - 1)
            return
        self._timings += timings
        if self._timings.steps >= _TRIAL_STEPS and self._timings.seconds >= _TRIAL_SECONDS:
            timed, self._timings = self._timings, RankTimings()
            if (threads := self._choose(timed)) != self.threads:
                self.threads, self._lag = threads, _LAG_STEPS

    def _choose(self, timed: RankTimings) -> int:
        images = max(1, timed.total("images"))
        seconds, decoding = timed.seconds / images, timed.total("actor_cpu") / images
        if self._before:
            (threads, before), self._before = self._before, None
            return self.threads if seconds < _CLEAR_WIN * before else threads
        if self._tried_at / 2 <= decoding <= self._tried_at * 2:  # otherwise the cache has warmed, say
            return self.threads
        busy = timed.mean("actor_cpu") / timed.seconds
        fewer = max(1, self._cores - math.ceil(busy)) if busy > _BUSY_CORES else self._cores
        other = fewer if self.threads == self._cores else self._cores
        if other != self.threads:
            self._before, self._tried_at = (self.threads, seconds), decoding
        return other


class Outlook(NamedTuple):
    """The rest of a run, if it goes on as it has."""

    seconds: Mapping[str, float]
    """That a rank will spend in `compute`, and in `encode`."""
    passes: float
    """That a rank will make."""
    buckets: Counter[BucketKey]
    """The micro-batches so far."""


class Forecast:
    """Looks at the run after 20 steps, and again whenever their number has doubled."""

    def __init__(self) -> None:
        self._buckets, self._timings, self._steps = Counter[BucketKey](), RankTimings(), 0
        self._first_progress, self._next_look = 0.0, _FIRST_LOOK

    def note(self, timings: RankTimings) -> None:
        if not timings.total("startup"):
            self._timings += timings

    def after(self, step: Step, may_look: bool = True) -> Outlook | None:
        self._first_progress = self._first_progress if self._steps else step.progress
        self._steps += 1
        self._buckets.update(bucket.without_references for bucket, _ in step.buckets)
        is_due = may_look and self._steps >= self._next_look
        if not (is_due and self._timings.steps and step.progress > self._first_progress):
            return None
        steps_left = (self._steps - 1) * (1 - step.progress) / (step.progress - self._first_progress)
        timings, self._timings, self._next_look = self._timings, RankTimings(), 2 * self._steps
        left = {name: timings.mean(name) / timings.steps * steps_left for name in ("compute", "encode")}
        return Outlook(left, timings.mean("micro_batches") / timings.steps * steps_left, self._buckets.copy())


class FastPaths:
    def __init__(self, train: Train, cuda: bool, workers: int, has_room: Callable[[], bool], cores: int = 0) -> None:
        together = workers > 1 and not train.shard
        self._forecast = Forecast() if train.compile == "auto" and cuda else None
        self.trial = OverlapTrial(has_room) if train.overlap == "auto" and together else None
        self.thread_trial = ThreadTrial(cores) if cores > 1 else None
        self._always_overlaps = train.overlap is True and together
        self._tables: list[np.ndarray] = []

    @property
    def overlaps(self) -> bool:
        return self.trial.overlaps if self.trial else self._always_overlaps

    def note(self, table: np.ndarray) -> None:
        if self._forecast or self.thread_trial or (self.trial and not self.trial.over):
            self._tables.append(table)

    def after(self, step: Step) -> Outlook | None:
        """Call between two steps. Returns an outlook when it is time to consider compiling."""
        for timings in map(RankTimings.of_step, self._tables):
            # One trial at a time, or each would take the other's gain for its own.
            trial = self.trial if self.trial and not self.trial.over else self.thread_trial
            for watcher in (self._forecast, trial):
                if watcher:
                    watcher.note(timings)
        self._tables = []
        return self._forecast.after(step, not self.trial or self.trial.over) if self._forecast else None
