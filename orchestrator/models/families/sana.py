"""Sana: a linear-attention flow transformer on a deep-compression autoencoder's latents, with Gemma 2."""

from collections.abc import Sequence

from orchestrator.lazy import torch
from orchestrator.models.family import Family
from orchestrator.models.types import Inputs, Json, ModelMixin, ModuleDict, Tensor, Tensors


class Sana(Family):
    title = "Sana"
    pipelines = ("SanaPipeline",)
    caption_tokens, draws_latents = 300, False
    survives_fp16 = False  # autocast lowers the sums of its linear attention, which then overflow
    lora_targets = ("to_q", "to_k", "to_v")
    text_width_in_config = ("caption_channels", 2304)

    def read_configs(self) -> None:
        super().read_configs()
        config = self.denoiser_config
        self.patch, self.resolution = config.get("patch_size", 1), config.get("sample_size", 32) * self.reduction

    def vae_shape(self, config: Json) -> tuple[int, int]:
        return config.get("latent_channels", 32), 2 ** (len(config["encoder_block_out_channels"]) - 1)

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        latents = vae.encode(pixels.to(vae.dtype)).latent.float() * vae.config.scaling_factor
        return latents.to(vae.dtype)

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        """The pipeline puts an instruction before a prompt, and none before the unconditional input."""
        pipeline, encoded = self.pipeline(encoders), dict[int, tuple[Tensor, Tensor]]()
        for instructed in {bool(caption) for caption in captions}:
            rows = [row for row, caption in enumerate(captions) if bool(caption) == instructed]
            instruction = self.call_default("complex_human_instruction") if instructed else None
            prompts = [captions[row] for row in rows]
            texts, masks, *_ = pipeline.encode_prompt(prompts, False, complex_human_instruction=instruction)
            encoded |= dict(zip(rows, zip(texts, masks, strict=True), strict=True))
        text, mask = (torch.stack([encoded[row][part] for row in range(len(captions))]) for part in (0, 1))
        return {"text": text * mask[..., None], "mask": mask.bool()}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        text = {"encoder_hidden_states": inputs["text"], "encoder_attention_mask": inputs["mask"]}
        scaled = 1000 * timesteps * self.denoiser_config.get("timestep_scale", 1)
        return denoiser(noisy, timestep=scaled, return_dict=False, **text)[0][:, : self.channels]

    @property
    def sample_multiple(self) -> int:
        return max(32, self.multiple)

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        return {"guidance_scale": guidance, "use_resolution_binning": False}
