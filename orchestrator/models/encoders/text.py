"""All of a family's text encoders together. Text that has a mask is stored without its padding."""

from collections.abc import Sequence

from orchestrator import registry
from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.family import Family
from orchestrator.models.types import Inputs, ModuleDict, Tensors


class Text(EncoderSpec):
    module, title = "text_encoder", "text encoder"

    def __init__(self, kind: str, family: Family) -> None:
        super().__init__(kind, family)
        self.fields = ("caption", *(registry.REFERENCES if family.text_sees_references and family.references else ()))

    @property
    def key_fields(self) -> tuple[str, ...]:
        return self.fields

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        return self.family.tokenize(captions)

    def encode(self, module: ModuleDict, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        return self.family.encode_captions(module, captions, inputs)

    def values(self, side: int) -> int:
        return self.family.text_values_with(self.family.reference_sizes(side))

    def pack(self, row: Tensors) -> bytes:
        return super().pack(row | {"text": row["text"][row["mask"]]} if "mask" in row else row)

    def unpack(self, data: bytes) -> Tensors:
        row = super().unpack(data)
        if "mask" in row:
            valid, mask = row["text"], row["mask"]
            row["text"] = valid.new_zeros(len(mask), *valid.shape[1:]).index_put_((mask,), valid)
        return row
