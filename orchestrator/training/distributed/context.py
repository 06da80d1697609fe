"""The ranks of a run, and their collectives. torch is imported late, since a `Stream` may do without it."""

from __future__ import annotations

import datetime
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from orchestrator.errors import JobError, RunError
from orchestrator.lazy import torch
from orchestrator.training.distributed.watch import Receipt, Watch, outlive_nccl_errors

T = TypeVar("T")

TIMEOUT = datetime.timedelta(hours=2)  # above any download, export or retried outage on one rank
_LONGEST_SECONDS = 1e8  # gloo and NCCL count in nanoseconds, which overflow at 9e9 s


def avoid_unsupported_links() -> None:
    """Call before NCCL starts. RTX 40 cards under an old driver offer direct links that do not work.

    It also keeps NCCL's errors from ending the process.
    """
    from accelerate.utils import check_cuda_p2p_ib_support

    outlive_nccl_errors()
    if not check_cuda_p2p_ib_support():
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")


@dataclass(frozen=True)
class DistributedContext:
    device_name: torch.device | str = "cpu"
    rank: int = 0
    size: int = 1
    cpu_group: torch.distributed.ProcessGroup | None = None
    """Through it, ranks agree without waiting for their GPUs, and before they have chosen one."""
    cores: int = 0
    """The most threads that this rank may choose to compute with, or 0 if their number is not its choice."""
    spans_nodes: bool = False
    watch: Watch = field(default_factory=Watch, compare=False)

    @staticmethod
    def is_initialized() -> bool:
        dist = sys.modules.get("torch.distributed")
        return bool(dist and dist.is_available() and dist.is_initialized())

    @staticmethod
    def current(device: str = "cpu", timeout: datetime.timedelta | None = None) -> DistributedContext:
        """Of torch.distributed, where this process has set it up."""
        if DistributedContext.is_initialized():
            dist = torch.distributed
            group = dist.new_group(backend="gloo", timeout=timeout) if dist.get_world_size() > 1 else None
            return DistributedContext(device, dist.get_rank(), dist.get_world_size(), group)
        return DistributedContext(device)

    @staticmethod
    def join(cuda: bool) -> DistributedContext:
        """For a worker, whose trackers need accelerate's state."""
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=not cuda)  # on CPU, without the flag, it would take every rank for the first
        world = DistributedContext.current(f"cuda:{torch.cuda.current_device()}" if cuda else "cpu", TIMEOUT)
        if accelerator.num_processes != world.size or (accelerator.device.type == "cuda") != cuda:
            seen = f"{accelerator.num_processes} of {world.size} ranks"
            raise RuntimeError(f"accelerate sees {seen}, on {accelerator.device}.")
        return world

    @cached_property
    def device(self) -> torch.device:
        return torch.device(self.device_name)

    def synchronize(self) -> None:
        """Wait for the calling thread's stream. Waiting for the whole device would end another thread's capture."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @cached_property
    def queues(self) -> bool:
        """Whether an exchange is only queued on the device, as under NCCL, so that its failure shows late."""
        return self.size > 1 and torch.distributed.get_backend() == "nccl"

    def abort(self, reason: str = "Another worker is lost.") -> None:
        """From any thread. The collective that this rank waits in, and every later one, raises `PeerLost`."""
        if self.watch.give_up(reason) and self.queues and self.device.type == "cuda":
            torch.distributed.group.WORLD.abort()  # type: ignore[union-attr]

    def wait_at_most(self, seconds: float) -> None:
        """In each collective from here on."""
        seconds = min(seconds, _LONGEST_SECONDS)
        if seconds != self.watch.seconds and self.size > 1:
            self.watch.seconds = seconds
            # gloo's own limit is only to lie beyond the watch's, whose message names the setting.
            limit = datetime.timedelta(seconds=seconds if self.queues else seconds + 60)
            torch.distributed.group.WORLD.set_timeout(limit)  # type: ignore[union-attr]
            if self.cpu_group:
                self.cpu_group.set_timeout(datetime.timedelta(seconds=seconds + 60))

    def start_all_reduce(self, tensor: torch.Tensor) -> torch.distributed.Work:
        with self.watch.guarding():
            return torch.distributed.all_reduce(tensor, async_op=True)

    def finish(self, work: torch.distributed.Work) -> None:
        with self.watch.guarding():
            if self.queues:
                work.wait()  # it is the stream that waits
            else:
                self.watch.wait(work)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum over the ranks, in place: accelerate's `reduce` would copy gigabytes of gradients."""
        if self.size > 1:
            self.finish(self.start_all_reduce(tensor))

    def receipt(self) -> Receipt:
        """For what has been exchanged so far. All ranks must ask."""
        return self.watch.receipt(self.device, self.size, self.all_reduce) if self.queues else Receipt()

    def _on_host(self, collective: Callable[..., Any], *arguments: object) -> None:
        with self.watch.guarding():
            self.watch.wait(collective(*arguments, group=self.cpu_group, async_op=True))

    def totals(self, numbers: Sequence[float]) -> list[float]:
        sums = np.array(numbers, np.float64)
        if self.size > 1:
            self._on_host(torch.distributed.all_reduce, torch.from_numpy(sums))
        return list(sums.tolist())

    def _rows(self, own: np.ndarray) -> np.ndarray:
        rows = np.stack([own] * self.size)
        if self.size > 1:
            tensor = torch.from_numpy(rows)
            self._on_host(torch.distributed.all_gather, list(tensor), tensor[0].clone())
        return rows

    def table(self, numbers: Sequence[float]) -> np.ndarray:
        """A row from each rank."""
        return self._rows(np.array(numbers, np.float64))

    def gather(self, own: T) -> list[T]:
        """torch's collectives of objects block, so nothing could end them."""
        if self.size == 1:
            return [own]
        data = pickle.dumps(own)
        longest = int(self.table([len(data)]).max())
        return [pickle.loads(row) for row in self._rows(np.frombuffer(data.ljust(longest), np.uint8))]

    def relay(self, data: bytes, length: int) -> bytes:
        """The one rank's data that is not empty. As a sum round the ring, it costs that rank no more for more ranks."""
        words = np.frombuffer(bytearray(data.ljust(-(-length // 8) * 8, b"\0")), np.int64)
        self._on_host(torch.distributed.all_reduce, torch.from_numpy(words))
        return words.tobytes()[:length]

    def broadcast(self, make: Callable[[], T]) -> T:
        """What rank 0 makes, or on all ranks its error."""
        outcome: list[Any]
        try:
            outcome = [make() if self.rank == 0 else None, None]
        except (JobError, RunError) as error:
            outcome = [None, error]
        if self.size > 1:
            data = b"" if self.rank else pickle.dumps(outcome)
            data = self.relay(data, round(self.totals([len(data)])[0]))
            outcome = pickle.loads(data) if self.rank else outcome
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
