"""A JSON Lines file that grows while a run trains."""

import json
import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from orchestrator.full_disk import explaining_full_disk
from orchestrator.logs import log
from orchestrator.runfolder import stored
from orchestrator.runfolder.metric_names import CONTINUED
from orchestrator.runfolder.stored import JsonObject
from orchestrator.storage import Location
from orchestrator.text import count

Line = JsonObject
_SHAPES: dict[str, type] = {
    "metrics.jsonl": stored.MetricsLine,
    "skipped.jsonl": stored.SkippedLine,
    "not_utf8.jsonl": stored.RecodedLine,
}


def read_lines(location: Location, quiet: bool = False) -> list[Line]:
    """The whole lines. A killed run may have left part of one at the end."""
    *whole, _ = (stored.read(location) or b"").split(b"\n")
    lines, shape = [], _SHAPES.get(location.name, dict)
    for line in whole:
        with suppress(ValueError):  # a power cut can leave zeros where the last blocks should be
            lines.append(stored.parsed(line, shape))
    if not quiet and (damaged := sum(1 for line in whole if line.strip()) - len(lines)):
        log.warning(f"Left out {count(damaged, 'damaged line')} of {location}. The weights do not depend on it.")
    return _joined(lines) if shape is stored.MetricsLine else lines


def _joined(lines: Iterable[Line]) -> list[Line]:
    joined: list[Line] = []
    for line in lines:
        if line.pop(CONTINUED, False) and joined and joined[-1]["step"] == line["step"]:
            joined[-1] |= line
        else:
            joined.append(line)
    return joined


def _encode(line: Line) -> bytes:
    finite = {key: None if isinstance(one, float) and not math.isfinite(one) else one for key, one in line.items()}
    return json.dumps(finite).encode() + b"\n"


class Journal:
    """On a local disk each line is there at once. An object cannot be appended to, so `save` uploads it whole.

    On a full disk the lines wait in memory, so that no step is lost if there is room again by the next checkpoint.
    """

    def __init__(self, location: Location, keep: Callable[[Line], bool], added: Iterable[Line] = ()) -> None:
        """Of the lines that are there already, only those that `keep` accepts stay. The `added` ones follow them."""
        self._location, self._lock, self._warned = location, threading.Lock(), False
        earlier = b"".join(map(_encode, [*filter(keep, read_lines(location)), *added]))
        location.write(earlier)
        if location.is_local:
            self._file, self._name = open(location.path, "ab", buffering=0), str(location)  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._name = f"the copy of {location.name} in {tempfile.gettempdir()}"
        self._unwritten = bytearray(b"" if location.is_local else earlier)

    def add(self, line: Line) -> None:
        try:
            self._append(_encode(line))
        except OSError as error:
            if not self._warned:
                self._warned = True
                remedy = "Make room before the next checkpoint, or the run stops there"
                log.warning(f"Cannot write {self._name}: {error.strerror or error}. {remedy}.")

    def _append(self, data: bytes) -> None:
        with self._lock:
            self._unwritten += data
            while self._unwritten:  # a disk that is nearly full takes a part
                del self._unwritten[: self._file.write(self._unwritten)]

    def save(self) -> None:
        """Make the lines so far durable. Another thread may call this."""
        with explaining_full_disk(self._name):
            self._append(b"")
            if self._location.is_local:
                os.fsync(self._file.fileno())
                return
        size, descriptor = self._file.tell(), self._file.fileno()
        parts = (os.pread(descriptor, min(1 << 28, size - at), at) for at in range(0, size, 1 << 28))
        self._location.write(b"".join(parts))

    def close(self) -> None:
        with self._file:
            self.save()
