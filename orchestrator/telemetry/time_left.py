"""The time that a run has left. Steps get quicker as the cache fills, so the misses that are left are predicted.

The job gives the shape of the misses over the epochs, and the latest steps give their number and their cost.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.telemetry.progress import Progress

_SECONDS_AVERAGED = 30
_LEAST_STEPS, _AMPLE_STEPS = 20, 100
# The misses of both kinds come together at first, so their shares of the cost cannot be measured in time.
_IMAGE_SHARE, _CAPTION_SHARE = 0.85, 0.15
_STAGE_WEIGHT = 4  # a model stage's time for a sample, in that of decoding and encoding it
_EDGES = np.concatenate([[0], np.geomspace(1e-5, 1, 200)])  # cut the rest of the run, most finely where the misses are


class StepWork(NamedTuple):
    """What a step did, over all workers."""

    epoch: int = 0
    """From 0."""
    drawn: int = 0
    """The run's samples before it."""
    images_encoded: int = 0
    captions_encoded: int = 0
    encoding: float = 0.0
    """The part of its seconds that the workers' encoders took."""
    validation: float = 0.0
    checkpoint: float = 0.0
    """These two are the pauses before it."""
    is_typical: bool = True
    """It did not compile, capture a graph or wait for new pools."""


class Draws(NamedTuple):
    """Of the data sets that are drawn alike. Each draw is one of a sample's variants, at random."""

    samples: int
    repeats: float
    """The draws of a sample in an epoch."""
    variants: int


@dataclass(frozen=True)
class Entries:
    """One kind of output that is computed once."""

    sets: Sequence[Draws] = ()
    kept: float = 1.0
    """The share of them that the cache takes."""

    def new_share(self, epochs: np.ndarray) -> np.ndarray:
        """The share of the draws that are their variant's first, after so many epochs."""
        new, draws = np.zeros(len(epochs)), 0.0
        for samples, repeats, variants in self.sets:
            # A set of which an epoch draws only a part takes several epochs for one pass.
            (part, passes), times = np.modf(epochs * min(1, repeats)), max(1, repeats)
            new += samples * repeats * (1 - 1 / variants) ** (times * passes) * (1 - part / variants) ** (times - 1)
            draws += samples * repeats
        return new / (draws or 1)


@dataclass(frozen=True)
class Workload:
    """What the job says of the steps to come."""

    draws: float = 1
    """In an epoch, by the listing."""
    images: Entries = Entries()
    captions: Entries = Entries()
    stages: Entries = Entries()
    """The model stages' outputs."""
    always_decodes: bool = False
    """Hits do not shorten the wait for data."""
    validates_every: int | None = None


class _Totals(NamedTuple):
    """Of some steps. `new_*` are the misses that a cache would have had which was empty when the launch began."""

    steps: float
    samples: float
    seconds: float
    encoding: float
    waited: float
    busy_cold: float
    """The seconds of the steps with misses, without their waits."""
    images: float
    captions: float
    new_images: float
    new_captions: float
    new_staged: float

    @property
    def encoded(self) -> float:
        return _IMAGE_SHARE * self.images + _CAPTION_SHARE * self.captions


