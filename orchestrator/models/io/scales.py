"""The scales of a single file that is stored in fp8, as ComfyUI and musubi-tuner write them.

A layer's weight is what the file holds, times its `scale_weight` or `weight_scale`. A job is checked by the header
alone, without torch.
"""

import json
import math
import re
from collections.abc import Iterator

from orchestrator.errors import JobError
from orchestrator.models.types import Json, Tensor

FP8 = ("F8_E4M3", "F8_E5M2")
_WIDE = ("F64", "F32", "BF16", "F16")
_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_SCALE = re.compile(r"(.*)\.(scale_weight|weight_scale)")
# The scales of a layer's input serve only matrix products in fp8.
_NO_WEIGHT = re.compile(r"(.*\.)?(scaled_fp8|scale_weight|weight_scale|scale_input|input_scale|comfy_quant)")
_OF_OTHER_KINDS = re.compile(r".*\.(absmax|SCB|qweight|_data|pre_quant_scale|(weight_scale|scale_weight)_\w+)")
_PART = re.compile(r"(vae|first_stage_model|cond_stage_model|conditioner\.embedders\.\d+)\.|")
_DENOISER = "model.diffusion_model."


def is_weight(name: str) -> bool:
    """As opposed to a scale, or a mark of how the file is quantised."""
    return name != "__metadata__" and not _NO_WEIGHT.fullmatch(name)


def find(header: Json, title: str) -> dict[str, str]:
    """The name of each scale, by that of its weight. Any other quantisation is refused."""
    scales = {f"{match[1]}.weight": name for name in header if (match := _SCALE.fullmatch(name))}
    noted = _noted_layers(header, title)
    for name, entry in header.items():
        if _OF_OTHER_KINDS.fullmatch(name):
            raise _other_kind(title, f"it has {name}")
        if name.endswith(".weight") and entry["dtype"] not in (*FP8, *_WIDE):
            raise _other_kind(title, f"{name} is stored as {entry['dtype']}")
    for weight, settings in noted.items():
        check_settings(settings, weight, title)
    for weight, scale in scales.items():
        if header[scale]["dtype"] not in _WIDE:
            raise _other_kind(title, f"{scale} is stored as {header[scale]['dtype']}")
        if weight not in header:
            raise damaged(title, f"{scale} has no {weight}")
        if not _fits(found := header[scale]["shape"], shape := header[weight]["shape"]):
            kinds = "one scale, one for each row, nor one for each block of a row"
            raise damaged(title, f"{scale} has the shape {found}, which for a weight of {shape} is neither {kinds}")
    if lacking := sorted({*noted, *_scaled_weights(header)} - set(scales)):
        raise damaged(title, f"{lacking[0]} has no scale")
    if (marks := [name for name in header if name.endswith("scaled_fp8")]) and not scales:
        raise damaged(title, f"it has only the mark {marks[0]}, and no scale")
    return scales


def _scaled_weights(header: Json) -> Iterator[str]:
    """The linear layers in fp8, of each part that has any scale or mark. Convolutions and embeddings go without."""
    parts = {_part_of(name) for name in header if _NO_WEIGHT.fullmatch(name)}
    for name, entry in header.items():
        is_linear = name.endswith(".weight") and len(entry["shape"]) == 2 and "embedding.weight" not in name
        if is_linear and entry["dtype"] in FP8 and _part_of(name) in parts:
            yield name


def _part_of(name: str) -> str:
    return match[0] if (match := _PART.match(name)) else ""


def _noted_layers(header: Json, title: str) -> Json:
    """The settings in ComfyUI's notes, by weight. They may name a denoiser's layers without its prefix."""
    if (note := (header.get("__metadata__") or {}).get("_quantization_metadata")) is None:
        return {}
    try:
        layers = json.loads(note)["layers"].items()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise damaged(title, "its _quantization_metadata cannot be read") from None
    named = {f"{start}{layer}.weight": settings for layer, settings in layers for start in ("", _DENOISER)}
    return {weight: settings for weight, settings in named.items() if weight in header}


def check_settings(settings: object, layer: str, title: str) -> None:
    """Those of one layer: in the notes, or as the JSON in its `comfy_quant`."""
    settings = settings if isinstance(settings, dict) else {"format": settings}
    if settings.get("format") not in _FORMATS or settings.get("convrot"):
        raise _other_kind(title, f"{layer} has the settings {json.dumps(settings)[:200]}")


def _fits(scale: list[int], weight: list[int]) -> bool:
    if math.prod(scale) == 1 or (weight and scale[:1] == weight[:1] and math.prod(scale) == weight[0]):
        return True
    in_blocks = len(weight) == 2 and len(scale) == 3 and (scale[0], scale[2]) == (weight[0], 1)
    return in_blocks and scale[1] > 0 and weight[1] % scale[1] == 0


def applied(weight: Tensor, scale: Tensor) -> Tensor:
    """In fp32. `scale` is one number, or has the same rows as `weight`."""
    if scale.numel() == 1:
        return weight.float() * scale.float().view(())
    blocks = weight.float().view(len(weight), scale[0].numel(), -1)
    return (blocks * scale.float().view(len(weight), -1, 1)).view(weight.shape)


def _other_kind(title: str, sign: str) -> JobError:
    remedy = "Give the unquantised checkpoint or one in fp8, and set model.quantize"
    return JobError(f"{title} is quantised with scales of a kind that cannot be read: {sign}. {remedy}.")


def damaged(title: str, fault: str) -> JobError:
    remedy = "Download it again, or give the unquantised checkpoint and set model.quantize"
    return JobError(f"{title} is quantised with scales, but {fault}. {remedy}.")
