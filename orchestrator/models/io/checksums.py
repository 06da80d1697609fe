"""What a model's file holds, without reading it again while its size and times stay the same."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from orchestrator.errors import JobError, Outage
from orchestrator.logs import log
from orchestrator.storage import Location
from orchestrator.storage.copies import copies_folder
from orchestrator.text import size

_REMEMBERED_BYTES = 16 << 20  # a smaller file is read as quickly as a note of it
_ANNOUNCED_BYTES = 4 * 10**9


class Checksum(NamedTuple):
    version: str
    """While it stays the same, so does the content."""
    content: str
    """On a disk, the SHA-256. Elsewhere the storage's own version, since reading would be a download."""


def of(location: Location, earlier: Checksum | None = None) -> Checksum:
    """`earlier` is of the same file, or of the one that it may be a copy of."""
    return of_all({location: earlier})[location]


def of_all(earlier: Mapping[Location, Checksum | None]) -> dict[Location, Checksum]:
    """Several at once, as a large model's shards are."""
    try:
        known = {file: found for file, one in earlier.items() if (found := _without_reading(file, one))}
        unread = [file for file in earlier if file not in known]
        if (total := sum(os.path.getsize(file.path) for file in unread)) >= _ANNOUNCED_BYTES:
            log.info(f"Reading {size(total)} in {unread[0].parent} once, for the model's checksums.")
        with ThreadPoolExecutor(8) as threads:
            return known | dict(zip(unread, threads.map(_read, unread), strict=True))
    except OSError as error:
        cause = f"Cannot read the model's file {error.filename or next(iter(earlier))}: {error.strerror or error}"
        raise JobError(f"{cause}. Restore it, or check its permissions.") from None


def _without_reading(file: Location, earlier: Checksum | None) -> Checksum | None:
    if not file.is_local:
        entry = file.stat()
        return Checksum("", entry.version if entry else "")
    version = _version(file)
    if earlier and earlier.version == version:
        return earlier
    with suppress(OSError, Outage, ValueError):
        noted = Checksum(*_note(file).read().decode().partition(" ")[::2])
        return noted if noted.version == version and len(noted.content) == 64 else None
    return None


def _read(file: Location) -> Checksum:
    version = _version(file)  # first, so that an edit during the reading is noticed next time
    with open(file.path, "rb") as opened:
        found = Checksum(version, hashlib.file_digest(opened, "sha256").hexdigest())
    if os.path.getsize(file.path) >= _REMEMBERED_BYTES:
        with suppress(OSError, Outage):  # without a home folder, it is read again
            _note(file).write(" ".join(found).encode())
    return found


def _version(file: Location) -> str:
    """A tool can keep or set the modification time, but not the time of the last change."""
    status = os.stat(file.path)
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def _note(file: Location) -> Location:
    name = hashlib.sha256(os.fsencode(os.path.realpath(file.path))).hexdigest()[:32]
    return Location.parse(copies_folder() / "checksums" / name, retry_seconds=0)
