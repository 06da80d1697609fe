"""A ControlNet beside the frozen denoiser. The family says what kind."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.job import Job, Model
from orchestrator.lazy import torch
from orchestrator.models import export
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.layout import within
from orchestrator.models.io.weights import load_whole
from orchestrator.models.method import Method
from orchestrator.models.types import Inputs, ModelMixin, Module, ModuleDict, Tensor, dtype


class ControlNet(Method):
    title, export_formats, fields, can_shard = "ControlNet", ("diffusers",), ("control",), False

    def check(self, job: Job) -> Iterator[str]:
        if not self.family.control:
            yield f"{self.family.title} has no ControlNet. Stable Diffusion, SDXL and PixArt have."
        given = ["control" in one.paired or one.conditioning for one in job.data.sets]
        if (is_staged := any(stage.control for stage in job.data.stages)) and any(given):
            yield "A control stage makes the control images, so remove data.control and data.conditioning."
        if not (is_staged or all(given)):
            remedy = "Set data.control to paired ones, or data.conditioning to compute them, or add a control stage"
            yield f"A ControlNet needs control images. {remedy}."
        if len(job.validation.controls) != len(job.validation.prompts):
            yield "A ControlNet's validation.prompts need one image each in validation.controls."

    def check_unused(self, job: Job) -> Iterator[str]:
        if self.model.controlnet_init or job.validation.controls or any(one.conditioning for one in job.data.sets):
            yield "data.conditioning, validation.controls and model.controlnet_init need model.method=controlnet."
        if any(stage.control for stage in job.data.stages):
            yield "A control stage needs model.method=controlnet. Set that, or remove the stage."

    def resolve(self) -> dict[str, object]:
        path = self.model.controlnet_init
        return {"model.controlnet_init": path and ModelFiles.find(path, None, "model.controlnet_init").path}

    def build(self, modules: dict[str, Module], frozen: dtype) -> None:
        denoiser, path = modules[self.family.denoiser_folder], self.model.controlnet_init
        modules["controlnet"] = self._load(path) if path else self.family.new_controlnet(denoiser)
        torch.nn.Module.to(denoiser.requires_grad_(False), frozen)  # only now, so that the copy is of unrounded weights

    def _load(self, path: str) -> Module:
        files, folder = self._find(path)
        return load_whole(files, self.family.controlnet_class(), folder, torch.float32)

    def _find(self, path: str) -> tuple[ModelFiles, str]:
        files = ModelFiles.find(path, None, "model.controlnet_init")
        folder, cls = "" if files.config("config.json") else "model", self.family.controlnet_class()
        if (files.config(f"{folder}/config.json".lstrip("/")) or {}).get("_class_name") != cls.__name__:
            raise JobError(f"model.controlnet_init {files} is not a {cls.__name__}. Correct it.")
        return files, folder

    def predict(self, modules: ModuleDict, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        family = self.family
        denoiser = family.controlled(modules[family.denoiser_folder], modules["controlnet"], inputs["control"])
        return family.predict(denoiser, noisy, timesteps, inputs)

    def export(self, weights: Inputs, format: str, side: int, folder: Path) -> None:
        blank = self._blank()
        if blank is not None and all(one.requires_grad for one in blank.state_dict(keep_vars=True).values()):
            export.trained_to_save(blank, "controlnet", weights, self.export_dtype, {}).save_pretrained(folder)
        else:
            export.modules_with(self.family, self.model, weights, self.seed)["controlnet"].save_pretrained(folder)

    def _blank(self) -> ModelMixin | None:
        """As `build` would make it, without reading or holding any weights."""
        from accelerate import init_empty_weights

        from orchestrator.models import unread

        family, path = self.family, self.model.controlnet_init
        if (denoiser := unread.blank(family, family.denoiser_folder)) is None:
            return None
        with init_empty_weights(include_buffers=False):
            if not path:
                return family.new_controlnet(denoiser)
            files, folder = self._find(path)
            return family.controlnet_class().from_config(files.config(within(folder, "config.json")))

    def starting_from(self, exported: str) -> Model:
        return self.model.model_copy(update={"controlnet_init": exported})
