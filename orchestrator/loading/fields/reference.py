"""A picture that an edit model makes the sample from. A sample has a field for each."""

import math
from collections.abc import Sequence

import numpy as np

from orchestrator import registry
from orchestrator.cache import keys
from orchestrator.errors import Unusable
from orchestrator.job import DataSet
from orchestrator.loading.fields import ImageField
from orchestrator.models.family import Family
from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.schedule.buckets import MERGE_KEEPS, is_aligned
from orchestrator.sources.base import Source
from orchestrator.sources.images import decoding
from orchestrator.sources.user_stages import Stages


class Reference(ImageField):
    """One with its sample's shape gets the sample's crop, and any other is cropped at its centre. All get the flip."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._number = registry.REFERENCES.index(name)

    def is_read_by(self, family: Family) -> bool:
        return self._number < family.max_references and bool(family.references)

    def is_in(self, sets: Sequence[DataSet]) -> bool:
        return any(one.references for one in sets)

    def decode(self, data: bytes, draw: SampleDraw, bucket: BucketKey, like: tuple[int, int] | None) -> np.ndarray:
        size = bucket.references[self._number]
        if self._follows_image(draw):
            # A file that was replaced during the epoch has the size that was chosen for its earlier shape.
            is_near = abs(BucketKey(*size).slant - bucket.slant) <= -math.log(MERGE_KEEPS)
            return decoding.render(data, size, draw.crop, draw.flip, like, cut_for=bucket.size if is_near else size)
        return decoding.render(data, size, flip=draw.flip)

    def check(self, draw: SampleDraw, bucket: BucketKey) -> None:
        if (self.name in draw.sample.fields) != (self._number < len(bucket.references)):
            raise Unusable("the number of its references has changed during the epoch")

    def needs_image(self, options: DataSet, stages: Stages) -> bool:
        return bool(options.references)  # whose true size places the crop

    def cache_key(self, draw: SampleDraw, bucket: BucketKey, source: Source, stages: Stages) -> bytes | None:
        if self.name not in draw.sample.fields:
            return None
        image, cut = draw.sample.fields["image"], None
        if self._follows_image(draw):
            cut = image.width, image.height, bucket.size, keys.crop_of(source, draw, bucket)
        identity, size = keys.identity(source, draw.sample.fields[self.name]), bucket.references[self._number :][:1]
        return keys.digest(decoding.RENDERING, identity, size, cut, draw.flip)

    def _follows_image(self, draw: SampleDraw) -> bool:
        own, image = draw.sample.fields[self.name], draw.sample.fields["image"]
        return is_aligned((own.width, own.height), (image.width, image.height))
