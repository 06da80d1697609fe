"""Ending every process of the private Ray."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_MARK = "ORCHESTRATOR_PRIVATE_RAY"
_ENDING_SECONDS = 10  # a process that waits for a hung disk or driver cannot be ended


class RayProcesses:
    """The private Ray's processes, of which the workers would outlive `ray.shutdown` by some seconds.

    They are known by their parents, or else by a variable that they inherit. Neither is enough alone: Ray's agents
    overwrite their environment, and a worker may start during the shutdown and lose its parent.
    """

    def __init__(self) -> None:
        self.environment = {_MARK: uuid.uuid4().hex}
        """To be set only while Ray starts, so that the caller's own processes do not inherit it."""
        self._older = set(_all_processes())
        self._known: set[psutil.Process] = set()

    @contextmanager
    def starting(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._known = set(psutil.Process().children()) - self._older

    def note_children(self) -> None:
        """Call while the parents live."""
        for process in list(self._known):
            with suppress(psutil.Error):
                self._known.update(process.children(recursive=True))

    def end(self) -> None:
        """Waits, since a killed process holds its memory and its GPU until the system has run it once more."""
        deadline = time.monotonic() + _ENDING_SECONDS
        while time.monotonic() < deadline:
            self._known.update(filter(self._inherited, set(_all_processes()) - self._older))
            if not (alive := list(filter(_alive, self._known))):
                return
            for process in alive:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.02)

    def _inherited(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return self.environment.items() <= process.environ().items()
        return False


def _all_processes() -> Iterator[psutil.Process]:
    """`psutil.process_iter` may give an ended process in place of a later one with the same id."""
    for pid in psutil.pids():
        with suppress(psutil.Error):
            yield psutil.Process(pid)


def _alive(process: psutil.Process) -> bool:
    """`psutil.wait_procs` would wait for zombies too, which in a container nothing may collect.

    On Linux a process already shows as a zombie while its other threads are ending.
    """
    with suppress(psutil.Error):
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    return False
