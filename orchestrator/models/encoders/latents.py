"""The VAE: the moments of an image's latents and, for a ControlNet that reads latents, the control image's."""

from collections.abc import Sequence

from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.family import Family
from orchestrator.models.tensors import normalized
from orchestrator.models.types import Inputs, Module, Tensors


class Latents(EncoderSpec):
    module, title = "vae", "VAE"

    def __init__(self, kind: str, family: Family) -> None:
        super().__init__(kind, family)
        self.fields = ("image", "control") if family.control == "latents" else ("image",)

    def encode(self, module: Module, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        image, *control = (self.family.encode_images(module, normalized(inputs[name])) for name in self.fields)
        return {"moments": image} | ({"control": control[0][:, : self.family.channels]} if control else {})

    def values(self, side: int) -> int:
        channels, height, width = self.family.latent_shape(side, side)
        return (len(self.fields) + self.family.draws_latents) * channels * height * width

    def compiled_part(self, module: Module) -> Module:
        return module.get_submodule("encoder")
