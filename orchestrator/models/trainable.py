"""All that a step runs: the denoiser and, by method, its adapters, the CLIPs with theirs, or a ControlNet."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import JobError, missing_extra
from orchestrator.job import Lora, Model
from orchestrator.models.family import Family
from orchestrator.models.io import adapters
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.parts import lora_file
from orchestrator.seeding import GLOBAL_GENERATORS

_CLIP_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj")


class TrainableModel(nn.ModuleDict):
    """Its children are named as in the pipeline, and a checkpoint's tensors after them."""

    def __init__(self, family: Family, modules: Mapping[str, nn.Module]) -> None:
        super().__init__(modules)
        self.family = family

    @property
    def denoiser(self) -> Any:
        return self[self.family.denoiser_folder]

    def forward(self, noisy: Tensor, timesteps: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        family, denoiser = self.family, self.denoiser
        if family.trains_clips:
            inputs = {**inputs, **family.with_clips(self, inputs)}
        if "controlnet" in self:
            denoiser = family.controlled(denoiser, self["controlnet"], inputs["control"])
        return family.predict(denoiser, noisy, timesteps, inputs)

    def pipeline(self, encoders: Mapping[str, Any]) -> Any:
        """With the family's frozen encoders, already loaded."""
        frozen = {**encoders.get("text_encoder", {}), **({"vae": encoders["vae"]} if "vae" in encoders else {})}
        return self.family.pipeline(frozen | dict(self.items()))


def load(family: Family, model: Model, frozen: torch.dtype, seed: int) -> TrainableModel:
    """Weights that train are fp32 and the rest are `frozen`. New weights depend only on `seed`."""
    part = family.denoiser_folder
    frozen = frozen if family.halves_frozen_weights else torch.float32
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if model.from_scratch:
            modules = {part: family.denoiser_class().from_config(family.denoiser_config)}
        else:
            modules = {part: family.load(part, frozen if model.method == "lora" else torch.float32)}
        modules |= {clip: family.load(clip, frozen) for clip in family.clip_parts if family.trains_clips}
        torch.default_generator.manual_seed(seed)
        if model.method == "lora":
            _add_adapters(family, modules, model.lora)
        elif model.method == "controlnet":
            modules["controlnet"] = _controlnet(family, modules[part], model.controlnet_init)  # from unrounded weights
            nn.Module.to(modules[part].requires_grad_(False), frozen)
    if model.quantize != "none":
        _quantise(modules[part], model.quantize, frozen)
    return TrainableModel(family, modules).train()


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def blocks_of(denoiser: nn.Module) -> list[nn.Module]:
    """The repeated blocks, which hold nearly all of the weights."""
    lists = [child for child in denoiser.children() if isinstance(child, nn.ModuleList)]
    middle = getattr(denoiser, "mid_block", None)
    return [*(block for blocks in lists for block in blocks), *([middle] if middle else [])]


def _controlnet(family: Family, denoiser: nn.Module, path: str | None) -> nn.Module:
    if path is None:
        return family.new_controlnet(denoiser)
    files = ModelFiles.find(path, None, "model.controlnet_init")
    folder, cls = "" if files.config("config.json") else "model", family.controlnet_class()
    if (files.config(f"{folder}/config.json".lstrip("/")) or {}).get("_class_name") != cls.__name__:
        raise JobError(f"model.controlnet_init {files} is not a {cls.__name__}. Correct it.")
    controlnet: nn.Module = files.load(cls, folder, dtype=torch.float32)
    return controlnet


def _targets(module: nn.Module, wanted: Sequence[str], strict: bool) -> set[str]:
    layers, chosen = adapters.layers_of(module), set[str]()
    for target in wanted:
        if target == "all-linear":
            inside = {layer for block in blocks_of(module) for layer in block.modules() if isinstance(layer, nn.Linear)}
            own = {name for name, layer in layers.items() if layer in inside}
        else:
            own = {name for name in layers if re.fullmatch(rf"(.*\.)?(?:{target})", name)}
        if strict and not own:
            endings = sorted({re.sub(r"^.*\.(?=\D[^.]*(\.\d+)?$)", "", name) for name in layers})
            raise JobError(f"model.lora.targets: no layer is called '{target}'. Names end in {', '.join(endings)}.")
        chosen |= own
    return chosen


def _add_adapters(family: Family, modules: Mapping[str, Any], lora: Lora) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    file, alpha = lora_file(lora.init, "model.lora.init") if lora.init else None, lora.alpha or lora.rank
    if file and (adapters.parts_in(family, file) - set(modules)) & set(family.clip_parts):
        raise JobError(f"The LoRA {file.location} also adapts a text encoder. Set model.lora.text_encoder=true.")
    for part, module in modules.items():
        start = adapters.read(family, file, part, module) if file else {}
        if (rank := max((len(one.down) for one in start.values()), default=0)) > lora.rank:
            raise JobError(f"The LoRA {lora.init} has rank {rank}. Set model.lora.rank to at least that.")
        chosen = part == family.denoiser_folder and lora.targets != "auto"
        usual = family.lora_targets if part == family.denoiser_folder else _CLIP_TARGETS
        if not (targets := _targets(module, lora.targets if chosen else usual, chosen) | set(start)):
            raise JobError("The model has no attention layers for LoRA to adapt. Set model.method=full.")
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=alpha,
            lora_dropout=lora.dropout,
            init_lora_weights="gaussian",
            target_modules="|".join(map(re.escape, sorted(targets))),
        )
        inject_adapter_in_model(config, module.requires_grad_(False))
        for parameter in trainable_parameters(module).values():
            parameter.data = parameter.data.float()
        for name in targets:
            layer = module.get_submodule(name)
            layer.cast_input_dtype_enabled = False  # peft would raise each input to fp32, only for autocast to lower it
            if adapter := start.get(name):
                down, up = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
                own = len(adapter.down)
                down[:own] = adapter.down.view_as(down[:own])
                up[:, :own] = adapter.up.float().view_as(up[:, :own]) * (adapter.scale / (alpha / lora.rank))


def _quantise(denoiser: nn.Module, kind: str, dtype: torch.dtype) -> None:
    """Swap the frozen linear layers of the blocks for bitsandbytes', which quantise as they move to their device."""
    try:
        import bitsandbytes as bnb
    except ImportError:
        raise JobError(missing_extra("model.quantize", "bitsandbytes")) from None

    for parent in [module for block in blocks_of(denoiser) for module in block.modules()]:
        for name, old in list(parent.named_children()):
            if type(old) is nn.Linear and not old.weight.requires_grad:
                sizes = (old.in_features, old.out_features, old.bias is not None)
                new: Any
                if kind == "nf4":
                    new = bnb.nn.Linear4bit(*sizes, compute_dtype=dtype, quant_type="nf4", device="meta")
                    new.weight = bnb.nn.Params4bit(old.weight.data, quant_type="nf4", module=new)
                    # On CPUs with AVX-512 bf16, a pass without gradients would repack the weights for inference only.
                    new.support_avx512bf16_for_cpu = False
                else:
                    new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, device="meta")
                    new.weight = bnb.nn.Int8Params(old.weight.data, requires_grad=False, has_fp16_weights=False)
                new.bias = old.bias
                setattr(parent, name, new)
