"""Frozen blocks whose weights wait in the host's memory, and come to the device one block ahead of their use.

The device has two slots, which the offloaded blocks take in turn. A block's weights are always views of its slot, so
their addresses never change, as CUDA graphs need, and what autograd has saved of them is right again once the block has
been fetched for the backward pass. Nothing is ever copied back.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orchestrator.logs import log
from orchestrator.models.blocks import blocks_in
from orchestrator.text import first_line

SLOTS = 2
_ALIGNMENT = 512  # bytes, as of the allocator's own blocks
_CHUNK = 1 << 26  # torch rounds each pinned allocation up to a power of two
_GOLDEN = (5**0.5 - 1) / 2
Copies = list[tuple[Tensor, Tensor]]


def weights_of(block: nn.Module) -> list[nn.Parameter]:
    """Those that leave the device. Biases, norms and quantisation scales are too small to matter."""
    return [one for one in block.parameters() if one.ndim > 1 and not one.requires_grad]


def chosen(blocks: int, count: int) -> list[int]:
    """Spread evenly, so that the blocks between hide the copies. A larger count includes a smaller one's."""
    return sorted(sorted(range(blocks), key=lambda number: number * _GOLDEN % 1)[:count])


def encoder_blocks(encoder: nn.Module) -> list[nn.Module]:
    """A text encoder's blocks, after its embeddings and its other large layers."""
    blocks = blocks_in(encoder)
    inside = {module for block in blocks for module in block.modules()}
    outside = (one for one in encoder.modules() if isinstance(one, nn.Embedding | nn.Linear) and one not in inside)
    return [*outside, *blocks]


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream, self._pending = torch.cuda.Stream(device), False

    def start(self, copies: Copies) -> None:
        """They follow all that the current stream has been given so far, which may still read the slot."""
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._pending = True
        with torch.cuda.stream(self._stream):
            _copy(copies)

    def join(self) -> None:
        if self._pending:  # a capture must not wait for a stream that is no part of it
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
            self._pending = False


def side_stream_for(device: torch.device) -> SideStream | None:
    return SideStream(device) if device.type == "cuda" else None


def _copy(copies: Copies) -> None:
    for target, source in copies:
        target.copy_(source, non_blocking=True)


class _Place(NamedTuple):
    weight: nn.Parameter
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def within(self, buffer: Tensor) -> Tensor:
        return buffer[self.start :][: self.shape.numel() * self.dtype.itemsize].view(self.dtype).view(self.shape)


@dataclass
class _Stored:
    places: list[_Place]
    chunks: Sequence[Tensor]
    size: int


