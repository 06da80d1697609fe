"""peft's layers, with forward passes of our own for DoRA, LoKr and LoHa. Their weights mean what peft's do.

peft's LoKr and LoHa draw a number on the host in each call, which a CUDA graph cannot hold, and its LoKr builds the
whole Kronecker product. Its DoRA multiplies by an identity matrix as wide as the input, takes the norms in the input's
precision, and does not know fp8 weights.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoHaConfig, LoKrConfig, LoraConfig, PeftConfig, inject_adapter_in_model
from peft.tuners import loha, lokr
from peft.tuners.loha.layer import make_weight
from peft.tuners.lora.variants import DoraConv2dVariant, DoraLinearVariant
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_bnb_weight
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.job import Lora
from orchestrator.models.io import factors
from orchestrator.models.io.adapters import patterns_for
from orchestrator.models.methods.lora_matrices import located

_NAME = "default"


def inject(module: nn.Module, part: str, targets: Iterable[str], lora: Lora) -> dict[str, Any]:
    """Freezes the module, and gives these layers adapters in fp32. Returns the adapted layers by name."""
    names = sorted(targets)
    ranks = {name: lora.rank_of(f"{part}.{name}")[0] for name in names}
    alphas, alpha = {name: lora.alpha_of(f"{part}.{name}") for name in names}, lora.alpha or lora.rank
    settings: dict[str, Any] = {"r": lora.rank, "target_modules": "|".join(map(re.escape, names))}
    settings |= {"rank_pattern": patterns_for(ranks, lora.rank), "alpha_pattern": patterns_for(alphas, alpha)}
    config: PeftConfig
    if lora.type == "lokr":
        config = LoKrConfig(alpha=alpha, decompose_factor=lora.lokr_factor or -1, **settings)
    elif lora.type == "loha":
        config = LoHaConfig(alpha=alpha, **settings)
    else:
        settings |= {"lora_dropout": lora.dropout, "use_dora": lora.type == "dora"}
        config = LoraConfig(lora_alpha=alpha, init_lora_weights="gaussian", **settings)
    inject_adapter_in_model(config, module.requires_grad_(False))
    for parameter in (one for one in module.parameters() if one.requires_grad):
        parameter.data = parameter.data.float()
    layers: dict[str, Any] = {name: module.get_submodule(name) for name in names}
    for layer in layers.values():
        # peft would raise each input to fp32, only for autocast to lower it.
        layer.cast_input_dtype_enabled = False
        if lora.type == "dora":
            layer.strength = 1.0
            layer.lora_variant[_NAME] = _DoraLinear() if isinstance(layer.base_layer, nn.Linear) else _DoraConv2d()
        elif lora.type != "lora":
            layer.__class__, layer.input_dropout = _OURS[type(layer)], lora.dropout
        if lora.type == "lokr" and _NAME in layer.lokr_w2:  # LyCORIS does not scale whole matrices
            layer.alpha[_NAME], layer.scaling[_NAME] = layer.r[_NAME], 1.0
    return layers


def matrices_of(layer: nn.Module) -> dict[str, Tensor]:
    """The values of an adapted layer's own weights, by peft's names for them."""
    return {place[1]: one.data for name, one in layer.named_parameters("layer") if (place := located(name))}


def set_strength(modules: Iterable[nn.Module], strength: float) -> None:
    """0 is the base. As in ComfyUI, a DoRA's weight moves along the line from the base's to the trained one."""
    for layer in _adapted(modules):
        if hasattr(layer, "strength"):
            layer.strength = strength
        else:
            layer.set_scale(_NAME, strength)


@contextmanager
def scaled(modules: Iterable[nn.Module], strength: float) -> Iterator[None]:
    """By a factor on what they have. No weight changes, and each layer gets its very numbers back."""
    before = {one: (one.scaling, getattr(one, "strength", None)) for one in _adapted(modules)}
    assert before, "there is no adapter to scale"
    try:
        for layer, (scaling, own) in before.items():
            if own is None:
                layer.scaling = {name: one * strength for name, one in scaling.items()}
            else:
                layer.strength = own * strength
        yield
    finally:
        for layer, (scaling, own) in before.items():
            layer.scaling = scaling
            if own is not None:
                layer.strength = own


def _adapted(modules: Iterable[nn.Module]) -> list[Any]:
    return [one for module in modules for one in module.modules() if isinstance(one, BaseTunerLayer)]


def _dequantized(layer: Any) -> Tensor:
    weight: Tensor = layer.weight
    if weight.dtype == torch.float8_e4m3fn:
        return weight.float() * layer.scale[:, None]
    return weight if weight.is_floating_point() else dequantize_bnb_weight(weight, getattr(layer, "state", None))


def _dora(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: object) -> Tensor:
    """As in the paper, no gradient passes through the norms."""
    down, up, scale = module.lora_A[active_adapter], module.lora_B[active_adapter], module.scaling[active_adapter]
    base, shape = module.base_layer, (-1, 1, 1) if isinstance(module.base_layer, nn.Conv2d) else (-1,)
    change = up.weight.detach().flatten(1) @ down.weight.detach().flatten(1)
    adapted = _dequantized(base).flatten(1).float() + change * scale  # Inductor 2.13 would lose `torch.add`'s alpha
    growth = factors.gains(module.lora_magnitude_vector[active_adapter].weight, adapted) - 1
    low_rank = up(down(module.lora_dropout[active_adapter](x))) * scale
    unbiased = result if base.bias is None else result - base.bias.to(result.dtype).view(shape)
    added: Tensor = low_rank + growth.to(result.dtype).view(shape) * (unbiased + low_rank)
    return result + (added if module.strength == 1 else added * module.strength)


class _DoraLinear(DoraLinearVariant):
    forward = staticmethod(_dora)


class _DoraConv2d(DoraConv2dVariant):
    forward = staticmethod(_dora)


class _Lycoris:
    """It comes before one of peft's layers, which still serves a pipeline whose user merges or swaps adapters."""

    def forward(self: Any, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if self.disable_adapters or self.merged or self.active_adapters != [_NAME]:
            return super().forward(x, *arguments, **options)  # type: ignore[misc]
        result: Tensor = self.base_layer(x, *arguments, **options)
        x = functional.dropout(x, self.input_dropout) if self.input_dropout and self.training else x
        return result + self.added(x).to(result.dtype)

    def with_weight(self: Any, x: Tensor, change: Tensor) -> Tensor:
        if isinstance(base := self.base_layer, nn.Linear):
            return functional.linear(x, change)
        return base._conv_forward(x, change.view(len(change), -1, *base.kernel_size), None)


class _LoHa(_Lycoris):
    def added(self: Any, x: Tensor) -> Tensor:
        matrices = [one[_NAME] for one in (self.hada_w1_a, self.hada_w1_b, self.hada_w2_a, self.hada_w2_b)]
        change = make_weight(*matrices, scale=matrices[0].new_full((), self.scaling[_NAME]))
        return self.with_weight(x, change)


class _LoKr(_Lycoris):
    def added(self: Any, x: Tensor) -> Tensor:
        """With the input as a matrix X, the product of `first` and `second` gives first × X × secondᵀ."""
        first, is_whole = self.lokr_w1[_NAME] * self.scaling[_NAME], _NAME in self.lokr_w2
        if not isinstance(self.base_layer, nn.Linear):
            second = self.lokr_w2[_NAME].flatten(1) if is_whole else self.lokr_w2_a[_NAME] @ self.lokr_w2_b[_NAME]
            change = first[:, None, :, None] * second[None, :, None, :]
            return self.with_weight(x, change.flatten(2).flatten(0, 1))
        narrowed = functional.linear(
            x.unflatten(-1, (first.shape[1], -1)), (self.lokr_w2 if is_whole else self.lokr_w2_b)[_NAME]
        )
        mixed = functional.linear(narrowed.mT, first).mT
        return (mixed if is_whole else functional.linear(mixed, self.lokr_w2_a[_NAME])).flatten(-2)


class LoHaLinear(_LoHa, loha.Linear): ...


class LoHaConv2d(_LoHa, loha.Conv2d): ...


class LoKrLinear(_LoKr, lokr.Linear): ...


class LoKrConv2d(_LoKr, lokr.Conv2d): ...


_OURS: Mapping[type, type] = {one.__bases__[1]: one for one in (LoHaLinear, LoHaConv2d, LoKrLinear, LoKrConv2d)}
