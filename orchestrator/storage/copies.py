"""Copies of remote files on this node, for libraries that read only from a disk."""

import os
from pathlib import Path

from filelock import FileLock

from orchestrator.storage.location import Location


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
