"""The diagnosis while a run trains: in live.json, and on the terminal when the verdict changes."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from orchestrator.errors import Outage
from orchestrator.logs import log
from orchestrator.runfolder import JsonObject, RunFolder
from orchestrator.runfolder.folder import write_json

_SECONDS_BETWEEN_WRITES = 5
_CONFIRMING_SECONDS = 20


class Live:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._thread = ThreadPoolExecutor(1, "live")  # slow storage must not keep the driver from scaling the run
        self._writing: Future[None] | None = None
        self._written_at = self._since = -math.inf
        self._cause, self._shown = "", {"unknown", "model"}

    def update(self, summary: Callable[[], JsonObject]) -> None:
        now = time.monotonic()
        if now - self._written_at < _SECONDS_BETWEEN_WRITES:
            return
        self._written_at, latest = now, summary()
        latest |= {"status": "running", "time": round(time.time(), 1)}
        if self._writing is None or self._writing.done():
            self._writing = self._thread.submit(write_json, self._folder.live, latest)
        if (cause := latest["diagnosis"]["cause"]) != self._cause:
            self._cause, self._since = cause, now
        if cause not in self._shown and now - self._since >= _CONFIRMING_SECONDS:
            self._shown.add(cause)
            log.info(latest["advice"])

    def close(self) -> None:
        self._thread.shutdown()
        with suppress(OSError, Outage):
            self._folder.live.remove()
