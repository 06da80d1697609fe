"""The file that lists a pipeline's parts: model_index.json, or a modular pipeline's modular_model_index.json."""

import json
from pathlib import Path
from typing import Protocol

from orchestrator.models.types import Json

PLAIN, MODULAR = "model_index.json", "modular_model_index.json"


class Configs(Protocol):
    def config(self, name: str) -> Json | None: ...

    def optional_config(self, name: str) -> Json | None: ...


def is_part(entry: object) -> bool:
    """A library and a class. Other lists are settings, or stand for a part that is left out."""
    return isinstance(entry, list) and bool(entry) and all(isinstance(one, str) and one for one in entry)


def is_setting(entry: object) -> bool:
    """A flag, a number or a list of numbers."""
    return all(isinstance(one, int | float) for one in (entry if isinstance(entry, list) else [entry]))


def of(files: Configs) -> Json | None:
    """In the form of model_index.json, whichever of the two the model has."""
    index = files.config(PLAIN) or files.optional_config(MODULAR)
    return index and {name: _plain(name, entry) for name, entry in index.items()}


def source(entry: object) -> Json:
    """What a modular index says of where a part lies."""
    return entry[2] if isinstance(entry, list) and len(entry) == 3 and isinstance(entry[2], dict) else {}


def _plain(name: str, entry: object) -> object:
    if not (isinstance(entry, list) and (place := source(entry))):
        return entry
    if place.get("subfolder") != name:  # another repository's, or never given
        return [None, None]
    return entry[:2] if is_part(entry[:2]) else place.get("type_hint")  # it was not loaded when the index was saved


def write(index: Json, base: Configs, folder: Path) -> None:
    """Of an export. A modular pipeline gets both files, since diffusers reads only the one and `Run` the other."""
    if str(index.get("_class_name")).endswith("ModularPipeline"):
        # diffusers prefers the parts of a local folder. For an upload, the base's name would load the base's weights.
        place = {"pretrained_model_name_or_path": ".", "revision": None, "variant": None}
        own = {
            name: [*entry, place | {"subfolder": name, "type_hint": entry}]
            for name, entry in index.items()
            if is_part(entry)
        }
        (folder / MODULAR).write_text(json.dumps((base.optional_config(MODULAR) or index) | own, indent=2))
    (folder / PLAIN).write_text(json.dumps(index, indent=2))
