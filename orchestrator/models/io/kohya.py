"""The `kohya` export: one file for ComfyUI, under keys that diffusers reads too wherever there are such keys."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from orchestrator.lazy import torch
from orchestrator.models.io import adapters as files
from orchestrator.models.io import original_names
from orchestrator.models.io.factors import MAGNITUDES, Adapter, Adapters, AnyAdapter, Variant, type_of
from orchestrator.models.io.lora_header import PipelineLayout
from orchestrator.models.io.original_names import CHROMA, ERNIE, FLUX, FLUX2, FLUX3, KREA2, QWEN21, SANA, SD3, WAN
from orchestrator.models.types import Tensors

_FLUX_WIDTH = 3072  # at which diffusers splits a single block's `linear1`, whatever the model
_ORIGINAL, _DOTTED, _NATIVE = "lora_unet_", "transformer.", "diffusion_model."
# The layers that ComfyUI does not know by diffusers' names.
_ONLY_NATIVE = {FLUX2: r"time_guidance_embed\.|\w+_modulation", FLUX3: ".", CHROMA: "distilled_guidance_layer"}
_ONLY_NATIVE[WAN] = "."
_ENDINGS = {"lora_A": "lora_down.weight", "lora_B": "lora_up.weight", MAGNITUDES: "dora_scale"}
_Plain = dict[str, Adapter]


def write(family: PipelineLayout, adapters: Mapping[str, Adapters], path: Path, notes: Mapping[str, str] = {}) -> None:
    """All the adapters are of one type."""
    first = next(iter(adapters[family.denoiser_folder].values()))
    if (kind := type_of(first.matrices)) == "lora":
        plain = {
            part: {name: one for name, one in own.items() if isinstance(one, Adapter)} for part, own in adapters.items()
        }
        tensors, alpha = _of_a_lora(family, plain)
        network = {"ss_network_module": "networks.lora"}
    else:
        tensors, alpha = _of_a_variant(family, adapters), first.rank if kind == "lokr" else first.alpha
        network = {"ss_network_module": "lycoris.kohya"}
    files.write(tensors, path, {**network, "ss_network_dim": str(first.rank), "ss_network_alpha": str(alpha), **notes})


def _of_a_variant(family: PipelineLayout, adapters: Mapping[str, Adapters]) -> Tensors:
    """Nothing is fused, since under diffusers' name ComfyUI applies an adapter to its rows of a fused weight."""
    kind, tensors = family.denoiser_class().__name__, Tensors()
    prefix = _DOTTED if kind in (FLUX, FLUX2) else family.kohya_prefix
    originals = _unfused_originals(kind, adapters[family.denoiser_folder])
    for part, own in adapters.items():
        for name, adapter in own.items():
            stem = _stem(family, part, name, prefix)
            if part == family.denoiser_folder and _needs_its_original_name(kind, name, adapter):
                stem, adapter = _NATIVE + originals[name], _in_original_order(name, adapter)
            tensors |= _layer_tensors(stem, adapter)
    return tensors


def _needs_its_original_name(kind: str, name: str, adapter: AnyAdapter) -> bool:
    if kind in _ONLY_NATIVE and re.match(_ONLY_NATIVE[kind], name):
        return True
    # Under diffusers' name ComfyUI swaps the halves of the change, but not those of the magnitudes.
    return kind in (FLUX, FLUX2, SD3) and MAGNITUDES in adapter.matrices and _has_scale_first(name, adapter)


def _has_scale_first(name: str, adapter: AnyAdapter) -> bool:
    """The last norm has, and so has that of the text in Stable Diffusion 3's last block, which gives no gates."""
    rows, columns = files.shape_for(adapter.matrices)
    return name == "norm_out.linear" or (name.endswith(".norm1_context.linear") and rows == 2 * columns)


def _in_original_order(name: str, adapter: AnyAdapter) -> AnyAdapter:
    if not _has_scale_first(name, adapter):
        return adapter
    swapped = files.with_halves_swapped(adapter)
    if isinstance(swapped, Variant) and swapped.rows is not None:  # a LoKr whose first matrix has an odd number of rows
        return Variant({"lokr_w1": torch.ones(1, 1), "lokr_w2": swapped.change}, 1.0, 1)
    return swapped


def _unfused_originals(kind: str, adapters: Mapping[str, AnyAdapter]) -> dict[str, str]:
    return {own[0]: original for original, own in original_names.to_write(kind, adapters).items() if len(own) == 1}


def _stem(family: PipelineLayout, part: str, name: str, prefix: str) -> str:
    first = "lora_te_" if family.text_parts == ("text_encoder",) else "lora_te1_"
    start = {"text_encoder": first, "text_encoder_2": "lora_te2_"}.get(part, prefix)
    if start == _ORIGINAL and name.startswith("add_embedding."):  # diffusers knows it by no other name in such a file
        name = next(iter(original_names.to_write(original_names.UNET, [name])))
    return start + (files.canonical(part, name).replace(".", "_") if start.endswith("_") else name)


