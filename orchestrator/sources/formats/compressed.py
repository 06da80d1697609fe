"""Tables that are stored compressed, or inside a tar, read like plain files."""

import bz2
import functools
import gzip
import io
import lzma
import mmap
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

from orchestrator import registry
from orchestrator.errors import JobError, RunError
from orchestrator.storage import Location

_SKIP_BYTES = 8 << 20
_copying = threading.Lock()


@dataclass(frozen=True)
class Member:
    """A file of a tar, in memory."""

    name: str
    """With the tar's address before it."""
    data: bytes

    def open(self, size: int | None = None, block_bytes: int = 0) -> BinaryIO:
        return io.BytesIO(self.data)

    def __str__(self) -> str:
        return self.name


File = Location | Member


def plain_name(name: str) -> str:
    """In lower case, and without the ending of a compression."""
    name = name.lower()
    return name.rpartition(".")[0] if name.endswith(registry.COMPRESSIONS) else name


@contextmanager
def opened(file: File, offset: int = 0, block_bytes: int = 1 << 18) -> Iterator[BinaryIO]:
    """The content from `offset`, which counts unpacked bytes."""
    if not file.name.lower().endswith(registry.COMPRESSIONS):
        with file.open(block_bytes=block_bytes) as stream:
            stream.seek(offset)
            yield stream
    elif offset > _SKIP_BYTES and isinstance(file, Location):
        import pyarrow as pa

        with _copying:
            content = _unpacked_copy(file, file.stat())
        yield pa.BufferReader(memoryview(content)[offset:])
    else:
        try:
            with file.open(block_bytes=max(block_bytes, 1 << 18)) as packed, _unpacking(packed) as stream:
                stream.read(offset)
                yield stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None) or isinstance(error, FileNotFoundError | PermissionError):
                raise  # of the storage, and not of the content
            raise JobError(
                f"{file} cannot be unpacked ({error}). Copy it again, or replace it with the plain file."
            ) from None


@functools.lru_cache(maxsize=64)
def _unpacked_copy(file: Location, version: object) -> mmap.mmap:
    """Shards are read in any order, and each would otherwise unpack all that lies before it."""
    with tempfile.TemporaryFile() as copy, opened(file, block_bytes=_SKIP_BYTES) as stream:
        try:
            shutil.copyfileobj(stream, copy)
            copy.flush()
        except OSError as error:
            raise RunError(
                f"Cannot unpack {file} into {tempfile.gettempdir()} ({error}). Point TMPDIR at a larger disk."
            ) from None
        return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)


def _with_arrow(codec: str, packed: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(packed, codec)


def _only_member(packed: BinaryIO) -> Any:
    archive = zipfile.ZipFile(packed)
    members = [one for one in archive.infolist() if not one.is_dir() and not one.filename.startswith("__MACOSX/")]
    if len(members) != 1:
        raise zipfile.BadZipFile(f"it holds {len(members)} files, and not one")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise zipfile.BadZipFile(error) from None


_BY_SIGNATURE: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": functools.partial(_with_arrow, "zstd"),
    b"\x04\x22\x4d\x18": functools.partial(_with_arrow, "lz4"),
    b"PK\x03\x04": _only_member,
}


def _unpacking(packed: BinaryIO) -> Any:
    """By content, since a browser may unpack a download and keep its name."""
    head = packed.read(6)
    packed.seek(0)
    return next((unpack(packed) for signature, unpack in _BY_SIGNATURE.items() if head.startswith(signature)), packed)
