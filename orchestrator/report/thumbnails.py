"""Pictures as data addresses, each within a number of bytes."""

import base64
import hashlib
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from markupsafe import Markup
from PIL import Image

from orchestrator.report.samples import Source
from orchestrator.runfolder import stored
from orchestrator.storage import Location

_BYTES_A_PIXEL = 0.11  # of a detailed photograph, at this quality
_QUALITY = 80
_MOST_PIXELS = 1 << 21
_LOSSLESS_PIXELS = 128 * 128
_THREADS = 4
_ELEMENT = re.compile(
    rb'data-key="(\w+)-(\w+)-([01])" width="(\d{1,5})" height="(\d{1,5})" src="(data:image/webp;base64,[\w+/=]+)"'
)


class Thumbnail(NamedTuple):
    key: str
    """Of the file, its version and the bytes allowed."""
    address: str
    width: int
    height: int
    is_smaller: bool

    @property
    def attributes(self) -> Markup:
        """For an `img`, from which `in_page` reads it back."""
        key = f"{self.key}-{zlib.crc32(self.address.encode()):x}-{self.is_smaller:d}"
        return Markup(f'data-key="{key}" width="{self.width}" height="{self.height}" src="{self.address}"')


def in_page(page: Location | None) -> dict[str, Thumbnail]:
    """Those of an earlier page, by key, so that a page which is written again and again encodes each picture once."""
    try:
        content = page.read() if page else b""
    except OSError:
        return {}
    return {
        key.decode(): Thumbnail(key.decode(), address.decode(), int(width), int(height), smaller == b"1")
        for key, checksum, smaller, width, height, address in map(re.Match.groups, _ELEMENT.finditer(content))
        if checksum == b"%x" % zlib.crc32(address)
    }


def made(sources: Iterable[Source], allowed: int, earlier: dict[str, Thumbnail]) -> dict[Source, Thumbnail]:
    """Without those that are missing or damaged."""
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
    return hashlib.sha256(ascii((source.file.path, source.version, source.box, allowed)).encode()).hexdigest()[:24]


def _of_file(file: Location, sources: list[Source], allowed: int) -> dict[Source, Thumbnail]:
    try:
        image = Image.open(io.BytesIO(stored.read(file) or b"")).convert("RGB")
        return {one: _encoded(image.crop(one.box), _key(one, allowed), allowed) for one in sources}
    except Exception:  # Pillow raises whatever the damaged bytes lead it to
        return {}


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
