"""Running a denoiser's layers with a forward pass other than diffusers' own."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from orchestrator.lazy import torch
from orchestrator.models.types import ModelMixin, Module, Tensor

_INSTALLED = WeakSet[ModelMixin]()


def call_with(forward: Callable[..., Tensor], denoiser: ModelMixin, **arguments: object) -> Tensor:
    """Call the denoiser, so that its hooks run, with `forward` in place of its own for this call alone."""
    from orchestrator.models.compiling import replacing  # which imports torch

    with replacing({denoiser: partial(forward, denoiser)}):
        return denoiser(**arguments)


def run_block(denoiser: ModelMixin, block: Module, *arguments: object) -> Any:
    if torch.is_grad_enabled() and denoiser.gradient_checkpointing:
        return denoiser._gradient_checkpointing_func(block, *arguments)
    return block(*arguments)


def never_empty(mask: Tensor) -> Tensor:
    """A row of padding has no caption, and some kernels give NaN where nothing may be attended to."""
    return mask | (torch.arange(mask.shape[1], device=mask.device) == 0)


class Processor:
    """An attention processor for a pass of our own. It hands the calls of diffusers' pass to the `stock` one."""

    def __init__(self, stock: Callable[..., Tensor]) -> None:
        self.stock = stock

    @classmethod
    def install(cls, denoiser: ModelMixin) -> None:
        """For good, since checkpointed blocks run again after the pass."""
        if denoiser not in _INSTALLED:
            denoiser.set_attn_processor({name: cls(one) for name, one in denoiser.attn_processors.items()})
            _INSTALLED.add(denoiser)
