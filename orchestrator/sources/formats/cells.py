"""What a table's cell of images holds: a link to a file, a file in some spelling, or pixels.

A shard is *inline* if the listing found more in it than links and files' plain bytes. Only then does its spec say so,
and only then is the rest read, so that a stored shard always gives the same samples.
"""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.errors import Unusable
from orchestrator.sources.base import ImageRef, Keep
from orchestrator.sources.formats.columns import Columns, plain
from orchestrator.sources.images import arrays, as_text

LINK_KEYS = ("path", "url")
CONTENT_KEYS = ("bytes", "data", "base64", "b64", "b64_json", "content")
Row = dict[str, Any]

_NOT_INLINE = "holds an image, where the listing found only paths or URLs. Put such rows in a file of their own"
_VIDEO_NOT_INLINE = "holds a video, among paths or URLs. Put such rows in a file of their own, and set data.frames"


def content(cell: object, row: Mapping[str, Any]) -> bytes | str | None:
    """An image file's bytes, or its path or URL. `row` may have the height and width of pixels that have no shape."""
    if isinstance(cell, Unusable):
        raise cell
    if isinstance(cell, str):
        return as_text.file_or_link(cell)
    if isinstance(cell, bytes):
        return _of_bytes(cell, row)
    if isinstance(cell, np.ndarray):
        return _of_array(cell, row)
    if isinstance(cell, Mapping):
        found = (content(cell.get(key), cell) for key in (*CONTENT_KEYS, *LINK_KEYS))
        return next(filter(None, found), None)
    if not isinstance(cell, list) or not (items := [item for item in cell if item is not None]):
        return None
    if (numbers := _numbers(items)) is not None:
        return _of_array(numbers, row)
    if len(items) > 1:
        raise arrays.several(len(items))
    return content(items[0], row)


def is_inline(cell: object, reads_videos: bool = True) -> bool:
    """Whether a cell of a text table is more than a link. A video that is not read makes no shard sequential."""
    if not isinstance(cell, str):
        return bool(cell)
    return as_text.holds_image(cell) and (reads_videos or not as_text.holds_bare_video(cell))


def image_in(cell: object, row: Mapping[str, Any]) -> bytes | None:
    """The cell's image, if it is plainly one."""
    try:
        found = content(cell, row)
    except Unusable:
        return None
    return found if isinstance(found, bytes) and as_text.is_image(found) else None


def take_images(row: Row, chosen: Columns, file: ImageRef, index: int, keep: Keep, inline: bool) -> Row:
    """The row as `Columns.record` wants it. Its images go to `keep`, and no further."""

    def take(cell: object, part: str) -> object:
        try:
            found = content(cell, row) if inline else _plain_content(cell, row)
        except Unusable as error:
            return error
        if not isinstance(found, bytes) or not found:
            return found
        keep(part, found)
        return file._replace(size=len(found), part=part)

    taken, lists = dict(row), chosen.lists if chosen.paired else ()
    for column in dict.fromkeys(chosen.images.values()):
        if column in lists:
            taken[column] = [take(one, f"{index}/{column}/{at}") for at, one in enumerate(items_of(row.get(column)))]
        else:
            taken[column] = take(row.get(column), f"{index}/{column}")
    return taken


def items_of(cell: object) -> list[object]:
    """The pictures of a cell that may hold several."""
    if isinstance(cell, np.ndarray) and cell.ndim == 4:
        return list(cell)
    return cell if isinstance(cell, list) and not _is_of_numbers(cell) else [cell]


def _plain_content(cell: object, row: Row) -> bytes | str | None:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path") or cell.get("url")
    if isinstance(cell, str) and as_text.holds_image(cell):
        raise Unusable(_VIDEO_NOT_INLINE if as_text.holds_bare_video(cell) else _NOT_INLINE)
    return content(cell, row) if isinstance(cell, str | bytes | Unusable) else None


def _of_bytes(data: bytes, row: Mapping[str, Any]) -> bytes:
    if data.startswith(b"\x93NUMPY"):
        try:
            array = np.load(io.BytesIO(data), allow_pickle=False)
        except (ValueError, MemoryError):
            array = None
        if array is None or array.dtype.kind not in "buif":
            raise Unusable("holds a NumPy file that is damaged, or is not of numbers")
        return arrays.to_file(array)
    data = as_text.file_in(data)
    if as_text.is_file(data) or (pixels := _by_stated_size(np.frombuffer(data, np.uint8), row)) is None:
        return data
    return arrays.to_file(pixels)


def _of_array(array: np.ndarray, row: Mapping[str, Any]) -> bytes:
    if array.ndim != 1:
        return arrays.to_file(array)
    if (pixels := _by_stated_size(array, row)) is not None:
        return arrays.to_file(pixels)
    if array.dtype.kind in "iu" and as_text.is_file(data := array.astype(np.uint8).tobytes()):
        return data
    raise Unusable("holds a flat list of numbers, and no height and width that fit it. Store its shape")


def _by_stated_size(values: np.ndarray, row: Mapping[str, Any]) -> np.ndarray | None:
    stated = {plain(str(name)): cell for name, cell in row.items()}
    try:
        shape = [int(side) for side in stated["shape"]] if "shape" in stated else []
        shape = shape or [
            height := int(stated["height"]),
            width := int(stated["width"]),
            len(values) // height // width,
        ]
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None
    if min(shape) < 1 or math.prod(shape) != len(values):
        return None
    if "nchannels" in stated and shape[-1] in (3, 4):  # Spark's images are in OpenCV's order, blue first
        return values.reshape(shape)[..., [2, 1, 0, 3][: shape[-1]]]
    return values.reshape(shape)


def _is_of_numbers(items: list[Any]) -> bool:
    """Nested lists of numbers, which are text when they come from JSON."""
    first: object = items
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, int | float) or (isinstance(first, str) and first.lstrip("-").replace(".", "").isdigit())


def _numbers(items: list[Any]) -> np.ndarray | None:
    if not _is_of_numbers(items):
        return None
    try:
        array = np.array(items, np.float32)
    except (TypeError, ValueError):
        raise Unusable("holds lists of numbers that differ in length") from None
    # JSON does not tell 1.0 from 1, but a picture of only 0 and 1 is black as bytes, and so is meant as fractions.
    return array.astype(np.int64) if array.ndim == 1 and array.max() > 1 else array
