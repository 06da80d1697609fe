"""Trained weights, as a checkpoint holds them, to what other programs load."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.job import Model
from orchestrator.lazy import torch
from orchestrator.models.family import Family
from orchestrator.models.io import lora_header
from orchestrator.models.types import Inputs, ModelMixin

KOHYA_FILE = "lora.safetensors"
_PLAIN_WEIGHTS = re.compile(r"[^.]+\.(safetensors|bin)")  # and not a variant, as model.fp16.safetensors is
Shapes = Mapping[str, tuple[int, ...]]


def modules_with(family: Family, model: Model, weights: Inputs) -> dict[str, ModelMixin]:
    """The base is loaded anew, since training may hold it rounded, quantised or sharded."""
    from orchestrator.models import trainable  # which imports torch

    whole = trainable.load(family, model.model_copy(update={"quantize": "none"}), torch.float32, seed=0)
    assign(trainable.trainable_parameters(whole), weights)
    return dict(whole.items())


def modules_to_save(family: Family, model: Model, weights: Inputs) -> dict[str, ModelMixin]:
    """Of a full fine-tune. With weights that come one at a time, the denoiser can only be saved, and is never whole."""
    from orchestrator.models.io.tensor_files import LazyTensors
    from orchestrator.models.outline import Outline

    if not isinstance(weights, LazyTensors) or model.from_scratch or not (outline := Outline.of(family, torch.float32)):
        return modules_with(family, model, weights)
    module, prefix = outline.module, f"{family.denoiser_folder}."
    if not all(one.requires_grad for one in module.parameters()):  # such as Fourier features, which `weights` lack
        return modules_with(family, model, weights)
    require_shapes(_shapes({prefix + name: one for name, one in module.named_parameters()}), _shapes(weights.outlines))
    module.save_pretrained = lambda folder: outline.save(weights, prefix, Path(folder))  # a pipeline calls it too
    return {family.denoiser_folder: module}


def _shapes(tensors: Inputs) -> Shapes:
    return {name: one.shape for name, one in tensors.items()}


def require_shapes(wanted: Shapes, found: Shapes) -> None:
    if wanted != found:
        raise JobError("The model is not the one that this run was trained from. Restore it, or correct its path.")


def assign(parameters: Inputs, weights: Inputs) -> None:
    require_shapes(_shapes(parameters), _shapes(getattr(weights, "outlines", weights)))
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])


def write_pipeline(family: Family, modules: Mapping[str, ModelMixin], side: int, folder: Path) -> None:
    """The base, with `modules` in place of its own."""
    if not family.captioned:
        modules[family.denoiser_folder].register_to_config(sample_size=side)
        family.pipeline(modules).save_pretrained(folder)
        return
    parts, index = family.parts, dict(family.parts.index)
    merged = {part for file in parts.merged for part in lora_header.parts_in(family, file)}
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
            pickles = ["*.bin", "*.bin.index.json"] if any(name.endswith(".safetensors") for name in plain) else []
            unwanted = shutil.ignore_patterns(".*", "*.fp16[.-]*", "*.bf16[.-]*", *pickles)
            shutil.copytree(base / part, folder / part, ignore=unwanted)
        else:  # an optional part, such as a safety checker, that this node never got
            index[part] = [None, None]
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
