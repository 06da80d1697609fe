"""A window's samples to micro-batches: their order, variants and buckets."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.schedule.buckets import BucketKey, Buckets, merge_sparse
from orchestrator.schedule.settings import Settings
from orchestrator.seeding import permutation, random_ints
from orchestrator.sources.base import Sample, Shard

_DRAWN = ("size", "crop", "flip", "text", "dropout")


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
        shuffled = [candidates[index] for index in permutation(len(candidates), *key, "samples")]

        sizes, crops, flips, texts, drops = (random_ints(len(candidates), *key, what) for what in _DRAWN)
        dropped = [drop < settings.caption_dropout * 2**64 for drop in drops]
        captions = [
            sample.captions[text % len(sample.captions)] if sample.captions and not drop else ""
            for (sample, _, _), text, drop in zip(shuffled, texts, dropped, strict=True)
        ]
        staged = random_ints(len(candidates), *key, "stages") if settings.staged else [0] * len(candidates)
        times = Counter(captions)
        positions = [crop % settings.crops / (settings.crops - 1) if settings.crops > 1 else 0.5 for crop in crops]
        columns = zip(shuffled, positions, flips, captions, staged, dropped, strict=True)
        draws = [
            SampleDraw(sample, shard, crop, settings.flip and flip % 2 == 1, caption, times[caption] > 1, seed, drop)
            for (sample, shard, _), crop, flip, caption, seed, drop in columns
        ]
        chosen = [size % len(self._buckets) for size in sizes]
        batches = self._batch(draws, [one.shape for one in shuffled], chosen, self._buckets)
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
            merged = merge_sparse((nearest[shape] for shape in shapes), size * len(bucket_sets))
            for draw, shape, own in zip(draws, shapes, chosen, strict=True):
                if own == resolution:
                    by_bucket[merged[nearest[shape]]].append(draw)
        return [
            BatchSpec(bucket, members[start : start + size])
            for bucket, members in sorted(by_bucket.items())
            for start in range(0, len(members), size)
        ]
