"""Announcing a fast path's first use, so that a worker which does not survive it is restarted without that path.

Some CUDA errors fail every later call in their process, and a crash inside a library raises nothing. So the controller
must know beforehand what a worker is about to try.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from orchestrator.events import Emit, FastPathFailed, FastPathUse


class FastPath(NamedTuple):
    key: str
    """Its setting, in a job's `train` section."""
    off: bool | str
    title: str

    @property
    def override(self) -> str:
        return f"train.{self.key}={str(self.off).lower()}"


ATTENTION = FastPath("attention_backend", "default", "the choice of an attention kernel")
COMPILE = FastPath("compile", False, "compiling")
OVERLAP = FastPath("overlap", False, "the overlapped exchange")
GRAPHS = FastPath("cuda_graphs", False, "CUDA graphs")
PINNED = FastPath("pin_memory", False, "pinned copies")
NCCL = FastPath("distributed_backend", "gloo", "NCCL")
FAST_PATHS = (ATTENTION, COMPILE, OVERLAP, GRAPHS, PINNED, NCCL)
"""By what a run loses without each, the least first."""


class FirstUse:
    """A rank's announcements. Without arguments they go nowhere."""

    def __init__(
        self, emit: Emit = lambda event: None, rank: int = 0, synchronize: Callable[[], None] = lambda: None
    ) -> None:
        """`synchronize` waits for the work that the calling thread has queued on the device."""
        self._emit, self._rank, self.synchronize = emit, rank, synchronize
        self.open: set[FastPath] = set()

    @contextmanager
    def of(self, path: FastPath) -> Iterator[None]:
        """After an exception the use stays open, which is how the controller learns whose it was."""
        self.synchronize()  # CUDA reports a kernel's error late, and an earlier one is not this path's
        self._emit(FastPathUse(self._rank, path, began=True))
        self.open.add(path)
        yield
        self.synchronize()
        self.open.discard(path)
        self._emit(FastPathUse(self._rank, path, began=False))

    def failed(self, path: FastPath, reason: str) -> None:
        """This process goes on without the path, and later ones do not try it."""
        self._emit(FastPathFailed(path, reason))
