"""The ranks of a run, and the few things that they do together."""

import datetime
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")
TIMEOUT = datetime.timedelta(hours=2)  # above any download, export or retried outage on one rank


def avoid_unsupported_links() -> None:
    """Call before NCCL starts. RTX 40 cards under an old driver offer direct links that do not work."""
    from accelerate.utils import check_cuda_p2p_ib_support

    if not check_cuda_p2p_ib_support():
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_IB_DISABLE="1")


@dataclass(frozen=True)
class DistributedContext:
    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None
    """A process group on the CPUs, through which ranks agree without waiting for their GPUs."""
    cores: int = 0
    """The most threads that this rank may choose to compute with, or 0 if their number is not its choice."""

    @staticmethod
    def join(cuda: bool) -> "DistributedContext":
        """The team of the process group that this process is in."""
        from accelerate import Accelerator

        accelerator = Accelerator(cpu=not cuda)  # on CPU, without the flag, every rank would train alone
        size = dist.get_world_size() if dist.is_initialized() else 1
        if accelerator.num_processes != size or (accelerator.device.type == "cuda") != cuda:
            raise RuntimeError(f"accelerate sees {accelerator.num_processes} of {size} ranks, on {accelerator.device}.")
        device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
        return DistributedContext(
            device,
            accelerator.process_index,
            size,
            dist.new_group(backend="gloo", timeout=TIMEOUT) if size > 1 else None,
        )

    def synchronize(self) -> None:
        """Wait for the calling thread's stream. Waiting for the whole device would end another thread's capture."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def add_up(self, tensor: torch.Tensor) -> None:
        """Sum over the ranks, in place: accelerate's `reduce` would copy gigabytes of gradients."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def totals(self, numbers: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(tensor, group=self.hosts)
        return tensor.tolist()

    def table(self, numbers: Sequence[float]) -> np.ndarray:
        """A row from each rank."""
        if self.size == 1:
            return np.array([numbers], np.float64)
        rows = torch.empty(self.size, len(numbers), dtype=torch.float64)
        dist.all_gather(list(rows), torch.tensor(numbers, dtype=torch.float64), group=self.hosts)
        return rows.numpy()

    def gather(self, own: T) -> list[T]:
        everyone = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, own, group=self.hosts)
        return everyone
