"""Frozen encoders, whose outputs are cached. An encoder is one file here, and a line in `registry.ENCODERS`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from orchestrator import registry
from orchestrator.models.family import Family

if TYPE_CHECKING:
    from torch import Tensor, nn


class EncoderSpec(ABC):
    """It needs no torch until it encodes, so that the decoding actors can look its outputs up."""

    module: str
    """Its name in `Family.encoders`, by which the family loads and identifies it."""
    title: str
    fields: tuple[str, ...]
    """Those that it reads. The first gives the cache key."""

    def __init__(self, kind: str, family: Family) -> None:
        self.kind, self.family = kind, family

    @property
    def reads_images(self) -> bool:
        return "caption" not in self.fields

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """What `encode` reads beside the fields, named `tokens.*`. It is made off the step's path."""
        return {}

    @abstractmethod
    def encode(self, module: nn.Module, inputs: Mapping[str, Tensor], captions: Sequence[str]) -> dict[str, Tensor]:
        """The outputs by name, with a row for each sample."""

    @abstractmethod
    def values(self, side: int) -> int:
        """The numbers in one sample's outputs at this resolution, at most."""

    def compiled_part(self, module: nn.Module) -> nn.Module | None:
        return None

    def pack(self, row: dict[str, Tensor]) -> bytes:
        import safetensors.torch

        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in row.items()})

    def unpack(self, data: bytes) -> dict[str, Tensor]:
        import safetensors.torch

        return safetensors.torch.load(data)


def specs_of(family: Family | None) -> dict[str, EncoderSpec]:
    """The family's encoders, by their kind of cache entry."""
    classes = {kind: registry.load(name) for kind, name in registry.ENCODERS.items()}
    return {kind: cls(kind, family) for kind, cls in classes.items() if family and cls.module in family.encoders}
