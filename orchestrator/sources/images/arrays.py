"""Arrays of pixels as image files, so that the rest of a sample's way is that of any other image."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from orchestrator.errors import Unusable

MAX_VALUES = 1 << 26
"""Of one array. Parquet takes some 15 bytes of memory to read each."""
TOO_MANY_VALUES = f"over the limit of {MAX_VALUES:,} values for an array of pixels"
_CHANNELS = (1, 2, 3, 4)


def several(number: int) -> Unusable:
    """One caption may describe any of them, or an edit from one to the next."""
    return Unusable(f"holds {number} images, and a sample has one. Give each its own row, or its own column")


def shaped(values: np.ndarray, shape: Sequence[int], permutation: Sequence[int] | None = None) -> np.ndarray:
    """`permutation` is that of Arrow's tensor types."""
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise Unusable(f"holds {values.size:,} values, which do not fill its shape {tuple(shape)}")
    stored = values.reshape(shape)
    if not permutation:
        return stored
    array = stored.transpose(permutation)
    # pyarrow writes the inverse of the permutation that Arrow specifies, which puts the channels in the middle.
    inverse = array.ndim == 3 and array.shape[0] not in _CHANNELS and array.shape[2] not in _CHANNELS
    return stored.transpose(np.argsort(permutation)) if inverse else array


def to_file(array: np.ndarray) -> bytes:
    """An uncompressed TIFF of (height, width), (height, width, channels) or (channels, height, width)."""
    if array.size > MAX_VALUES:
        raise Unusable(f"is {TOO_MANY_VALUES}")
    if array.ndim == 4 and len(array) > 1:
        raise several(len(array))
    array = array[0] if array.ndim == 4 and len(array) else array
    if array.ndim == 3 and array.shape[2] not in _CHANNELS and array.shape[0] in _CHANNELS:
        array = array.transpose(1, 2, 0)
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise Unusable(f"holds an array of shape {array.shape}, and not height x width with up to 4 channels")
    pixels, file = _in_bytes(array), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(file, "TIFF")
    return file.getvalue()


def _in_bytes(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    least, most = float(array.min()), float(array.max())
    if array.dtype.kind in "fb":
        white = 1 if most <= 1.5 else 255
        fits = least >= -0.05 * white and most <= 1.5 * white  # resizing overshoots a little
    else:
        white = 65535 if array.dtype == np.uint16 and most > 255 else 255
        fits = least >= 0 and most <= white
    if not fits:  # normalised by a mean and a deviation that the table does not tell
        raise Unusable("holds values that are not pixels from 0 to 255, or from 0 to 1. Store them unnormalised")
    scaled = array.astype(np.float32)
    scaled *= 255 / white
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
