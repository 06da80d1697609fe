"""A model's repeated blocks, which are what gets recomputed and offloaded."""

from collections.abc import Iterator
from itertools import chain, zip_longest

from torch import nn

_UNET_ORDER = {"mid_block": 1, "up_blocks": 2}


def blocks_in(module: nn.Module) -> list[nn.Module]:
    """In the order in which they run: a transformer's, or the residual and attention blocks inside a UNet's."""
    return list(_within(module))


def _within(module: nn.Module) -> Iterator[nn.Module]:
    if hasattr(module, "resnets"):
        pairs = zip_longest(module.get_submodule("resnets").children(), getattr(module, "attentions", ()))
        for member in filter(None, chain.from_iterable(pairs)):
            yield from getattr(member, "transformer_blocks", [member])
        return
    for _, child in sorted(module.named_children(), key=lambda named: _UNET_ORDER.get(named[0], 0)):
        if not isinstance(child, nn.ModuleList):
            yield from _within(child)
            continue
        for member in child.children():
            if hasattr(member, "resnets"):
                yield from _within(member)
            elif any(True for _ in member.children()):
                yield member
