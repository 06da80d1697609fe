"""The adapter of a kohya config: its own networks, and LyCORIS. The GUI has their arguments among its other keys."""

import re

from orchestrator.importing import adapters, kohya_layers
from orchestrator.importing.config import Config
from orchestrator.importing.draft import FLOWS, LIKE_FLUX, UNET_TRANSFORMERS, UNETS, Draft
from orchestrator.importing.notes import Kind

_TIME = r"time_embedding\.linear_\d"
# LyCORIS' presets: a UNet's targets, whether 3 × 3 convolutions are adapted, and whether the text encoders are.
_PRESETS = {
    "full": ([UNET_TRANSFORMERS, _TIME], True, True),
    "full-lin": ([UNET_TRANSFORMERS, _TIME, "time_emb_proj", "conv_shortcut"], False, True),
    "attn-mlp": ([UNET_TRANSFORMERS], False, True),
    "attn-only": ([adapters.ATTENTION], False, True),
    "unet-only": ([UNET_TRANSFORMERS, _TIME], True, False),
    "unet-transformer-only": ([UNET_TRANSFORMERS], False, False),
}


def convert(draft: Draft, config: Config, network: Config, is_gui: bool) -> None:
    own, module, title = config if is_gui else network, config.text("network_module"), config.text("LoRA_type")
    is_lycoris = "lycoris" in f"{module}{title}".lower() or title == "LoCon"
    if is_gui and title:
        name = re.sub(r"^(LyCORIS/|Kohya )(?=Lo(Con|Ha|Kr)$)", "", "lora" if title in ("Standard", "Flux1") else title)
        cited = config.cite("LoRA_type")
    elif is_lycoris:
        name, cited = network.text("algo", default="lora"), config.cite("network_module") + network.cite("algo")
    else:
        known = re.fullmatch(r"networks\.(lora|loha|lokr)(_flux|_sd3)?", module or "networks.lora")
        name, cited = known[1] if known else module, config.cite("network_module")
    kind = adapters.choose(draft, cited, name, own.cite("dora_wd") if is_lycoris and own.is_on("dora_wd") else None)
    if not own.flag("wd_on_output", default=True):
        adapters.on_inputs(draft, own.cite("wd_on_output"))
    unet_rate, rates = config.number("unet_lr", default=None), config.numbers("text_encoder_lr")
    if config.flag("network_train_text_encoder_only") or (is_gui and unet_rate == 0 and any(rates)):
        raise draft.cannot_train(config.cite("network_train_text_encoder_only", "unet_lr"), "the text encoder alone")

    rank, alpha = config.whole("network_dim", default=4, least=1), config.number("network_alpha", default=1)
    targets = ["all-linear" if draft.family in FLOWS else UNET_TRANSFORMERS]
    draft.lora(config, rank, alpha or rank, "network_alpha", targets)
    has_text = True
    if is_lycoris:
        has_text = _lycoris(draft, own, "LyCORIS_preset" if is_gui else "preset")
    elif draft.family in UNETS:
        if own.is_on("conv_dim") and title != "Standard":
            draft.convolutions(own.whole("conv_dim"), own.number("conv_alpha", default=1))
        if kind == "lora":
            kohya_layers.of_a_unet(draft, own)
    elif draft.family in LIKE_FLUX:
        kohya_layers.of_flux(draft, own)
    if kind == "lokr":
        cited = config.cite("network_dim", "network_alpha") + own.cite("full_matrix") * own.is_on("full_matrix")
        adapters.lokr(draft, cited, own.whole("factor", default=-1, least=-1), own.flag("full_matrix"))
    for key in ("use_tucker", "use_cp", "use_scalar", "decompose_both"):
        if (is_lycoris or kind != "lora") and own.is_on(key):
            draft.note(Kind.MINOR, own.cite(key), "The adapter has its plain form, without further factors.")
    network.ignore("bypass_mode")
    adapters.dropout(draft, config.number("network_dropout") or network.number("dropout"))
    _weights(draft, config)

    is_frozen = bool(rates) and not any(rates) and (not is_gui or bool(unet_rate))
    if has_text and not (config.flag("network_train_unet_only") or is_frozen or draft.family == "chroma"):
        # Only SD3's network takes a rate for each CLIP. FLUX.1's second is T5's.
        rates = (
            rates[: 2 if draft.family == "sd3" else 1] if any(rates) else [config.number("learning_rate", default=2e-6)]
        )
        draft.text_encoder(config.cite("text_encoder_lr", "network_train_unet_only"), rates)


def _lycoris(draft: Draft, own: Config, key: str) -> bool:
    """Returns whether its preset adapts the text encoders."""
    if (preset := own.text(key, default="full")) not in _PRESETS:
        reason = "The layers of the transformer blocks are adapted. model.lora.targets chooses others."
        draft.note(Kind.MAJOR, own.cite(key), reason)
    targets, has_convolutions, has_text = _PRESETS.get(preset, _PRESETS["attn-mlp"])
    if draft.family in UNETS:
        rank = own.whole("conv_dim", default=draft["model.lora.rank"]) if has_convolutions else 0
        if rank:
            draft.convolutions(rank, own.number("conv_alpha", default=draft["model.lora.alpha"]))
            reason = "The UNet's first and last convolutions are not adapted. Add conv_(in|out) to model.lora.targets."
            draft.note(Kind.MINOR, own.cite(key), reason)
        draft["model.lora.targets"] = _PRESETS["full-lin"][0] if has_convolutions and not rank else targets
    elif preset == "attn-only":
        draft["model.lora.targets"] = targets
    own.ignore("conv_(dim|alpha)")
    return has_text


def _weights(draft: Draft, config: Config) -> None:
    draft["model.lora.init"] = draft.path(config, "network_weights", "lora_network_weights")
    if config.flag("dim_from_weights"):
        draft.note(Kind.TO_DO, config.cite("dim_from_weights"), "Set model.lora.rank and alpha to those of the file.")
    if merged := config.take("base_weights"):
        files = merged if isinstance(merged, list) else [merged]
        draft["model.merge"] = [draft.path(config.child({"base_weights": one}, ""), "base_weights") for one in files]
        if set(config.numbers("base_weights_multiplier")) - {1}:
            draft.note(Kind.MAJOR, config.cite("base_weights_multiplier"), "model.merge adds each LoRA at strength 1.")
