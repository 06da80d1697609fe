"""A local run folder that is moved or deleted while its run trains."""

import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import RunError
from orchestrator.full_disk import Unwritable, explaining_full_disk
from orchestrator.storage import Location


class FolderMoved(RunError):
    """Or deleted."""


@dataclass(frozen=True)
class InRun(Location):
    """A local path in a run's folder. Writing to it never makes that folder anew."""

    root: str = ""
    """The run's folder, or nothing once that is known to be gone."""

    def require_root(self) -> None:
        if not os.path.isdir(self.root):
            raise Unwritable(
                f"Cannot write {self}: the run's folder has been moved or deleted. "
                "If it was moved, run the same command with output set to its new place."
            )

    def write_pieces(self, pieces: Callable[[], Iterable[memoryview]], size: int = sys.maxsize) -> None:
        self.require_root()
        with explaining_full_disk(self):
            super().write_pieces(pieces, size)


def made(folder: Location) -> Path:
    """A local folder, for a library that writes by itself."""
    if isinstance(folder, InRun):
        folder.require_root()
    Path(folder.path).mkdir(parents=True, exist_ok=True)
    return Path(folder.path)


class OpenFolder:
    """Held open, a folder can be found under a new name, and told from another that has taken its old one."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self._path, self._status = path, os.fstat(self.descriptor)

    def path(self) -> str | None:
        """None if it was deleted, or moved to another disk. Only Linux tells the new name."""
        if self._is_at(self._path):
            return self._path
        with suppress(OSError):
            if self._is_at(path := os.readlink(f"/proc/self/fd/{self.descriptor}")):
                return path
        return None

    def _is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.stat(path), self._status)
        except OSError as error:  # a network mount that fails for a moment has not lost the folder
            return not isinstance(error, FileNotFoundError | NotADirectoryError)
