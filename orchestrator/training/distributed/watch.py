"""Waiting for the other ranks so that the wait can be ended, and knowing whether a queued exchange came through."""

from __future__ import annotations

import datetime
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import NamedTuple

from orchestrator.errors import PeerLost
from orchestrator.lazy import torch

_SLICE = datetime.timedelta(seconds=0.1)


def outlive_nccl_errors() -> None:
    """Call before NCCL starts. At an error or a timeout torch's watchdog then ends the collective, not the process."""
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_ENABLE_MONITORING="0")
    os.environ.update(TORCH_NCCL_DUMP_ON_TIMEOUT="0")  # it would wait a minute for the dump


class Receipt(NamedTuple):
    """Whether all that this rank had queued before it was exchanged whole. Without arguments that is known."""

    on_device: torch.Tensor | None = None
    on_host: torch.Tensor | None = None
    copied: Callable[[], None] = lambda: None

    def confirm(self) -> None:
        """Waits for the device to get there."""
        self.copied()
        if self.on_host is not None and not self.on_host.item():
            raise PeerLost("The exchange of gradients did not finish.")


class Watch:
    """Once it has given up, every collective of this rank raises `PeerLost`."""

    def __init__(self) -> None:
        self.seconds = math.inf
        """How long a wait may last, if less than the process group allows."""
        self.reason: str | None = None
        self._lock, self._receipts = threading.Lock(), 0
        self._present: torch.Tensor | None = None

    def give_up(self, reason: str) -> bool:
        """Any thread may call this. Returns whether it was the first."""
        with self._lock:
            first, self.reason = self.reason is None, self.reason or reason
            if self._present is not None:
                self._present.numpy().fill(0)
        return first

    def check(self) -> None:
        if self.reason is not None:
            raise PeerLost(self.reason)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around calls of torch.distributed. gloo's errors have no class of their own."""
        self.check()
        try:
            yield
        except (PeerLost, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise PeerLost(self.reason or f"A collective failed ({error}).") from error

    def wait(self, work: torch.distributed.Work) -> None:
        """For gloo, which cannot abort. A collective that is given up stays pending until its peer's process ends."""
        began = time.monotonic()
        while not work.is_completed():
            self.check()
            if time.monotonic() - began > self.seconds:
                raise PeerLost(f"A worker did not answer in {self.seconds / 60:.3g} minutes (train.timeout_minutes).")
            with suppress(RuntimeError):  # the slice is over, or the error is raised again below
                work.wait(_SLICE)
        work.wait()

    def wait_for_thread(self, work: futures.Future[None]) -> None:
        """One that exchanges with the other ranks. gloo cannot end its wait for a frozen one, so it is left behind."""
        while not futures.wait([work], _SLICE.total_seconds()).done:
            self.check()

    def receipt(self, device: torch.device, ranks: int, all_reduce: Callable[[torch.Tensor], None]) -> Receipt:
        """An aborted NCCL collective ends as if it had worked, with anything in its buffer, here and on its peers.

        So each rank follows it with a number, which no dead rank sends, and no stale buffer holds. The device reads
        it from pinned memory when it gets there, so a rank that has given up by then sends zero.
        """
        cuda = device.type == "cuda"
        with self._lock:
            if self._present is None:
                self._present = torch.full((1,), self.reason is None, dtype=torch.int64, pin_memory=cuda)
        self._receipts += 1
        all_reduce(total := self._present.to(device, non_blocking=True) * self._receipts)
        whole = total == ranks * self._receipts
        if not cuda:
            return Receipt(whole, whole)
        on_host, event = whole.to("cpu", non_blocking=True), torch.cuda.Event()
        event.record()
        return Receipt(whole, on_host, event.synchronize)
