"""SDXL: Stable Diffusion with two CLIPs, told each image's true size and crop."""

from collections.abc import Sequence

from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families import clip_text
from orchestrator.models.families.stable_diffusion import StableDiffusion
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors


class Sdxl(StableDiffusion):
    title = "SDXL"
    pipelines = ("StableDiffusionXLPipeline",)
    text_parts = clip_parts = ("text_encoder", "text_encoder_2")
    reads_frames = True
    guidance = 5.0
    takes_clip_skip = False  # it was made for the last layer but one, without the final norm

    def read_configs(self) -> None:
        super().read_configs()
        self._zeros_empty = self.parts.index.get("force_zeros_for_empty_prompt", True)
        if self.text_parts != self.clip_parts:
            raise JobError(f"The model {self.parts} lacks a text encoder, as the refiner does. Choose a base model.")

    def encoder_identity(self, name: str) -> str:
        return super().encoder_identity(name) + ("+zeros" if name == "text_encoder" and self._zeros_empty else "")

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        statistics = [vae.config.get(name) for name in ("latents_mean", "latents_std")]
        if not all(statistics):
            return super().encode_images(vae, pixels)
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        centre, spread = (tensors.constants(one, pixels)[..., None, None] for one in statistics)
        scale = vae.config.scaling_factor / spread
        return torch.cat([(posterior.mean - centre) * scale, posterior.std * scale], 1).to(vae.dtype)

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        kept = [bool(caption) or not self._zeros_empty for caption in captions]
        return super().tokenize(captions) | {"tokens.kept": torch.tensor(kept)}

    def with_clips(self, clips: ModuleDict, inputs: Inputs) -> Tensors:
        chunks, kept = self.clip_chunks, inputs["tokens.kept"]
        tokens = {part: clip_text.split(inputs[f"tokens.{part}"], chunks) for part in self.clip_parts}
        outputs = [clips[part](own, output_hidden_states=True) for part, own in tokens.items()]
        text = clip_text.joined(torch.cat([one.hidden_states[-2] for one in outputs], dim=-1), chunks)
        return {"text": text * kept[:, None, None], "pooled": outputs[-1].text_embeds[::chunks] * kept[:, None]}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        target = tensors.constants([side * self.reduction for side in noisy.shape[2:]], noisy)
        added = {"text_embeds": inputs["pooled"], "time_ids": torch.cat([inputs["frames"].float(), target], dim=1)}
        return denoiser(
            noisy, timesteps, encoder_hidden_states=inputs["text"], added_cond_kwargs=added, return_dict=False
        )[0]
