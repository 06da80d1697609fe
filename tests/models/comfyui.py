"""Which keys ComfyUI's loader takes, and what it does with their tensors, as its source says.

The rules are those of comfy/lora.py, comfy/utils.py, comfy/weight_adapter/ and the models under comfy/ldm/. They use
none of the package's tables of names.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import torch

DOTTED, ONE_TRAINER, LYCORIS, KOHYA, NATIVE = (
    "transformer.",
    "lora_transformer_",
    "lycoris_",
    "lora_unet_",
    "diffusion_model.",
)


class Rules(NamedTuple):
    prefixes: tuple[str, ...]
    """Those under which it knows diffusers' names. Under `KOHYA` and `NATIVE` it knows every model's own."""
    renames: tuple[tuple[str, str], ...] = ()
    """From diffusers' name of a layer to that of ComfyUI's weight, in turn. Layers that get one name are fused."""
    unmapped: str | None = None
    """The layers that it does not know by diffusers' names."""
    swapped: str | None = None
    """The layers whose two halves it holds in the other order."""


_TIME = ((r"\.linear_1$", ".in_layer"), (r"\.linear_2$", ".out_layer"))
_LAST = ((r"^proj_out", "final_layer.linear"), (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"))
_FLUX = (
    *_TIME,
    *_LAST,
    (r"^time_\w+\.timestep_embedder", "time_in"),
    (r"^time_\w+\.guidance_embedder", "guidance_in"),
    (r"^time_\w+\.text_embedder", "vector_in"),
    (r"^x_embedder", "img_in"),
    (r"^context_embedder", "txt_in"),
    (r"(stream_modulation\w*)\.linear", r"\1.lin"),
    (
        r"^single_transformer_blocks(\.\d+)\.(attn\.to_[qkv]|proj_mlp|attn\.to_qkv_mlp_proj)$",
        r"single_blocks\1.linear1",
    ),
    (r"^single_transformer_blocks(\.\d+)\.(proj_out|attn\.to_out)$", r"single_blocks\1.linear2"),
    (r"^single_transformer_blocks(\.\d+)\.norm\.linear", r"single_blocks\1.modulation.lin"),
    (r"^transformer_blocks", "double_blocks"),
    (r"attn\.to_[qkv]$", "img_attn.qkv"),
    (r"attn\.add_[qkv]_proj", "txt_attn.qkv"),
    (r"attn\.to_out\.0", "img_attn.proj"),
    (r"attn\.to_add_out", "txt_attn.proj"),
    (r"norm1\.linear", "img_mod.lin"),
    (r"norm1_context\.linear", "txt_mod.lin"),
    (r"\.ff\.", ".img_mlp."),
    (r"\.ff_context\.", ".txt_mlp."),
    (r"(net\.0\.proj|linear_in)$", "0"),
    (r"(net\.2|linear_out)$", "2"),
)
_SD3 = (
    *_LAST,
    (r"^transformer_blocks", "joint_blocks"),
    (r"(attn2?)\.to_[qkv]$", r"x_block.\1.qkv"),
    (r"attn\.add_[qkv]_proj", "context_block.attn.qkv"),
    (r"norm1_context\.linear", "context_block.adaLN_modulation.1"),
)
_PIXART = (
    (r"^transformer_blocks", "blocks"),
    (r"attn1\.to_[qkv]$", "attn.qkv"),
    (r"attn2\.to_[kv]$", "cross_attn.kv_linear"),
)
_FLUX3 = (
    *_TIME,
    *_LAST,
    (r"^final_layer", "final_layer.image"),
    (r"^timestep_embedder", "time_in"),
    (r"^x_embedders", "emb_in"),
    (r"^context_embedder", "txt_in"),
    (r"(stream_modulations\.\w+)\.linear", r"\1.lin"),
    (r"^mode_blocks", "content_mode_blocks"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"attn\.to_([qkv])$", r"\1_proj"),
    (r"attn\.to_out\.0", "attn_out"),
    (r"ff\.linear_(in|out)", r"mlp_\1"),
)
_WAN = (
    (r"^proj_out", "head.head"),
    (r"^condition_embedder\.time_proj", "time_projection.1"),
    (r"^condition_embedder\.(time|text)_embedder\.linear_1", r"\1_embedding.0"),
    (r"^condition_embedder\.(time|text)_embedder\.linear_2", r"\1_embedding.2"),
    (r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj", "img_emb.proj.1"),
    (r"^condition_embedder\.image_embedder\.ff\.net\.2", "img_emb.proj.3"),
    (r"attn1", "self_attn"),
    (r"attn2", "cross_attn"),
    (r"to_([qkvo])(ut\.0)?", r"\1"),
    (r"add_([kv])_proj", r"\1_img"),
    (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
)
# The rest marks the layers whose own names are not written out here, so that no key reaches them by those.
_OTHERS = ((r"^(?!(joint_blocks.*(qkv|modulation\.1)|blocks.*(qkv|kv_linear)|final_layer\..*|label_emb.*)$)", "?"),)
_UNET = Rules(
    (KOHYA, LYCORIS),
    ((r"^add_embedding\.linear_1", "label_emb.0.0"), (r"^add_embedding\.linear_2", "label_emb.0.2"), *_OTHERS),
)
_FLUX1 = Rules((DOTTED, ONE_TRAINER, LYCORIS), _FLUX, swapped=r"norm_out\.linear")
_FLUX2 = _FLUX1._replace(unmapped=r"time_guidance_embed\..*|.*_stream_modulation.*")
_QWEN = Rules((DOTTED, LYCORIS))

RULES = {
    "DDPM": None,  # ComfyUI has neither of these two models
    "Sana": None,
    "Stable Diffusion": _UNET,
    "SDXL": _UNET,
    "PixArt": Rules((DOTTED,), (*_PIXART, *_OTHERS)),
    "Stable Diffusion 3": Rules(
        (DOTTED, ONE_TRAINER, LYCORIS), (*_SD3, *_OTHERS), swapped=r"norm_out\.linear|LAST\.norm1_context\.linear"
    ),
    "FLUX.1": _FLUX1,
    "FLUX.1 Kontext": _FLUX1,
    "FLUX.2 klein": _FLUX2,
    "FLUX.2 dev": _FLUX2,
    "FLUX.3 klein": Rules((), _FLUX3, swapped=r"norm_out\.linear"),
    "Qwen-Image": _QWEN,
    "Qwen-Image-Edit": _QWEN,
    "Qwen-Image-Edit Plus": _QWEN,
    "Qwen-Image 2.1": _QWEN._replace(renames=((r"img_mlp\.(gate_layer|proj)$", "img_mlp.gate_up"),)),
    "Z-Image": Rules((DOTTED, NATIVE, LYCORIS), ((r"attention\.to_[qkv]$", "attention.qkv"), (r"^", "?"))),
    "ERNIE-Image": Rules((DOTTED,)),
    "Chroma": _FLUX1._replace(unmapped=r"distilled_guidance_layer\..*"),
    "Krea 2": Rules((DOTTED, NATIVE, LYCORIS), ((r"^", "?"),)),
    "Wan": Rules((), _WAN),
    "Wan 2.2 A14B": Rules((), _WAN),
}
_FUSED_ORDER = ("to_q", "add_q_proj", "to_k", "add_k_proj", "to_v", "add_v_proj", "proj_mlp", "gate_layer", "proj")
_CLIP_LAYER = r"(?:text_model\.)?(encoder\.layers\.\d+\.(?:self_attn\.(?:[qkv]|out)_proj|mlp\.fc[12]))"


def key(prefix, name):
    return prefix + (name.replace(".", "_") if prefix.endswith("_") else name)


def swap(tensor):
    return torch.cat(tensor.chunk(2)[::-1])


def patched(rules, denoiser, weights, tensors):
    """The weights that the file changes, and its keys that are not loaded. Weights are by diffusers' part and layer."""
    layers = {
        name.removeprefix(f"{denoiser}."): one for name, one in weights.items() if name.startswith(f"{denoiser}.")
    }
    last = max((int(match[1]) for name in layers if (match := re.match(r"transformer_blocks\.(\d+)", name))), default=0)
    swapped = (rules.swapped or "").replace("LAST", rf"transformer_blocks\.{last}")
    fused, targets = defaultdict(list), {}  # by a key's stem: the layers in order, and what is swapped
    for name in layers:
        own = name
        for pattern, replacement in rules.renames:
            own = re.sub(pattern, replacement, own)
        fused[own].append(name)
        if not re.fullmatch(rules.unmapped or "", name):
            what = "change" if re.fullmatch(swapped, name) else None
            targets |= {key(prefix, name): ([f"{denoiser}.{name}"], what) for prefix in rules.prefixes}
    for own, names in fused.items():
        names = sorted(names, key=lambda name: _FUSED_ORDER.index(name.rpartition(".")[2])) if names[1:] else names
        target = [f"{denoiser}.{name}" for name in names], "all" if re.fullmatch(swapped, names[0]) else None
        targets |= {key(prefix, own): target for prefix in (KOHYA, NATIVE)}
    for name in weights:
        if match := re.fullmatch(rf"(text_encoder(?:_2)?)\.{_CLIP_LAYER}", name):
            prefixes = ("lora_te2_",) if match[1].endswith("2") else ("lora_te_", "lora_te1_")
            targets |= {key(one, f"text_model.{match[2]}"): ([name], None) for one in (*prefixes, f"{match[1]}.")}

    left, result = dict(tensors), {}
    for stem, (names, what) in targets.items():
        if (change := _change(stem, left)) is None:
            continue
        # ComfyUI's own weight, whose halves are the other way round where anything is swapped.
        weight = torch.cat([result.get(name, weights[name]) for name in names])
        weight = swap(weight) if what else weight
        weight = weight + (swap(change) if what == "change" else change).reshape(weight.shape)
        if (magnitudes := left.pop(f"{stem}.dora_scale", None)) is not None:
            assert len(magnitudes) == len(weight), "it would take them for those of the columns"
            weight = weight * (magnitudes / weight.flatten(1).norm(dim=1).view(-1, *[1] * (weight.ndim - 1)))
        pieces = (swap(weight) if what else weight).split([len(weights[name]) for name in names])
        result |= dict(zip(names, pieces, strict=True))
    return {name: one for name, one in result.items() if not torch.equal(one, weights[name])}, set(left)


def _change(stem, left):
    """It takes the tensors that it reads out of `left`."""

    def taken(*endings):
        keys = [f"{stem}.{ending}" for ending in endings]
        return [left.pop(one) for one in keys] if all(one in left for one in keys) else None

    if pair := taken("lora_up.weight", "lora_down.weight") or taken("lora_B.weight", "lora_A.weight"):
        change, rank = pair[0].flatten(1).mm(pair[1].flatten(1)), len(pair[1])
    elif four := taken("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"):
        change, rank = four[0].mm(four[1]) * four[2].mm(four[3]), len(four[1])
    elif three := taken("lokr_w1", "lokr_w2_a", "lokr_w2_b"):
        change, rank = torch.kron(three[0], three[1].mm(three[2])), len(three[2])
    elif pair := taken("lokr_w1", "lokr_w2"):
        change, rank = torch.kron(pair[0][(..., *[None] * (pair[1].ndim - 2))], pair[1]), None
    else:
        return None
    alpha = taken("alpha")
    return change * (float(alpha[0]) / rank if alpha and rank else 1)
