"""How much each pixel counts in the loss. A `mask` stage makes it."""

from orchestrator.loading.fields import ImageField
from orchestrator.models.types import Tensor


class LossMask(ImageField):
    def to_input(self, collated: Tensor) -> Tensor:
        """(n, 1, height, width) in [0, 1]. The picture is grey, so one channel has it all."""
        return collated[:, None, :, :, 0] / 255
