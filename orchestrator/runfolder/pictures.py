"""A validation's sample pictures, one file each, in `samples/step-N/` with the settings that drew them."""

import re
from dataclasses import dataclass

from orchestrator.runfolder import stored
from orchestrator.runfolder.folder import RunFolder
from orchestrator.storage import Location

INDEX = "pictures.json"


@dataclass(frozen=True)
class Picture:
    file: str
    """Its name in the step's folder."""
    prompt: str
    negative_prompt: str | None
    seed: int
    width: int
    height: int
    lora_strength: float
    inference_steps: int
    guidance_scale: float


@dataclass(frozen=True)
class _Index:
    pictures: list[Picture]


def location(folder: RunFolder, step: int) -> Location:
    return folder.samples / f"step-{step:08d}"


def steps(folder: RunFolder) -> list[int]:
    """Those whose index, which is written last, exists. An earlier release kept only `folder.grid_steps()`."""
    found = (re.fullmatch(rf"step-(\d{{8,}})/{re.escape(INDEX)}", entry.path) for entry in folder.samples.walk())
    return sorted(int(match[1]) for match in found if match)


def read(folder: RunFolder, step: int) -> list[Picture]:
    """In the grid's order. Raises `Damaged`."""
    index = stored.read_json(location(folder, step) / INDEX, _Index)
    return stored.shaped(index, _Index).pictures if index else []
