"""The ranks of a run, and their collectives. torch is imported late, since a `Stream` may do without it."""

from __future__ import annotations

import datetime
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from orchestrator.errors import JobError, RunError
from orchestrator.lazy import torch

T = TypeVar("T")

TIMEOUT = datetime.timedelta(hours=2)  # above any download, export or retried outage on one rank


def avoid_unsupported_links() -> None:
    """Call before NCCL starts. RTX 40 cards under an old driver offer direct links that do not work."""
    from accelerate.utils import check_cuda_p2p_ib_support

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

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Sum over the ranks, in place: accelerate's `reduce` would copy gigabytes of gradients."""
        if self.size > 1:
            torch.distributed.all_reduce(tensor)

    def totals(self, numbers: Sequence[float]) -> list[float]:
        sums = np.array(numbers, np.float64)
        if self.size > 1:
            torch.distributed.all_reduce(torch.from_numpy(sums), group=self.cpu_group)
        return list(sums.tolist())

    def table(self, numbers: Sequence[float]) -> np.ndarray:
        """A row from each rank."""
        rows = np.array([numbers] * self.size, np.float64)
        if self.size > 1:
            tensor = torch.from_numpy(rows)
            torch.distributed.all_gather(list(tensor), tensor[0].clone(), group=self.cpu_group)
        return rows

    def gather(self, own: T) -> list[T]:
        everyone = [own] * self.size
        if self.size > 1:
            torch.distributed.all_gather_object(everyone, own, group=self.cpu_group)
        return everyone

    def broadcast(self, make: Callable[[], T]) -> T:
        """What rank 0 makes, or on all ranks its error."""
        outcome: list[Any]
        try:
            outcome = [make() if self.rank == 0 else None, None]
        except (JobError, RunError) as error:
            outcome = [None, error]
        if self.size > 1:
            torch.distributed.broadcast_object_list(outcome, group=self.cpu_group)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
