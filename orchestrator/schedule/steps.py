"""Windows to micro-batches, and micro-batches to steps."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.schedule import windows
from orchestrator.schedule.buckets import BucketKey, Buckets, merge_sparse
from orchestrator.seeding import permutation, random_ints, seed_for
from orchestrator.sources.base import FILTERED, Sample, Shard
from orchestrator.sources.captions import recoded_files

_DRAWN = ("size", "crop", "flip", "text", "dropout")

Index = Callable[[Sequence[Shard]], Sequence[Sequence[Sample]]]
"""Gives each shard's samples, unusable ones included."""
BatchesOf = Callable[[Sequence[Sequence[Sample]]], Sequence["BatchSpec"]]
Prefetch = Callable[[Sequence[Shard], BatchesOf], None]
"""Is told of a window while the one before it is in use: its shards, and how their samples become micro-batches."""


@dataclass(frozen=True)
class Settings:
    """All that shapes a schedule. The number of workers is not among it."""

    seed: int = 0
    steps: int | None = None
    epochs: int | None = None
    micro_batch_size: int = 1
    micro_batches: int = 1
    """In a step."""
    resolutions: tuple[int, ...] = (512,)
    multiple: int = 8
    max_aspect: float = 4
    crops: int = 1
    flip: bool = False
    caption_dropout: float = 0
    staged: bool = False
    """Whether draws need a `stage_seed`."""
    holdout: int = 0
    window_samples: int = 16_384
    window_bytes: int = 1 << 30

    @staticmethod
    def of(job: Job, multiple: int) -> "Settings":
        """`job` has its `auto` settings resolved; `multiple` is the model's pixel multiple."""
        data, train = job.data, job.train
        return Settings(
            seed=train.seed,
            steps=train.steps,
            epochs=train.epochs,
            micro_batch_size=train.micro,
            micro_batches=train.micro_batches,
            resolutions=data.resolutions,
            multiple=multiple,
            max_aspect=float(data.max_aspect),
            crops=data.crop_variants if data.crop == "random" else 1,
            flip=data.flip,
            caption_dropout=data.caption_dropout,
            staged=bool(data.stages),
            holdout=job.validation.holdout,
            window_samples=data.window_samples,
            window_bytes=max(1, int(data.window_mb * 2**20)),
        )


class Cursor(NamedTuple):
    """A place in the schedule: the steps done, and the next micro-batch. All count from 0."""

    step: int = 0
    epoch: int = 0
    window: int = 0
    batch: int = 0


class Skip(NamedTuple):
    id: str
    reason: str


class SampleDraw(NamedTuple):
    """A sample, and the variant of it that is drawn this time."""

    sample: Sample
    shard: Shard
    crop: float
    """From 0, the left or top, to 1."""
    flip: bool
    caption: str
    """Empty for the model's unconditional input."""
    common: bool = False
    """Other draws in the window have this caption too."""
    stage_seed: int = 0
    """Picks the variants of the user's stages."""
    dropped: bool = False
    """Its caption was dropped, so no stage may write one."""


class BatchSpec(NamedTuple):
    bucket: BucketKey
    draws: Sequence[SampleDraw]
    """Fewer than the micro-batch size leaves rows of weight zero."""


@dataclass(frozen=True)
class Step:
    number: int
    """From 1."""
    epoch: int
    """Of its first micro-batch, from 1."""
    progress: float
    """The fraction of the run that lies before it."""
    after: Cursor
    last: bool
    micro_batches: Sequence[BatchSpec]
    indexed: int = 0
    """Samples in the windows that this step opened."""
    skipped: Sequence[Skip] = ()
    """Those of them that cannot be used."""
    in_first_epoch: int = 0
    """How many of its micro-batches are."""
    filtered: int = 0
    """Samples of those windows that the user's filters left out."""
    buckets: Sequence[tuple[BucketKey, int]] = ()
    """Each micro-batch's bucket and samples."""
    recoded: Mapping[str, str] = field(default_factory=dict)
    """In the first epoch, those windows' caption files that were not UTF-8, with a caption as it was read."""


class _Placed(NamedTuple):
    batch: BatchSpec
    epoch: int
    epochs_done: float
    after: Cursor
    indexed: int
    skipped: Sequence[Skip]
    filtered: int
    recoded: Mapping[str, str]


