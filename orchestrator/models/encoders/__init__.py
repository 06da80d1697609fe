"""Frozen encoders, whose outputs are cached. An encoder is one file here, and a line in `registry.ENCODERS`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from orchestrator import registry
from orchestrator.models.family import Family
from orchestrator.models.io import checksums, layout
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Inputs, ModelMixin, Module, Tensors, dtype


class EncoderSpec(ABC):
    """It needs no torch until it encodes, so that the decoding actors can look its outputs up."""

    module: str
    """The name of its weights. For one that is not in `Family.encoders`, override the three methods that follow."""
    title: str
    fields: tuple[str, ...]
    """Those that it reads."""

    def __init__(self, kind: str, family: Family) -> None:
        self.kind, self.family = kind, family

    def is_used(self) -> bool:
        return self.module in self.family.encoders

    def load(self, precision: dtype) -> Module:
        return self.family.load_encoder(self.module, precision)

    def identity(self) -> str:
        """It must change whenever the outputs would."""
        return self.family.encoder_identity(self.module)

    def lone_files_content(self) -> str:
        """The checksums of the local checkpoints and LoRAs that its weights come from, if any do."""
        parts = self.family.parts
        own = {"vae": ("vae",), "text_encoder": self.family.text_parts}.get(self.module, ())
        files = [source for part in own if isinstance(source := parts.replaced.get(part), SingleFile)]
        files += parts.merged if self.module == "text_encoder" else ()
        places = dict.fromkeys(one for file in files for one in (file.location, layout.peft_config(file.location)))
        return " ".join(checksums.of(place).content for place in places if place and place.is_local)

    @property
    def reads_images(self) -> bool:
        return self.fields != ("caption",)

    @property
    def reads_captions(self) -> bool:
        return "caption" in self.fields

    @property
    def key_fields(self) -> tuple[str, ...]:
        """Those that give the cache key. A sample that has none of them gets no entry."""
        return self.fields[:1]

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        """What `encode` reads beside the fields, named `tokens.*`. It is made off the step's path."""
        return {}

    @abstractmethod
    def encode(self, module: ModelMixin, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        """The outputs by name, with a row for each sample."""

    @abstractmethod
    def values(self, side: int) -> int:
        """The numbers in one sample's outputs at this resolution, at most."""

    def compiled_part(self, module: Module) -> Module | None:
        return None

    def pack(self, row: Tensors) -> bytes:
        import safetensors.torch

        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in row.items()})

    def unpack(self, data: bytes) -> Tensors:
        import safetensors.torch

        return safetensors.torch.load(data)


def specs_of(family: Family | None) -> dict[str, EncoderSpec]:
    """The family's encoders, by their kind of cache entry."""
    specs = [registry.load(name)(kind, family) for kind, name in registry.ENCODERS.items() if family]
    return {spec.kind: spec for spec in specs if spec.is_used()}
