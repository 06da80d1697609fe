"""What a kind of storage must offer, and the local disk."""

import os
import shutil
import stat
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from orchestrator.storage import uploads


class Entry(NamedTuple):
    """A file as listed."""

    path: str
    size: int
    version: str
    """Changes whenever the content does: the size with the modification time or ETag."""


class Opened(NamedTuple):
    """A file of which many ranges are to be read."""

    entry: Entry
    read: Callable[[int, int], bytes]
    """Takes an offset and a length."""


class Transient(Exception):
    """A failure that may pass, and is worth retrying."""


class Backend(ABC):
    """Methods raise `FileNotFoundError`, `PermissionError`, or `Transient` for what a retry may mend."""

    @abstractmethod
    def stat(self, path: str) -> Entry | None:
        """The file at `path`, or None for a folder."""

    @abstractmethod
    def walk(self, path: str) -> Iterator[Entry]:
        """Every file below a folder, with paths relative to it."""

    @abstractmethod
    def read(self, path: str, offset: int, length: int | None) -> bytes:
        """Up to `length` bytes from `offset`."""

    def read_immutable(self, path: str, offset: int, length: int) -> bytes:
        """As `read`, of a file that never changes."""
        return self.read(path, offset, length)

    def open_ranges(self, path: str) -> Opened:
        if (entry := self.stat(path)) is None:
            raise IsADirectoryError("it is a folder")
        return Opened(entry, partial(self.read, path))

    def create(self, path: str, size: int = 0) -> AbstractContextManager[BinaryIO]:
        """A file that appears, whole, when the context ends. `size` is the bytes to come, where they are known."""
        raise PermissionError("this storage is read-only")

    def remove(self, path: str) -> None:
        """Delete a file, or a folder with its content. A missing one is no error."""
        raise PermissionError("this storage is read-only")


class Disk(Backend):
    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except NotADirectoryError:
            raise FileNotFoundError(path) from None
        return None if stat.S_ISDIR(status.st_mode) else Entry(path, status.st_size, _version(path, status))

    def walk(self, path: str) -> Iterator[Entry]:
        return self._walk(path, "", frozenset([os.path.realpath(path)]))

    def _walk(self, folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[Entry]:
        with os.scandir(folder) as items:
            for item in items:
                try:
                    status = item.stat()
                except OSError:  # a dangling link is listed, so that it is named when it cannot be read
                    yield Entry(prefix + item.name, 0, "missing")
                    continue
                if stat.S_ISREG(status.st_mode):
                    yield Entry(prefix + item.name, status.st_size, _version(item.path, status))
                elif stat.S_ISDIR(status.st_mode) and item.name not in (".git", "lost+found"):
                    real = os.path.realpath(item.path)
                    if not any(f"{above}/".startswith(f"{real}/") for above in ancestors):  # a link back up loops
                        yield from self._walk(item.path, f"{prefix}{item.name}/", ancestors | {real})

    def read(self, path: str, offset: int, length: int | None) -> bytes:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(-1 if length is None else min(length, max(0, os.fstat(file.fileno()).st_size - offset)))

    @contextmanager
    def create(self, path: str, size: int = 0) -> Iterator[BinaryIO]:
        folder, name = os.path.split(path)
        os.makedirs(folder, exist_ok=True)
        unfinished = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with open(unfinished, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(unfinished, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)


def _version(path: str, status: os.stat_result) -> str:
    if path.startswith(uploads.HERE):
        return uploads.content_version(path, status.st_size, status.st_mtime_ns)
    return f"{status.st_size}-{status.st_mtime_ns}"
