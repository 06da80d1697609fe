"""The VAE again: the latents of all of a sample's references. Samples with the same references share an entry."""

from collections.abc import Sequence

from orchestrator import registry
from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.tensors import normalized
from orchestrator.models.types import Inputs, Module, Tensors


class References(EncoderSpec):
    module, title, fields = "vae", "VAE", registry.REFERENCES

    def is_used(self) -> bool:
        return bool(self.family.references)

    @property
    def key_fields(self) -> tuple[str, ...]:
        return self.fields

    def encode(self, module: Module, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        return {name: self.family.encode_references(module, normalized(one)) for name, one in inputs.items()}

    def values(self, side: int) -> int:
        shapes = (self.family.latent_shape(height, width) for width, height in self.family.reference_sizes(side))
        return sum(channels * height * width for channels, height, width in shapes)
