"""Low-rank adapters on the frozen denoiser, and on request on its CLIPs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.job import Job, Model, Train
from orchestrator.lazy import torch
from orchestrator.models import export, modelspec
from orchestrator.models.io import adapters
from orchestrator.models.io.lora_header import LoraHeader, parts_in
from orchestrator.models.io.parts import LORA_FILE, lora_file
from orchestrator.models.method import Method
from orchestrator.models.types import Inputs, Module, ModuleDict, Tensor, dtype

_CLIP_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj")
_DOWN = re.compile(r"(\w+)\.(.+)\.lora_A\.default\.weight")


class LoRA(Method):
    title, export_formats = "LoRA", ("diffusers", "kohya", "merged")
    builds_on_outline = True

    def check(self, job: Job) -> Iterator[str]:
        family, lora = self.family, self.model.lora
        if lora.text_encoder and not family.clip_parts:
            yield f"{family.title} has no CLIP. Remove model.lora.text_encoder."
        for target in () if lora.targets == "auto" else lora.targets:
            try:
                re.compile(target)
            except re.error:
                yield f"model.lora.targets: '{target}' is no valid pattern. Correct it."
        if not lora.init:
            return
        parts = parts_in(family, file := lora_file(lora.init, "model.lora.init"))
        if frozen := (parts & set(family.text_parts)) - set(family.clip_parts):
            cause = f"The LoRA {lora.init} also adapts the {min(frozen)}, which is no CLIP and does not train"
            yield f"{cause}. Give it as model.merge, in place of model.lora.init."
        if parts & set(family.clip_parts) and not lora.text_encoder:
            yield f"The LoRA {lora.init} also adapts a text encoder. Set model.lora.text_encoder=true."
        self._check_rank(LoraHeader.checked(family, file).known_rank)

    def _check_rank(self, needed: int) -> None:
        if needed > (lora := self.model.lora).rank:
            raise JobError(f"The LoRA {lora.init} has rank {needed}. Set model.lora.rank to at least that.")

    def check_unused(self, job: Job) -> Iterator[str]:
        if self.model.lora.init or self.model.lora.text_encoder or self.model.lora.targets != "auto":
            yield f"model.lora's init, targets and text_encoder need model.method=lora, and it is {self.model.method}."

    def resolve(self) -> dict[str, object]:
        lora = self.model.lora
        init = lora.init and lora_file(lora.init, "model.lora.init").location.uri
        return {"model.lora.alpha": lora.alpha or lora.rank, "model.lora.init": init}

    def memory_remedies(self, train: Train, workers: int) -> list[str]:
        return [] if self.model.quantize == "nf4" or train.shard else ["set model.quantize=nf4"]

    def load_base(self, frozen: dtype) -> dict[str, Module]:
        clips = self.family.clip_parts if self.family.trains_clips else ()
        return {part: self.family.load(part, frozen) for part in (self.family.denoiser_folder, *clips)}

    def build(self, modules: dict[str, Module], frozen: dtype) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        family, lora = self.family, self.model.lora
        file = lora_file(lora.init, "model.lora.init") if lora.init and not self.restored else None
        alpha = lora.alpha or lora.rank
        starts = {part: adapters.read(family, file, part, module) if file else {} for part, module in modules.items()}
        self._check_rank(max((len(one.down) for start in starts.values() for one in start.values()), default=0))
        for part, module in modules.items():
            start, layers = starts[part], adapters.layers_of(module)
            joined = {*start, *(name for name in layers if f"{part}.{name}.lora_A.default.weight" in self.restored)}
            chosen = part == family.denoiser_folder and lora.targets != "auto"
            usual = family.lora_targets if part == family.denoiser_folder else _CLIP_TARGETS
            if not (targets := _targets(module, lora.targets if chosen else usual, chosen) | joined):
                raise JobError("The model has no attention layers for LoRA to adapt. Set model.method=full.")
            pattern = "|".join(map(re.escape, sorted(targets)))
            config = LoraConfig(
                r=lora.rank,
                lora_alpha=alpha,
                lora_dropout=lora.dropout,
                target_modules=pattern,
                init_lora_weights="gaussian",
            )
            inject_adapter_in_model(config, module.requires_grad_(False))
            for parameter in (one for one in module.parameters() if one.requires_grad):
                parameter.data = parameter.data.float()
            for name in targets:
                layer: Any = module.get_submodule(name)
                # peft would raise each input to fp32, only for autocast to lower it.
                layer.cast_input_dtype_enabled = False
                if adapter := start.get(name):
                    down, up = layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data
                    own = len(adapter.down)
                    down[:own] = adapter.down.view_as(down[:own])
                    up[:, :own] = adapter.up.view_as(up[:, :own]) * (adapter.scale / (alpha / lora.rank))

    def predict(self, modules: ModuleDict, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        if self.family.trains_clips:
            inputs = {**inputs, **self.family.with_clips(modules, inputs)}
        return super().predict(modules, noisy, timesteps, inputs)

    def export(self, weights: Inputs, format: str, side: int, folder: Path) -> None:
        family, lora, trained = self.family, self.model.lora, defaultdict[str, adapters.Adapters](dict)
        for name in weights:
            if match := _DOWN.fullmatch(name):
                down, up = weights[name], weights[name.replace(".lora_A.", ".lora_B.")]
                trained[match[1]][match[2]] = adapters.Adapter(down, up, lora.alpha or lora.rank)
        if format == "kohya":
            adapters.write_kohya(family, trained, folder / export.KOHYA_FILE, modelspec.notes(family, side))
        elif format == "diffusers":
            adapters.write_diffusers(trained, folder / LORA_FILE)
        if format == "merged" or (format == "diffusers" and not hasattr(family.pipeline_class(), "load_lora_weights")):
            modules = {part: export.base_to_save(family, part, own, self.export_dtype) for part, own in trained.items()}
            export.write_pipeline(family, modules, side, folder, self.export_dtype)

    def starting_from(self, exported: str) -> Model:
        return self.model.model_copy(update={"lora": self.model.lora.model_copy(update={"init": exported})})


def _targets(module: Module, wanted: Sequence[str], strict: bool) -> set[str]:
    from orchestrator.models.trainable import blocks_of

    layers, chosen = adapters.layers_of(module), set[str]()
    for target in wanted:
        if target == "all-linear":
            inside = {layer for block in blocks_of(module) for layer in block.modules()}
            own = {name for name, layer in layers.items() if layer in inside and isinstance(layer, torch.nn.Linear)}
        else:
            own = {name for name in layers if re.fullmatch(rf"(.*\.)?(?:{target})", name)}
        if strict and not own:
            endings = sorted({re.sub(r"^.*\.(?=\D[^.]*(\.\d+)?$)", "", name) for name in layers})
            raise JobError(f"model.lora.targets: no layer is called '{target}'. Names end in {', '.join(endings)}.")
        chosen |= own
    return chosen
