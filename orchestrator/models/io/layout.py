"""The names that diffusers and transformers give to a component's files."""

import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.models.types import Json
from orchestrator.storage import Location

VARIANTS = (None, "fp16", "bf16")
# In the order in which `from_pretrained` looks for them. A variant's name goes in the braces.
_OF_DIFFUSERS = (
    "diffusion_pytorch_model.safetensors.index{}.json",
    "diffusion_pytorch_model.safetensors{}.index.json",
    "diffusion_pytorch_model{}.safetensors",
    "diffusion_pytorch_model{}.bin",
)
_OF_TRANSFORMERS = (
    "model{}.safetensors",
    "model.safetensors.index{}.json",
    "pytorch_model{}.bin",
    "pytorch_model.bin.index{}.json",
)
_OF_EVERY_TOKENIZER = (
    "tokenizer_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_OF_OTHERS = (
    *("config.json", "scheduler_config.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "chat_template.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "tokenizer.model"),
)


class Weights(NamedTuple):
    variant: str | None
    name: str
    """Of the file, or of the index of its shards, within the model."""


def within(subfolder: str, name: str) -> str:
    return f"{subfolder}/{name}" if subfolder else name


def is_of_transformers(config: Json) -> bool:
    return "_class_name" not in config and ("model_type" in config or "architectures" in config)


def candidates(subfolder: str, config: Json, variants: Sequence[str | None]) -> list[Weights]:
    """Where the weights of a component with this config may be, best first."""
    found = (
        Weights(variant, within(subfolder, pattern.format(f".{variant}" if variant else "")))
        for variant in variants
        for pattern in (_OF_TRANSFORMERS if is_of_transformers(config) else _OF_DIFFUSERS)
    )
    return list(dict.fromkeys(found))


def shards_in(index: Json) -> list[str]:
    """None, for an index that is damaged or that points outside its folder."""
    names = list(index["weight_map"].values()) if isinstance(index.get("weight_map"), dict) else []
    return sorted(set(names)) if all(isinstance(name, str) and "/" not in name for name in names) else []


def peft_config(file: Location) -> Location | None:
    """Where peft keeps the alpha of a LoRA that it saved."""
    config = file.parent / "adapter_config.json"
    return config if file.name == "adapter_model.safetensors" and config.exists() else None


def is_small(path: str) -> bool:
    """Whether it is a config or a vocabulary, as opposed to weights, their index or a model card."""
    name = posixpath.basename(path)
    return name.endswith((".json", ".txt", ".model", ".jinja")) and not name.startswith(".") and ".index." not in name


def small_names(cls: type) -> list[str]:
    """The files that a class without weights may read, such as a tokenizer's."""
    own = getattr(cls, "vocab_files_names", None)
    return list(dict.fromkeys([*_OF_EVERY_TOKENIZER, *(own.values() if own else _OF_OTHERS)]))
