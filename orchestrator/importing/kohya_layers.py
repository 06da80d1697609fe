"""kohya's ranks for each block of a UNet, and for each kind of layer in FLUX.1, as targets and patterns."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.importing.config import Config
from orchestrator.importing.draft import Draft

_BLOCK_KEYS = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas")
_SD_BLOCKS, _SDXL_BLOCKS = 25, 23
_OF_FLUX = {
    "double": {
        "img_attn_dim": r"attn\.to_([qkv]|out\.0)", "txt_attn_dim": r"attn\.(add_._proj|to_add_out)",
        "img_mlp_dim": r"ff\..*", "txt_mlp_dim": r"ff_context\..*",
        "img_mod_dim": r"norm1\.linear", "txt_mod_dim": r"norm1_context\.linear",
    },
    "single": {"single_dim": r"(attn\.to_[qkv]|proj_(mlp|out))", "single_mod_dim": r"norm\.linear"},
}  # fmt: skip


class _Module(NamedTuple):
    place: int
    """In kohya's lists."""
    name: str


def _unet_modules(is_xl: bool) -> Iterator[_Module]:
    levels, middle = (3, (10, 11, 12)) if is_xl else (4, (12, 12, 12))
    for level in range(levels):
        for side, first, layers, plain in (("down", 1 + is_xl, 2, 0 if is_xl else 3), ("up", 13, 3, 2 if is_xl else 0)):
            block, start = rf"{side}_blocks\.{level}", first + 3 * level
            for at in range(layers):
                kinds = ("resnets",) if level == plain else ("resnets", "attentions")
                yield from (_Module(start + at, rf"{block}\.{kind}\.{at}") for kind in kinds)
            if level < levels - 1:
                yield _Module(start + 2, rf"{block}\.{side}samplers\.0")
    for place, name in zip(middle, (r"resnets\.0", r"attentions\.0", r"resnets\.1"), strict=True):
        yield _Module(place, rf"mid_block\.{name}")


def of_a_unet(draft: Draft, config: Config) -> None:
    """The draft has the ranks and alphas that a list leaves unset. The lists' length tells the model."""
    if not config.is_on(*_BLOCK_KEYS):
        return
    given = {key: config.numbers(key) for key in _BLOCK_KEYS}
    length = len(next(filter(None, given.values())))
    for key, values in given.items():
        if values and (len(values) != length or length not in (_SD_BLOCKS, _SDXL_BLOCKS)):
            raise config.wrong([key], f"{_SD_BLOCKS} numbers for Stable Diffusion, or {_SDXL_BLOCKS} for SDXL")
    if not given["conv_block_dims"]:  # kohya then takes no notice of their alphas
        given["conv_block_alphas"] = []
    conv_rank, conv_alpha = (draft.settings.pop(f"model.lora.conv_{key}", None) for key in ("rank", "alpha"))
    usual = (draft["model.lora.rank"], draft["model.lora.alpha"], conv_rank or 0, conv_alpha or 1)
    ranks, alphas, conv_ranks, conv_alphas = (
        own or [one] * length for own, one in zip(given.values(), usual, strict=True)
    )
    layers: dict[str, tuple[float, float]] = {}
    for place, name in sorted(_unet_modules(length == _SDXL_BLOCKS)):
        if "attentions" in name:
            layers[rf"{name}\..*"] = ranks[place], alphas[place]
        elif conv_rank or given["conv_block_dims"]:
            layers[rf"{name}\.conv\d?"] = conv_ranks[place], conv_alphas[place]
            if "resnets" in name:
                layers[rf"{name}\.(time_emb_proj|conv_shortcut)"] = ranks[place], alphas[place]
    _assign(draft, layers)


def of_flux(draft: Draft, config: Config) -> None:
    layers: dict[str, tuple[float, float]] = {}
    rank, alpha, chosen = (
        draft["model.lora.rank"],
        draft["model.lora.alpha"],
        config.text("train_blocks", default="all"),
    )
    is_usual = True
    for kind, parts in _OF_FLUX.items():
        numbers = _indices(config, f"train_{kind}_block_indices")
        numbers = numbers if chosen in ("all", kind) else ""
        present = {key: name for key, name in parts.items() if draft.family == "flux" or "_mod_" not in key}
        ranks = {name: config.whole(key, default=rank) for key, name in present.items()}
        is_usual &= numbers == r"\d+" and set(ranks.values()) == {rank}
        blocks = "single_transformer_blocks" if kind == "single" else "transformer_blocks"
        layers |= {rf"{blocks}\.{numbers}\.{name}": (own, alpha) for name, own in ranks.items() if numbers}
    if not is_usual:
        _assign(draft, layers)


def _indices(config: Config, key: str) -> str:
    """`0,5-8` as a pattern, which is empty for none."""
    if (given := config.text(key, default="all").replace(" ", "")) in ("all", "none"):
        return r"\d+" if given == "all" else ""
    if not re.fullmatch(r"\d{1,2}(-\d{1,2})?(,\d{1,2}(-\d{1,2})?)*", given):
        raise config.wrong([key], "all, none, or numbers such as 0,5-8")
    spans = [list(map(int, one.split("-"))) for one in given.split(",")]
    return f"({'|'.join(map(str, sorted({at for span in spans for at in range(span[0], span[-1] + 1)})))})"


def _assign(draft: Draft, layers: dict[str, tuple[float, float]]) -> None:
    """Those of rank 0 are not adapted, and an alpha of 0 is the rank."""
    kept = {name: (rank, alpha or rank) for name, (rank, alpha) in layers.items() if rank}
    if not kept:
        raise JobError("The config's ranks and blocks leave no layer of the denoiser to adapt. Correct them.")
    draft["model.lora.targets"] = list(kept)
    for at, key in enumerate(("model.lora.rank", "model.lora.alpha")):
        draft[f"{key}_pattern"] = {name: own[at] for name, own in kept.items() if own[at] != draft[key]} or None
