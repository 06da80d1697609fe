"""Denoisers' layers as the models' original code names them, which kohya's trainers and ComfyUI follow.

diffusers has converters for some of these, but they leave out what they do not know, and assume the published sizes.
"""

import re
from collections.abc import Collection

FLUX, FLUX2 = "FluxTransformer2DModel", "Flux2Transformer2DModel"
SD3, SANA, UNET = "SD3Transformer2DModel", "SanaTransformer2DModel", "UNet2DConditionModel"
FLUX3, KREA2, QWEN21 = "Flux3Transformer2DModel", "Krea2Transformer2DModel", "QwenImage21Transformer2DModel"
CHROMA, ERNIE = "ChromaTransformer2DModel", "ErnieImageTransformer2DModel"
WAN = "WanTransformer3DModel"

Originals = dict[str, tuple[str, ...]]
"""For an original layer, diffusers' layers. Several are its rows, in order."""
_Table = dict[tuple[str, str], dict[str, str]]
"""By the original name and diffusers' name of a list of blocks, which are empty for the layers outside the blocks."""


def _pair(original: str, first: str, second: str, name: str) -> dict[str, str]:
    return {f"{original}.{first}": f"{name}.linear_1", f"{original}.{second}": f"{name}.linear_2"}


_QKV, _ADDED_QKV = "attn.to_q attn.to_k attn.to_v", "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_OUTSIDE = ("", "")
_DOUBLE, _SINGLE = ("double_blocks.", "transformer_blocks."), ("single_blocks.", "single_transformer_blocks.")
_FINAL = {"final_layer.linear": "proj_out", "final_layer.adaLN_modulation.1": "norm_out.linear"}
_FLUX_ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", **_FINAL}
_FLUX_ATTENTION = {
    "img_attn.qkv": _QKV,
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.qkv": _ADDED_QKV,
    "txt_attn.proj": "attn.to_add_out",
}
_PIXART_ENDS = {"final_layer.linear": "proj_out", **_pair("y_embedder.y_proj", "fc1", "fc2", "caption_projection")}
_PIXART_ATTENTION = {
    "attn.qkv": "attn1.to_q attn1.to_k attn1.to_v",
    "attn.proj": "attn1.to_out.0",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": "attn2.to_k attn2.to_v",
    "cross_attn.proj": "attn2.to_out.0",
}
_Z_ATTENTION = {"attention.qkv": "attention.to_q attention.to_k attention.to_v", "attention.out": "attention.to_out.0"}
_FLUX3_STREAMS = ("image", "image_cond")
_FLUX3_BLOCK = {
    **{f"{one}_proj": f"attn.to_{one}" for one in "qkv"},
    "attn_out": "attn.to_out.0",
    "mlp_in": "ff.linear_in",
    "mlp_out": "ff.linear_out",
}
_FLUX3_BLOCKS = (
    _SINGLE,
    ("txt_mode_blocks.", "txt_mode_blocks."),
    *((f"content_mode_blocks.{one}.", f"mode_blocks.{one}.") for one in _FLUX3_STREAMS),
)
_KREA2_BLOCK = {
    **{f"attn.w{one}": f"attn.to_{one}" for one in "qkv"},
    "attn.wo": "attn.to_out.0",
    "attn.gate": "attn.to_gate",
    **{f"mlp.{one}": f"ff.{one}" for one in ("gate", "up", "down")},
}
_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0"}

