"""A window's samples to micro-batches: their order, variants and buckets."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import NamedTuple, TypeVar

from orchestrator.schedule.buckets import BucketKey
from orchestrator.schedule.settings import Settings, Transforms
from orchestrator.schedule.shapes import Shape, buckets_for, shape_of
from orchestrator.seeding import permutation, random_ints
from orchestrator.sources.base import Sample, Shard

_DRAWN = ("size", "crop", "flip", "text", "dropout")
Row = TypeVar("Row", bound=tuple[object, ...])


def rows_of(kind: type[Row], *columns: Iterable[object]) -> list[Row]:
    """Named tuples from a column for each field, in a third of their constructor's time."""
    return list(map(tuple.__new__, repeat(kind), zip(*columns, strict=False)))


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
    start: int = 0
    """The clip's first frame, in the video as resampled to its data set's `frame_rate`."""


class BatchSpec(NamedTuple):
    bucket: BucketKey
    draws: Sequence[SampleDraw]
    """Fewer than the micro-batch size leaves rows of weight zero."""


class Candidate(NamedTuple):
    """A sample in a window."""

    sample: Sample
    shard: Shard
    shape: Shape

    @staticmethod
    def of(sample: Sample, shard: Shard, settings: Settings) -> "Candidate":
        return Candidate(sample, shard, shape_of(sample, shard.dataset, settings))


class Batcher:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._transforms = settings, settings.transforms

    def shuffled(self, candidates: Sequence[Candidate], epoch: int, window: int) -> list[BatchSpec]:
        """In training order. Where a sample lands depends only on the candidates' order and shapes."""
        settings, key = self._settings, (self._settings.seed, epoch, window)
        if not candidates:
            return []
        shuffled = map(candidates.__getitem__, permutation(len(candidates), *key, "samples"))
        samples, shards, shapes = zip(*shuffled, strict=True)
        places = [shape[2] for shape in shapes]

        sizes, crops, flips, texts, drops = (random_ints(len(candidates), *key, what) for what in _DRAWN)
        # Integers compare faster, and with the same result.
        thresholds = [math.ceil(one.caption_dropout * 2**64) for one in self._transforms]
        dropped = [drop < thresholds[place] for drop, place in zip(drops, places, strict=True)]
        captions = [
            sample.captions[text % len(sample.captions)] if sample.captions and not drop else ""
            for sample, text, drop in zip(samples, texts, dropped, strict=True)
        ]
        staged = random_ints(len(candidates), *key, "stages") if settings.staged else [0] * len(candidates)
        times = Counter(captions)
        counts = map([one.crops for one in self._transforms].__getitem__, places)
        positions = [
            crop % count / (count - 1) if count > 1 else 0.5 for crop, count in zip(crops, counts, strict=True)
        ]
        mirrors = [one.flip for one in self._transforms]
        flipped = [mirrors[place] and flip & 1 == 1 for flip, place in zip(flips, places, strict=True)]
        common = [times[caption] > 1 for caption in captions]
        starts = self._starts(samples, shapes, key) if any(one.clips for one in self._transforms) else repeat(0)
        draws = rows_of(SampleDraw, samples, shards, positions, flipped, captions, common, staged, dropped, starts)
        batches = self._batch(draws, shapes, sizes, self._transforms)
        return [batches[index] for index in permutation(len(batches), *key, "batches")]

    def _starts(self, samples: Sequence[Sample], shapes: Sequence[Shape], key: tuple[int, ...]) -> Iterator[int]:
        for sample, shape, pick in zip(samples, shapes, random_ints(len(samples), *key, "clip"), strict=True):
            clips, image = self._transforms[shape[2]].clips, sample.fields.get("image")  # a lost member has none
            starts = clips.starts_in(image, shape[4]) if clips and image else [0]
            yield starts[pick % len(starts)]

    def centred(self, candidates: Sequence[Candidate]) -> list[BatchSpec]:
        """Centre crops at the first resolution, each with its first caption and its first clip."""
        draws = [SampleDraw(sample, shard, 0.5, False, (*sample.captions, "")[0]) for sample, shard, _ in candidates]
        transforms = [one._replace(resolutions=one.resolutions[:1]) for one in self._transforms]
        return self._batch(draws, [one.shape for one in candidates], [0] * len(draws), transforms)

    def _batch(
        self,
        draws: Sequence[SampleDraw],
        shapes: Sequence[Shape],
        picks: Sequence[int],
        transforms: Sequence[Transforms],
    ) -> list[BatchSpec]:
        """`picks` are random numbers, which choose each draw's resolution."""
        size = self._settings.micro_batch_size
        by_bucket: dict[BucketKey, list[SampleDraw]] = defaultdict(list)
        chosen, counts = buckets_for(shapes, transforms, self._settings), [len(one.resolutions) for one in transforms]
        places = [pick % counts[shape[2]] for shape, pick in zip(shapes, picks, strict=True)]
        for place, buckets in enumerate(chosen):  # two resolutions may share a bucket, whose order this fixes
            for draw, shape, own in zip(draws, shapes, places, strict=True):
                if own == place:
                    by_bucket[buckets[shape]].append(draw)
        return [
            BatchSpec(bucket, members[start : start + size])
            for bucket, members in sorted(by_bucket.items())
            for start in range(0, len(members), size)
        ]
