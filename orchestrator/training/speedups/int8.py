"""bitsandbytes' int8 layer as one operator, which torch.compile does not look into.

On a GPU the layer picks out the input's outlying columns. Their number depends on the values, which would break a
compiled block into pieces, and compile those again for each bucket.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.models.compiling import Forward


@torch.library.custom_op("orchestrator::int8_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, threshold: float, training: bool) -> Tensor:
    import bitsandbytes as bnb

    state = bnb.MatmulLtState()
    state.CB, state.SCB, state.has_fp16_weights, state.is_training = weight, scale, False, training
    return bnb.matmul(x, weight, state=state, threshold=threshold, bias=bias).to(x.dtype).contiguous()


@_linear.register_fake
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(weight))


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    weight, scale = ctx.saved_tensors
    return gradient @ (weight * (scale[:, None] / 127)).to(gradient.dtype), None, None, None, None, None


_linear.register_autograd(_backward, setup_context=_keep)


def _forward(layer: Any, x: Tensor) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    return _linear(x, layer.state.CB, layer.state.SCB, bias, layer.state.threshold, layer.training)


def forwards_in(model: nn.Module) -> dict[nn.Module, Forward]:
    """They serve once each layer has run as it is, which sets up its state."""
    return {one: MethodType(_forward, one) for one in model.modules() if type(one).__name__ == "Linear8bitLt"}
