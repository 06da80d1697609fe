"""The VAE: the moments of an image's latents and, for a ControlNet that reads latents, the control image's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.family import Family
from orchestrator.models.tensors import normalized

if TYPE_CHECKING:
    from torch import Tensor, nn


class Latents(EncoderSpec):
    module, title = "vae", "VAE"

    def __init__(self, kind: str, family: Family) -> None:
        super().__init__(kind, family)
        self.fields = ("image", "control") if family.control == "latents" else ("image",)

    def encode(self, module: nn.Module, inputs: Mapping[str, Tensor], captions: Sequence[str]) -> dict[str, Tensor]:
        image, *control = (self.family.encode_images(module, normalized(inputs[name])) for name in self.fields)
        return {"moments": image} | ({"control": control[0][:, : self.family.channels]} if control else {})

    def values(self, side: int) -> int:
        channels, height, width = self.family.latent_shape(side, side)
        return (len(self.fields) + self.family.draws_latents) * channels * height * width

    def compiled_part(self, module: nn.Module) -> nn.Module:
        return module.get_submodule("encoder")
