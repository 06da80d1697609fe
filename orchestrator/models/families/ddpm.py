"""Unconditional DDPM: a UNet2DModel that denoises pixels."""

from collections.abc import Sequence

from PIL.Image import Image

from orchestrator.errors import JobError
from orchestrator.lazy import diffusers
from orchestrator.models.family import Family, Modules
from orchestrator.models.io.weights import load_whole
from orchestrator.models.types import Inputs, ModelMixin, Pipeline, Tensor, dtype


class Ddpm(Family):
    title = "DDPM"
    pipelines = ("DDPMPipeline", "DDIMPipeline", "UNet2DModel")
    denoiser_folder = "unet"
    text_parts = encoders = ()
    flow = draws_latents = False
    kohya_prefix = "lora_unet_"
    negative_prompt_needs = None
    max_aspect = 1  # its pipeline draws one size only
    halves_frozen_weights = False  # its pipeline draws in the weights' precision, and NumPy has no bf16

    def read_configs(self) -> None:
        # The first checkpoints keep every file at the top; later ones have a folder for each part.
        files, nested = self.files, self.files.config("unet/config.json")
        self.weights_folder = "unet" if nested else ""
        self.denoiser_config = config = nested or self.parts.config("")
        self.scheduler_config = files.config(f"{'scheduler/' if nested else ''}scheduler_config.json") or {}
        self.channels, self.reduction = config.get("in_channels", 3), 1
        if self.channels not in (1, 3) or config.get("out_channels", 3) != self.channels:
            raise JobError(f"The model {files} must have 1 or 3 channels in, and as many out. Choose another model.")
        if config.get("num_class_embeds") or config.get("class_embed_type"):
            raise JobError(f"The model {files} is class-conditional. Choose an unconditional DDPM.")
        size = config.get("sample_size") or 64
        self.resolution = size if isinstance(size, int) else min(size)
        self.patch = 2 ** (len(config.get("block_out_channels", range(4))) - 1)

    def pipeline_class(self) -> type[Pipeline]:
        return diffusers.DDPMPipeline

    def denoiser_class(self) -> type[ModelMixin]:
        return diffusers.UNet2DModel

    @property
    def denoiser_subfolder(self) -> str:
        return self.weights_folder

    def load_weights(self, part: str, precision: dtype) -> ModelMixin:
        return load_whole(self.files, self.denoiser_class(), self.weights_folder, precision)

    def latents(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        if self.channels == 3:
            return encoded
        red, green, blue = encoded.split(1, dim=1)
        return 0.299 * red + 0.587 * green + 0.114 * blue

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return denoiser(noisy, timesteps, return_dict=False)[0]

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        scheduler = diffusers.DDPMScheduler.from_config(self.scheduler_config)
        return self.pipeline_class()(unet=modules["unet"], scheduler=scheduler)

    @property
    def sample_multiple(self) -> int:
        return self.multiple

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: object
    ) -> list[Image]:
        # DDIM gets a fair image from a few dozen steps, where DDPM's own sampler wants hundreds.
        fast = diffusers.DDIMPipeline(unet=pipeline.unet, scheduler=pipeline.scheduler)
        fast.set_progress_bar_config(disable=True)
        size = (options.pop("height"), options.pop("width")) if "height" in options else side
        pipeline.unet.register_to_config(sample_size=size)
        return list(fast(len(prompts), use_clipped_model_output=True, output_type="pil", **options).images)
