"""Exported weights in a precision that the user chose."""

import json
import re
import shutil
import zipfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.models.io import layout, tensor_files
from orchestrator.models.io.tensor_files import LazyTensors
from orchestrator.models.types import Json

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MAGNITUDES = (".dora_scale", ".lora_magnitude_vector.weight")
_PICKLED_WEIGHTS = re.compile(r"(diffusion_)?pytorch_model.*\.bin")


def cast(tensors: LazyTensors, precision: torch.dtype, cls: type | None, owner: str) -> LazyTensors:
    """As `cls.from_pretrained` would hold them in that precision. `owner` names them in an error."""
    spared = _kept_in_fp32(cls, precision)

    def dtype_of(name: str, one: Tensor) -> torch.dtype:
        if not one.is_floating_point():
            return one.dtype
        # An adapter's alpha and DoRA's magnitudes, whose rounding would rescale a whole layer or row.
        is_scale = name.endswith(_MAGNITUDES) or (name.endswith(".alpha") and not one.ndim)
        return torch.float32 if is_scale or any(f".{part}." in f".{name}." for part in spared) else precision

    outlines = {name: one.to(dtype_of(name, one)) for name, one in tensors.outlines.items()}

    def fetch(name: str) -> Tensor:
        result = (given := tensors[name]).to(outlines[name].dtype)
        if result is not given and result.numel() and not all(end.isfinite() for end in result.aminmax()):
            _refuse_overflow(given, result, f"{name} of {owner}")
        return result

    return LazyTensors(outlines, fetch)


def _refuse_overflow(given: Tensor, result: Tensor, title: str) -> None:
    if len(lost := given.float()[result.isinf() & given.float().isfinite()]):
        kind = next(name for name, dtype in DTYPES.items() if dtype == result.dtype)
        cause = f"{title} reaches {lost.abs().max():.6g}, and {kind} ends at {torch.finfo(result.dtype).max:.6g}"
        raise JobError(f"{cause}. Export with --dtype {'bf16' if kind == 'fp16' else 'fp32'}.")


def is_of_transformers(cls: type | None) -> bool:
    return hasattr(cls, "config_class")


def _kept_in_fp32(cls: type | None, precision: torch.dtype) -> list[str]:
    always, in_fp16 = (getattr(cls, f"_keep_in_fp32_modules{end}", None) or () for end in ("_strict", ""))
    of_transformers = is_of_transformers(cls)  # which holds these in bf16 if asked to, as diffusers does not
    return [*always, *(in_fp16 if precision == torch.float16 or not of_transformers else ())]


def copy(source: str, target: str, precision: torch.dtype) -> None:
    """One file of a part, for `shutil.copytree`. `convert` then does the rest."""
    config = _config_in(Path(source).parent)
    if "quantization_config" in config or not _rewrite(Path(source), Path(target), precision, _class_of(config)):
        shutil.copy2(source, target)


def convert(export: Path, precision: torch.dtype) -> None:
    """In place, whatever is not in that precision yet, with its configs and indexes."""
    for folder in sorted({file.parent for file in export.rglob("*") if file.is_file()}):
        if "quantization_config" in (config := _config_in(folder)):
            log.warning(f"The base's {folder.name} is quantised, so it is exported as it is, whatever --dtype says.")
            continue
        cls, sizes = _class_of(config), dict[str, int]()
        for file in sorted(folder.iterdir()):
            if _PICKLED_WEIGHTS.fullmatch(file.name):
                sizes[file.name] = _rewrite_pickle(file, precision, cls)
            elif file.suffix == ".safetensors":
                if _rewrite(file, new := file.with_suffix(".partial"), precision, cls):
                    new.replace(file)
                with tensor_files.opened(file) as (tensors, _):
                    sizes[file.name] = sum(one.nbytes for one in tensors.outlines.values())
        if layout.is_of_transformers(config):
            _replace_json(folder / "config.json", _loading_in_fp32(config | {"dtype": "float32"}))
        for file in folder.glob("*.index*.json"):
            index = json.loads(file.read_text())
            total = sum(sizes.get(name, 0) for name in set(index["weight_map"].values()))
            _replace_json(file, index | {"metadata": index.get("metadata", {}) | {"total_size": total}})


def _rewrite(source: Path, target: Path, precision: torch.dtype, cls: type | None) -> bool:
    """Returns whether there was anything to change. Otherwise nothing is written."""
    if source.suffix != ".safetensors":
        return False
    try:
        with tensor_files.opened(source) as (tensors, notes):
            wanted = cast(tensors, precision, cls, f"the {source.parent.name}" if cls else source.name)
            if differs := any(one.dtype != tensors.outlines[name].dtype for name, one in wanted.outlines.items()):
                tensor_files.write(wanted, target, notes)
            return differs
    except ValueError as error:
        raise JobError(f"Cannot convert {source}: {error}. Restore it, or download it again.") from None


def _rewrite_pickle(file: Path, precision: torch.dtype, cls: type | None) -> int:
    """Returns the bytes of its tensors."""
    given = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    tensors = dict(cast(LazyTensors.of(given), precision, cls, f"the {file.parent.name}"))
    torch.save(tensors, new := file.with_suffix(".partial"))
    new.replace(file)
    return sum(one.nbytes for one in tensors.values())


def _config_in(folder: Path) -> Json:
    return json.loads(file.read_text()) if (file := folder / "config.json").exists() else {}


def _class_of(config: Json) -> type | None:
    if "_class_name" in config:
        return getattr(import_module("diffusers"), config["_class_name"], None)
    return getattr(import_module("transformers"), names[0], None) if (names := config.get("architectures")) else None


def _loading_in_fp32(config: Mapping[str, object]) -> Json:
    """Unless it is given a dtype, diffusers loads in fp32 and transformers in that of the config or the weights.

    A pipeline with both fails at its first call.
    """
    inner = {key: _loading_in_fp32(one) for key, one in config.items() if isinstance(one, dict)}
    return {**config, **inner, **{key: "float32" for key in ("dtype", "torch_dtype") if config.get(key)}}


def _replace_json(file: Path, content: Json) -> None:
    file.unlink()  # a copy of a read-only file is read-only
    file.write_text(json.dumps(content, indent=2) + "\n")
