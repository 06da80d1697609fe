"""The matrices that an adapter trains: their names in a checkpoint, and the values that they start from."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.job import Lora
from orchestrator.lazy import torch
from orchestrator.models.io.factors import MAGNITUDES, RANK_AXES, AnyAdapter, adapter_of
from orchestrator.models.types import Inputs, Tensor, Tensors

_WEIGHT = re.compile(rf"(.+)\.(lora_[AB]|{MAGNITUDES}|(?:lokr|hada)_\w+)\.default(?:\.weight)?")
_SCALED = ("lora_B", "hada_w2_a", "lokr_w2_b", "lokr_w2")
"""An adapter has one of these. It begins at zero, and its change is proportional to it."""
_DEVIATIONS = {"hada_w1_a": 0.1, "hada_w1_b": 1.0, "hada_w2_b": 1.0}


def located(weight: str) -> tuple[str, str] | None:
    """The layer and the matrix, if it is an adapter's weight."""
    return (match[1], match[2]) if (match := _WEIGHT.fullmatch(weight)) else None


def adapters_in(weights: Inputs, lora: Lora) -> dict[str, AnyAdapter]:
    """A checkpoint's, by the name of the layer, which begins with that of its part."""
    layers = defaultdict[str, Tensors](dict)
    for name in weights:
        if place := located(name):
            layers[place[0]][place[1]] = weights[name]
    sizes = {layer: (lora.alpha_of(layer), lora.rank_of(layer)[0]) for layer in layers}
    return {
        layer: adapter_of(own, sizes[layer][1 if "lokr_w2" in own else 0], int(sizes[layer][1]))
        for layer, own in layers.items()
    }


def begun(matrix: str, shape: Sequence[int], generator: "torch.Generator | None" = None) -> Tensor:
    """LoRA's as peft begins them. LoHa's and LoKr's as LyCORIS does, so that its learning rates carry over."""
    if matrix in _SCALED:
        return torch.zeros(shape)
    if matrix == "lora_A":
        return torch.randn(shape, generator=generator) / shape[0]
    if matrix in _DEVIATIONS:
        return torch.randn(shape, generator=generator) * _DEVIATIONS[matrix]
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])


def fill(matrices: Tensors, scale: float, adapter: AnyAdapter) -> None:
    """Gives new `matrices`, whose change is multiplied by `scale`, the change of an adapter of no higher rank."""
    given = dict(adapter.matrices)
    if "lokr_w2" in matrices and "lokr_w2" not in given:
        given["lokr_w2"] = given.pop("lokr_w2_a").flatten(1) @ given.pop("lokr_w2_b").flatten(1)
    if "hada_w1_a" in matrices:  # a further column would change the first product
        matrices["hada_w1_a"].zero_()
    for name, values in given.items():
        target = matrices[name]
        if (axis := RANK_AXES.get(name)) is not None:
            target = target.narrow(axis, 0, adapter.rank)
        target.copy_((values * (adapter.scale / scale) if name in _SCALED else values).reshape(target.shape))
