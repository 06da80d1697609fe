"""A JSON Lines file that grows while a run trains."""

import json
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from orchestrator.storage import Location

JsonObject = dict[str, Any]
Line = JsonObject


def read_lines(location: Location) -> list[Line]:
    """The whole lines. A killed run may have left part of one at the end."""
    try:
        *whole, _ = location.read().split(b"\n")
    except FileNotFoundError:
        return []
    lines = []
    for line in whole:
        with suppress(ValueError):  # a power cut can leave zeros where the last blocks should be
            lines.append(json.loads(line))
    return lines


def _encode(line: Line) -> bytes:
    finite = {key: None if isinstance(one, float) and not math.isfinite(one) else one for key, one in line.items()}
    return json.dumps(finite).encode() + b"\n"


class Journal:
    """On a local disk each line is there at once. An object cannot be appended to, so `save` uploads it whole."""

    def __init__(self, location: Location, keep: Callable[[Line], bool]) -> None:
        """Of the lines that are there already, only those that `keep` accepts stay."""
        self._location = location
        earlier = b"".join(_encode(line) for line in read_lines(location) if keep(line))
        location.write(earlier)
        if location.is_local:
            self._file = open(location.path, "ab", buffering=0)  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._file.write(earlier)

    def add(self, line: Line) -> None:
        self._file.write(_encode(line))

    def save(self) -> None:
        """Make the lines so far durable. Another thread may call this."""
        if self._location.is_local:
            os.fsync(self._file.fileno())
            return
        size, descriptor = self._file.tell(), self._file.fileno()
        parts = (os.pread(descriptor, min(1 << 28, size - at), at) for at in range(0, size, 1 << 28))
        self._location.write(b"".join(parts))

    def close(self) -> None:
        with self._file:
            self.save()
