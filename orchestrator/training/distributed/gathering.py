"""Whole tensors from all ranks' rows. Rank 0 asks for one at a time as it writes, so it never holds a whole file."""

import itertools
import socket
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.models.io.tensor_files import LazyTensors
from orchestrator.training.distributed.context import TIMEOUT, DistributedContext
from orchestrator.training.distributed.host_memory import free_bytes

_END = range(0)
_BATCH_BYTES = 16 << 20  # small tensors travel together, or the round trips would take longer than the bytes
_COPIES_SHARE = 0.25  # of a host's free memory


def rows_of(length: int, rank: int, ranks: int) -> range:
    """As FSDP splits them. The last ranks may have none."""
    each = -(-length // ranks)
    return range(min(length, each * rank), min(length, each * (rank + 1)))


class Gatherer:
    """All ranks `offer` the same tensors in the same order, and then all call `serve`."""

    def __init__(self, world: DistributedContext) -> None:
        # A group of its own, since a thread uses it while the steps use the others.
        self.world, self._group = world, dist.new_group(backend="gloo", timeout=TIMEOUT)
        self._offered: list[tuple[Tensor, Tensor]] = []
        """This rank's rows, and the whole tensor on the meta device."""
        self._arrived: dict[int, Tensor] = {}
        self.holds_copies = False
        """Without them, training must wait until `serve` has ended."""

    def has_room(self, size: int) -> bool:
        """Whether every host has room for its ranks to copy this many bytes each. All ranks must ask."""
        ranks = self.world.gather((socket.gethostname(), size, free_bytes()))
        return all(
            sum(wanted for other, wanted, _ in ranks if other == host) <= _COPIES_SHARE * free
            for host, _, free in ranks
        )

    def offer(self, own: Mapping[str, Tensor], lengths: Mapping[str, int], copy: bool) -> LazyTensors:
        """`lengths` are the whole tensors' rows. Only rank 0 may read the result, and only inside `serve`."""
        numbers, outlines, self.holds_copies = {}, {}, copy
        for name, one in sorted(own.items()):  # the order in which files hold them
            shape = (lengths[name], *one.shape[1:]) if one.ndim else ()
            numbers[name], outlines[name] = len(self._offered), torch.empty(shape, dtype=one.dtype, device="meta")
            self._offered.append((one.detach().to("cpu", copy=True) if copy else one.detach(), outlines[name]))
        return LazyTensors(outlines, lambda name: self._whole(numbers[name]))

    def serve(self, work: Callable[[], None]) -> None:
        """Rank 0 does the work, and the others send what it asks for until it ends, well or not."""
        try:
            if self.world.rank == 0:
                try:
                    work()
                finally:
                    self._request(_END)
                return
            while numbers := self._request(_END):
                rows = [self._offered[number][0].cpu() for number in numbers if self._offered[number][0].ndim]
                if filled := [_bytes_of(one.contiguous()) for one in rows if one.numel()]:
                    dist.send(torch.cat(filled), 0, self._group)
        finally:
            self._offered, self._arrived = [], {}

    def _request(self, numbers: range) -> range:
        """Rank 0's."""
        request = torch.tensor([numbers.start, numbers.stop])
        dist.broadcast(request, 0, self._group)
        return range(*request.tolist())

    def _whole(self, number: int) -> Tensor:
        if number not in self._arrived:
            sizes = itertools.accumulate(outline.nbytes for _, outline in self._offered[number:])
            count = len(list(itertools.takewhile(lambda size: size <= _BATCH_BYTES, sizes)))
            self._arrived = self._gather(range(number, number + max(1, count)))
        return self._arrived.pop(number)

    def _gather(self, numbers: range) -> dict[int, Tensor]:
        wholes, ranks = {}, self.world.size
        places: dict[int, list[Tensor]] = defaultdict(list)
        for number in numbers:
            own, outline = self._offered[number]
            whole = wholes[number] = torch.empty(outline.shape, dtype=outline.dtype)
            # All ranks have the same scalars.
            parts = (
                whole.split([len(rows_of(len(whole), rank, ranks)) for rank in range(ranks)]) if own.ndim else [whole]
            )
            parts[0].copy_(own)
            for rank, part in enumerate(parts):
                if rank and part.numel():
                    places[rank].append(_bytes_of(part))
        self._request(numbers)
        messages = {rank: torch.empty(sum(map(len, parts)), dtype=torch.uint8) for rank, parts in places.items()}
        for arrival in [dist.irecv(message, rank, self._group) for rank, message in messages.items()]:
            arrival.wait()  # type: ignore[union-attr]
        for rank, parts in places.items():
            for part, rows in zip(parts, messages[rank].split([len(part) for part in parts]), strict=True):
                part.copy_(rows)
        return wholes


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
