"""An adapter of a model with experts is a file for each. Their keys are alike, so a note or the name tells whose."""

import re
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

from orchestrator.models.io.single_file import SingleFile

NOTE = "expert"
NAMES = {name: f"{name}_lora.safetensors" for name in ("high_noise", "low_noise")}
"""In an export, by `model.expert`'s names."""
EVERY_NAME = ("pytorch_lora_weights.safetensors", *NAMES.values())
"""Of any adapter's export."""
_IN_A_NAME = re.compile("((?<![A-Za-z])(?i:high|low)|High|Low)[-_ ]?(?i:noise)")


def expert_of(file: SingleFile) -> str | None:
    if (noted := (file.header().get("__metadata__") or {}).get(NOTE)) in NAMES:
        return str(noted)
    found = {f"{word.lower()}_noise" for word in _IN_A_NAME.findall(file.location.name)}
    return found.pop() if len(found) == 1 else None


def unnamed(file: SingleFile, key: str) -> str:
    """The refusal of a file that does not say, without its full stop."""
    return f"{key}: nothing shows which expert {file.location} is for. Put high_noise or low_noise into its name"


def for_one_denoiser(files: Collection[SingleFile], key: str) -> Iterator[str]:
    """The refusal of an export's two files. Either fits Wan 2.1 14B, so the two would be added up or overwritten."""
    if {file.location.name for file in files} >= set(NAMES.values()):
        yield f"{key} has the adapters of two experts, and this model has one denoiser. Give only one of the files."


def part_for(family: Any, file: SingleFile) -> str:
    """The denoiser that a file adapts. One that does not say is for the first that trains."""
    named = expert_of(file) if (experts := getattr(family, "experts", ())) else None
    return str(next((one.part for one in experts if one.name == named), family.denoiser_folder))


def as_in_files(part: str) -> str:
    """diffusers reads the second expert's adapter under the keys of the first."""
    return "transformer" if part == "transformer_2" else part


def in_pipeline(parts: Collection[str]) -> list[SimpleNamespace]:
    """For `part_for`, where there is no family."""
    pairs = zip(NAMES, ("transformer", "transformer_2"), strict=True)
    return [SimpleNamespace(name=name, part=part) for name, part in pairs if "transformer_2" in parts]
