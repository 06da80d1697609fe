"""Aspect-ratio buckets: the few sizes that images are resized and cropped to."""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

MERGE_KEEPS = 0.7
"""A sparse bucket joins a neighbour only if that leaves this share of its images uncropped."""
ALIGNED_WITHIN = 0.02
"""How far the aspect ratios of a reference and its image may differ, for them to count as one shape."""
_USUAL_ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9, 5 / 2, 4)

Size = tuple[int, int]
"""A width and a height."""


class BucketKey(NamedTuple):
    """What a micro-batch's samples share. The keys' order shapes the schedule, and a key enters the cache's."""

    width: int
    height: int
    references: tuple[Size, ...] = ()
    frames: int = 1

    def __str__(self) -> str:
        return f"{self.width}x{self.height}" + f"x{self.frames}" * (self.frames > 1)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def without_references(self) -> "BucketKey":
        return self._replace(references=())

    @property
    def slant(self) -> float:
        """The logarithm of the aspect ratio. Cropping from one slant to another keeps exp(-difference)."""
        return math.log(self.width / self.height)


class Buckets:
    """Sizes of at most `resolution` squared in area, whose sides are multiples of `multiple`."""

    def __init__(self, resolution: int, multiple: int, max_aspect: float) -> None:
        # Sides move by about an eighth of the resolution: 64 pixels at 512, which is what SD was trained on.
        stride = max(multiple, min(64, resolution // 8) // multiple * multiple)
        side = max(multiple, resolution // multiple * multiple)
        sizes = {BucketKey(side, side)}
        for short in range(stride, side, stride):
            long = min(side * side // short, int(short * max_aspect)) // stride * stride
            if long > short and long * short >= 0.8 * side * side:
                sizes |= {BucketKey(long, short), BucketKey(short, long)}
        self.sizes = sorted(sizes, key=lambda bucket: bucket.slant)
        slants = [bucket.slant for bucket in self.sizes]
        self._borders = [(low + high) / 2 for low, high in itertools.pairwise(slants)]
        self._stride, self._multiple, self._max_aspect = stride, multiple, max_aspect
        self._coarse = sorted({self.nearest(*sides) for one in _USUAL_ASPECTS for sides in ((one, 1), (1, one))})

    def nearest(self, width: float, height: float) -> BucketKey:
        return self.sizes[bisect.bisect(self._borders, math.log(width / height))]

    def coarsely_nearest(self, width: int, height: int) -> BucketKey:
        """Among at most eleven, for references. Each combination of sizes has micro-batches and a graph of its own."""
        return min(self._coarse, key=lambda bucket: abs(bucket.slant - math.log(width / height)))

    def filled_by(self, width: int, height: int, bucket: BucketKey) -> BucketKey:
        """The bucket or, for a picture that it would upscale, one of about the picture's own size."""
        if width >= bucket.width and height >= bucket.height:
            return bucket
        scale = min(1, math.sqrt(bucket.width * bucket.height / (width * height)))
        wide, high = self._rounded_down(width * scale), self._rounded_down(height * scale)
        longest = self._rounded_down(min(wide, high) * self._max_aspect)
        return BucketKey(min(wide, longest), min(high, longest))

    def _rounded_down(self, side: float) -> int:
        step = self._stride if side >= self._stride else self._multiple
        return max(self._multiple, int(side) // step * step)


buckets_of = functools.cache(Buckets)


def is_aligned(reference: Size, image: Size) -> bool:
    """Whether two pictures have one shape, so that they can be cropped alike."""
    return abs(math.log(reference[0] * image[1] / (reference[1] * image[0]))) <= ALIGNED_WITHIN


def reference_size(reference: Size, target: Size, resolution: int, multiple: int, max_aspect: float) -> Size:
    """What training would resize and crop a reference to, for a target in this bucket."""
    buckets = buckets_of(resolution, multiple, max_aspect)
    own = buckets.nearest(*target)
    return (own if buckets.nearest(*reference) == own else buckets.coarsely_nearest(*reference)).size


def merge_sparse(
    wanted: Iterable[BucketKey] | Mapping[BucketKey, int], enough: int, largest: Mapping[BucketKey, Size] | None = None
) -> dict[BucketKey, BucketKey]:
    """Where each bucket's samples go. One with fewer than `enough` joins a neighbour that has room in its padding.

    `largest` has, for the buckets of pictures that must not be upscaled, the sides that all of those fill.
    """
    counts = Counter(wanted)
    members = {bucket: [bucket] for bucket in counts}

    def suits(bucket: BucketKey, target: BucketKey) -> bool:
        width, height = largest.get(bucket, target.size) if largest else target.size
        is_alike = not largest or MERGE_KEEPS <= math.prod(target.size) / math.prod(bucket.size) <= 1 / MERGE_KEEPS
        is_filled = target.width <= width and target.height <= height
        return is_alike and is_filled and abs(bucket.slant - target.slant) <= -math.log(MERGE_KEEPS)

    def distance(bucket: BucketKey, target: BucketKey) -> float:
        return max(abs(member.slant - target.slant) for member in members[bucket])

    targets = {
        bucket: {target for target in counts if target != bucket and suits(bucket, target)}
        for bucket, count in counts.items()
        if count < enough
    }
    while moves := [
        (counts[bucket], distance(bucket, target), -counts[target], bucket, target)
        for bucket, own in targets.items()
        for target in own
        if target in members and counts[bucket] <= -counts[target] % enough
    ]:
        *_, bucket, target = min(moves)
        members[target] += members.pop(bucket)
        counts[target] += counts.pop(bucket)
        suited = targets.pop(bucket)
        if target in targets:
            targets[target] &= suited
    return {member: target for target, group in members.items() for member in group}
