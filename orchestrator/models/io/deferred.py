"""Tensors that are computed only when asked for, so that diffusers can convert a file that has not been read."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_UNCHANGED = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class Deferred(Tensor):
    """It passes for a tensor on the CPU. An operator on it gives another, which remembers how it is made."""

    compute: Callable[[], Tensor]
    rows: Callable[[range], Tensor] | None
    """Where some rows cost less than the whole, as those of a fused layer in a file do."""
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, like: Tensor, compute: Callable[[], Tensor], rows: Callable[[range], Tensor] | None = None
    ) -> "Deferred":
        new = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        new.compute, new.rows = compute, rows
        return new

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, arguments: Sequence[Any] = (), options: Mapping[str, Any] | None = None
    ) -> "Deferred | list[Deferred]":
        if operator._schema.is_mutable:
            raise NotImplementedError(f"{operator} would change a tensor that has not been read")
        first, given = arguments[0], dict(options or {})
        on_meta = given | ({"device": "meta"} if "device" in given else {})
        outlines = operator(*tree_map_only(Tensor, _outline, arguments), **on_meta)

        def compute(number: int | None) -> Tensor:
            results = operator(*tree_map_only(Deferred, computed, arguments), **given)
            return results if number is None else results[number]

        def result(like: Tensor, number: int | None = None) -> Deferred:
            if operator in _UNCHANGED:
                return Deferred(like, first.compute, first.rows)
            if operator.is_view and first.rows and (rows := _rows_in(first, like)):
                return Deferred(like, partial(first.rows, rows))
            return Deferred(like, partial(compute, number))

        return result(outlines) if isinstance(outlines, Tensor) else [result(one, n) for n, one in enumerate(outlines)]


def computed(tensor: Tensor) -> Tensor:
    return tensor.compute() if isinstance(tensor, Deferred) else tensor


def fill(module: nn.Module) -> None:
    """Compute its parameters and buffers, one after another."""
    for name, one in module.state_dict(keep_vars=True).items():
        if isinstance(one, Deferred):
            owner, _, attribute = name.rpartition(".")
            values = one.compute().to(one.dtype).contiguous()
            new = nn.Parameter(values, one.requires_grad) if isinstance(one, nn.Parameter) else values
            setattr(module.get_submodule(owner), attribute, new)


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _rows_in(whole: Tensor, view: Tensor) -> range | None:
    """If the view is some rows of the whole, and nothing else."""
    if not (view.ndim and view.numel() and view.is_contiguous()):
        return None
    start, rest = divmod(int(view.storage_offset()), math.prod(view.shape[1:]))
    fits = not rest and (view.shape[1:], view.dtype) == (whole.shape[1:], whole.dtype)
    return range(start, start + len(view)) if fits else None
