"""`model.quantize`: which of a denoiser's layers are held in fewer bits, and replacing them."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import nn

from orchestrator.errors import JobError, missing_extra
from orchestrator.job import Model
from orchestrator.models.family import INT8_THRESHOLD, Family

_NARROWEST = 16  # for fp8. The scales of a narrower layer would cost much of what it saves


def quantized_layers(denoiser: nn.Module, family: Family, model: Model) -> list[nn.Linear]:
    """The frozen linear layers of the blocks that `quantize` would replace. No weight is read."""
    from orchestrator.models.trainable import blocks_of

    if model.quantize == "none":
        return []
    spared = _spared(denoiser, family, model)
    layers = [layer for block in blocks_of(denoiser) for layer in block.modules() if type(layer) is nn.Linear]
    narrowest = _NARROWEST if model.quantize == "fp8" else 0
    return [
        layer
        for layer in layers
        if not layer.weight.requires_grad and layer not in spared and min(layer.weight.shape) >= narrowest
    ]


def quantize(denoiser: nn.Module, family: Family, model: Model, dtype: torch.dtype) -> None:
    """One layer at a time, so that each one's memory is free before the next is made."""
    replacement = _replacement(model, dtype)
    chosen = set(map(id, quantized_layers(denoiser, family, model)))
    for name in [name for name, layer in denoiser.named_modules() if id(layer) in chosen]:
        denoiser.set_submodule(name, replacement(cast(nn.Linear, denoiser.get_submodule(name))))


def _replacement(model: Model, dtype: torch.dtype) -> Callable[[nn.Linear], nn.Module]:
    """bitsandbytes' layers quantise as they move to their device."""
    if model.quantize == "fp8":
        from orchestrator.models.fp8 import Fp8Linear  # it imports the compiler

        return partial(Fp8Linear, matmul=model.fp8_matmul)
    try:
        import bitsandbytes as bnb
    except ImportError:
        raise JobError(missing_extra("model.quantize", "bitsandbytes")) from None
    threshold = INT8_THRESHOLD if model.int8_threshold == "auto" else model.int8_threshold

    def replaced(old: nn.Linear) -> nn.Module:
        sizes = (old.in_features, old.out_features, old.bias is not None)
        if model.quantize == "nf4":
            new = bnb.nn.Linear4bit(*sizes, compute_dtype=dtype, quant_type="nf4", device="meta")
            new.weight = bnb.nn.Params4bit(old.weight.data, quant_type="nf4", module=new)
            # On CPUs with AVX-512 bf16, a pass without gradients would repack the weights for inference only.
            new.support_avx512bf16_for_cpu = False
        else:
            new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=threshold, device="meta")
            new.weight = bnb.nn.Int8Params(old.weight.data, requires_grad=False, has_fp16_weights=False)
        new.bias = old.bias
        return new

    return replaced


def _spared(denoiser: nn.Module, family: Family, model: Model) -> set[nn.Module]:
    def named(part: str) -> set[nn.Module]:
        return {module for name, module in denoiser.named_modules() if f".{part}." in f".{name}."}

    if model.quantize != "nf4":
        return set().union(*map(named, family.fp8_spared if model.quantize == "fp8" else ()))
    parts = family.nf4_spared if model.nf4_spared == "auto" else model.nf4_spared
    if absent := [part for part in parts if not named(part)]:
        raise JobError(
            f"model.nf4_spared: no layer of the denoiser has '{absent[0]}' in its name. Correct or remove it."
        )
    return set().union(*map(named, parts))
