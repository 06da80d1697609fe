"""The fields that every sample has."""

from collections.abc import Sequence

import numpy as np

from orchestrator.cache import keys
from orchestrator.loading.fields import Field, ImageField, Value
from orchestrator.models.family import Family
from orchestrator.models.tensors import normalized
from orchestrator.models.types import Tensor
from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.sources.base import Source
from orchestrator.sources.images import decoding
from orchestrator.sources.user_stages import Stages


class Image(ImageField):
    def to_input(self, collated: Tensor) -> Tensor:
        return normalized(collated)


class Caption(Field):
    def value(self, draw: SampleDraw, bucket: BucketKey) -> str:
        return draw.caption

    def collate(self, values: Sequence[Value]) -> list[str]:
        return [one if isinstance(one, str) else "" for one in values]

    def cache_key(self, draw: SampleDraw, bucket: BucketKey, source: Source, stages: Stages) -> bytes:
        return keys.digest(draw.caption)


class Weights(Field):
    """The factor on each sample's loss, and so 0 for padding."""

    def value(self, draw: SampleDraw, bucket: BucketKey) -> np.ndarray:
        return np.array(draw.sample.weight, np.float32)


class Frames(Field):
    """The image's height and width, and the crop's top and left once it is scaled and flipped."""

    def is_read_by(self, family: Family) -> bool:
        return family.reads_frames

    def value(self, draw: SampleDraw, bucket: BucketKey) -> np.ndarray:
        image = draw.sample.fields["image"]
        left, top = decoding.crop_corner((image.width, image.height), bucket.size, draw.crop)
        if draw.flip:
            left = decoding.crop_corner((image.width, image.height), bucket.size, 1)[0] - left
        return np.array([image.height, image.width, top, left], np.int32)
