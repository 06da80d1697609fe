"""A frozen linear layer whose weight is held in fp8, with a scale for each output row."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from orchestrator.models import fp8_products
from orchestrator.models.fp8_products import E4M3, rounded

_VALUES_AT_ONCE = 1 << 18  # their copy in fp32 stays in the processor's cache


class Fp8Linear(nn.Linear):
    scale: Tensor

    def __init__(self, layer: nn.Linear, matmul: bool = False) -> None:
        """With `matmul`, tokens and their gradients are rounded too, and multiplied in fp8 on a device that can."""
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.matmul = layer.in_features, layer.out_features, matmul
        whole = layer.weight.detach()
        weight, scale = whole.new_empty(whole.shape, dtype=E4M3), whole.new_empty(len(whole), dtype=torch.float32)
        rows = max(1, _VALUES_AT_ONCE // self.in_features) if whole.is_cpu else len(whole)
        for first in range(0, len(whole), rows):
            own = slice(first, first + rows)
            weight[own], scale[own, None] = rounded(whole[own])
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), layer.bias
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        if _has_autocast(x.device.type) and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        # An input without tokens, such as the timestep's, scales a whole block and is too small to gain anything.
        in_fp8 = self.matmul and x.ndim > 2 and fp8_products.can_multiply(x.device)
        output: Tensor = _Linear.apply(x, self.weight, self.scale, bias, in_fp8)
        return output

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to` casts every floating-point tensor. It gets these two as integers, which it only moves."""
        raw = {id(self.weight): torch.uint8, id(self.scale): torch.int32}

        def keeping_types(tensor: Tensor) -> Tensor:
            return fn(tensor.view(raw[id(tensor)])).view(tensor.dtype) if id(tensor) in raw else fn(tensor)

        super()._apply(keeping_types, recurse)
        return self


@torch.compiler.assume_constant_result  # torch 2.11 cannot trace the question
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


class _Linear(torch.autograd.Function):
    """It keeps only the layer's own weight and scales for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, in_fp8: bool) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.in_fp8 = in_fp8
        if not in_fp8:
            return fp8_products.upcast_product(x, weight, scale, bias, True)
        output = fp8_products.rounded_product(x, weight, True).mul_(scale)
        # Compiled by torch 2.11, an output that is one of the tensors before it would get a gradient of zero.
        return output.to(x.dtype, copy=torch.compiler.is_compiling()) if bias is None else output.to(x.dtype) + bias

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        of_bias = gradient.reshape(-1, len(scale)).sum(0) if ctx.needs_input_grad[3] else None
        if ctx.in_fp8:
            of_input = fp8_products.rounded_product(gradient * scale, weight, False).to(gradient.dtype)
        else:
            of_input = fp8_products.upcast_product(gradient, weight, scale, None, False)
        return of_input, None, None, of_bias, None
