"""Ray's and the workers' own output, kept off the terminal and in the run's log file."""

import io
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import IO, Self

from orchestrator.errors import Outage
from orchestrator.runfolder.moves import made
from orchestrator.storage import Location
from orchestrator.text import redact

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class LogCapture(io.TextIOBase):
    """Until `keep_in` names the log, lines wait in a temporary file."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._target: Location | None = None
        self._lock = threading.Lock()

    def write(self, text: str) -> int:
        with self._lock, suppress(OSError, ValueError):  # a library's handler may outlive the file
            self._file.write(redact(_COLOURS.sub("", text)).encode(errors="backslashreplace"))
        return len(text)

    def fileno(self) -> int:
        return 2  # for faulthandler: a crash's last words belong on the terminal

    def keep_in(self, target: Location) -> None:
        self._target = target
        if target.is_local:
            with self._lock, suppress(OSError):  # no run stops for its log
                file = open(made(target.parent) / target.name, "ab", buffering=0)  # noqa: SIM115
                with self._file as waiting:
                    self._file = file
                    waiting.seek(0)
                    file.write(waiting.read())

    @contextmanager
    def capturing(self) -> Iterator[Self]:
        try:
            with redirect_stdout(self), redirect_stderr(self):
                yield self
        finally:
            with self._lock, self._file, suppress(OSError, Outage):
                if self._target and not self._target.is_local:
                    self._file.seek(0)
                    self._target.write((self._target.read() if self._target.exists() else b"") + self._file.read())
