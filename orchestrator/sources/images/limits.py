"""How large an image may be. Its header tells, so one that is too large is refused before it takes any memory."""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin

from orchestrator.errors import Unusable

MAX_PIXELS = 300_000_000
MAX_DECODING_BYTES = 10**9
"""For the file, its pixels and the decoder's buffers; and for all the images that one process decodes at a time."""
TOO_MANY_PIXELS = f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels"

_TOO_MUCH_MEMORY = f"decoding it would take over the limit of {MAX_DECODING_BYTES // 10**9} GB of memory"
_BUFFER_BYTES = {"WEBP": 12, "AVIF": 10, "HEIF": 8}  # for each pixel, as measured
_SIDE_BYTES = 32  # a pointer for each row, and a few whole rows: they count where an image is a thin line

_room, _taken = threading.Condition(), 0


def check(image: Image.Image, file_bytes: int) -> None:
    _check(image.size, f"{image.mode} {image.format}", _memory(image) + file_bytes)


def check_webp(data: bytes) -> None:
    """Before Pillow sees the file, since it sets two whole frames aside as it opens one."""
    if data[8:15] != b"WEBPVP8" or len(data) < 30:
        return
    if data[15:16] == b"X":
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
    elif data[15:16] == b"L":
        width, height = ((int.from_bytes(data[21:25], "little") >> shift & 0x3FFF) + 1 for shift in (0, 14))
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    _check((width, height), "WEBP", width * height * (4 + _BUFFER_BYTES["WEBP"]))


@contextmanager
def room_for(image: Image.Image, file_bytes: int) -> Iterator[None]:
    """Waits while other threads decode so much that this image, which passed `check`, does not fit beside it."""
    global _taken
    needed = _memory(image) + file_bytes
    with _room:
        _room.wait_for(lambda: _taken + needed <= MAX_DECODING_BYTES)
        _taken += needed
    try:
        yield
    finally:
        with _room:
            _taken -= needed
            _room.notify_all()


def _check(size: tuple[int, int], kind: str, needed: int) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Unusable(TOO_MANY_PIXELS)
    if needed > MAX_DECODING_BYTES:
        reason = f"{_TOO_MUCH_MEMORY} ({size[0]} x {size[1]}, {kind}). Scale it down, or save it as a baseline JPEG"
        raise Unusable(reason, heading=_TOO_MUCH_MEMORY)


def _memory(image: Image.Image) -> int:
    """The most bytes that `decoding.render` holds at once."""
    pixels, mode = image.width * image.height, image.mode
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        # A large one is decoded at a quarter of its size or less, but a progressive one keeps every coefficient.
        blocks = [across * down for _, across, down, _ in image.layer]
        coefficients = sum(blocks) / max([1, *blocks]) if image.info.get("progressive") else 0
        return int(pixels * (0.25 + 2 * coefficients))
    stored = 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4
    copied = 0 if mode in ("L", "RGB", "CMYK") else 1 if mode[0] in "1IF" else 4
    opaque = 4 if image.has_transparency_data else copied
    buffers = pixels * _BUFFER_BYTES.get(image.format or "", 0)
    if image.format == "JPEG2000":
        buffers = pixels * 6 * len(image.getbands())
    elif isinstance(image, TiffImagePlugin.TiffImageFile):
        buffers = _tiff_buffers(image, stored)
    # The decoder's buffers are free again before the opaque copy is made.
    return pixels * stored + max(buffers, pixels * opaque) + _SIDE_BYTES * max(image.size)


def _tiff_buffers(image: TiffImagePlugin.TiffImageFile, stored: int) -> int:
    """A compressed strip or tile is unpacked whole, at the file's depth. Turning the image copies it."""
    tags = image.tag_v2
    rows = tags.get(TiffImagePlugin.TILELENGTH) or min(tags.get(TiffImagePlugin.ROWSPERSTRIP, 1 << 32), image.height)
    strip = rows * tags.get(TiffImagePlugin.TILEWIDTH, image.width) if image.info.get("compression") != "raw" else 0
    bits = max(8, *tags.get(TiffImagePlugin.BITSPERSAMPLE, (8,))) * len(image.getbands())
    turned = tags.get(ExifTags.Base.Orientation, 1) != 1
    return int(max(strip * bits // 8, turned * stored * image.width * image.height))
