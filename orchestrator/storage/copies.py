"""Copies of remote files on this node: for libraries that read only from a disk, and to save requests."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from orchestrator.errors import Outage
from orchestrator.storage.location import Location, free_bytes

KEPT_BYTES = 20 * 10**9
_KEPT_FOLDERS = 256  # each holds its share of the bytes, so that no process has to add up all the files
_LEAST_FREE_BYTES = 5 * 10**9  # the run's checkpoints may be on this disk


def copies_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orchestrator"


def local_copy(location: Location, name: str) -> Path:
    """Download a file once a node. `name`, a relative path, must change whenever the file does."""
    target = copies_folder() / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f".{target.name}.lock")):
        if not target.exists():
            location.download(target)
    return target


def kept(address: str) -> bytes | None:
    """What `keep` was given for this address, if it is still there."""
    try:
        return _place(address).read_bytes()
    except OSError:
        return None


def keep(address: str, data: bytes) -> None:
    """Keep a small file that never changes, where there is room. Beyond `KEPT_BYTES`, the oldest go."""
    target = _place(address)
    with suppress(OSError, Outage):  # it can be fetched again
        if free_bytes(Location.parse(target.parent)) < _LEAST_FREE_BYTES:
            return
        Location.parse(target, retry_seconds=0).write(data)
        room = KEPT_BYTES // _KEPT_FOLDERS
        for file in sorted(os.scandir(target.parent), key=lambda file: -file.stat().st_mtime_ns):
            if (room := room - file.stat().st_size) < 0:
                os.unlink(file)


def _place(address: str) -> Path:
    name = hashlib.sha256(address.encode()).hexdigest()
    return copies_folder() / "images" / name[:2] / name[2:32]
