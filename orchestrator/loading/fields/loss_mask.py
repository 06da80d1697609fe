"""How much each pixel counts in the loss: from `data.mask`, or made by a `mask` stage."""

from collections.abc import Sequence

import numpy as np

from orchestrator.cache import keys
from orchestrator.errors import Unusable
from orchestrator.job import DataSet
from orchestrator.loading.fields import Field, ImageField
from orchestrator.models.family import Family
from orchestrator.models.types import Tensor
from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.sources.base import Source
from orchestrator.sources.images import masks
from orchestrator.sources.user_stages import Stages


class LossMask(ImageField):
    def decode(self, data: bytes, draw: SampleDraw, bucket: BucketKey, like: tuple[int, int] | None) -> np.ndarray:
        if draw.sample.fields[self.name].is_made:
            return super().decode(data, draw, bucket, like)
        return masks.render(data, bucket.size, draw.crop, draw.flip, like)

    def from_image_file(self, data: bytes, draw: SampleDraw, bucket: BucketKey, options: DataSet) -> np.ndarray | None:
        if not options.masks_by_alpha:
            return None
        return masks.render_alpha(data, bucket.size, draw.crop, draw.flip, options.missing_masks == "white")

    def from_video(self, bucket: BucketKey, options: DataSet) -> np.ndarray | None:
        if options.masks_by_alpha and options.missing_masks != "white":
            raise Unusable("a video's alpha channel is no mask (to train on it whole, set data.missing_masks=white)")
        return np.full((bucket.height, bucket.width, 3), 255, np.uint8) if options.masks_by_alpha else None

    def needs_image(self, options: DataSet, stages: Stages) -> bool:
        return options.mask is not None or super().needs_image(options, stages)  # its true size places the crop

    def cache_key(self, draw: SampleDraw, bucket: BucketKey, source: Source, stages: Stages) -> bytes | None:
        if not has_mask(draw, source.options):
            return None
        own = draw.sample.fields.get(self.name)
        origin = keys.identity(source, own) if own else source.options.missing_masks
        return keys.digest(masks.RENDERING, origin, keys.latent_key(source, draw, bucket, stages))

    def to_input(self, collated: Tensor) -> Tensor:
        """(n, 1, height, width) in [0, 1]. The picture is grey, so one channel has it all."""
        return collated[:, None, :, :, 0] / 255


class MaskFloor(Field):
    """The least weight of a sample's pixels. It is 1 without a mask, so that such samples can share a micro-batch."""

    def is_read_by(self, family: Family) -> bool:
        return family.masked

    def is_in(self, sets: Sequence[DataSet]) -> bool:
        return any(one.is_masked for one in sets)

    def value_in(self, options: DataSet, draw: SampleDraw, bucket: BucketKey) -> np.ndarray:
        return np.array(options.mask_floor if has_mask(draw, options) else 1, np.float32)


def has_mask(draw: SampleDraw, options: DataSet) -> bool:
    return options.masks_by_alpha or "loss_mask" in draw.sample.fields
