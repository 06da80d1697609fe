"""LoRA adapters as plain matrices: read from a file in any usual layout, written in two, or merged into weights."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.lazy import torch
from orchestrator.models.io import original_names
from orchestrator.models.io.lora_header import METADATA, LoraHeader, PipelineLayout, unfit
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Module, Tensor

_FLUX_WIDTH = 3072


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    alpha: float
    """The layer's weight changes by alpha / rank × up × down."""

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)


Adapters = dict[str, Adapter]
"""Of one part, by the name of the layer."""


def layers_of(module: Module) -> dict[str, Module]:
    """Those that LoRA can adapt, which a depthwise convolution is not."""
    kinds, layers = torch.nn.Linear | torch.nn.Conv2d, module.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, kinds) and getattr(layer, "groups", 1) == 1}


def read(family: PipelineLayout, file: SingleFile, part: str, module: Module) -> Adapters:
    """A file's adapters for one part. Whatever in it does not fit that part is an error, and never dropped."""
    from safetensors import safe_open

    path, header, layers = file.on_disk(), LoraHeader.read(family, file), layers_of(module)
    own = {_normalize(name): (name,) for name in layers}
    originals = {_normalize(name): one for name, one in original_names.to_read(type(module).__name__, layers).items()}
    adapters: Adapters = {}
    with safe_open(path, "pt") as tensors:
        for layer, entry in header.entries.get(part, {}).items():
            if not (names := own.get(_normalize(layer)) or originals.get(_normalize(layer))):
                raise unfit(family, file.location, f"the {part} has no layer for {entry.down}")
            down, up = (tensors.get_tensor(key).float() for key in (entry.down, entry.up))
            alpha = float(tensors.get_tensor(entry.alpha)) if entry.alpha else header.alpha(part, layer, entry.rank)
            weights = [layers[name].get_parameter("weight") for name in names]
            rows = [len(weight) for weight in weights]
            if (found := (len(up), down[0].numel())) != (wanted := (sum(rows), weights[0][0].numel())):
                raise unfit(family, file.location, f"{entry.down} is for a weight of {found}, and this has {wanted}")
            if not all(one.isfinite().all() for one in (down, up, torch.tensor(alpha))):
                raise unfit(family, file.location, f"the adapter of {entry.down} holds NaN or infinity")
            if _normalize(layer) not in own and _has_scale_first(module, names[0]):
                up = up.roll(len(up) // 2, 0)
            for name, adapter in _split(Adapter(down, up, alpha), names, rows):
                if adapters.setdefault(name, adapter) is not adapter:
                    raise unfit(family, file.location, f"{entry.down} is a second adapter for {name}")
    return adapters


def merge(module: Module, adapters: Adapters) -> None:
    for name, adapter in adapters.items():
        weight = module.get_parameter(f"{name}.weight")
        change = adapter.scale * adapter.up.float().flatten(1) @ adapter.down.float().flatten(1)
        weight.data = (weight.float() + change.view(weight.shape)).to(weight.dtype).detach()


def write_diffusers(adapters: Mapping[str, Adapters], path: Path) -> None:
    """For `load_lora_weights`, which takes alpha from the metadata, and without it would take the rank."""
    tensors, settings = dict[str, Tensor](), dict[str, object]()
    for part, own in adapters.items():
        for name, adapter in own.items():
            stem = f"{part}.{_canonical(part, name)}"
            tensors |= {f"{stem}.lora_A.weight": adapter.down, f"{stem}.lora_B.weight": adapter.up}
        targets = sorted(name.removeprefix("text_model.") for name in own)
        config = {"r": len(adapter.down), "lora_alpha": adapter.alpha, "target_modules": targets}
        settings |= {f"{part}.{key}": value for key, value in config.items()}
    _write(tensors, path, {METADATA: json.dumps(settings)})


def write_kohya(
    family: PipelineLayout, adapters: Mapping[str, Adapters], path: Path, notes: Mapping[str, str] = {}
) -> None:
    """For ComfyUI and diffusers alike. Where diffusers would misread kohya's names, the file has diffusers' own."""
    tensors: dict[str, Tensor] = {}
    renamed = _as_kohya(family.denoiser_class().__name__, adapters[family.denoiser_folder])
    first = "lora_te_" if family.text_parts == ("text_encoder",) else "lora_te1_"
    for part, own in adapters.items():
        prefix = {"text_encoder": first, "text_encoder_2": "lora_te2_"}.get(part, family.kohya_prefix)
        for name, adapter in (renamed if renamed and part == family.denoiser_folder else own).items():
            if renamed:
                stem = prefix + (_canonical(part, name).replace(".", "_") if prefix.endswith("_") else name)
                tensors |= {f"{stem}.lora_down.weight": adapter.down, f"{stem}.lora_up.weight": adapter.up}
                tensors[f"{stem}.alpha"] = torch.tensor(float(adapter.alpha))
            else:  # with these names diffusers takes no alpha from a tensor, and ComfyUI none from the notes
                stem = f"{part}.{_canonical(part, name)}"
                tensors |= {f"{stem}.lora_A.weight": adapter.down, f"{stem}.lora_B.weight": adapter.up * adapter.scale}
    down, _, alpha = next(iter(adapters[family.denoiser_folder].values()))
    sizes = {"ss_network_dim": str(len(down)), "ss_network_alpha": str(alpha if renamed else len(down))}
    _write(tensors, path, {"ss_network_module": "networks.lora", **sizes, **notes})


def _as_kohya(denoiser: str, adapters: Adapters) -> Adapters | None:
    """By kohya's names for the layers, if diffusers converts all of those rightly."""
    if denoiser in (original_names.SD3, original_names.SANA):  # for these it converts nothing
        return None
    originals = original_names.to_write(denoiser, adapters)
    if denoiser == original_names.UNET:
        added = {names[0]: original for original, names in originals.items() if names[0].startswith("add_embedding.")}
        return {added.get(name, name): adapter for name, adapter in adapters.items()}
    if denoiser not in (original_names.FLUX, original_names.FLUX2):
        return adapters
    if not all("transformer_blocks." in name for name in adapters):
        return None
    fused = {original: _fuse(adapters, names) for original, names in originals.items()}
    widths = {adapter.down.shape[1] for original, adapter in fused.items() if original.endswith(".linear1")}
    return None if denoiser == original_names.FLUX and widths - {_FLUX_WIDTH} else fused


def _fuse(adapters: Adapters, names: Sequence[str]) -> Adapter:
    """One adapter for FLUX's layers that share an input. Each has its own share of the rank, as with `split_qkv`."""
    down, _, alpha = next(adapters[name] for name in names if name in adapters)
    rank, width = down.shape
    rows = {name: 4 * width if name.endswith("proj_mlp") else width for name in names}
    blank = {name: Adapter(torch.zeros_like(down), down.new_zeros(rows[name], rank), alpha) for name in names}
    downs, ups, _ = zip(*(adapters.get(name, blank[name]) for name in names), strict=True)
    return Adapter(torch.cat(downs), torch.block_diag(*ups), alpha * len(names))


def _split(adapter: Adapter, names: Sequence[str], rows: list[int]) -> Iterator[tuple[str, Adapter]]:
    """Each layer's rows of a fused adapter. One made as by `_fuse` gives each layer its own rank back."""
    ups, rank = adapter.up.split(rows), len(adapter.down) // len(names)
    own = [up[:, at * rank : (at + 1) * rank] for at, up in enumerate(ups)]
    if len(names) == 1 or not torch.equal(torch.block_diag(*(up.flatten(1) for up in own)), adapter.up):
        yield from ((name, adapter._replace(up=up)) for name, up in zip(names, ups, strict=True))
        return
    for name, down, up in zip(names, adapter.down.split(rank), own, strict=True):
        if down.any():
            yield name, Adapter(down, up, adapter.alpha / len(names))


def _has_scale_first(module: Module, name: str) -> bool:
    """Whether diffusers' layer gives a norm's scale and then its shift, where the original has them the other way."""
    return type(module.get_submodule(name.rpartition(".")[0])).__name__ == "AdaLayerNormContinuous"


def _write(tensors: dict[str, Tensor], path: Path, notes: dict[str, str]) -> None:
    """safetensors orders the notes at random. Sorted, the same weights give the same file, and so the same hash."""
    from safetensors.torch import save_file

    save_file(tensors, path, {"format": "pt"} | notes)
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def _canonical(part: str, name: str) -> str:
    """transformers dropped a level from one CLIP class's names, and other programs still expect it."""
    return f"text_model.{name.removeprefix('text_model.')}" if part.startswith("text_encoder") else name


def _normalize(name: str) -> str:
    """The same for every layout's name of a layer."""
    name = re.sub("^((text_|language_)?model_)+|_processor", "", name.replace(".", "_"))
    return re.sub("self_attn_to_(q|k|v|out)$", r"self_attn_\1_proj", re.sub("to_out_0$", "to_out", name))