class TimeLeft:
    def __init__(self, workload: Workload) -> None:
        self._workload, self._draws = workload, max(1.0, workload.draws)
        self._first: tuple[Progress, StepWork] | None = None
        self._validation = self._checkpoints = self._seconds = 0.0
        self.restart()

    def restart(self) -> None:
        """For other workers, of which earlier steps show nothing."""
        self._recent, self._sum = deque[np.ndarray](), np.zeros(len(_Totals._fields))
        self._is_warming, self._has_typical = True, False
        self._costs = np.zeros(3)  # the encoders' seconds, those of waiting, and the samples that missed

    def add(self, progress: Progress, work: StepWork) -> float | None:
        """The seconds from the end of this step to the end of the run, or None before that can be told."""
        first, began = self._first = self._first or (progress, work)
        self._validation = work.validation or self._validation
        self._checkpoints, self._seconds = self._checkpoints + work.checkpoint, self._seconds + progress.seconds
        # Skips, filters and shards that were not counted make an epoch another size than the listing's.
        most = work.drawn / work.epoch if work.epoch and work.drawn else math.inf
        self._draws = min(max(self._draws, (work.drawn + 1) / (work.epoch + 1)), most)
        position = max(work.epoch, work.drawn / self._draws)
        self._note(progress, work, position, began.epoch)
        if progress.last:
            return 0.0
        if not self._recent or (steps := _steps_left(first, progress)) is None:
            return None
        every = self._workload.validates_every
        validations = 1 + ((progress.step + steps - 1) // every - (progress.step - 1) // every if every else 0)
        training = self._training(steps, position + progress.samples / self._draws, began.epoch)
        # Checkpoints mostly come by the clock, so they keep their share of the time when the steps get quicker.
        return round(training * (1 + self._checkpoints / (self._seconds or 1)) + validations * self._validation, 1)

    def _note(self, progress: Progress, work: StepWork, position: float, origin: int) -> None:
        is_warming, self._is_warming = self._is_warming, False  # the first step loads the encoders
        if is_warming or (self._has_typical and not work.is_typical):
            return
        if work.is_typical and not self._has_typical:
            self.restart()
            self._is_warming, self._has_typical = False, True
        load, at = self._workload, np.array([position])
        shares = load.images.new_share(at - origin), load.captions.new_share(at - origin), load.stages.new_share(at)
        new = [progress.samples * float(share[0]) for share in shares]
        is_cold = bool(work.images_encoded or work.captions_encoded or new[2])
        times = progress.seconds, work.encoding, progress.waited, is_cold * (progress.seconds - progress.waited)
        step = _Totals(1, progress.samples, *times, work.images_encoded, work.captions_encoded, *new)
        self._recent.append(row := np.array(step))
        self._sum += row
        if is_cold:
            self._costs += step.encoding, step.waited, step.encoded
        while self._has_enough():
            self._sum -= self._recent.popleft()

    def _has_enough(self) -> bool:
        """Half a minute, or half an epoch, since the next one may have other misses."""
        steps, samples, seconds = self._sum[:3]
        is_long = seconds > _SECONDS_AVERAGED and steps > _LEAST_STEPS
        return bool(is_long or (samples > self._draws / 2 and steps > _AMPLE_STEPS))

    def _training(self, steps: float, position: float, origin: int) -> float:
        """The seconds of the steps themselves."""
        load, recent = self._workload, _Totals(*np.round(self._sum, 9).tolist())
        if not recent.samples:
            return steps * recent.seconds / recent.steps
        batch, edges = recent.samples / recent.steps, steps * _EDGES
        at = position + (edges[1:] + edges[:-1]) / 2 * batch / self._draws
        images = _misses(load.images, at - origin, recent.images, recent.new_images, recent.samples)
        captions = _misses(load.captions, at - origin, recent.captions, recent.new_captions, recent.samples)
        # Each of these is over as many samples as `recent` has.
        encoded = (_IMAGE_SHARE * images + _CAPTION_SHARE * captions) * recent.samples
        staged = load.stages.new_share(at) * recent.samples

        # What the latest misses cannot explain, at the cost that misses have had, is a warm step's too.
        encoding_cost, waiting_cost = self._costs[:2] / (self._costs[2] or math.inf)
        encoding = min(recent.encoding, encoding_cost * recent.encoded)
        waited = 0.0 if load.always_decodes else min(recent.waited, waiting_cost * recent.encoded)
        waited = recent.waited if recent.new_staged else waited
        spared = encoding * (1 - encoded / (recent.encoded or 1))
        seconds = recent.seconds - waited - spared
        if waited:  # the actors work beside the steps, so the slower of the two sets the pace
            now, later = recent.encoded + _STAGE_WEIGHT * recent.new_staged, encoded + _STAGE_WEIGHT * staged
            seconds += np.maximum(0, (waited + recent.busy_cold) * later / now - (recent.busy_cold - spared))
        return float(seconds @ np.diff(edges)) / recent.steps


def _steps_left(first: Progress, latest: Progress) -> float | None:
    if latest.steps:
        return latest.steps - latest.step
    if latest.done <= first.done:
        return None
    return max(0.0, (1 - latest.done) * (latest.step - first.step) / (latest.done - first.done) - 1)


def _misses(entries: Entries, epochs: np.ndarray, missed: float, new: float, draws: float) -> np.ndarray:
    """The share of the draws that will miss after so many epochs. Of the latest `draws`, `missed` did."""
    # Misses beyond an empty cache's, and beyond chance, are of entries that are not kept, as on a full disk.
    surplus = missed - new - 2 * math.sqrt(new + 1)
    lasting = max((missed - new) / (draws - new) if surplus > 0 and draws > new else 0, 1 - entries.kept)
    lasting = min(lasting, missed / draws)
    # Fewer misses than an empty cache's show how much it held before, or how many variants are the same.
    cold = min(1 - lasting, (missed - lasting * draws) / new) if new else 0
    return lasting + cold * entries.new_share(epochs)
