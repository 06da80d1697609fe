"""A family's denoiser, ready to train in full or through LoRA adapters."""

from typing import Any

import torch
from torch import nn

from orchestrator.errors import JobError
from orchestrator.job import Lora, Model
from orchestrator.models.family import Family


def load(family: Family, model: Model, frozen: torch.dtype, seed: int) -> nn.Module:
    """Weights that train are fp32 and the rest are `frozen`. New weights depend only on `seed`."""
    cls = family.denoiser_class()
    denoiser: nn.Module
    with torch.random.fork_rng(devices=[]):
        if model.from_scratch:
            torch.default_generator.manual_seed(seed)
            denoiser = cls.from_config(family.denoiser_config)
        else:
            precision = frozen if model.method == "lora" and family.halves_frozen_weights else torch.float32
            denoiser = family.files.load(cls, family.denoiser_folder, dtype=precision)
        if model.method == "lora":
            torch.default_generator.manual_seed(seed)
            _add_adapters(family, denoiser, model.lora)
    return denoiser.train()


def trainable(denoiser: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in denoiser.named_parameters() if parameter.requires_grad}


def merged(family: Family, adapted: nn.Module) -> Any:
    """The base, freshly loaded in fp32, with the adapters of `adapted` added into its weights."""
    base = family.files.load(family.denoiser_class(), family.denoiser_folder, dtype=torch.float32)
    for name, layer in adapted.named_modules():
        if hasattr(layer, "get_delta_weight"):
            base.get_submodule(name).weight.data += layer.get_delta_weight("default").detach().cpu()
    return base


def _add_adapters(family: Family, denoiser: Any, lora: Lora) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    if not any(name.endswith(family.lora_targets) for name, _ in denoiser.named_modules()):
        raise JobError("The model has no attention layers for LoRA to adapt. Set model.method=full.")
    denoiser.requires_grad_(False)
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or lora.rank,
        lora_dropout=lora.dropout,
        init_lora_weights="gaussian",
        target_modules=list(family.lora_targets),
    )
    inject_adapter_in_model(config, denoiser)
    for parameter in trainable(denoiser).values():
        parameter.data = parameter.data.float()
    for layer in denoiser.modules():
        if hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = False  # peft would raise each input to fp32, only for autocast to lower it