class Schedule:
    def __init__(
        self, settings: Settings, shards: Sequence[Shard], index: Index, prefetch: Prefetch = lambda *_: None
    ) -> None:
        self.settings, self._shards, self._index, self._prefetch = settings, shards, index, prefetch
        self._buckets = [Buckets(side, settings.multiple, settings.max_aspect) for side in settings.resolutions]

    def steps(self, cursor: Cursor = Cursor()) -> Iterator[Step]:  # noqa: B008
        """The steps after `cursor`. They run on across windows and epochs."""
        settings = self.settings
        if settings.steps is not None and cursor.step >= settings.steps:
            return
        unreported: list[Skip] = []  # from windows that end the run and have nothing usable
        placed = self._place_batches(cursor, unreported)
        groups = iter(lambda: list(itertools.islice(placed, settings.micro_batches)), [])
        steps = (self._step(number, group) for number, group in enumerate(groups, start=cursor.step + 1))
        if settings.steps is not None:
            yield from itertools.islice(steps, settings.steps - cursor.step)
            return
        # With epochs, only the absence of another step shows which is the last.
        for step, following in itertools.pairwise(itertools.chain(steps, [None])):
            assert step is not None
            yield step if following else replace(step, last=True, skipped=[*step.skipped, *unreported])

    @cached_property
    def holdout(self) -> list[BatchSpec]:
        """The held-out samples: centre crops at the first resolution, from the first shards of a seeded order."""
        settings = self.settings
        if not settings.holdout:
            return []
        order = [self._shards[number] for number in permutation(len(self._shards), settings.seed, "holdout")]
        candidates: list[SampleDraw] = []
        while order and len(candidates) <= settings.holdout:
            # Neighbouring files resemble each other, so several shards contribute, up to half a window.
            taken = [order.pop()]
            while order and len(taken) < 16 and self._fits_half_a_window([*taken, order[-1]]):
                taken.append(order.pop())
            for shard, samples in zip(taken, self._index(taken), strict=True):
                usable = (sample for sample in samples if not sample.skipped)
                candidates += [SampleDraw(sample, shard, 0.5, False, (*sample.captions, "")[0]) for sample in usable]
        if len(candidates) <= settings.holdout:
            cause = f"validation.holdout is {settings.holdout}, but the data has {len(candidates)} usable samples"
            raise JobError(f"{cause}, which leaves none to train on. Lower it.")
        candidates.sort(key=lambda draw: seed_for(settings.seed, "holdout", draw.sample.id))
        chosen = candidates[: settings.holdout]
        return self._batch(chosen, [0] * len(chosen), self._buckets[:1])

    def _fits_half_a_window(self, shards: Sequence[Shard]) -> bool:
        sequential_bytes = sum(shard.bytes for shard in shards if shard.sequential)
        samples = sum(shard.samples for shard in shards)
        return 2 * samples <= self.settings.window_samples and 2 * sequential_bytes <= self.settings.window_bytes

    def windows(self, epoch: int) -> list[list[Shard]]:
        settings = self.settings
        order = windows.shard_order(self._shards, settings.seed, "shards", epoch)
        numbers = windows.cut(self._shards, order, settings.window_samples, settings.window_bytes)
        return [[self._shards[number] for number in window] for window in numbers]

    def batches(
        self, shards: Sequence[Shard], epoch: int, number: int, indexes: Sequence[Sequence[Sample]]
    ) -> list[BatchSpec]:
        """The micro-batches of an epoch's window, in training order."""
        settings, key = self.settings, (self.settings.seed, epoch, number)
        held_out = {draw.sample.id for batch in self.holdout for draw in batch.draws}
        found = ((sample, shard) for shard, samples in zip(shards, indexes, strict=True) for sample in samples)
        usable = [(sample, shard) for sample, shard in found if not sample.skipped and sample.id not in held_out]
        shuffled = [usable[index] for index in permutation(len(usable), *key, "samples")]

        sizes, crops, flips, texts, drops = (random_ints(len(usable), *key, what) for what in _DRAWN)
        dropped = [drop < settings.caption_dropout * 2**64 for drop in drops]
        captions = [
            sample.captions[text % len(sample.captions)] if sample.captions and not drop else ""
            for (sample, _), text, drop in zip(shuffled, texts, dropped, strict=True)
        ]
        staged = random_ints(len(usable), *key, "stages") if settings.staged else [0] * len(usable)
        times = Counter(captions)
        positions = [crop % settings.crops / (settings.crops - 1) if settings.crops > 1 else 0.5 for crop in crops]
        columns = zip(shuffled, positions, flips, captions, staged, dropped, strict=True)
        draws = [
            SampleDraw(sample, shard, crop, settings.flip and flip % 2 == 1, caption, times[caption] > 1, seed, drop)
            for (sample, shard), crop, flip, caption, seed, drop in columns
        ]
        batches = self._batch(draws, [size % len(self._buckets) for size in sizes], self._buckets)
        return [batches[index] for index in permutation(len(batches), *key, "batches")]

    def _batch(self, draws: Sequence[SampleDraw], chosen: Sequence[int], bucket_sets: list[Buckets]) -> list[BatchSpec]:
        """`chosen` gives each draw's resolution, as an index into `bucket_sets`."""
        size = self.settings.micro_batch_size
        shapes = [(image.width, image.height) for draw in draws for image in [draw.sample.fields["image"]]]
        by_bucket: dict[BucketKey, list[SampleDraw]] = defaultdict(list)
        for resolution, buckets in enumerate(bucket_sets):
            nearest = {shape: buckets.nearest(*shape) for shape in set(shapes)}
            # Merging looks at the draws of every resolution, so a sample keeps its buckets from epoch to epoch.
            merged = merge_sparse((nearest[shape] for shape in shapes), size * len(bucket_sets))
            for draw, shape, own in zip(draws, shapes, chosen, strict=True):
                if own == resolution:
                    by_bucket[merged[nearest[shape]]].append(draw)
        return [
            BatchSpec(bucket, members[start : start + size])
            for bucket, members in sorted(by_bucket.items())
            for start in range(0, len(members), size)
        ]

    def _place_batches(self, cursor: Cursor, unreported: list[Skip]) -> Iterator[_Placed]:
        _, epoch, first_window, first_batch = cursor
        epochs = self.settings.epochs
        indexed, skipped, filtered, recoded = 0, list[Skip](), 0, dict[str, str]()
        current = self.windows(epoch)
        while epochs is None or epoch < epochs:
            following = self.windows(epoch + 1)
            empty = (first_window, first_batch) == (0, 0)
            for number in range(first_window, len(current)):
                indexes = self._index(current[number])
                batches = self.batches(current[number], epoch, number, indexes)
                indexed += sum(map(len, indexes))
                left = [Skip(one.id, one.skipped) for samples in indexes for one in samples if one.skipped]
                skipped = skipped + [skip for skip in left if skip.reason != FILTERED]
                filtered += sum(skip.reason == FILTERED for skip in left)
                recoded |= {} if epoch else recoded_files(itertools.chain(*indexes))
                end = Cursor(0, epoch, number + 1) if number + 1 < len(current) else Cursor(0, epoch + 1)
                for position in range(first_batch, len(batches)):
                    # Not at the window's very start, where reading ahead would delay a run's first step.
                    if position == max(first_batch, len(batches) // 8) and end.epoch != epochs:
                        upcoming = (current if end.window else following)[end.window]
                        self._prefetch(upcoming, partial(self.batches, upcoming, end.epoch, end.window))
                    after = Cursor(0, epoch, number, position + 1) if position + 1 < len(batches) else end
                    done = epoch + (number + position / len(batches)) / len(current)
                    yield _Placed(batches[position], epoch, done, after, indexed, skipped, filtered, recoded)
                    indexed, skipped, filtered, recoded, empty = 0, [], 0, {}, False
                first_batch = 0
                if len(skipped) > 2 * self.settings.window_samples + 1000:  # do not search a huge broken set to its end
                    raise _nothing_usable(skipped)
            if empty and filtered:
                raise JobError("The filters of data.stages leave no sample to train on. Loosen them.")
            if empty:
                raise _nothing_usable(skipped)
            epoch, first_window, current = epoch + 1, 0, following
        unreported += skipped

    def _step(self, number: int, group: Sequence[_Placed]) -> Step:
        settings = self.settings
        return Step(
            number,
            group[0].epoch + 1,
            (number - 1) / settings.steps if settings.steps else group[0].epochs_done / (settings.epochs or 1),
            group[-1].after._replace(step=number),
            number == settings.steps,
            [placed.batch for placed in group],
            sum(placed.indexed for placed in group),
            [skip for placed in group for skip in placed.skipped],
            sum(placed.epoch == 0 for placed in group),
            sum(placed.filtered for placed in group),
            [(placed.batch.bucket, len(placed.batch.draws)) for placed in group],
            {file: caption for placed in group for file, caption in placed.recoded.items()},
        )


def _nothing_usable(skipped: Sequence[Skip]) -> JobError:
    examples = "; ".join(f"{skip.id}: {skip.reason}" for skip in skipped[:3]) or "its shards hold no images"
    return JobError(f"No sample in the data can be used ({examples}). 'orchestrator inspect' lists every reason.")
