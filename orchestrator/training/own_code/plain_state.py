"""A callback's state as JSON and tensors, since a checkpoint holds no pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from orchestrator.errors import JobError
from orchestrator.models.types import Inputs, Tensors

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "dict": dict}


def encode(value: object, tensors: Tensors, prefix: str) -> Any:
    """Copies of its tensors go into `tensors`, under keys with this prefix. A JSON object names its value's type."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [encode(one, tensors, prefix) for one in value]
    if isinstance(value, tuple | set):
        return {"tuple" if isinstance(value, tuple) else "set": encode(list(value), tensors, prefix)}
    if isinstance(value, Mapping):
        return {"dict": encode([list(pair) for pair in value.items()], tensors, prefix)}
    if type(value) is np.ndarray:
        return {"array": _add(torch.from_numpy(value.copy()), tensors, prefix)}
    if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
        return {"tensor": _add(value.detach().to("cpu", copy=True).contiguous(), tensors, prefix)}
    allowed = "numbers, strings, None, tensors, arrays, and lists, tuples, sets and dictionaries of them"
    raise JobError(f"its state has a {type(value).__name__}, and a checkpoint holds only {allowed}")


def _add(tensor: torch.Tensor, tensors: Tensors, prefix: str) -> str:
    try:  # now, since a failure in the checkpoint's thread would cost the checkpoint
        save({"": tensor.new_empty(1)})
    except Exception:
        raise JobError(f"its state has numbers in {tensor.dtype}, which no checkpoint holds, so cast them") from None
    tensors[key := f"{prefix}/{len(tensors)}"] = tensor
    return key


def decode(value: Any, tensors: Inputs) -> Any:
    if isinstance(value, list):
        return [decode(one, tensors) for one in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("tensor", "array"):
        return tensors[content].clone() if kind == "tensor" else tensors[content].numpy().copy()
    return _COLLECTIONS[kind](decode(content, tensors))
