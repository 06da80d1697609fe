"""Signs that a part of a file is missing, which FFmpeg passes over: it would give a shorter video, or a frozen one."""

import io
from typing import BinaryIO

from orchestrator.sources.videos.files import Buffered

HEAD_BYTES = 256
_MOST_BOXES = 16
_SEGMENT, _CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_BLOCKS = (b"\xa3", b"\xa0")
_BLOCK_HEADER = 4
_USUAL_GAP = 128  # the headers of a cluster, a group and a block, and the sizes of laced frames


def is_cut_off(kind: str, file: Buffered) -> bool:
    if kind == "gif":
        return _ends_within_frame(file)
    return _ends_within_box(file) if kind == "mov" else (stated_size(kind, file.at(0, HEAD_BYTES)) or 0) > file.size


def stated_size(kind: str, head: bytes) -> int | None:
    """The least bytes of a whole file. One that was written to a pipe does not say."""
    if kind == "avi":
        size = int.from_bytes(head[4:8], "little")
        return size + 8 if 0 < size < 0xFFFFFFFF else None
    at = head.find(_SEGMENT) if kind == "matroska" else -1
    return _element_end(head, at + len(_SEGMENT)) if at >= 0 else None


def _ends_within_box(file: Buffered) -> bool:
    """Up to the one with the header, which says where the frames are."""
    start = 0
    for _ in range(_MOST_BOXES):
        box = file.at(start, 16)
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        if (start := start + size) > file.size or size < 8 or box[4:8] == b"moov":
            break
    return start > file.size


def _ends_within_frame(gif: Buffered) -> bool:
    """A GIF may lack its last byte, or have more after it."""
    file = io.BufferedReader(gif)
    file.seek(10)
    _skip_palette(file, file.read(3)[:1])
    try:
        while (kind := file.read(1)) in (b",", b"!"):
            if kind == b",":
                _skip_palette(file, file.read(9)[8:])
            file.read(1)
            while (length := file.read(1)) != b"\0":
                if not length:
                    return True
                file.read(length[0])
        return False
    finally:
        file.detach()
        gif.check()


class Blocks:
    """Follows Matroska's packets, of all streams. At damage, FFmpeg goes on with the next cluster."""

    def __init__(self) -> None:
        self._start, self._end = -1, 0

    def follows_gap(self, position: int, size: int) -> bool:
        """Call it for each packet."""
        is_apart = self._start >= 0 and position > self._end + _USUAL_GAP
        self._end = size + (self._end if position == self._start else position + _BLOCK_HEADER)
        self._start = position
        return is_apart

    def ends_within_next(self, file: Buffered) -> bool:
        """Whether the last packet is followed by the mere start of another."""
        rest = file.at(self._end, 16) if self._start >= 0 else b""
        at = len(_CLUSTER) if rest.startswith(_CLUSTER) else 1 if rest.startswith(_BLOCKS) else 0
        return bool(at) and self._end + (_element_end(rest, at) or 0) > file.size


def _element_end(data: bytes, at: int) -> int | None:
    """Of the Matroska element whose size stands here. The first bit that is set gives that number's length."""
    if not any(data[at : at + 1]):
        return None
    length = 9 - data[at].bit_length()
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(data[at : at + length], "big") & unknown
    return None if size in (0, unknown) else at + length + size


def _skip_palette(file: BinaryIO, flags: bytes) -> None:
    if flags and flags[0] & 0x80:
        file.read(6 << (flags[0] & 7))