def _layer_tensors(stem: str, adapter: AnyAdapter) -> Tensors:
    matrices, alpha = dict(adapter.matrices), adapter.alpha
    if "lokr_w1" in matrices:  # programs differ on whether alpha counts for whole matrices
        matrices["lokr_w1"], alpha = matrices["lokr_w1"] * adapter.scale, adapter.rank
    if MAGNITUDES in matrices:
        matrices[MAGNITUDES] = matrices[MAGNITUDES].view(-1, *[1] * (matrices["lora_A"].ndim - 1))
    tensors = {f"{stem}.{_ENDINGS.get(name, name)}": one for name, one in matrices.items()}
    if "lokr_w1" in matrices and not stem.startswith("lora_"):  # diffusers refuses an alpha here, and LyCORIS needs one
        return tensors
    return tensors | {f"{stem}.alpha": torch.tensor(float(alpha))}


def _of_a_lora(family: PipelineLayout, adapters: Mapping[str, _Plain]) -> tuple[Tensors, float]:
    """With the alpha of its first layer."""
    kind, denoiser, prefix = family.denoiser_class().__name__, family.denoiser_folder, _lora_prefix(family, adapters)
    # With these keys diffusers takes no alpha from a tensor, and ComfyUI never takes one from the notes.
    if prefix is None or (kind, prefix) == (FLUX, _DOTTED):
        adapters = {part: {name: one.folded() for name, one in own.items()} for part, own in adapters.items()}
    else:  # diffusers loses the alphas of some layers where they differ
        shared = next(iter(adapters[denoiser].values())).alpha
        adapters = {part: {name: one.with_alpha(shared) for name, one in own.items()} for part, own in adapters.items()}
    alpha, tensors = next(iter(adapters[denoiser].values())).alpha, Tensors()
    own = adapters[denoiser]
    unknown = {name: one for name, one in own.items() if _needs_its_original_name(kind, name, one)}
    originals = _unfused_originals(kind, unknown)
    if kind in (FLUX3, CHROMA, WAN):
        native = {originals[name]: _in_original_order(name, one) for name, one in unknown.items()}
        tensors = _peft_tensors(_NATIVE, native)
        adapters = {**adapters, denoiser: {name: one for name, one in own.items() if name not in unknown}}
    elif prefix == _ORIGINAL and kind in (FLUX, FLUX2):
        adapters = {**adapters, denoiser: _fused(kind, own)}
    elif unknown and "norm_out.linear" not in own:
        return _peft_tensors(_NATIVE, _fused(kind, own)), alpha
    elif unknown:  # under `_NATIVE` diffusers would not swap that norm's halves, so each program gets its own keys
        tensors = _peft_tensors(_ORIGINAL, {originals[name].replace(".", "_"): one for name, one in unknown.items()})
    for part, own in adapters.items():
        if prefix is None:
            tensors |= files.diffusers_tensors(part, dict(own))
            continue
        for name, adapter in own.items():
            tensors |= _layer_tensors(_stem(family, part, name, prefix), adapter)
    return tensors, alpha


def _peft_tensors(prefix: str, adapters: Mapping[str, AnyAdapter]) -> Tensors:
    """Copies, since a file cannot hold one tensor under two keys."""
    return {
        f"{prefix}{name}.{key}.weight": one.clone() for name in adapters for key, one in adapters[name].matrices.items()
    }


def _lora_prefix(family: PipelineLayout, adapters: Mapping[str, _Plain]) -> str | None:
    """That of the denoiser's keys, or None where diffusers reads no `lora_down` and `lora_up` for these layers."""
    kind, own = family.denoiser_class().__name__, adapters[family.denoiser_folder]
    in_blocks = [name for name in own if "transformer_blocks." in name]
    if kind == FLUX:
        if all(".attn." in name for name in in_blocks):  # under this prefix diffusers fails on a block's other layers
            return family.kohya_prefix
        if len(adapters) == 1:  # and under this one it drops the CLIP's
            return _DOTTED
        fused = [name for name in own if re.match(r"single_.*\.(to_[qkv]|proj_mlp)$", name)]
        fits = all(own[name].down.shape[1] == _FLUX_WIDTH for name in fused)
        return _ORIGINAL if fits and len(in_blocks) == len(own) else None
    if kind == FLUX2 and any(re.match("norm_out|.*_modulation|.*guidance_embedder", one) for one in own):
        return None
    return None if kind in (SD3, SANA, FLUX3, KREA2, QWEN21, CHROMA, ERNIE, WAN) else family.kohya_prefix


def _fused(kind: str, adapters: _Plain) -> _Plain:
    return {original: _fuse(adapters, names) for original, names in original_names.to_write(kind, adapters).items()}


def _fuse(adapters: _Plain, names: Sequence[str]) -> Adapter:
    """One adapter for FLUX's layers that share an input. Each has an equal share of the rank, as with `split_qkv`."""
    given = {name: adapters[name] for name in names if name in adapters}
    widest = max(given.values(), key=lambda one: one.rank)
    rank, width = widest.down.shape
    downs, ups = [], []
    for name in names:
        rows = len(given[name].up) if name in given else 4 * width if name.endswith("proj_mlp") else width
        downs.append(down := torch.zeros_like(widest.down))
        ups.append(up := widest.up.new_zeros(rows, rank))
        if own := given.get(name):
            down[: own.rank], up[:, : own.rank] = own.down, own.up * (own.scale / widest.scale)
    return Adapter(torch.cat(downs), torch.block_diag(*ups), widest.alpha * len(names))
