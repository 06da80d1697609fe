"""FLUX.2 klein: a flow transformer on patched, batch-normalised latents, with three layers of Qwen3."""

from collections.abc import Sequence

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.family import ATTENTION, Family, Guidance
from orchestrator.models.types import Inputs, Json, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors

_SAMPLING_STEPS = 50  # its shift depends on them; this is the pipeline's default


class Flux2Klein(Family):
    title = "FLUX.2 klein"
    pipelines = ("Flux2KleinPipeline",)
    patch, draws_latents = 1, False
    lora_targets = (*ATTENTION, "to_qkv_mlp_proj", "attn.to_out")
    kohya_prefix = "lora_unet_"
    guidance = 4.0
    training_shift = 3.0  # it samples 1024 px with 7.6
    text_width_in_config = ("joint_attention_dim", 7680)

    def vae_shape(self, config: Json) -> tuple[int, int]:
        channels, reduction = super().vae_shape(config)
        return 4 * channels, 2 * reduction

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        patches = torch.nn.functional.pixel_unshuffle(vae.encode(pixels.to(vae.dtype)).latent_dist.mean.float(), 2)
        spread = (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
        latents = (patches - vae.bn.running_mean[:, None, None]) / spread[:, None, None]
        return latents.to(vae.dtype)

    def templated(self, caption: str) -> str:
        return self.as_chat(caption, thinking=False)

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        layers = self.call_default("text_encoder_out_layers")
        return {"text": self.pipeline(encoders).encode_prompt(list(captions), text_encoder_out_layers=layers)[0]}

    def dynamic_shift(self, height: int, width: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return float(compute_empirical_mu(height * width, _SAMPLING_STEPS))

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        (count, _, height, width), text = noisy.shape, inputs["text"]
        tokens = denoiser(
            hidden_states=noisy.flatten(2).transpose(1, 2),
            timestep=timesteps,
            guidance=None,
            encoder_hidden_states=text,
            txt_ids=tensors.positions((1, 1, 1, text.shape[1]), noisy).expand(count, -1, -1),
            img_ids=tensors.positions((1, height, width, 1), noisy).expand(count, -1, -1),
            return_dict=False,
        )[0]
        return tokens.transpose(1, 2).reshape(noisy.shape)

    @property
    def negative_prompt_needs(self) -> str | None:
        return None if self.parts.index.get("is_distilled") else super().negative_prompt_needs

    def negative_options(self, pipeline: Pipeline, prompts: int, guidance: Guidance) -> dict[str, object]:
        """The pipeline takes a negative prompt only once it is encoded."""
        layers = self.call_default("text_encoder_out_layers")
        with torch.no_grad():
            text, _ = pipeline.encode_prompt([guidance.negative_prompt] * prompts, text_encoder_out_layers=layers)
        return {"negative_prompt_embeds": text}
