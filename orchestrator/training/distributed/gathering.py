"""Whole tensors from all ranks' rows. Rank 0 asks for one at a time as it writes, so it never holds a whole file."""

import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.models.io.tensor_files import LazyTensors
from orchestrator.training.distributed.context import TIMEOUT, DistributedContext

_END = -1
_COPIES_SHARE = 0.25  # of a host's free memory
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def rows_of(length: int, rank: int, ranks: int) -> range:
    """As FSDP splits them. The last ranks may have none."""
    each = -(-length // ranks)
    return range(min(length, each * rank), min(length, each * (rank + 1)))


class Gatherer:
    """All ranks `offer` the same tensors in the same order, and then all call `serve`."""

    def __init__(self, world: DistributedContext) -> None:
        # A group of its own, since a thread uses it while the steps use the others.
        self._world, self._group = world, dist.new_group(backend="gloo", timeout=TIMEOUT)
        self._offered: list[Tensor] = []
        self.holds_copies = False
        """Without them, training must wait until `serve` has ended."""

    def has_room(self, size: int) -> bool:
        """Whether every host has room for its ranks to copy this many bytes each. All ranks must ask."""
        ranks = self._world.gather((socket.gethostname(), size, _free_memory()))
        return all(
            sum(wanted for other, wanted, _ in ranks if other == host) <= _COPIES_SHARE * free
            for host, _, free in ranks
        )

    def offer(self, own: Mapping[str, Tensor], lengths: Mapping[str, int], copy: bool) -> LazyTensors:
        """`lengths` are the whole tensors' rows. Only rank 0 may read the result, and only inside `serve`."""
        numbers = {name: len(self._offered) + number for number, name in enumerate(own)}
        self._offered += [one.detach().to("cpu", copy=True) if copy else one.detach() for one in own.values()]
        self.holds_copies = copy
        shapes = {name: (lengths[name], *one.shape[1:]) if one.ndim else () for name, one in own.items()}
        outlines = {name: torch.empty(shapes[name], dtype=one.dtype, device="meta") for name, one in own.items()}
        return LazyTensors(outlines, lambda name: self._gather(numbers[name], outlines[name]))

    def serve(self, work: Callable[[], None]) -> None:
        """Rank 0 does the work, and the others send what it asks for until it ends, well or not."""
        try:
            if self._world.rank == 0:
                try:
                    work()
                finally:
                    self._request(_END)
                return
            while (number := self._request(_END)) != _END:
                if self._offered[number].numel():
                    dist.send(self._offered[number].cpu().contiguous(), 0, self._group)
        finally:
            self._offered = []

    def _request(self, number: int) -> int:
        """Rank 0's number."""
        request = torch.tensor([number])
        dist.broadcast(request, 0, self._group)
        return int(request)

    def _gather(self, number: int, outline: Tensor) -> Tensor:
        if not outline.ndim:  # all ranks have the same
            return self._offered[number].cpu()
        whole, ranks = torch.empty_like(outline, device="cpu"), self._world.size
        own, *others = whole.split([len(rows_of(len(whole), rank, ranks)) for rank in range(ranks)])
        own.copy_(self._offered[number])
        self._request(number)
        for arrival in [dist.irecv(rows, rank, self._group) for rank, rows in enumerate(others, 1) if rows.numel()]:
            arrival.wait()  # type: ignore[union-attr]
        return whole


def _free_memory() -> int:
    free = psutil.virtual_memory().available  # of the machine, which may be far more than a container gets
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()))
    return int(free)