class Offload:
    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, pin: bool = True) -> None:
        """`blocks` are in the order in which they run. Until `keep` is called, it changes nothing."""
        self._device, self.pinned = device, pin
        self.stream: SideStream | None = None
        """Without one, each block is fetched when it is needed."""
        tied: dict[tuple[int, ...], list[nn.Module]] = {}  # as an embedding and the output layer are
        for block in blocks:
            if weights := weights_of(block):
                tied.setdefault(tuple(map(id, weights)), []).append(block)
        users = Counter(weight for weights in tied for weight in weights)
        self._blocks = [own for weights, own in tied.items() if all(users[one] == 1 for one in weights)]
        self._stored: dict[int, _Stored] = {}
        self._order: list[_Stored] = []
        self._slots: list[Tensor] = []
        self._hooks: list[Any] = []
        self._holds: list[int | None] = [None] * SLOTS
        self._current: int | None = None

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def count(self) -> int:
        return len(self._stored)

    @property
    def weights(self) -> set[nn.Parameter]:
        return {place.weight for stored in self._stored.values() for place in stored.places}

    def raised(self, count: int, raises: int) -> int | None:
        """The next count of `raises` from none of the blocks to all. None if no larger one would spare any memory."""
        if count == len(self) or len(self) <= SLOTS:
            return None
        return min(len(self), max(SLOTS, count) + math.ceil(len(self) / raises))

    def bytes_to_store(self, count: int) -> int:
        """What `keep` would add on the host."""
        added = set(chosen(len(self), count)) - set(self._stored)
        return sum(one.nbytes for number in added for one in weights_of(self._blocks[number][0]) if not one.is_cpu)

    def keep(self, count: int) -> None:
        """Have so many blocks on the host. If the device runs out of memory meanwhile, call it again with more."""
        if not (count or self._stored):
            return
        self.reset()
        wanted, self._slots = chosen(len(self), count), []
        while self._hooks:
            self._hooks.pop().remove()
        for number in self._stored:
            self._point(number, None)
        for number in set(wanted) - set(self._stored):
            self._stored[number] = self._store(self._blocks[number][0])
            self._point(number, None)
        for number in set(self._stored) - set(wanted):
            whole = torch.cat(list(self._stored[number].chunks))
            self._set(number, [one.within(whole).to(self._device, copy=True) for one in self._stored[number].places])
            del self._stored[number]
        self._order = [self._stored[number] for number in wanted]
        sizes = [max(one.size for one in self._order[slot::SLOTS]) for slot in range(min(SLOTS, len(wanted)))]
        self._slots = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in sizes]
        for turn, number in enumerate(wanted):
            self._point(number, self._slots[turn % SLOTS])
            for block in self._blocks[number]:
                self._hooks.append(block.register_forward_pre_hook(partial(self._fetch, turn, 1)))
                self._hooks.append(block.register_forward_hook(partial(self._after, turn), with_kwargs=True))

    def reset(self) -> None:
        """Between passes, so that each holds all its copies, and a graph's replay depends on no earlier one."""
        if self.stream:
            self.stream.join()
        self._holds, self._current = [None] * SLOTS, None

    def release(self) -> None:
        """Free the slots until a block next runs."""
        self.reset()
        for slot in self._slots:
            slot.untyped_storage().resize_(0)

    def _store(self, block: nn.Module) -> _Stored:
        if any(type(one) is not nn.Parameter for one in block.parameters()):
            block.to(self._device)  # bitsandbytes quantises on the way
        places, size = [], 0
        for weight in weights_of(block):
            places.append(_Place(weight, size, weight.shape, weight.dtype))
            size += -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
        whole = torch.empty(size, dtype=torch.uint8)
        for place in places:
            place.within(whole).copy_(place.weight.data)
        chunks = whole.split(_CHUNK)
        try:
            if self.pinned and self._device.type == "cuda":
                chunks = tuple(one.pin_memory() for one in chunks)
        except RuntimeError as error:
            log.info(f"Offloaded blocks are copied slowly, because pinning memory failed ({first_line(error)}).")
            self.pinned = False
        return _Stored(places, chunks, size)

    def _point(self, number: int, slot: Tensor | None) -> None:
        places = self._stored[number].places
        empty = partial(torch.empty, 0, 0, device=self._device)
        self._set(number, [empty(dtype=one.dtype) if slot is None else one.within(slot) for one in places])

    def _set(self, number: int, tensors: Sequence[Tensor]) -> None:
        for place, tensor in zip(self._stored[number].places, tensors, strict=True):
            place.weight.data = tensor
        for layer in self._blocks[number][0].modules():  # an int8 layer has a second reference to its weight's values
            for holder in (getattr(layer, "weight", None), getattr(layer, "state", None)):
                if getattr(holder, "CB", None) is not None:
                    holder.CB = layer.weight.data  # type: ignore[union-attr]

    def _fetch(self, turn: int, direction: int, *_: object) -> None:
        if turn == self._current:  # it is being recomputed, or has several outputs
            return
        if self.stream:
            self.stream.join()
        _copy(self._copies(turn))
        self._current = turn
        if self.stream and 0 <= turn + direction < len(self._order) and (copies := self._copies(turn + direction)):
            self.stream.start(copies)

    def _copies(self, turn: int) -> Copies:
        if self._holds[turn % SLOTS] == turn:
            return []
        slot, stored = self._slots[turn % SLOTS], self._order[turn]
        if not slot.untyped_storage().nbytes():
            slot.untyped_storage().resize_(slot.nbytes)
        self._holds[turn % SLOTS] = turn
        return list(zip(slot[: stored.size].split(_CHUNK), stored.chunks, strict=True))

    def _after(self, turn: int, block: nn.Module, arguments: object, options: object, outputs: object) -> None:
        """Autograd runs nodes in the reverse of their making, so a block's backward pass begins at one of these."""
        if torch.is_grad_enabled():
            for node in set(_nodes(outputs)) - set(_nodes((arguments, options))):
                node.register_prehook(partial(self._fetch, turn, -1))


def _nodes(values: object) -> Iterator[Any]:
    for tensor in filter(torch.is_tensor, tree_leaves(values)):
        # A view that is later changed in place gets a new node, which leads to its base's.
        yield from (one.grad_fn for one in (tensor, tensor._base) if one is not None and one.grad_fn)


class EncoderOffload(Offload):
    """A text encoder that has next to nothing on the device, except during its own call.

    It takes no second stream, since a caption's arithmetic is far too short to hide a copy.
    """

    def __init__(self, encoder: nn.Module, device: torch.device, pin: bool = True) -> None:
        super().__init__(encoder_blocks(encoder), device, pin)
        self._encoder = encoder
        encoder.register_forward_hook(lambda *_: self.release(), always_call=True)

    @staticmethod
    def suits(encoder: nn.Module) -> bool:
        """Another library's might read a block's weights outside that block's call."""
        return type(encoder).__module__.startswith("transformers.")

    def move(self) -> None:
        """If the device runs out of memory meanwhile, it can be called again."""
        if self.count < len(self) or not self._slots:
            self.keep(len(self))
        self._encoder.to(self._device)
        self.release()
