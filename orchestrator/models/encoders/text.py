"""All of a family's text encoders together. Text that has a mask is stored without its padding."""

from collections.abc import Sequence

from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.types import Inputs, ModuleDict, Tensors


class Text(EncoderSpec):
    module, title, fields = "text_encoder", "text encoder", ("caption",)

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        return self.family.tokenize(captions)

    def encode(self, module: ModuleDict, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        return self.family.encode_captions(module, captions, inputs)

    def values(self, side: int) -> int:
        return self.family.text_values

    def pack(self, row: Tensors) -> bytes:
        return super().pack(row | {"text": row["text"][row["mask"]]} if "mask" in row else row)

    def unpack(self, data: bytes) -> Tensors:
        row = super().unpack(data)
        if "mask" in row:
            valid, mask = row["text"], row["mask"]
            row["text"] = valid.new_zeros(len(mask), *valid.shape[1:]).index_put_((mask,), valid)
        return row
