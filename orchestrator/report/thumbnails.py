"""Pictures and videos as data addresses, each within a number of bytes."""

import base64
import hashlib
import io
import math
import re
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from markupsafe import Markup
from PIL import Image

from orchestrator.models import mp4
from orchestrator.report.samples import Clip, Source
from orchestrator.runfolder import stored
from orchestrator.storage import Location

_BYTES_A_PIXEL = 0.11  # of a detailed photograph, at this quality
_QUALITY = 80
_MOST_PIXELS = 1 << 21
_LOSSLESS_PIXELS = 128 * 128
_THREADS = 4
_VIDEO_BYTES_A_PIXEL = 0.012  # a first guess, for each frame
_LEAST_VIDEO_SIDE = 32
_POSTER_SHARE = 8  # a poster gets one of so many parts of its video's bytes
_ELEMENT = re.compile(
    rb'data-key="(\w+)-(\w+)-([01])" width="(\d{1,5})" height="(\d{1,5})" '
    rb'(?:src|poster)="(data:image/webp;base64,[\w+/=]+)"(?: src="(data:video/mp4;base64,[\w+/=]+)")?'
)


class Thumbnail(NamedTuple):
    key: str
    """Of the file, its version and the bytes allowed."""
    address: str
    width: int
    height: int
    is_smaller: bool
    video: str = ""
    """Its address. The other is then its poster's."""

    @property
    def attributes(self) -> Markup:
        """For an `img` or a `video`, from which `in_page` reads it back."""
        key = f"{self.key}-{zlib.crc32((self.address + self.video).encode()):x}-{self.is_smaller:d}"
        shown = f'poster="{self.address}" src="{self.video}"' if self.video else f'src="{self.address}"'
        return Markup(f'data-key="{key}" width="{self.width}" height="{self.height}" {shown}')


def in_page(page: Location | None) -> dict[str, Thumbnail]:
    """Those of an earlier page, by key, so that a page which is written again and again encodes each picture once."""
    try:
        content = page.read() if page else b""
    except OSError:
        return {}
    return {
        key.decode(): Thumbnail(
            key.decode(), address.decode(), int(width), int(height), smaller == b"1", video.decode()
        )
        for key, checksum, smaller, width, height, address, video in _ELEMENT.findall(content)
        if checksum == b"%x" % zlib.crc32(address + video)
    }


def made(sources: Iterable[Source], allowed: int, earlier: dict[str, Thumbnail]) -> dict[Source, Thumbnail]:
    """Without those that are missing or damaged. Of a video that cannot be shown there is the poster alone."""
    found, by_file = {}, defaultdict(list)
    for source in sources:
        if thumbnail := earlier.get(_key(source, allowed)):
            found[source] = thumbnail
        elif source.version:
            by_file[source.file].append(source)
    with ThreadPoolExecutor(_THREADS) as pool:
        for new in pool.map(lambda file: _of_file(file, by_file[file], allowed), by_file):
            found |= new
    return found


def _key(source: Source, allowed: int) -> str:
    video = [source.video.source.version, mp4.is_available()] if source.video else []
    described = (source.file.path, source.version, source.box, allowed, *video)
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:24]


def _of_file(file: Location, sources: list[Source], allowed: int) -> dict[Source, Thumbnail]:
    try:
        image = Image.open(io.BytesIO(stored.read(file) or b"")).convert("RGB")
        return {one: _of_source(one, image.crop(one.box), allowed) for one in sources}
    except Exception:  # Pillow raises whatever the damaged bytes lead it to
        return {}


def _of_source(source: Source, image: Image.Image, allowed: int) -> Thumbnail:
    key = _key(source, allowed)
    if source.video and source.video.source.version and mp4.is_available():
        poster = _encoded(image, key, allowed // _POSTER_SHARE)
        with suppress(Exception):  # FFmpeg has many errors for damaged bytes
            if fitting := _fitting(source.video, image.size, allowed - allowed // _POSTER_SHARE):
                content, size = fitting
                address = f"data:video/mp4;base64,{base64.b64encode(content).decode()}"
                return Thumbnail(key, poster.address, *size, size != image.size, address)
    return _encoded(image, key, allowed)


def _fitting(clip: Clip, size: tuple[int, int], allowed: int) -> tuple[bytes, tuple[int, int]] | None:
    """The file itself where there is room for it, and its size. None if no size fits. One that lacks frames raises."""
    content = stored.read(clip.source.file) or b""

    def whole(size: tuple[int, int]) -> Iterator[Image.Image]:
        return (frame for frame, _ in zip(mp4.decoded(content, size), range(clip.frames), strict=True))

    if len(content) <= allowed:
        deque(whole((2, 2)), maxlen=0)
        return content, size
    scale = min(1, (allowed / _VIDEO_BYTES_A_PIXEL / clip.frames / math.prod(size)) ** 0.5)
    while scale == 1 or scale * max(size) >= _LEAST_VIDEO_SIDE:
        smaller = mp4.even(size[0] * scale, size[1] * scale)
        if len(new := mp4.encoded(whole(smaller), clip.frames, clip.fps, draft=True)) <= allowed:
            return new, smaller
        scale *= 0.9 * (allowed / len(new)) ** 0.5
    return None


def _encoded(image: Image.Image, key: str, allowed: int) -> Thumbnail:
    pixels = image.width * image.height
    scale = min(1, (min(_MOST_PIXELS, allowed / _BYTES_A_PIXEL) / pixels) ** 0.5)
    lossless = pixels <= _LOSSLESS_PIXELS and 3 * pixels <= allowed
    while True:
        size, file = (max(1, round(image.width * scale)), max(1, round(image.height * scale))), io.BytesIO()
        image.resize(size, reducing_gap=2).save(file, "webp", quality=_QUALITY, method=1, lossless=lossless)
        if file.tell() <= allowed or size == (1, 1):
            address = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
            return Thumbnail(key, address, *size, size != image.size)
        scale *= 0.95 * (allowed / file.tell()) ** 0.5