_TABLES: dict[str, _Table] = {
    FLUX: {
        _OUTSIDE: {
            **_FLUX_ENDS,
            **_pair("time_in", "in_layer", "out_layer", "time_text_embed.timestep_embedder"),
            **_pair("vector_in", "in_layer", "out_layer", "time_text_embed.text_embedder"),
            **_pair("guidance_in", "in_layer", "out_layer", "time_text_embed.guidance_embedder"),
        },
        _DOUBLE: {
            **_FLUX_ATTENTION,
            "img_mod.lin": "norm1.linear",
            "img_mlp.0": "ff.net.0.proj",
            "img_mlp.2": "ff.net.2",
            "txt_mod.lin": "norm1_context.linear",
            "txt_mlp.0": "ff_context.net.0.proj",
            "txt_mlp.2": "ff_context.net.2",
        },
        _SINGLE: {"linear1": f"{_QKV} proj_mlp", "linear2": "proj_out", "modulation.lin": "norm.linear"},
    },
    FLUX2: {
        _OUTSIDE: {
            **_FLUX_ENDS,
            **_pair("time_in", "in_layer", "out_layer", "time_guidance_embed.timestep_embedder"),
            **_pair("guidance_in", "in_layer", "out_layer", "time_guidance_embed.guidance_embedder"),
            "double_stream_modulation_img.lin": "double_stream_modulation_img.linear",
            "double_stream_modulation_txt.lin": "double_stream_modulation_txt.linear",
            "single_stream_modulation.lin": "single_stream_modulation.linear",
        },
        _DOUBLE: {
            **_FLUX_ATTENTION,
            "img_mlp.0": "ff.linear_in",
            "img_mlp.2": "ff.linear_out",
            "txt_mlp.0": "ff_context.linear_in",
            "txt_mlp.2": "ff_context.linear_out",
        },
        _SINGLE: {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"},
    },
    FLUX3: {
        _OUTSIDE: {
            "txt_in": "context_embedder",
            "final_layer.image.linear": "proj_out",
            "final_layer.image.adaLN_modulation.1": "norm_out.linear",
            **{f"emb_in.{one}": f"x_embedders.{one}" for one in _FLUX3_STREAMS},
            **_pair("time_in", "in_layer", "out_layer", "timestep_embedder"),
            **_pair("ref_time_in", "in_layer", "out_layer", "target_timestep_embedder"),
            **{
                f"{stage}_stream_modulations.{one}.lin": f"{stage}_stream_modulations.{one}.linear"
                for stage in ("early", "single")
                for one in (*_FLUX3_STREAMS, "txt")
            },
        },
        **dict.fromkeys(_FLUX3_BLOCKS, _FLUX3_BLOCK),
    },
    KREA2: {
        _OUTSIDE: {
            "first": "img_in",
            "tproj.1": "time_mod_proj",
            "txtfusion.projector": "text_fusion.projector",
            "last.linear": "final_layer.linear",
            **_pair("tmlp", "0", "2", "time_embed"),
            **_pair("txtmlp", "1", "3", "txt_in"),
        },
        ("blocks.", "transformer_blocks."): _KREA2_BLOCK,
        **{
            (f"txtfusion.{one}_blocks.", f"text_fusion.{one}_blocks."): _KREA2_BLOCK for one in ("layerwise", "refiner")
        },
    },
    QWEN21: {("transformer_blocks.", "transformer_blocks."): {"img_mlp.gate_up": "img_mlp.gate_layer img_mlp.proj"}},
    SD3: {
        _OUTSIDE: {
            **_FINAL,
            "x_embedder.proj": "pos_embed.proj",
            **_pair("t_embedder.mlp", "0", "2", "time_text_embed.timestep_embedder"),
            **_pair("y_embedder.mlp", "0", "2", "time_text_embed.text_embedder"),
        },
        ("joint_blocks.", "transformer_blocks."): {
            "x_block.attn.qkv": _QKV,
            "x_block.attn.proj": "attn.to_out.0",
            "x_block.attn2.qkv": "attn2.to_q attn2.to_k attn2.to_v",
            "x_block.attn2.proj": "attn2.to_out.0",
            "x_block.adaLN_modulation.1": "norm1.linear",
            "x_block.mlp.fc1": "ff.net.0.proj",
            "x_block.mlp.fc2": "ff.net.2",
            "context_block.attn.qkv": _ADDED_QKV,
            "context_block.attn.proj": "attn.to_add_out",
            "context_block.adaLN_modulation.1": "norm1_context.linear",
            "context_block.mlp.fc1": "ff_context.net.0.proj",
            "context_block.mlp.fc2": "ff_context.net.2",
        },
    },
    "PixArtTransformer2DModel": {
        _OUTSIDE: {
            **_PIXART_ENDS,
            "x_embedder.proj": "pos_embed.proj",
            "t_block.1": "adaln_single.linear",
            **_pair("t_embedder.mlp", "0", "2", "adaln_single.emb.timestep_embedder"),
            **_pair("csize_embedder.mlp", "0", "2", "adaln_single.emb.resolution_embedder"),
            **_pair("ar_embedder.mlp", "0", "2", "adaln_single.emb.aspect_ratio_embedder"),
        },
        ("blocks.", "transformer_blocks."): {**_PIXART_ATTENTION, "mlp.fc1": "ff.net.0.proj", "mlp.fc2": "ff.net.2"},
    },
    SANA: {
        _OUTSIDE: {
            **_PIXART_ENDS,
            "x_embedder.proj": "patch_embed.proj",
            "t_block.1": "time_embed.linear",
            **_pair("t_embedder.mlp", "0", "2", "time_embed.emb.timestep_embedder"),
        },
        ("blocks.", "transformer_blocks."): {
            **_PIXART_ATTENTION,
            "mlp.inverted_conv.conv": "ff.conv_inverted",
            "mlp.point_conv.conv": "ff.conv_point",
        },
    },
    "ZImageTransformer2DModel": {
        _OUTSIDE: {
            "x_embedder": "all_x_embedder.2-1",
            "final_layer.linear": "all_final_layer.2-1.linear",
            "final_layer.adaLN_modulation.1": "all_final_layer.2-1.adaLN_modulation.1",
        },
        **{(blocks, blocks): _Z_ATTENTION for blocks in ("layers.", "noise_refiner.", "context_refiner.")},
    },
    WAN: {
        _OUTSIDE: {
            "head.head": "proj_out",
            "time_projection.1": "condition_embedder.time_proj",
            "img_emb.proj.1": "condition_embedder.image_embedder.ff.net.0.proj",
            "img_emb.proj.3": "condition_embedder.image_embedder.ff.net.2",
            **_pair("time_embedding", "0", "2", "condition_embedder.time_embedder"),
            **_pair("text_embedding", "0", "2", "condition_embedder.text_embedder"),
        },
        ("blocks.", "blocks."): {
            **{f"self_attn.{one}": f"attn1.{own}" for one, own in _WAN_ATTENTION.items()},
            **{f"cross_attn.{one}": f"attn2.{own}" for one, own in _WAN_ATTENTION.items()},
            **{f"cross_attn.{one}_img": f"attn2.add_{one}_proj" for one in "kv"},
            "ffn.0": "ffn.net.0.proj",
            "ffn.2": "ffn.net.2",
        },
    },
    UNET: {
        _OUTSIDE: {
            "input_blocks.0.0": "conv_in",
            "out.2": "conv_out",
            **_pair("time_embed", "0", "2", "time_embedding"),
            **_pair("label_emb.0", "0", "2", "add_embedding"),
        }
    },
}
_GUIDANCE = "distilled_guidance_layer."
_TABLES[CHROMA] = _TABLES[FLUX] | {
    _OUTSIDE: _FLUX_ENDS | {f"{_GUIDANCE}{one}": f"{_GUIDANCE}{one}" for one in ("in_proj", "out_proj")},
    (f"{_GUIDANCE}layers.", f"{_GUIDANCE}layers."): {"in_layer": "linear_1", "out_layer": "linear_2"},
}
# XLabs' names, and ComfyUI's for the attention's rows of a single block.
_FLUX_ALIASES: _Table = {
    _DOUBLE: {
        "processor.qkv_lora1": _QKV,
        "processor.proj_lora1": "attn.to_out.0",
        "processor.qkv_lora2": _ADDED_QKV,
        "processor.proj_lora2": "attn.to_add_out",
    },
    _SINGLE: {"processor.qkv": _QKV, "processor.proj": "proj_out", "linear1_qkv": _QKV},
}
_ALIASES = {FLUX: _FLUX_ALIASES, CHROMA: _FLUX_ALIASES, FLUX3: {blocks: {"qkv": _QKV} for blocks in _FLUX3_BLOCKS}}
_RESNET = {
    "conv1": "in_layers.2",
    "conv2": "out_layers.3",
    "time_emb_proj": "emb_layers.1",
    "conv_shortcut": "skip_connection",
}
_IN_UNET_BLOCK = re.compile(r"(?:(down|up)_blocks\.(\d+)|mid_block)\.(\w+)\.(\d+)\.(.+)")


def to_read(denoiser: str, layers: Collection[str]) -> Originals:
    """All other names of a model's `layers`. `denoiser` is its class's name."""
    found = _expand(_TABLES.get(denoiser, {}), layers)
    found |= _unet_blocks(layers) if denoiser == UNET else _expand(_ALIASES.get(denoiser, {}), layers)
    return {original: own for original, own in found.items() if all(name in layers for name in own)}


def to_write(denoiser: str, adapted: Collection[str]) -> Originals:
    """The original layers that hold any of `adapted`. A UNet's blocks have none: kohya takes diffusers' names too."""
    found = _expand(_TABLES.get(denoiser, {}), adapted)
    return {original: own for original, own in found.items() if any(name in adapted for name in own)}


def _expand(table: _Table, layers: Collection[str]) -> Originals:
    found = {}
    for (theirs, ours), names in table.items():
        blocks = {match[1] for name in layers if (match := re.match(rf"{ours}(\d+\.)", name))} if ours else {""}
        for block in blocks:
            for original, own in names.items():
                found[theirs + block + original] = tuple(ours + block + name for name in own.split())
    return found


def _unet_blocks(layers: Collection[str]) -> Originals:
    """The original numbers its blocks through all levels, and each holds a resnet and what follows it."""
    per_level = sum(bool(re.fullmatch(r"up_blocks\.0\.resnets\.\d+\.conv1", name)) for name in layers)
    found: Originals = {}
    for match in filter(None, map(_IN_UNET_BLOCK.fullmatch, layers)):
        way, level, kind, number, rest = match.groups()
        first, at, attends = int(level or 0) * per_level, int(number), int(kind == "attentions")
        rest = _RESNET.get(rest, rest)
        if kind == "downsamplers":
            original = f"input_blocks.{first + per_level}.0.op"
        elif kind == "upsamplers":
            place = 1 + any(name.startswith(f"up_blocks.{level}.attentions.") for name in layers)
            original = f"output_blocks.{first + per_level - 1}.{place}.conv"
        elif way == "down":
            original = f"input_blocks.{first + at + 1}.{attends}.{rest}"
        elif way == "up":
            original = f"output_blocks.{first + at}.{attends}.{rest}"
        else:
            original = f"middle_block.{2 * at + attends}.{rest}"
        found[original] = (match[0],)
    return found
