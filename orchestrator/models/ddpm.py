"""Unconditional DDPM: a UNet2DModel that denoises pixels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import JobError
from orchestrator.models.family import Family
from orchestrator.models.files import ModelFiles

if TYPE_CHECKING:
    from torch import Generator, Tensor, nn

    from orchestrator.job import Lora


class Ddpm(Family):
    title = "DDPM"
    pipelines = ("DDPMPipeline", "DDIMPipeline", "UNet2DModel")
    max_aspect = 1  # its pipeline draws one size only
    halves_frozen_weights = False  # its pipeline draws in the weights' precision, and NumPy has no bf16

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        # The first checkpoints keep every file at the top; later ones have a folder for each part.
        nested = files.config("unet/config.json")
        self.denoiser_folder = "unet" if nested else ""
        self.denoiser_config = config = nested or self._config("config.json")
        self.scheduler_config = (
            files.config("scheduler/scheduler_config.json" if nested else "scheduler_config.json") or {}
        )
        self._channels = config.get("in_channels", 3)
        if self._channels not in (1, 3) or config.get("out_channels", 3) != self._channels:
            raise JobError(f"The model {files} must have 1 or 3 channels in, and as many out. Choose another model.")
        if config.get("num_class_embeds") or config.get("class_embed_type"):
            raise JobError(f"The model {files} is class-conditional. Choose an unconditional DDPM.")
        size = config.get("sample_size") or 64
        self.resolution = size if isinstance(size, int) else min(size)
        self.multiple = 2 ** (len(config.get("block_out_channels", range(4))) - 1)

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self._channels, height, width

    def denoiser_class(self) -> Any:
        from diffusers import UNet2DModel

        return UNet2DModel

    def latents(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        if self._channels == 3:
            return encoded
        red, green, blue = encoded.split(1, dim=1)
        return 0.299 * red + 0.587 * green + 0.114 * blue

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        prediction: Tensor = denoiser(noisy, timesteps, return_dict=False)[0]
        return prediction

    def pipeline(self, denoiser: nn.Module, encoders: Mapping[str, nn.Module]) -> Any:
        from diffusers import DDPMPipeline, DDPMScheduler

        return DDPMPipeline(unet=denoiser, scheduler=DDPMScheduler.from_config(self.scheduler_config))

    def generate(
        self, pipeline: Any, prompts: Sequence[str], generators: list[Generator], side: int, steps: int, guidance: float
    ) -> list[Any]:
        from diffusers import DDIMPipeline

        # DDIM gets a fair picture from a few dozen steps, where DDPM's own sampler wants hundreds.
        fast = DDIMPipeline(unet=pipeline.unet, scheduler=pipeline.scheduler)
        fast.set_progress_bar_config(disable=True)
        pipeline.unet.register_to_config(sample_size=side)
        images = fast(
            len(prompts), generators, num_inference_steps=steps, use_clipped_model_output=True, output_type="pil"
        )
        return list(images.images)

    def export(self, denoiser: Any, lora: Lora | None, side: int, folder: Path) -> None:
        if lora:  # the pipeline has no LoRA loader, so the adapter is merged into the base
            from orchestrator.models import denoisers

            denoiser = denoisers.merged(self, denoiser)
        denoiser.register_to_config(sample_size=side)
        self.pipeline(denoiser, {}).save_pretrained(folder)

    def load_export(self, folder: Path) -> Any:
        from diffusers import DDPMPipeline

        return DDPMPipeline.from_pretrained(folder)
