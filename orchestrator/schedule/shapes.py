"""Which bucket each sample of a window goes to, from its size and those of its references."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from orchestrator import registry
from orchestrator.schedule.buckets import BucketKey, Buckets, Size, buckets_of, is_aligned, merge_sparse
from orchestrator.schedule.settings import Settings, Transforms
from orchestrator.sources.base import ImageRef, Sample

Shape = tuple[int, int, int, tuple[Size, ...], int]
"""All that chooses a sample's bucket: its width and height, its data set's place in `Settings.transforms`, its
references' sizes and its frames. A window has many, and a plain tuple is the quickest to make."""


class _Group(NamedTuple):
    """Samples whose sparse buckets may be merged."""

    resolutions: tuple[int, ...]
    place: int
    """In `resolutions`."""
    reference_resolution: int | None
    references: tuple[Size | None, ...]
    """None for one that has its sample's shape, and so follows it into any bucket."""
    frames: int


def references_of(sample: Sample) -> list[ImageRef]:
    return [sample.fields[name] for name in takewhile(sample.fields.__contains__, registry.REFERENCES)]


def shape_of(sample: Sample, dataset: int, settings: Settings) -> Shape:
    image, place = sample.fields["image"], settings.transforms_of(dataset)
    clips = settings.other_transforms[place - 1].clips if place else settings.clips
    references = tuple((one.width, one.height) for one in references_of(sample))
    return image.width, image.height, place, references, clips.length_for(image) if clips else 1


def buckets_for(
    shapes: Sequence[Shape], transforms: Sequence[Transforms], settings: Settings
) -> list[dict[Shape, BucketKey]]:
    """Each shape's bucket at its first resolution, at its second, and so on.

    Merging looks at the draws of every resolution, so a sample keeps its buckets from epoch to epoch.
    """

    def at(resolution: int) -> Buckets:
        return buckets_of(resolution, settings.multiple, settings.max_aspect)

    counts, alike = Counter(shapes), defaultdict[int, list[Shape]](list)
    for shape in counts:
        alike[shape[2]].append(shape)
    groups = defaultdict[_Group, dict[Shape, BucketKey]](dict)
    for number, members in alike.items():
        own = transforms[number]
        for place, side in enumerate(own.resolutions):
            buckets, for_references = at(side), at(own.reference_resolution or side)
            group = partial(_Group, own.resolutions, place, own.reference_resolution)
            plain = groups[group((), 1)]
            for shape in members:
                width, height, _, references, frames = shape
                sizes = _sizes_of(references, (width, height), for_references, own) if references else ()
                nearest = buckets.nearest(width, height)
                bucket = nearest if own.upscale else buckets.filled_by(width, height, nearest)
                (groups[group(sizes, frames)] if sizes or frames > 1 else plain)[shape] = bucket

    chosen = [dict[Shape, BucketKey]() for _ in range(max(len(one.resolutions) for one in transforms))]
    kept_small = {number for number, own in enumerate(transforms) if not own.upscale}
    for (resolutions, place, reference_resolution, sizes, frames), wanted in groups.items():
        drawn, largest = defaultdict[BucketKey, int](int), dict[BucketKey, Size]()
        for shape, bucket in wanted.items():
            drawn[bucket] += counts[shape]
            if shape[2] in kept_small:
                width, height = largest.get(bucket, shape[:2])
                largest[bucket] = min(width, shape[0]), min(height, shape[1])
        merged = merge_sparse(drawn, settings.micro_batch_size * len(resolutions), largest)
        for bucket, target in merged.items():
            aligned = at(reference_resolution).nearest(*target.size) if reference_resolution else target
            merged[bucket] = target._replace(references=tuple(size or aligned.size for size in sizes), frames=frames)
        chosen[place].update(zip(wanted, map(merged.__getitem__, wanted.values()), strict=True))
    return chosen


def _sizes_of(references: Sequence[Size], image: Size, buckets: Buckets, own: Transforms) -> tuple[Size | None, ...]:
    def apart(reference: Size) -> Size:
        nearest = buckets.coarsely_nearest(*reference)
        return (nearest if own.upscale else buckets.filled_by(*reference, nearest)).size

    return tuple(None if is_aligned(one, image) else apart(one) for one in references)
