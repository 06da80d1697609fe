"""A model's repeated blocks, which are what gets recomputed and offloaded."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, zip_longest

from torch import nn

from orchestrator.models.types import ModelMixin

_UNET_ORDER = {"mid_block": 1, "up_blocks": 2}


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """In the order in which they run: a transformer's, or the residual and attention blocks inside a UNet's."""
    return list(_within(module))


def blocks_in_all(denoisers: Iterable[nn.Module]) -> list[nn.Module]:
    """Experts share the slots of one `Offload`, which takes the blocks of one after those of the other."""
    return [block for denoiser in denoisers for block in _within(denoiser)]


def _within(module: nn.Module) -> Iterator[nn.Module]:
    if hasattr(module, "resnets"):
        pairs = zip_longest(module.get_submodule("resnets").children(), getattr(module, "attentions", ()))
        for member in filter(None, chain.from_iterable(pairs)):
            yield from getattr(member, "transformer_blocks", [member])
        return
    for name, child in sorted(module.named_children(), key=lambda named: _UNET_ORDER.get(named[0], 0)):
        if name == "condition_embedder":  # Wan's, whose layers for CLIP's states lie in a list too
            continue
        if not isinstance(child, nn.ModuleList):
            yield from _within(child)
            continue
        for member in child.children():
            if hasattr(member, "resnets"):
                yield from _within(member)
            elif any(True for _ in member.children()):
                yield member


def checkpointable(model: nn.Module) -> list[nn.Module]:
    """The blocks of the model's parts that diffusers can checkpoint. The CLIPs are too small to matter."""
    parts = _checkpointing_parts(model)
    if len(set(map(type, parts))) == 1:  # experts take turns, so that a share of all is that share of each
        return list(chain.from_iterable(zip(*map(blocks_in, parts), strict=True)))
    return [block for part in parts for block in blocks_in(part)]


def recomputes(blocks: Sequence[nn.Module], share: float) -> Callable[[nn.Module], bool]:
    """It takes the first blocks, whose activations would be held the longest, and any call that is not of a block."""
    spared = set(blocks[math.ceil(share * len(blocks) - 1e-9) :])
    return lambda module: share > 0 and module not in spared


def set_checkpointing(model: nn.Module, call: Callable[..., object] | None) -> None:
    """diffusers gives `call` each block that it could checkpoint, and the block's arguments."""
    for part in _checkpointing_parts(model):
        if call:
            part.enable_gradient_checkpointing(call)
        else:
            part.disable_gradient_checkpointing()


def _checkpointing_parts(model: nn.Module) -> list[ModelMixin]:
    return [part for part in model.children() if getattr(part, "_supports_gradient_checkpointing", False)]
