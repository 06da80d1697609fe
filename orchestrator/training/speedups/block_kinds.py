"""Sorting a model's blocks into the kinds that share compiled code, with the time that each kind takes."""

import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from orchestrator.models.compiling import Forward, replacing
from orchestrator.training.speedups.layouts import Layout

Arguments = tuple[Sequence[Any], dict[str, Any]]


@dataclass
class Kind:
    arguments: Arguments
    """Of its first block, with meta tensors."""
    members: list[int] = field(default_factory=list)
    """Places in the list of blocks."""
    seconds: float = 0.0


def _name(block: nn.Module, arguments: object) -> str:
    """A block whose input needs no gradient has other code, as the first one has in a frozen model."""
    weights = [(name, tuple(one.shape), one.dtype, one.requires_grad) for name, one in block.named_parameters()]
    inputs = sum(one.requires_grad for one in tree_leaves(arguments) if torch.is_tensor(one))
    return f"{type(block).__name__}-{hashlib.sha256(repr((weights, inputs)).encode()).hexdigest()[:8]}"


def _on_meta(tensor: Tensor) -> Tensor:
    return Layout.of(tensor).filled(partial(torch.empty, device="meta")).requires_grad_(tensor.requires_grad)


def kinds_of(
    blocks: Sequence[nn.Module], run: Callable[[], object], synchronize: Callable[[], None]
) -> dict[str, Kind]:
    """From one plain pass, in which each block's forward pass is timed."""
    kinds: dict[str, Kind] = {}
    seen: set[int] = set()

    def timed(place: int, forward: Forward, *given: Any, **named: Any) -> Any:
        if place in seen:  # it is being recomputed
            return forward(*given, **named)
        seen.add(place)
        arguments = tree_map_only(Tensor, _on_meta, (given, named))
        kind = kinds.setdefault(_name(blocks[place], arguments), Kind(arguments))
        kind.members.append(place)
        synchronize()
        began = time.perf_counter()
        result = forward(*given, **named)
        synchronize()
        kind.seconds += time.perf_counter() - began
        return result

    with replacing({block: partial(timed, place, block.forward) for place, block in enumerate(blocks)}):
        run()
    return kinds
