"""Running a denoiser's layers with a forward pass other than diffusers' own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from orchestrator.lazy import torch
from orchestrator.models.types import ModelMixin, Module, Tensor


def call_with(forward: Callable[..., Tensor], denoiser: ModelMixin, **arguments: object) -> Tensor:
    """Call the denoiser, so that its hooks run, with `forward` in place of its own for this call alone."""
    from orchestrator.models.compiling import replacing  # which imports torch

    with replacing({denoiser: partial(forward, denoiser)}):
        return denoiser(**arguments)


def run_block(denoiser: ModelMixin, block: Module, *arguments: object) -> Any:
    if torch.is_grad_enabled() and denoiser.gradient_checkpointing:
        return denoiser._gradient_checkpointing_func(block, *arguments)
    return block(*arguments)
