"""What the user of an export must set in order to draw as it was trained, and its weights cannot say."""

from collections.abc import Iterator

from orchestrator.job import Model
from orchestrator.models import zero_snr
from orchestrator.models.family import Family


def clip_skip(family: Family) -> int:
    """That in force, which is 1 for a family that takes none."""
    return getattr(family, "clip_skip", 1)


def for_a_lora(family: Family, model: Model) -> dict[str, str]:
    """Under kohya's names. ComfyUI and A1111 take the marks `v_pred` and `ztsnr` only from a whole checkpoint."""
    notes: dict[str, object] = {}
    if model.zero_terminal_snr:
        notes["ss_zero_terminal_snr"] = True
        notes["ss_v_parameterization"] = family.scheduler_config.get("prediction_type") == "v_prediction"
    notes |= {"ss_clip_skip": skip} if (skip := clip_skip(family)) > 1 else {}
    notes |= {"ss_max_token_length": model.caption_tokens} if family.clip_chunks > 1 else {}
    return {name: str(one) for name, one in notes.items()}


def advice(family: Family, model: Model) -> Iterator[str]:
    """For the model card, in Markdown."""
    if model.zero_terminal_snr:
        yield (
            "It was trained with zero terminal SNR, and needs that noise schedule. In ComfyUI, add "
            "ModelSamplingDiscrete with `zsnr`, and RescaleCFG."
        )
    if (skip := clip_skip(family)) > 1:
        yield f"Use clip skip {skip}, which is -{skip} in ComfyUI and `clip_skip={skip - 1}` in diffusers."
    if family.clip_chunks > 1:
        yield (
            f"It was trained on captions of up to {model.caption_tokens} tokens, in chunks of 75. ComfyUI and A1111 "
            "read long prompts in chunks too. diffusers cuts a prompt after the first, unless given `prompt_embeds`."
        )


def loading(family: Family, model: Model, has_scheduler: bool) -> Iterator[str]:
    """The lines of the card's code that adjust `pipeline`, once it has all its weights."""
    if model.zero_terminal_snr and not has_scheduler:
        config = family.scheduler_config
        settings = {key: config[key] for key in ("clip_sample", *zero_snr.SETTINGS) if key in config}
        yield f"pipeline.scheduler = diffusers.{family.parts.index['scheduler'][1]}.from_config("
        yield f"    pipeline.scheduler.config, {', '.join(f'{key}={one!r}' for key, one in settings.items())}"
        yield ")"
    if (skip := clip_skip(family)) > 1:
        yield f"del pipeline.text_encoder.encoder.layers[-{skip - 1}:]  # clip skip {skip}"
