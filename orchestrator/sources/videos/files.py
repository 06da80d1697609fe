"""A video whose bytes are fetched as FFmpeg asks for them."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from orchestrator.sources.images.isolation import InParent
from orchestrator.storage.seekable import Seekable

_LEAST_READ = 1 << 13  # a fragmented MP4 has a small header every few seconds, and FFmpeg reads them all
_USUAL_READ, _MOST_READ = 1 << 18, 4 << 20
_KEPT_PIECES = 3  # the header, and the places of two streams that are not interleaved
_COMPARED_BYTES = 1 << 16


@dataclass(frozen=True)
class VideoFile:
    """It can be passed to an `Isolated` function, for which this process then reads."""

    size: int
    read: Callable[[int, int], bytes]
    """Takes an offset and a length. Its errors are `Reader`'s."""
    check_unchanged: Callable[[], object] = bool
    """Raises if what was read so far may be of two versions of the file."""
    is_distant: bool = False

    @staticmethod
    def of(data: bytes) -> "VideoFile":
        return VideoFile(len(data), lambda offset, length: data[offset : offset + length])

    def __reduce__(self) -> tuple[object, ...]:
        return VideoFile, (self.size, InParent(self.read), InParent(self.check_unchanged))

    def waiting_in(self, context: Callable[[], AbstractContextManager[object]]) -> "VideoFile":
        """With each wait for the network inside a new such context."""

        def read(offset: int, length: int) -> bytes:
            with context():
                return self.read(offset, length)

        def check_unchanged() -> None:
            with context():
                self.check_unchanged()

        return replace(self, read=read, check_unchanged=check_unchanged) if self.is_distant else self

    def resembles(self, other: "VideoFile") -> bool:
        """Whether their sizes, and their bytes at the start, the middle and the end, are equal."""
        places = {0, self.size // 2, max(0, self.size - _COMPARED_BYTES)}
        return self.size == other.size and all(
            self.read(at, _COMPARED_BYTES) == other.read(at, _COMPARED_BYTES) for at in places
        )


class Buffered(Seekable):
    """The file object that PyAV reads. Requests grow while the reading goes straight on, and start small after a jump.

    FFmpeg would take a failed read for a damaged file, or pass over it. So an error ends the file, and is kept.
    """

    def __init__(self, file: VideoFile, head: bytes = b"") -> None:
        super().__init__(file.size)
        self._file = file
        self._pieces = [(0, head, len(head))]  # where each starts, and the bytes of the run that it ends
        self.failure: BaseException | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """FFmpeg expects -1 for a place before the start."""
        position = offset + {os.SEEK_CUR: self._position, os.SEEK_END: self.size}.get(whence, 0)
        if position < 0:
            return -1
        self._position = position
        return position

    def read(self, length: int = _MOST_READ) -> bytes:
        """Perhaps fewer, but none only at the end."""
        if self.failure or self._position >= self.size:
            return b""
        try:
            start, piece = self._piece()
        except BaseException as error:
            self.failure = error
            return b""
        data = piece[self._position - start : self._position - start + length]
        self._position += len(data)
        return data

    def at(self, offset: int, length: int) -> bytes:
        """Without moving, and with its errors."""
        before, self._position, data = self._position, offset, b""
        while len(data) < length and (more := self.read(length - len(data))):
            data += more
        self._position = before
        self.check()
        return data

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def _piece(self) -> tuple[int, bytes]:
        position, run = self._position, 0
        for start, piece, _ in reversed(self._pieces):
            if start <= position < start + len(piece):
                return start, piece
        for at, (start, piece, earlier) in enumerate(self._pieces):
            if (
                0 <= position - start - len(piece) < min(earlier, _USUAL_READ)
            ):  # past another stream's packets, at the most
                run = earlier
                if start:
                    del self._pieces[at]
                break
        length = min(max(_LEAST_READ, min(32 * run, _USUAL_READ), run // 2), _MOST_READ, self.size - position)
        piece = self._file.read(position, length)
        self._pieces = [self._pieces[0], *self._pieces[1:][2 - _KEPT_PIECES :], (position, piece, run + len(piece))]
        return position, piece
