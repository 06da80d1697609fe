"""How a tensor lies in memory, which is all that a compiler or a kernel's speed depends on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def filled(self, make: Callable[..., Tensor]) -> Tensor:
        """`make` is a function such as `torch.zeros`."""
        last = sum(max(0, size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        values = make(self.offset + last + 1, dtype=self.dtype)
        return values.as_strided(self.shape, self.stride, self.offset).detach()
