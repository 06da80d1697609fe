"""LoRA, DoRA, LoKr or LoHa on the frozen denoiser, and on request on its CLIPs."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.job import Job, Lora, Model, Train
from orchestrator.job.lora import layers_called
from orchestrator.lazy import torch
from orchestrator.models import export, modelspec, recipe_notes
from orchestrator.models.family import Family
from orchestrator.models.io import adapters, expert_files, factors, kohya
from orchestrator.models.io.lora_header import LoraHeader, parts_in
from orchestrator.models.io.parts import LORA_FILE, lora_files, lora_uri
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.method import Method
from orchestrator.models.methods import lora_init, lora_matrices
from orchestrator.models.types import Inputs, Module, ModuleDict, Tensor, dtype

_CLIP_TARGETS = ("q_proj", "k_proj", "v_proj", "out_proj")
_LOCON_TARGETS = r"(resnets|downsamplers|upsamplers)\.\d+\..+"
_PATTERNS = ("rank_pattern", "alpha_pattern")


class LoRA(Method):
    title, export_formats = "LoRA", ("diffusers", "kohya", "merged")

    def __init__(self, family: Family, model: Model) -> None:
        super().__init__(family, model)
        self.title = factors.TITLES[model.lora.type]
        self.builds_on_outline = model.lora.type != "dora"  # whose magnitudes begin as the norms of the base's rows

    def check(self, job: Job) -> Iterator[str]:
        family, lora = self.family, self.model.lora
        if lora.text_encoder and not family.clip_parts:
            yield f"{family.title} has no CLIP. Remove model.lora.text_encoder."
        if lora.conv_rank and family.denoiser_folder != "unet":
            yield f"{family.title} has no UNet. Remove model.lora.conv_rank, and name any convolutions in its targets."
        if lora.conv_alpha and not lora.conv_rank:
            yield "model.lora.conv_alpha is for the layers that model.lora.conv_rank adds. Set that, or remove it."
        if lora.lokr_factor and lora.type != "lokr":
            yield f"model.lora.lokr_factor is for LoKr, and model.lora.type is {lora.type}. Remove it."
        for key in ("targets", *_PATTERNS):
            for pattern in () if getattr(lora, key) == "auto" else getattr(lora, key):
                try:
                    re.compile(pattern)
                    layers_called(pattern)
                except re.error:
                    yield f"model.lora.{key}: '{pattern}' is no valid pattern. Correct it."
        files = self._init_files()
        yield from () if family.experts else expert_files.for_one_denoiser(files, "model.lora.init")
        for file in files:
            yield from self._check_init(file)

    def _init_files(self) -> tuple[SingleFile, ...]:
        return lora_files(self.model.lora.init, "model.lora.init") if self.model.lora.init else ()

    def _check_init(self, file: SingleFile) -> Iterator[str]:
        family, lora = self.family, self.model.lora
        parts = parts_in(family, file)
        if len(family.trained_experts) > 1 and not expert_files.expert_of(file):
            yield f"{expert_files.unnamed(file, 'model.lora.init')}, or train that expert alone with model.expert."
        for expert in (one for one in family.experts if one.part in parts and one not in family.trained_experts):
            cause = f"The LoRA {file.location} adapts the {expert.title}, and model.expert is {self.model.expert}"
            yield f"{cause}. Give that file as model.merge, and only the other expert's as model.lora.init."
        if frozen := (parts & set(family.text_parts)) - set(family.clip_parts):
            cause = f"The LoRA {lora.init} also adapts the {min(frozen)}, which is no CLIP and does not train"
            yield f"{cause}. Give it as model.merge, in place of model.lora.init."
        if parts & set(family.clip_parts) and not lora.text_encoder:
            yield f"The LoRA {lora.init} also adapts a text encoder. Set model.lora.text_encoder=true."
        lora_init.check_header(lora, LoraHeader.checked(family, file))

    def check_unused(self, job: Job) -> Iterator[str]:
        if self.model.lora.init or self.model.lora.text_encoder or self.model.lora.targets != "auto":
            yield f"model.lora's init, targets and text_encoder need model.method=lora, and it is {self.model.method}."
        elif self.model.lora.type != "lora":
            yield f"model.lora.type needs model.method=lora, and it is {self.model.method}."

    def resolve(self) -> dict[str, object]:
        lora = self.model.lora
        init = lora.init and lora_uri(lora.init, "model.lora.init")
        alpha = lora.alpha if lora.rank_pattern else lora.alpha or lora.rank  # unset, it follows each layer's rank
        return {"model.lora.alpha": alpha, "model.lora.init": init}

    def memory_remedies(self, train: Train, workers: int) -> list[str]:
        return [] if self.model.quantize == "nf4" or train.shard else ["set model.quantize=nf4"]

    def load_base(self, frozen: dtype) -> dict[str, Module]:
        clips = self.family.clip_parts if self.family.trains_clips else ()
        return {part: self.family.load(part, frozen) for part in (self.family.denoiser_folder, *clips)}

    def build(self, modules: dict[str, Module], frozen: dtype) -> None:
        from orchestrator.models.methods import lora_layers  # which imports peft

        family, lora = self.family, self.model.lora
        starts: dict[str, adapters.Adapters] = {part: {} for part in modules}
        for file, part in itertools.product(() if self.restored else self._init_files(), modules):
            starts[part] |= adapters.read(family, file, part, modules[part])
        targets = {part: self._targets_in(part, module, starts[part]) for part, module in modules.items()}
        self._check_patterns(modules, targets)
        layers = {
            f"{part}.{name}": layer
            for part, module in modules.items()
            for name, layer in lora_layers.inject(module, part, targets[part], lora).items()
        }
        given = {f"{part}.{name}": adapter for part, own in starts.items() for name, adapter in own.items()}
        matrices = {name: lora_layers.matrices_of(layer) for name, layer in layers.items()}
        lora_init.check_layers(lora, {name: (adapter, matrices[name]) for name, adapter in given.items()})
        for name, layer in layers.items():
            own, start = matrices[name], given.get(name)
            for matrix, values in own.items() if lora.type in ("lokr", "loha") else ():
                values.copy_(lora_matrices.begun(matrix, values.shape))
            if lora.type == "dora":  # peft's are rounded as the base is
                weight = layer.base_layer.weight.float()
                norms = factors.row_norms(factors.merged(weight, start) if start else weight)
                own[factors.MAGNITUDES].view(-1).copy_(norms)
            if start:
                lora_matrices.fill(own, layer.scaling["default"], start)

    def _targets_in(self, part: str, module: Module, started: Collection[str]) -> set[str]:
        family, lora, layers = self.family, self.model.lora, adapters.layers_of(module)
        restored = {place[0] for place in map(lora_matrices.located, self.restored) if place}
        targets = {*started, *(name for name in layers if f"{part}.{name}" in restored)}
        if part not in family.denoisers:
            targets |= _targets(module, _CLIP_TARGETS, False)
        else:
            targets |= _targets(
                module, family.lora_targets if lora.targets == "auto" else lora.targets, lora.targets != "auto"
            )
            targets |= _targets(module, [_LOCON_TARGETS] if lora.conv_rank else [], False)
        if not targets:
            raise JobError("The model has no attention layers for LoRA to adapt. Set model.method=full.")
        return targets

    def _check_patterns(self, modules: dict[str, Module], targets: dict[str, set[str]]) -> None:
        # A plan's model has no weights, and lacks the layers that `init` adds.
        is_plan = next(modules[self.family.denoiser_folder].parameters()).is_meta
        names = [
            f"{owner}.{name}"
            for part, one in modules.items()
            for owner in [expert.part for expert in self.family.experts] or [part]  # whose layers are alike
            for name in (adapters.layers_of(one) if is_plan else targets[part])
        ]
        for key in _PATTERNS:
            for pattern in getattr(self.model.lora, key):
                if not any(map(layers_called(pattern).fullmatch, names)):
                    raise JobError(
                        f"model.lora.{key}: no adapted layer is called '{pattern}'. Correct or remove it, or add such "
                        "layers to model.lora.targets."
                    )

    def predict(self, modules: ModuleDict, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        if self.family.trains_clips:
            inputs = {**inputs, **self.family.with_clips(modules, inputs)}
        return super().predict(modules, noisy, timesteps, inputs)

    def export(self, weights: Inputs, format: str, side: int, folder: Path) -> None:
        family, lora, trained = self.family, self.model.lora, defaultdict[str, adapters.Adapters](dict)
        for layer, adapter in lora_matrices.adapters_in(weights, lora).items():
            part, _, name = layer.partition(".")
            trained[part][name] = adapter
        for expert in family.trained_experts:  # kohya's layout has one denoiser
            alone, path = {family.denoiser_folder: trained[expert.part]}, folder / expert_files.NAMES[expert.name]
            self._write(alone, format, side, path, {expert_files.NOTE: expert.name})
        if not family.experts:
            self._write(trained, format, side, folder / (export.KOHYA_FILE if format == "kohya" else LORA_FILE), {})
        if format == "merged" or (format == "diffusers" and not hasattr(family.pipeline_class(), "load_lora_weights")):
            modules = {part: export.base_to_save(family, part, own, self.export_dtype) for part, own in trained.items()}
            export.write_pipeline(family, modules, side, folder, self.export_dtype)

    def _write(
        self, trained: dict[str, adapters.Adapters], format: str, side: int, path: Path, notes: dict[str, str]
    ) -> None:
        family, lora = self.family, self.model.lora
        if format == "kohya":
            usual = modelspec.notes(family, side) | recipe_notes.for_a_lora(family, self.model) | _sizes_noted(lora)
            kohya.write(family, trained, path, usual | notes)
        elif format == "diffusers":
            adapters.write_diffusers(trained, path, lora.lokr_factor, notes)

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
            own = {name for name in layers if layers_called(target).fullmatch(name)}
        if strict and not own:
            endings = sorted({re.sub(r"^.*\.(?=\D[^.]*(\.\d+)?$)", "", name) for name in layers})
            raise JobError(f"model.lora.targets: no layer is called '{target}'. Names end in {', '.join(endings)}.")
        chosen |= own
    return chosen


def _sizes_noted(lora: Lora) -> dict[str, str]:
    """As kohya's scripts note them. Without these the file has its first layer's, which suits a LoRA of one rank."""
    if lora.type == "lora" and not (lora.conv_rank or lora.rank_pattern or lora.alpha_pattern):
        return {}
    alpha, conv_alpha = (None, None) if lora.type == "lokr" else (lora.alpha, lora.conv_alpha)  # its tensors hold it
    arguments: dict[str, object] = {"factor": lora.lokr_factor, "conv_dim": lora.conv_rank}
    arguments["conv_alpha"] = lora.conv_rank and (conv_alpha or lora.conv_rank)
    if lora.type != "lora":
        arguments |= {"algo": "lora", "dora_wd": True} if lora.type == "dora" else {"algo": lora.type}
    sizes = {"ss_network_dim": str(lora.rank), "ss_network_alpha": str(alpha or lora.rank)}
    return sizes | {"ss_network_args": json.dumps({key: str(one) for key, one in arguments.items() if one})}
