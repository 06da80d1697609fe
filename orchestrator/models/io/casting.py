"""Lowering a model's precision as diffusers' loader does, which keeps some of a class's tensors in fp32."""

from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


def cast(model: M, precision: torch.dtype) -> M:
    """In place. A plain `to` would also round Wan's rotary tables, and so its tokens' positions."""
    kept: list[tuple[nn.Module, str, Tensor]] = []
    for part in (one for one in model.modules() if not hasattr(one, "config_class")):  # transformers' are for fp16
        words = set(getattr(part, "_keep_in_fp32_modules", None) or ())
        for name, one in (*part.named_parameters(), *part.named_buffers()) if words else ():
            if one.dtype == torch.float32 and words & set(name.split(".")):
                values = nn.Parameter(one.detach(), one.requires_grad) if isinstance(one, nn.Parameter) else one
                kept.append((part, name, values))
    nn.Module.to(model, precision)
    for part, name, values in kept:
        owner, _, attribute = name.rpartition(".")
        setattr(part.get_submodule(owner), attribute, values)
    return model
