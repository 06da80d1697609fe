"""Summing the gradient buffer over the ranks: at once, or in pieces that leave while the backward pass goes on."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.watch import Receipt

_PIECES = 16
_MOST_FLOATS_A_PIECE = 1 << 24


class GradientReducer:
    def __init__(
        self, flat_grads: Tensor, parameters: list[Tensor], sizes: list[int], world: DistributedContext, compress: bool
    ) -> None:
        """Each parameter's gradient takes its size of `flat_grads`, in order, and the loss comes last."""
        self._flat_grads, self._world, self._compress = flat_grads, world, compress and world.size > 1
        self.overlaps = False
        """All ranks must set it alike, between two steps."""
        self._pieces: list[tuple[Tensor, list[Tensor]]] = []
        start, end, members = 0, 0, list[Tensor]()
        for parameter, size in zip(parameters, sizes, strict=True):
            members.append(parameter)
            end += size
            if end - start >= min(_MOST_FLOATS_A_PIECE, len(flat_grads) / _PIECES) or end == len(flat_grads) - 1:
                self._pieces.append((flat_grads[start:end], members))
                start, members = end, []
        # Ranks must send their pieces in one order. This guess serves until a backward pass has shown the real one.
        self._order, self._learnt = list(reversed(range(len(self._pieces)))), False
        self._ready: list[int] = []
        self._sent: list[tuple[Tensor, Tensor, dist.Work | None]] = []

    @property
    def bytes(self) -> int:
        return self._flat_grads.nbytes // (2 if self._compress else 1)

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around this rank's last backward pass of a step."""
        missing = [len(members) for _, members in self._pieces]

        def arrived(number: int, _: Tensor) -> None:
            missing[number] -= 1
            if not missing[number]:
                self._ready.append(number)
            while len(self._sent) < len(self._order) and not missing[self._order[len(self._sent)]]:
                self._send_next()

        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(arrived, number))
            for number, (_, members) in enumerate(self._pieces)
            for parameter in members
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def finish(self) -> None:
        if not (self.overlaps or self._compress):
            self._world.all_reduce(self._flat_grads)
            return
        while len(self._sent) < len(self._order):
            self._send_next()
            if not self.overlaps and len(self._sent) > 1:  # so that only two halved copies exist at a time
                self._receive(len(self._sent) - 2)
        for number in range(len(self._sent)):
            self._receive(number)
        self._world.all_reduce(self._flat_grads[-1:])
        if self.overlaps and not self._learnt and (seen := max(self._world.gather(self._ready), key=len)):
            self._order, self._learnt = [*seen, *(one for one in self._order if one not in seen)], True
        self._sent, self._ready = [], []

    def receipt(self) -> Receipt:
        """Call after the exchange. If that turns out to have failed, the device skips the update as for an overflow."""
        receipt = self._world.receipt()
        if receipt.on_device is not None:
            self._flat_grads[:1].masked_fill_(~receipt.on_device, math.nan)
        return receipt

    def _send_next(self) -> None:
        piece = self._pieces[self._order[len(self._sent)]][0]
        wire = piece.to(torch.bfloat16) if self._compress else piece
        self._sent.append((piece, wire, self._world.start_all_reduce(wire)))

    def _receive(self, number: int) -> None:
        piece, wire, work = self._sent[number]
        if work is not None:
            self._world.finish(work)
            if wire is not piece:
                piece.copy_(wire)
            self._sent[number] = piece, piece, None
