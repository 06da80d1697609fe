"""A window's samples to micro-batches: their order, variants and buckets."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple, TypeVar

from orchestrator.schedule.buckets import BucketKey, Buckets, merge_sparse
from orchestrator.schedule.settings import Settings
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


class BatchSpec(NamedTuple):
    bucket: BucketKey
    draws: Sequence[SampleDraw]
    """Fewer than the micro-batch size leaves rows of weight zero."""


class Candidate(NamedTuple):
    """A sample in a window."""

    sample: Sample
    shard: Shard
    shape: tuple[int, int]
    """The width and height that choose its bucket."""


class Batcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._buckets = [Buckets(side, settings.multiple, settings.max_aspect) for side in settings.resolutions]

    def shuffled(self, candidates: Sequence[Candidate], epoch: int, window: int) -> list[BatchSpec]:
        """In training order. Where a sample lands depends only on the candidates' order and shapes."""
        settings, key = self._settings, (self._settings.seed, epoch, window)
        if not candidates:
            return []
        shuffled = map(candidates.__getitem__, permutation(len(candidates), *key, "samples"))
        samples, shards, shapes = zip(*shuffled, strict=True)

        sizes, crops, flips, texts, drops = (random_ints(len(candidates), *key, what) for what in _DRAWN)
        threshold = math.ceil(settings.caption_dropout * 2**64)  # integers compare faster, and with the same result
        dropped = [drop < threshold for drop in drops]
        captions = [
            sample.captions[text % len(sample.captions)] if sample.captions and not drop else ""
            for sample, text, drop in zip(samples, texts, dropped, strict=True)
        ]
        staged = random_ints(len(candidates), *key, "stages") if settings.staged else [0] * len(candidates)
        times = Counter(captions)
        positions = [crop % settings.crops / (settings.crops - 1) if settings.crops > 1 else 0.5 for crop in crops]
        flipped = [flip & 1 == 1 for flip in flips] if settings.flip else repeat(False)
        common = [times[caption] > 1 for caption in captions]
        draws = rows_of(SampleDraw, samples, shards, positions, flipped, captions, common, staged, dropped)
        chosen = [size % len(self._buckets) for size in sizes] if len(self._buckets) > 1 else [0] * len(sizes)
        batches = self._batch(draws, shapes, chosen, self._buckets)
        return [batches[index] for index in permutation(len(batches), *key, "batches")]

    def centred(self, candidates: Sequence[Candidate]) -> list[BatchSpec]:
        """Centre crops at the first resolution, each with its first caption."""
        draws = [SampleDraw(sample, shard, 0.5, False, (*sample.captions, "")[0]) for sample, shard, _ in candidates]
        return self._batch(draws, [one.shape for one in candidates], [0] * len(draws), self._buckets[:1])

    def _batch(
        self,
        draws: Sequence[SampleDraw],
        shapes: Sequence[tuple[int, int]],
        chosen: Sequence[int],
        bucket_sets: list[Buckets],
    ) -> list[BatchSpec]:
        """`chosen` gives each draw's resolution, as an index into `bucket_sets`."""
        size = self._settings.micro_batch_size
        by_bucket: dict[BucketKey, list[SampleDraw]] = defaultdict(list)
        for resolution, buckets in enumerate(bucket_sets):
            nearest = {shape: buckets.nearest(*shape) for shape in set(shapes)}
            # Merging looks at the draws of every resolution, so a sample keeps its buckets from epoch to epoch.
            merged = merge_sparse(map(nearest.__getitem__, shapes), size * len(bucket_sets))
            target = {shape: by_bucket[merged[bucket]] for shape, bucket in nearest.items()}
            for draw, shape, own in zip(draws, shapes, chosen, strict=True):
                if own == resolution:
                    target[shape].append(draw)
        return [
            BatchSpec(bucket, members[start : start + size])
            for bucket, members in sorted(by_bucket.items())
            for start in range(0, len(members), size)
        ]
