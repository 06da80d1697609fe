"""A mask at the size of its latents. It takes no weights, and is cached so that a warm run reads no mask file."""

from collections.abc import Sequence

from orchestrator.lazy import torch
from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.types import Inputs, Module, Tensors, dtype


class Masks(EncoderSpec):
    module, title, fields = "masks", "mask", ("loss_mask",)

    def is_used(self) -> bool:
        return self.family.masked and bool(self.family.encoders)

    def load(self, precision: dtype) -> Module:
        return torch.nn.AvgPool2d(self.family.reduction)

    def identity(self) -> str:
        return f"reduced by {self.family.reduction}"

    def encode(self, module: Module, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        return {"loss_mask": module(inputs["loss_mask"][:, None, :, :, 0] / 255)}

    def values(self, side: int) -> int:
        return 2 * (side // self.family.reduction) ** 2  # in fp32, where the other entries may be in bf16
