"""Rewriting report.html while the run lives.

Another process makes the page, since parsing 100,000 lines here would hold up the thread that scales the run. Only the
driver writes it, so that no write can follow the end of the run or of its claim.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from orchestrator.report import refresh
from orchestrator.runfolder import RunFolder


@contextmanager
def live_report(
    folder: RunFolder, launch: str, has_claim: Callable[[], bool], has_stepped: Callable[[], bool]
) -> Iterator[None]:
    """Nothing is begun before the first step, or written once the context has ended."""
    writer = _Writer(folder, launch, has_claim, has_stepped)
    writer.start()
    try:
        yield
    finally:
        writer.stop()


class _Writer(threading.Thread):
    def __init__(
        self, folder: RunFolder, launch: str, has_claim: Callable[[], bool], has_stepped: Callable[[], bool]
    ) -> None:
        super().__init__(name="report", daemon=True)
        self._folder, self._launch, self._has_claim, self._has_stepped = folder, launch, has_claim, has_stepped
        self._ended, self._starting = threading.Event(), threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        took = 0.0
        while not self._ended.wait(refresh.pause_after(took)) and self._has_claim():
            began = time.monotonic()
            try:
                if self._has_stepped() and (page := self._page()) and self._may_write():
                    replace(self._folder.report, retry_seconds=0).write(page)
            except Exception as error:  # the next attempt may work, and the last one tells the user
                print(f"The report could not be refreshed: {error}", file=sys.stderr)  # to the log
            took = time.monotonic() - began

    def stop(self) -> None:
        """A page that is being made is given up, and one that is being written is waited for."""
        with self._starting:
            self._ended.set()
            if self._process:
                self._process.kill()
        self.join()

    def _page(self) -> bytes | None:
        with self._starting:
            if self._ended.is_set():
                return None
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", refresh.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=0,  # Ctrl-C is the driver's to answer
            )
        page, errors = process.communicate(self._folder.location.uri.encode(errors="surrogateescape"))
        if self._ended.is_set():
            return None
        if process.returncode:
            raise RuntimeError(errors.decode(errors="replace") or f"its process ended with {process.returncode}")
        return page

    def _may_write(self) -> bool:
        """A driver that was suspended learns only later that its claim is lost, so storage is asked too."""
        launch = replace(self._folder.launch, retry_seconds=0).read().decode()
        return launch == self._launch and self._has_claim() and not self._ended.is_set()
