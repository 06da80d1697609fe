"""Trained weights, as a checkpoint holds them, to what other programs load.

A module "to save" has a `save_pretrained` that fetches one tensor at a time, and is good for nothing else. Its
`precision` is fp32 unless one is given.
"""

import json
import re
import shutil
import stat
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.job import Model
from orchestrator.lazy import torch
from orchestrator.models.family import Family
from orchestrator.models.io import adapters, lora_header, pipeline_index
from orchestrator.models.method import KOHYA_FILE as KOHYA_FILE
from orchestrator.models.types import Inputs, ModelMixin, dtype

DTYPES = ("fp32", "bf16", "fp16")
_PLAIN_WEIGHTS = re.compile(r"[^.]+\.(safetensors|bin)")  # and not a variant, as model.fp16.safetensors is
Shapes = Mapping[str, tuple[int, ...]]


def modules_with(family: Family, model: Model, weights: Inputs, seed: int = 0) -> dict[str, ModelMixin]:
    """The base is loaded anew, since training may hold it rounded, quantised or sharded."""
    from orchestrator.models import trainable  # which imports torch

    whole = trainable.load(family, model.model_copy(update={"quantize": "none"}), torch.float32, seed)
    assign(trainable.trainable_parameters(whole), weights)
    return dict(whole.items())


def modules_to_save(
    family: Family, model: Model, weights: Inputs, precision: dtype | None = None, seed: int = 0
) -> dict[str, ModelMixin]:
    """Of a full fine-tune. What never trains, such as Fourier features, comes from the base, or else from `seed`."""
    from orchestrator.models import unread
    from orchestrator.models.io.tensor_files import LazyTensors

    modules, lazy = {}, LazyTensors.of(weights)
    for part in family.denoisers:
        module = unread.blank(family, part)
        if module is None or (rest := _untrained(family, model, part, module)) is None:
            whole = modules_with(family, model, weights, seed)
            return {part: whole[part] for part in family.denoisers}
        others = set(family.denoisers) - {part}
        own = {name: one for name, one in lazy.outlines.items() if name.partition(".")[0] not in others}
        modules[part] = trained_to_save(module, part, LazyTensors(own, lazy.__getitem__), precision, rest)
    return modules


def _untrained(family: Family, model: Model, part: str, blank: ModelMixin) -> Inputs | None:
    """The denoiser's buffers and frozen parameters. None where only the whole model has them."""
    from orchestrator.models import unread

    own = {name: one for name, one in blank.state_dict(keep_vars=True).items() if not one.requires_grad}
    if model.from_scratch or not own:  # buffers follow from the config
        return None if any(one.is_meta for one in own.values()) else own
    return base.tensors if (base := unread.of(family, part, {})) else None


def trained_to_save(
    module: ModelMixin, part: str, weights: Inputs, precision: dtype | None, rest: Inputs
) -> ModelMixin:
    """`module` needs no values: `weights` has those that train, under the name of its `part`, and `rest` the others."""
    from orchestrator.models.io.tensor_files import LazyTensors

    weights, state = LazyTensors.of(weights), module.state_dict(keep_vars=True)
    trained = {f"{part}.{name}": one for name, one in state.items() if one.requires_grad}
    require_shapes(_shapes(trained), _shapes(weights.outlines))
    outlines = {name: torch.empty(one.shape, dtype=one.dtype, device="meta") for name, one in state.items()}
    tensors = LazyTensors(
        outlines,
        lambda name: (weights[f"{part}.{name}"] if state[name].requires_grad else rest[name]).to(state[name].dtype),
    )
    return _to_save(module, tensors, precision)


def base_to_save(family: Family, part: str, trained: adapters.Adapters, precision: dtype | None) -> ModelMixin:
    """A part of the base, with these adapters merged in."""
    from orchestrator.models import unread

    if base := unread.of(family, part, trained):
        return _to_save(base.module, base.tensors, precision)
    adapters.merge(module := family.load(part, torch.float32), trained)
    return module


def _to_save(module: ModelMixin, tensors: Inputs, precision: dtype | None) -> ModelMixin:
    from orchestrator.models.io import saving, tensor_files

    save = partial(saving.save, module, tensor_files.LazyTensors.of(tensors), precision or torch.float32)
    module.save_pretrained = lambda folder: save(Path(folder))  # a pipeline calls it too
    return module


def _shapes(tensors: Inputs) -> Shapes:
    return {name: one.shape for name, one in tensors.items()}


def require_shapes(wanted: Shapes, found: Shapes) -> None:
    if wanted != found:
        raise JobError("The model is not the one that this run was trained from. Restore it, or correct its path.")


def assign(parameters: Inputs, weights: Inputs) -> None:
    require_shapes(_shapes(parameters), _shapes(getattr(weights, "outlines", weights)))
    for name, parameter in parameters.items():
        parameter.data.copy_(weights[name])


def write_pipeline(
    family: Family, modules: Mapping[str, ModelMixin], side: int, folder: Path, precision: dtype | None = None
) -> None:
    """The base, with `modules` in place of its own. Without a `precision`, parts that are unchanged are copied."""
    from orchestrator.models.io import precisions

    if not family.captioned:
        modules[family.denoiser_folder].register_to_config(sample_size=side)
        family.pipeline(modules).save_pretrained(folder)
        return
    parts, index = family.parts, dict(family.parts.index)
    merged = {part for file in parts.merged for part in lora_header.parts_in(family, file)}
    changed = {*modules, *parts.replaced, *merged}
    base = parts.files.folder(without=changed)
    needed = ("vae", *family.text_parts, *family.vision_parts, *(one.part for one in family.experts))
    for part in filter(str.isidentifier, filter(parts.has, parts.index)):
        plain = [file.name for file in (base / part).glob("*") if _PLAIN_WEIGHTS.fullmatch(file.name)]
        if part in changed or (part in needed and not plain):
            (modules[part] if part in modules else base_to_save(family, part, {}, precision)).save_pretrained(
                folder / part
            )
        elif parts.is_processor(part):
            parts.copy_processor(part, folder / part)
        elif part.startswith("tokenizer"):
            family.tokenizer(part.replace("tokenizer", "text_encoder")).save_pretrained(folder / part)
        elif part == "scheduler":
            (folder / part).mkdir(parents=True)
            (folder / part / "scheduler_config.json").write_text(json.dumps(family.scheduler_config, indent=2))
        elif plain or any((base / part / f"{kind}_config.json").exists() for kind in ("preprocessor", "tokenizer")):
            pickles = ["*.bin", "*.bin.index.json"] if any(name.endswith(".safetensors") for name in plain) else []
            unwanted = shutil.ignore_patterns(".*", "*.fp16[.-]*", "*.bf16[.-]*", *pickles)
            copy = partial(precisions.copy, precision=precision) if precision else shutil.copy2
            shutil.copytree(base / part, folder / part, ignore=unwanted, copy_function=copy)
            for copied in (folder / part, *filter(Path.is_dir, (folder / part).rglob("*"))):
                copied.chmod(copied.stat().st_mode | stat.S_IWUSR)  # the base's folders may be read-only
        else:  # an optional part, such as a safety checker, that this node never got
            index[part] = [None, None]
    pipeline_index.write(index, parts.files, folder)
