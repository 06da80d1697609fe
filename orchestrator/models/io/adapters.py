"""Adapters as plain matrices: read from a file in any usual layout, merged into weights, or written for diffusers."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from orchestrator.lazy import torch
from orchestrator.models.io import expert_files, original_names
from orchestrator.models.io.factors import MAGNITUDES, Adapter, Adapters, AnyAdapter, adapter_of, merged, type_of
from orchestrator.models.io.lora_header import METADATA, LoraHeader, PipelineLayout, parts_in, stray, unfit
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Json, Module, Pipeline, Tensor, Tensors

_LOKR_ROWS = ("lokr_w1", MAGNITUDES)


def layers_of(module: Module) -> dict[str, Module]:
    """Those that LoRA can adapt, which a depthwise convolution is not."""
    kinds, layers = torch.nn.Linear | torch.nn.Conv2d, module.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, kinds) and getattr(layer, "groups", 1) == 1}


def read(family: PipelineLayout, file: SingleFile, part: str, module: Module) -> Adapters:
    """A file's adapters for one part. Whatever in it does not fit that part is an error, and never dropped."""
    from safetensors import safe_open

    path, header, layers = file.on_disk(), LoraHeader.read(family, file), layers_of(module)
    own = {normalize(name): (name,) for name in layers}
    originals = {normalize(name): one for name, one in original_names.to_read(type(module).__name__, layers).items()}
    adapters: Adapters = {}
    with safe_open(path, "pt") as tensors:
        for layer, entry in header.entries.get(part, {}).items():
            if not (names := own.get(normalize(layer)) or originals.get(normalize(layer))):
                raise stray(family, file.location, f"the {part} has no layer for {entry.key}")
            matrices = {name: tensors.get_tensor(key).float() for name, key in entry.keys.items()}
            if "lokr_w1_a" in matrices:  # it is small, and trains whole
                matrices["lokr_w1"] = matrices.pop("lokr_w1_a").flatten(1) @ matrices.pop("lokr_w1_b").flatten(1)
            stored = float(tensors.get_tensor(entry.alpha)) if entry.alpha else None
            adapter = adapter_of(matrices, *header.sizes(part, layer, stored))
            weights = [layers[name].get_parameter("weight") for name in names]
            rows = [len(weight) for weight in weights]
            if (found := shape_for(matrices)) != (wanted := (sum(rows), weights[0][0].numel())):
                raise unfit(family, file.location, f"{entry.key} is for a weight of {found}, and this has {wanted}")
            if MAGNITUDES in matrices and matrices[MAGNITUDES].numel() != sum(rows):
                raise unfit(family, file.location, f"{entry.keys[MAGNITUDES]} is not for a weight of {sum(rows)} rows")
            if not all(one.isfinite().all() for one in (*matrices.values(), torch.tensor(adapter.alpha))):
                raise unfit(family, file.location, f"the adapter of {entry.key} holds NaN or infinity")
            if normalize(layer) not in own and _has_scale_first(module, names[0]):
                adapter = with_halves_swapped(adapter)
            for name, one in _split(adapter, names, rows):
                if (first := adapters.setdefault(name, one)) is not one and not _is_copy(one, first):
                    raise stray(family, file.location, f"{entry.key} is a second adapter for {name}")
    return adapters


def merge(module: Module, adapters: Adapters) -> None:
    for name, adapter in adapters.items():
        weight = module.get_parameter(f"{name}.weight")
        weight.data = merged(weight.data, adapter)


def merge_file(pipeline: Pipeline, path: str) -> None:
    """As `model.merge` does, into a pipeline that diffusers loaded. Model cards call it."""
    parts = {name: one for name, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}
    text = tuple(sorted(name for name in parts if name.startswith("text_encoder")))
    layout = SimpleNamespace(
        title=type(pipeline).__name__,
        denoiser_folder="unet" if "unet" in parts else "transformer",
        text_parts=text,
        experts=expert_files.in_pipeline(parts),
        clip_parts=tuple(name for name in text if type(parts[name]).__name__.startswith("CLIP")),
    )
    family, file = cast(PipelineLayout, layout), SingleFile.find(path, "The adapter")
    for part in parts_in(family, file):
        merge(parts[part], read(family, file, part, parts[part]))


