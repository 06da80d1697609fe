"""Trained weights, as a checkpoint holds them, to what other programs load."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from orchestrator.errors import JobError
from orchestrator.job import Model
from orchestrator.models import trainable
from orchestrator.models.family import Family
from orchestrator.models.io import adapters
from orchestrator.models.io.adapters import Adapter, Adapters
from orchestrator.models.io.parts import LORA_FILE

Format = Literal["diffusers", "kohya", "merged"]
KOHYA_FILE = "lora.safetensors"
_PLAIN_WEIGHTS = re.compile(r"[^.]+\.(safetensors|bin)")  # and not a variant, as model.fp16.safetensors is
_DOWN = re.compile(r"(\w+)\.(.+)\.lora_A\.default\.weight")


def write(family: Family, model: Model, weights: Mapping[str, Tensor], kind: Format, side: int, folder: Path) -> None:
    """`folder` is empty. The base is loaded anew, since training may hold it rounded, quantised or sharded."""
    modules: dict[str, Any]
    if model.method == "lora":
        trained = _adapters(weights, model.lora.alpha or model.lora.rank)
        if kind == "kohya":
            adapters.write_kohya(family, trained, folder / KOHYA_FILE)
            return
        if kind == "diffusers":
            adapters.write_diffusers(trained, folder / LORA_FILE)
            if hasattr(family.pipeline_class(), "load_lora_weights"):
                return
        modules = {part: family.load(part, torch.float32) for part in trained}
        for part, module in modules.items():
            adapters.merge(module, trained[part])
    else:
        whole = trainable.load(family, model.model_copy(update={"quantize": "none"}), torch.float32, seed=0)
        assign(trainable.trainable_parameters(whole), weights)
        modules = dict(whole.items())
    if "controlnet" in modules:
        modules["controlnet"].save_pretrained(folder)
    elif family.captioned:
        _write_pipeline(family, modules, folder)
    else:
        modules[family.denoiser_folder].register_to_config(sample_size=side)
        family.pipeline(modules).save_pretrained(folder)


def assign(parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    if {name: one.shape for name, one in weights.items()} != {name: one.shape for name, one in parameters.items()}:
        raise JobError("The model is not the one that this run was trained from. Restore it, or use --fresh.")
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])


def _adapters(weights: Mapping[str, Tensor], alpha: float) -> dict[str, Adapters]:
    found: dict[str, Adapters] = defaultdict(dict)
    for name, down in weights.items():
        if match := _DOWN.fullmatch(name):
            found[match[1]][match[2]] = Adapter(down, weights[name.replace(".lora_A.", ".lora_B.")], alpha)
    return found


def _write_pipeline(family: Family, modules: Mapping[str, Any], folder: Path) -> None:
    parts, index = family.parts, dict(family.parts.index)
    merged = {part for file in parts.merged for part in adapters.parts_in(family, file)}
    changed = {*modules, *parts.replaced, *merged}
    base = parts.files.folder(without=changed)
    for part in filter(str.isidentifier, filter(parts.has, parts.index)):
        plain = [file.name for file in (base / part).glob("*") if _PLAIN_WEIGHTS.fullmatch(file.name)]
        if part in changed or (part in ("vae", *family.text_parts) and not plain):
            (modules[part] if part in modules else family.load(part, torch.float32)).save_pretrained(folder / part)
        elif part.startswith("tokenizer"):
            family.tokenizer(part.replace("tokenizer", "text_encoder")).save_pretrained(folder / part)
        elif part == "scheduler":
            (folder / part).mkdir()
            (folder / part / "scheduler_config.json").write_text(json.dumps(family.scheduler_config, indent=2))
        elif plain or (base / part / "preprocessor_config.json").exists():
            pickles = ["*.bin", "*.bin.index.json"] * any(name.endswith(".safetensors") for name in plain)
            unwanted = shutil.ignore_patterns(".*", "*.fp16[.-]*", "*.bf16[.-]*", *pickles)
            shutil.copytree(base / part, folder / part, ignore=unwanted)
        else:  # an optional part, such as a safety checker, that this node never got
            index[part] = [None, None]
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
