"""What each kind of model stage returns, as it is kept, and what that makes of a draw."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.job import DataSet
from orchestrator.schedule import SampleDraw
from orchestrator.seeding import seed_for
from orchestrator.sources import captions
from orchestrator.sources.base import Sample
from orchestrator.sources.stage_calls import PICTURES, Call
from orchestrator.sources.user_stages import checked_caption

_MOST_DIMENSIONS = 16_384
_ASPECT_TOLERANCE = 0.03


def checked(call: Call, result: Any, sample: Sample, size: tuple[int, int]) -> Any:
    """A value that JSON holds, or a PIL image. `size` is that of the image that the stage was given."""
    if hasattr(result, "detach"):  # a tensor, perhaps on a GPU, and in a precision that NumPy lacks
        result = result.detach().cpu()
        result = (result.float() if result.is_floating_point() else result).numpy()
    if call.kind == "caption":
        return checked_caption(call, result, sample)
    if call.kind in PICTURES:
        return _picture(call, result, sample, size)
    if call.stage.max_similarity is not None:
        return _vector(call, result, sample)
    number = result.item() if getattr(result, "shape", None) == () else result
    if call.kind == "filter" and call.stage.min_score is None:
        if not isinstance(number, int) or number not in (0, 1):
            raise call.complaint(result, sample, "True or False, or give it a min_score")
        return bool(number)
    if call.kind == "filter" and isinstance(number, bool):
        raise call.complaint(result, sample, "a score, or remove its min_score")
    if not (isinstance(number, Real) and math.isfinite(number)) or (call.kind == "weight" and number < 0):
        raise call.complaint(result, sample, "a finite number" + (" from 0 up" if call.kind == "weight" else ""))
    return float(number)


def _picture(call: Call, result: Any, sample: Sample, size: tuple[int, int]) -> Image.Image:
    picture = result
    if isinstance(result, np.ndarray) and result.size and result.ndim >= 2 and result.shape[2:] in ((), (3,)):
        if result.dtype == np.uint8:
            picture = Image.fromarray(result)
        elif result.dtype.kind in "bf" and 0 <= result.min() <= result.max() <= 1:
            picture = Image.fromarray(np.round(result * 255.0).astype(np.uint8))
    if not isinstance(picture, Image.Image) or picture.mode[0] in "IF":  # deeper ones would be clipped
        wanted = "an 8-bit PIL image, or an array (height, width) or (height, width, 3) of uint8 or from 0 to 1"
        raise call.complaint(result, sample, wanted)
    if call.kind == "image":
        if abs(math.log(picture.width * size[1] / (picture.height * size[0]))) > _ASPECT_TOLERANCE + 1 / min(size):
            raise call.complaint(result, sample, f"an image of the same shape as its own, {size}, at any scale")
        return picture if picture.mode in ("RGB", "RGBA") else picture.convert("RGB")
    if call.kind == "mask" and picture.has_transparency_data:
        picture = picture.convert("RGBA").getchannel("A")
    grey = call.kind == "mask" or picture.mode in ("1", "L")
    return picture.convert("L" if grey else "RGB").resize(size, Image.Resampling.BILINEAR)


def png(picture: Image.Image) -> bytes:
    file, plain = io.BytesIO(), picture.copy()
    plain.info = {}  # a profile or an orientation would be applied again
    plain.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _vector(call: Call, result: Any, sample: Sample) -> str:
    try:
        vector = np.asarray(result, np.float64)
    except (TypeError, ValueError):
        vector = np.zeros(0)
    if vector.ndim != 1 or not 0 < len(vector) <= _MOST_DIMENSIONS or not np.isfinite(vector).all():
        raise call.complaint(result, sample, f"a vector of up to {_MOST_DIMENSIONS:,} finite numbers")
    return base64.b64encode((vector / (np.linalg.norm(vector) or 1)).astype("<f2").tobytes()).decode()


def vector_of(output: str) -> np.ndarray:
    """Of length 1, or all zeros."""
    vector = np.frombuffer(base64.b64decode(output), "<f2").astype(np.float32)
    return vector / (np.linalg.norm(vector) or np.float32(1))


def refuses(call: Call, output: Any) -> bool:
    """By this output alone. A vector must first be compared."""
    if call.kind != "filter" or call.stage.max_similarity is not None:
        return False
    return not output if call.stage.min_score is None else bool(output < call.stage.min_score)


def applied(draw: SampleDraw, calls: Sequence[Call], outputs: Mapping[int, Any], options: DataSet) -> SampleDraw:
    """`outputs` are by position in `calls`. A new caption gets the data set's options, as a written one does."""
    sample = draw.sample
    for at, output in sorted(outputs.items()):
        if (kind := calls[at].kind) == "caption":
            if calls[at].runs_again or output == sample.written:  # so its other captions stay
                continue
            sample = sample._replace(written=output, captions=captions.variants([output] if output else [], options))
            chosen = seed_for(draw.stage_seed, "caption") % max(1, len(sample.captions)) if draw.stage_seed else 0
            draw = draw._replace(caption="" if draw.dropped else (*sample.captions, "")[chosen], common=False)
        elif kind == "weight":
            sample = sample._replace(weight=sample.weight * output)
        elif kind in PICTURES:
            image = sample.fields["image"]  # its size has chosen the bucket, and is what SDXL is told
            made = output._replace(width=image.width, height=image.height)
            sample = sample._replace(fields=sample.fields | {PICTURES[kind]: made})
    return draw._replace(sample=sample)