def with_halves_swapped(adapter: AnyAdapter) -> AnyAdapter:
    rows, first = shape_for(adapter.matrices)[0], adapter.matrices.get("lokr_w1")
    if first is not None and len(first) % 2 == 0:  # then it is still a Kronecker product
        own = {name: one.roll(len(one) // 2, 0) for name, one in adapter.matrices.items() if name in _LOKR_ROWS}
        return adapter_of(adapter.matrices | own, adapter.alpha, adapter.rank)
    return adapter.of_rows(torch.arange(rows).roll(rows // 2))


def write_diffusers(
    adapters: Mapping[str, Adapters], path: Path, lokr_factor: int | None = None, notes: Mapping[str, str] = {}
) -> None:
    """peft's tensors, with its settings in the metadata. Without those, diffusers would take the rank for alpha."""
    tensors, settings = dict[str, Tensor](), dict[str, object]()
    for part, own in adapters.items():
        tensors |= diffusers_tensors(part := expert_files.as_in_files(part), own)
        settings |= {f"{part}.{key}": value for key, value in _peft_settings(part, own, lokr_factor).items()}
    write(tensors, path, {METADATA: json.dumps(settings), **notes})


def _peft_settings(part: str, adapters: Adapters, lokr_factor: int | None) -> Json:
    own = {name.removeprefix("text_model."): one for name, one in adapters.items()}
    first = next(iter(own.values()))
    kind, start = type_of(first.matrices), "" if part.startswith("text_encoder") else "^"
    settings: Json = {"r": first.rank, "lora_alpha" if kind in ("lora", "dora") else "alpha": first.alpha}
    settings["target_modules"] = sorted(own)
    for key, usual in (("rank", first.rank), ("alpha", first.alpha)):
        if patterns := patterns_for({name: getattr(one, key) for name, one in own.items()}, usual, start):
            settings[f"{key}_pattern"] = patterns
    own_settings: dict[str, Json] = {"dora": {"use_dora": True}, "lokr": {"decompose_factor": lokr_factor or -1}}
    return settings | own_settings.get(kind, {})


def patterns_for(values: Mapping[str, float], usual: float, start: str = "^") -> dict[str, float]:
    """For peft, which tries every pattern on every layer. So all the layers with one value share a pattern."""
    names = defaultdict[float, list[str]](list)
    for name in sorted(name for name, value in values.items() if value != usual):
        names[values[name]].append(re.escape(name))
    return {f"{start}(?:{'|'.join(own)})": value for value, own in names.items()}


def diffusers_tensors(part: str, adapters: Adapters) -> Tensors:
    tensors = {}
    for layer, adapter in adapters.items():
        for name, matrix in adapter.matrices.items():
            if name == MAGNITUDES and adapter.matrices["lora_A"].ndim == 4:
                matrix = matrix.view(1, -1, 1, 1)
            # peft saves magnitudes without the ending. transformers then leaves a CLIP's at their first values.
            ending = ".weight" if name.startswith("lora_") else ""
            tensors[f"{part}.{canonical(part, layer)}.{name}{ending}"] = matrix
    return tensors


def shape_for(matrices: Tensors) -> tuple[int, int]:
    """That of the weight which they fit, with a convolution's kernel among its columns."""

    def of(*products: tuple[str, str]) -> tuple[int, int]:
        found = [(matrices[left], matrices[right]) for left, right in products if left in matrices]
        return math.prod(len(one) for one, _ in found), math.prod(one[0].numel() for _, one in found)

    whole = [(name, name) for name in ("lokr_w1", "lokr_w2")]
    return of(("lora_B", "lora_A"), ("hada_w1_a", "hada_w1_b"), ("lokr_w2_a", "lokr_w2_b"), *whole)


def _split(adapter: AnyAdapter, names: Sequence[str], rows: list[int]) -> Iterator[tuple[str, AnyAdapter]]:
    """Each layer's rows of a fused adapter. One that `kohya.write` has fused gives each layer its own rank back."""
    if len(names) == 1:
        yield names[0], adapter
        return
    if isinstance(adapter, Adapter):
        ups, rank = adapter.up.split(rows), adapter.rank // len(names)
        own = [up[:, at * rank : (at + 1) * rank] for at, up in enumerate(ups)]
        if torch.equal(torch.block_diag(*(up.flatten(1) for up in own)), adapter.up):
            for name, down, up in zip(names, adapter.down.split(rank), own, strict=True):
                if used := max((at + 1 for at, row in enumerate(down) if row.any()), default=0):
                    yield name, Adapter(down[:used], up[:, :used], adapter.alpha / len(names) * (used / rank))
            return
    yield from zip(names, map(adapter.of_rows, torch.arange(sum(rows)).split(rows)), strict=True)


def _is_copy(adapter: AnyAdapter, other: AnyAdapter) -> bool:
    """Some files have each adapter under two names, for two programs. The copy may be rounded differently."""
    ours, theirs = (one.matrices.get(MAGNITUDES, torch.zeros(())) for one in (adapter, other))
    pairs = ((adapter.change, other.change), (ours, theirs))
    return all((one - wanted).norm() <= 0.01 * wanted.norm() for one, wanted in pairs)


def _has_scale_first(module: Module, name: str) -> bool:
    """Whether diffusers' layer gives a norm's scale and then its shift, where the original has them the other way."""
    owner = type(module.get_submodule(name.rpartition(".")[0])).__name__
    return owner in ("AdaLayerNormContinuous", "Flux3AdaLayerNorm")


def write(tensors: dict[str, Tensor], path: Path, notes: dict[str, str]) -> None:
    """safetensors orders the notes at random. Sorted, the same weights give the same file, and so the same hash."""
    from safetensors.torch import save_file

    save_file({key: one.contiguous() for key, one in tensors.items()}, path, {"format": "pt"} | notes)
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def canonical(part: str, name: str) -> str:
    """transformers dropped a level from one CLIP class's names, and other programs still expect it."""
    return f"text_model.{name.removeprefix('text_model.')}" if part.startswith("text_encoder") else name


def normalize(name: str) -> str:
    """The same for every layout's name of a layer."""
    name = re.sub("^((text_|language_)?model_)+|_processor", "", name.replace(".", "_"))
    name = re.sub("^sformer_", "transformer_", name)  # as in some of FLUX.2's files, which diffusers accepts
    return re.sub("self_attn_to_(q|k|v|out)$", r"self_attn_\1_proj", re.sub("to_out_0$", "to_out", name))
