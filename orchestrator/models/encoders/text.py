"""All of a family's text encoders together. Text that has a mask is stored without its padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator.models.encoders import EncoderSpec

if TYPE_CHECKING:
    from torch import Tensor, nn


class Text(EncoderSpec):
    module, title, fields = "text_encoder", "text encoder", ("caption",)

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        return self.family.tokenize(captions)

    def encode(self, module: nn.Module, inputs: Mapping[str, Tensor], captions: Sequence[str]) -> dict[str, Tensor]:
        return self.family.encode_captions(module, captions, inputs)

    def values(self, side: int) -> int:
        return self.family.text_values

    def pack(self, row: dict[str, Tensor]) -> bytes:
        return super().pack(row | {"text": row["text"][row["mask"]]} if "mask" in row else row)

    def unpack(self, data: bytes) -> dict[str, Tensor]:
        row = super().unpack(data)
        if "mask" in row:
            valid, mask = row["text"], row["mask"]
            row["text"] = valid.new_zeros(len(mask), *valid.shape[1:]).index_put_((mask,), valid)
        return row
