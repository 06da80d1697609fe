"""LoRA adapters as plain matrices: read from a file in any usual layout, written in two, or merged into weights."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.lazy import torch
from orchestrator.models.io import original_names
from orchestrator.models.io.lora_header import METADATA, LoraHeader, PipelineLayout, stray, unfit
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Module, Tensor

_FLUX_WIDTH = 3072  # at which diffusers splits a single block's `linear1`, whatever the model
_ORIGINAL, _DOTTED = "lora_unet_", "transformer."


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    alpha: float
    """The layer's weight changes by alpha / rank × up × down."""

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)

    @property
    def change(self) -> Tensor:
        return self.scale * self.up.float().flatten(1) @ self.down.float().flatten(1)

    def folded(self) -> "Adapter":
        """The same change with alpha equal to the rank, for a program that reads no alpha."""
        return Adapter(self.down, self.up * self.scale, float(len(self.down)))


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
    own = {normalize(name): (name,) for name in layers}
    originals = {normalize(name): one for name, one in original_names.to_read(type(module).__name__, layers).items()}
    adapters: Adapters = {}
    with safe_open(path, "pt") as tensors:
        for layer, entry in header.entries.get(part, {}).items():
            if not (names := own.get(normalize(layer)) or originals.get(normalize(layer))):
                raise stray(family, file.location, f"the {part} has no layer for {entry.down}")
            down, up = (tensors.get_tensor(key).float() for key in (entry.down, entry.up))
            alpha = float(tensors.get_tensor(entry.alpha)) if entry.alpha else header.alpha(part, layer, entry.rank)
            weights = [layers[name].get_parameter("weight") for name in names]
            rows = [len(weight) for weight in weights]
            if (found := (len(up), down[0].numel())) != (wanted := (sum(rows), weights[0][0].numel())):
                raise unfit(family, file.location, f"{entry.down} is for a weight of {found}, and this has {wanted}")
            if not all(one.isfinite().all() for one in (down, up, torch.tensor(alpha))):
                raise unfit(family, file.location, f"the adapter of {entry.down} holds NaN or infinity")
            if normalize(layer) not in own and _has_scale_first(module, names[0]):
                up = up.roll(len(up) // 2, 0)
            for name, adapter in _split(Adapter(down, up, alpha), names, rows):
                if (first := adapters.setdefault(name, adapter)) is not adapter and not _is_copy(adapter, first):
                    raise stray(family, file.location, f"{entry.down} is a second adapter for {name}")
    return adapters


def merge(module: Module, adapters: Adapters) -> None:
    for name, adapter in adapters.items():
        weight = module.get_parameter(f"{name}.weight")
        weight.data = merged(weight.data, adapter)


def merged(weight: Tensor, adapter: Adapter) -> Tensor:
    return (weight.float() + adapter.change.view(weight.shape)).to(weight.dtype).detach()


def write_diffusers(adapters: Mapping[str, Adapters], path: Path) -> None:
    """For `load_lora_weights`, which takes alpha from the metadata, and without it would take the rank."""
    tensors, settings = dict[str, Tensor](), dict[str, object]()
    for part, own in adapters.items():
        tensors |= _diffusers_tensors(part, own)
        down, _, alpha = next(iter(own.values()))
        targets = sorted(name.removeprefix("text_model.") for name in own)
        config = {"r": len(down), "lora_alpha": alpha, "target_modules": targets}
        settings |= {f"{part}.{key}": value for key, value in config.items()}
    _write(tensors, path, {METADATA: json.dumps(settings)})


def write_kohya(
    family: PipelineLayout, adapters: Mapping[str, Adapters], path: Path, notes: Mapping[str, str] = {}
) -> None:
    """For ComfyUI and diffusers alike."""
    kind, denoiser, prefix = family.denoiser_class().__name__, family.denoiser_folder, _kohya_prefix(family, adapters)
    # With these keys diffusers takes no alpha from a tensor, and ComfyUI never takes one from the notes.
    if prefix is None or (kind, prefix) == (original_names.FLUX, _DOTTED):
        adapters = {part: {name: one.folded() for name, one in own.items()} for part, own in adapters.items()}
    down, _, alpha = next(iter(adapters[denoiser].values()))
    if prefix == _ORIGINAL:
        adapters = {**adapters, denoiser: _as_original(kind, adapters[denoiser])}
    first = "lora_te_" if family.text_parts == ("text_encoder",) else "lora_te1_"
    tensors: dict[str, Tensor] = {}
    for part, own in adapters.items():
        if prefix is None:
            tensors |= _diffusers_tensors(part, own)
            continue
        start = {"text_encoder": first, "text_encoder_2": "lora_te2_"}.get(part, prefix)
        for name, adapter in own.items():
            stem = start + (_canonical(part, name).replace(".", "_") if start.endswith("_") else name)
            tensors |= {f"{stem}.lora_down.weight": adapter.down, f"{stem}.lora_up.weight": adapter.up}
            tensors[f"{stem}.alpha"] = torch.tensor(float(adapter.alpha))
    sizes = {"ss_network_dim": str(len(down)), "ss_network_alpha": str(alpha)}
    _write(tensors, path, {"ss_network_module": "networks.lora", **sizes, **notes})


def _diffusers_tensors(part: str, adapters: Adapters) -> dict[str, Tensor]:
    return {
        f"{part}.{_canonical(part, name)}.lora_{letter}.weight": matrix
        for name, adapter in adapters.items()
        for letter, matrix in (("A", adapter.down), ("B", adapter.up))
    }


def _kohya_prefix(family: PipelineLayout, adapters: Mapping[str, Adapters]) -> str | None:
    """That of the denoiser's keys, or None where diffusers reads no `lora_down` and `lora_up` for these layers."""
    kind, own = family.denoiser_class().__name__, adapters[family.denoiser_folder]
    in_blocks = [name for name in own if "transformer_blocks." in name]
    if kind == original_names.FLUX:
        if all(".attn." in name for name in in_blocks):  # under this prefix diffusers fails on a block's other layers
            return family.kohya_prefix
        if len(adapters) == 1:  # and under this one it drops the CLIP's
            return _DOTTED
        fused = [name for name in own if re.match(r"single_.*\.(to_[qkv]|proj_mlp)$", name)]
        fits = all(own[name].down.shape[1] == _FLUX_WIDTH for name in fused)
        return _ORIGINAL if fits and len(in_blocks) == len(own) else None
    if kind == original_names.FLUX2 and any(re.match("norm_out|.*_modulation|.*guidance_embedder", one) for one in own):
        return None
    return None if kind in (original_names.SD3, original_names.SANA) else family.kohya_prefix


def _as_original(kind: str, adapters: Adapters) -> Adapters:
    """With the original names of those layers that diffusers knows by no other in kohya's files."""
    originals = original_names.to_write(kind, adapters)
    if kind in (original_names.FLUX, original_names.FLUX2):
        return {original: _fuse(adapters, names) for original, names in originals.items()}
    added = {names[0]: original for original, names in originals.items() if names[0].startswith("add_embedding.")}
    return {added.get(name, name): adapter for name, adapter in adapters.items()}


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


def _is_copy(adapter: Adapter, other: Adapter) -> bool:
    """Some files have each adapter under two names, for two programs. The copy may be rounded differently."""
    return bool((adapter.change - other.change).norm() <= 0.01 * other.change.norm())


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


def normalize(name: str) -> str:
    """The same for every layout's name of a layer."""
    name = re.sub("^((text_|language_)?model_)+|_processor", "", name.replace(".", "_"))
    name = re.sub("^sformer_", "transformer_", name)  # as in some of FLUX.2's files, which diffusers accepts
    return re.sub("self_attn_to_(q|k|v|out)$", r"self_attn_\1_proj", re.sub("to_out_0$", "to_out", name))
