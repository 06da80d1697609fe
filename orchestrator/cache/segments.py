"""Segments: many entries in one file, written once and never changed.

A segment is its entries, then a table with each entry's key, length and CRC-32, then a footer. Its name holds its
time and its number of entries, so a listing tells its age and one ranged read gets its table.
"""

import re
import struct
import time
import uuid
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator import registry
from orchestrator.storage import Location

FORMAT_VERSION = 1
KINDS = tuple(registry.ENCODERS)
_ROW = struct.Struct("<16sII")
_FOOTER = struct.Struct("<8sII")  # the mark, the format version, the table's CRC-32
_MARK = b"ORCHSEG\0"
ROW_BYTES, FOOTER_BYTES = _ROW.size, _FOOTER.size
_PATH = re.compile(rf"((?:{'|'.join(KINDS)})/[\w-]+)/(\d{{13}})-[0-9a-f]{{8}}-(\d+)\.segment")


class Segment(NamedTuple):
    path: str
    """Below the cache's folder."""
    size: int
    namespace: str
    """The folder of one encoder at one precision, such as `latents/bf16-1a2b`."""
    milliseconds: int
    entries: int

    @staticmethod
    def at(path: str, size: int) -> "Segment | None":
        match = _PATH.fullmatch(path)
        return Segment(path, size, match[1], int(match[2]), int(match[3])) if match else None


class EntryLocation(NamedTuple):
    path: str
    offset: int
    length: int
    checksum: int

    def read(self, folder: Location) -> bytes:
        data = (folder / self.path).read_immutable(self.offset, self.length)
        if len(data) != self.length or zlib.crc32(data) != self.checksum:
            raise ValueError("an entry does not match its checksum")
        return data


Locations = dict[bytes, EntryLocation]
Stored = tuple[str, int, int, int]
"""An `EntryLocation` as a plain tuple, which pickles faster and which the garbage collector does not walk."""


def plain(locations: Locations) -> dict[bytes, Stored]:
    return {key: location[:] for key, location in locations.items()}


def listed(folder: Location) -> list[Segment]:
    """Oldest first."""
    found = (Segment.at(f"{kind}/{entry.path}", entry.size) for kind in KINDS for entry in (folder / kind).walk())
    return sorted((segment for segment in found if segment), key=lambda segment: segment.milliseconds)


def write(folder: Location, namespace: str, entries: Mapping[bytes, bytes]) -> tuple[Segment, Locations]:
    table = b"".join(_ROW.pack(key, len(data), zlib.crc32(data)) for key, data in entries.items())
    content = b"".join([*entries.values(), table, _FOOTER.pack(_MARK, FORMAT_VERSION, zlib.crc32(table))])
    path = f"{namespace}/{time.time_ns() // 10**6:013d}-{uuid.uuid4().hex[:8]}-{len(entries)}.segment"
    (folder / path).write(content)
    segment = Segment.at(path, len(content))
    assert segment is not None
    return segment, _locations(path, table)


def locations(folder: Location, segment: Segment) -> Locations:
    """Raises `ValueError` for a damaged segment."""
    length = segment.entries * _ROW.size + _FOOTER.size
    tail = (folder / segment.path).read(segment.size - length, length) if length <= segment.size else b""
    table = tail[: -_FOOTER.size]
    if tail[-_FOOTER.size :] != _FOOTER.pack(_MARK, FORMAT_VERSION, zlib.crc32(table)):
        raise ValueError("its table does not match its checksum")
    return _locations(segment.path, table)


def _locations(path: str, table: bytes) -> Locations:
    found, offset = {}, 0
    for key, length, checksum in _ROW.iter_unpack(table):
        found[key] = EntryLocation(path, offset, length, checksum)
        offset += length
    return found
