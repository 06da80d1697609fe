"""Aspect-ratio buckets: the few sizes that images are resized and cropped to."""

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

MERGE_KEEPS = 0.7
"""A sparse bucket joins a neighbour only if that leaves this share of its images uncropped."""
ALIGNED_WITHIN = 0.02
"""How far the aspect ratios of a reference and its image may differ, for them to count as one shape."""

Size = tuple[int, int]
"""A width and a height."""


class BucketKey(NamedTuple):
    """What a micro-batch's samples share. The keys' order shapes the schedule, and a key enters the cache's."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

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

    def nearest(self, width: int, height: int) -> BucketKey:
        return self.sizes[bisect.bisect(self._borders, math.log(width / height))]


buckets_of = functools.cache(Buckets)


def is_aligned(reference: Size, image: Size) -> bool:
    """Whether two pictures have one shape, so that they can be cropped alike."""
    return abs(math.log(reference[0] * image[1] / (reference[1] * image[0]))) <= ALIGNED_WITHIN


def reference_size(reference: Size, target: Size, resolution: int, multiple: int, max_aspect: float) -> Size:
    """What a reference is resized and cropped to, beside a target of this size."""
    buckets = buckets_of(resolution, multiple, max_aspect)
    return buckets.nearest(*(target if is_aligned(reference, target) else reference)).size


def merge_sparse(wanted: Iterable[BucketKey], enough: int) -> dict[BucketKey, BucketKey]:
    """Where each bucket's samples go. One with fewer than `enough` joins a neighbour that has room in its padding."""
    counts = Counter(wanted)
    members = {bucket: [bucket] for bucket in counts}

    def distance(bucket: BucketKey, target: BucketKey) -> float:
        return max(abs(member.slant - target.slant) for member in members[bucket])

    while moves := [
        (counts[bucket], distance(bucket, target), -counts[target], bucket, target)
        for bucket in members
        for target in members
        if target != bucket
        and counts[bucket] <= -counts[target] % enough
        and distance(bucket, target) <= -math.log(MERGE_KEEPS)
    ]:
        *_, bucket, target = min(moves)
        members[target] += members.pop(bucket)
        counts[target] += counts.pop(bucket)
    return {member: target for target, group in members.items() for member in group}
