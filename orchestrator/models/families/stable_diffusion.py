"""Stable Diffusion 1.x and 2.x: a conditional UNet on VAE latents, with one CLIP text encoder."""

from collections.abc import Callable, Sequence

from orchestrator.lazy import diffusers
from orchestrator.models.family import Family, Modules
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors


class StableDiffusion(Family):
    title = "Stable Diffusion"
    pipelines: tuple[str, ...] = ("StableDiffusionPipeline",)
    denoiser_folder = "unet"
    clip_parts: tuple[str, ...] = ("text_encoder",)
    patch, flow = 1, False
    kohya_prefix = "lora_unet_"
    guidance = 7.5
    control_kind = "pixels"

    def read_configs(self) -> None:
        super().read_configs()
        texts = [self.parts.config(part) for part in self.text_parts]
        self._masked = bool(texts[0].get("use_attention_mask"))
        self.caption_tokens = texts[-1].get("max_position_embeddings", 77)
        self.text_values = self.caption_tokens * sum(text.get("hidden_size", 512) for text in texts)
        self.resolution = (self.denoiser_config.get("sample_size") or 64) * self.reduction

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        mask = {"tokens.mask": self.padded_tokens("text_encoder", captions)["attention_mask"]} if self._masked else {}
        return super().tokenize(captions) | mask

    def with_clips(self, clips: ModuleDict, inputs: Inputs) -> Tensors:
        return {"text": clips["text_encoder"](inputs["tokens.text_encoder"], inputs.get("tokens.mask"))[0]}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return denoiser(noisy, timesteps, encoder_hidden_states=inputs["text"], return_dict=False)[0]

    def controlnet_class(self) -> type[ModelMixin]:
        return diffusers.ControlNetModel

    def new_controlnet(self, denoiser: ModelMixin) -> ModelMixin:
        widths = (16, 32, 96, 256)[: self.reduction.bit_length()]  # each after the first halves the image
        return self.controlnet_class().from_unet(denoiser, conditioning_embedding_out_channels=widths)

    def controlled(self, denoiser: ModelMixin, controlnet: ModelMixin, control: Tensor) -> Callable[..., object]:
        def call(*arguments: object, **options: object) -> object:
            down, middle = controlnet(*arguments, controlnet_cond=control, **options)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            return denoiser(*arguments, **residuals, **options)

        return call

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        if "controlnet" in modules:
            cls = getattr(diffusers, self.pipelines[0].replace("Pipeline", "ControlNetPipeline"))
        return super().pipeline(modules, cls)

    @property
    def negative_prompt_needs(self) -> str | None:
        """A latent consistency model is told its guidance."""
        return None if self.denoiser_config.get("time_cond_proj_dim") else super().negative_prompt_needs
