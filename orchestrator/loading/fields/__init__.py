"""The named parts of a sample. A field is one file here, and a line in `registry.FIELDS`."""

import functools
from collections.abc import Sequence

import numpy as np

from orchestrator import registry
from orchestrator.cache import keys
from orchestrator.job import DataSet
from orchestrator.models.family import Family
from orchestrator.models.types import Tensor
from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.sources.base import Source
from orchestrator.sources.images import decoding
from orchestrator.sources.user_stages import Stages

Value = np.ndarray | str | None


class Field:
    """What no encoder reads reaches the objective and `Family.predict` as `inputs[name]`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def is_read_by(self, family: Family) -> bool:
        return True

    def is_in(self, sets: Sequence[DataSet]) -> bool:
        """In place of `is_read_by`, for a stream of pixels."""
        return True

    def value(self, draw: SampleDraw, bucket: BucketKey) -> Value:
        """Of a field that needs no file."""
        return None

    def value_in(self, options: DataSet, draw: SampleDraw, bucket: BucketKey) -> Value:
        """In place of `value`, for one that depends on its data set's options."""
        return self.value(draw, bucket)

    def check(self, draw: SampleDraw, bucket: BucketKey) -> None:
        """Raises `Unusable` if the draw does not suit its bucket."""

    def collate(self, values: Sequence[Value]) -> np.ndarray | list[str] | None:
        """A value for each row. A row without one gets zeros."""
        rows = {row: one for row, one in enumerate(values) if isinstance(one, np.ndarray)}
        if (first := next(iter(rows.values()), None)) is None:
            return None
        stacked = np.zeros((len(values), *first.shape), first.dtype)
        for row, array in rows.items():
            stacked[row] = array
        return stacked

    def cache_key(self, draw: SampleDraw, bucket: BucketKey, source: Source, stages: Stages) -> bytes | None:
        """All that an encoder's output for this field depends on, beside the encoder. None if the sample lacks it."""
        return keys.latent_key(source, draw, bucket, stages)

    def to_input(self, collated: Tensor) -> Tensor:
        return collated


class ImageField(Field):
    """A file of the sample, cropped and flipped as its image is. The model gets (n, 3, height, width) in [0, 1]."""

    def decode(self, data: bytes, draw: SampleDraw, bucket: BucketKey, like: tuple[int, int] | None) -> np.ndarray:
        """To (height, width, 3) uint8. For a paired file, `like` is the size of the sample's image."""
        return decoding.render(data, bucket.size, draw.crop, draw.flip, like)

    def from_image_file(self, data: bytes, draw: SampleDraw, bucket: BucketKey, options: DataSet) -> np.ndarray | None:
        """In place of a file, from that of the sample's image."""
        return None

    def from_video(self, bucket: BucketKey, options: DataSet) -> np.ndarray | None:
        """In place of `from_image_file`, where the sample is a video."""
        return None

    def compute(self, image: np.ndarray, options: DataSet) -> np.ndarray | None:
        """In place of a file, from the image as the user's stages left it."""
        return None

    def needs_image(self, options: DataSet, stages: Stages) -> bool:
        """Whether the image must be decoded for it, even where the image's latents are cached."""
        return any(self.name in call.moved_fields.values() for call in stages.calls)

    def to_input(self, collated: Tensor) -> Tensor:
        return collated.movedim(-1, 1).contiguous() / 255


@functools.cache
def all_fields() -> dict[str, Field]:
    return {name: registry.load(entry.field)(name) for name, entry in registry.FIELDS.items()}


@functools.cache
def image_fields() -> dict[str, ImageField]:
    return {name: field for name, field in all_fields().items() if isinstance(field, ImageField)}
