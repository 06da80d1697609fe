"""Latent spaces that several families share."""

from typing import ClassVar

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.family import Family
from orchestrator.models.types import Json, ModelMixin, Tensor


class QwenLatents(Family):
    """Those of Qwen-Image's video VAE: a picture is one frame, and each channel has its own mean and deviation."""

    def vae_shape(self, config: Json) -> tuple[int, int]:
        return config.get("z_dim", 16), 2 ** len(config.get("temperal_downsample", range(3)))

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        posterior = vae.encode(pixels.to(vae.dtype)[:, :, None]).latent_dist
        statistics = (vae.config.latents_mean, vae.config.latents_std)
        centre, spread = (tensors.constants(one, pixels)[..., None, None] for one in statistics)
        mean, deviation = posterior.mean[:, :, 0], posterior.std[:, :, 0]
        return torch.cat([(mean - centre) / spread, deviation / spread], 1).to(vae.dtype)


class Flux2Latents(Family):
    """Those of FLUX.2's VAE: its means in patches of 2 × 2, batch-normalised. Each is one token."""

    patch, draws_latents = 1, False
    batch_norm_eps: ClassVar[float | None] = None
    """For a pipeline that does not take the VAE's own."""

    def vae_shape(self, config: Json) -> tuple[int, int]:
        channels, reduction = super().vae_shape(config)
        return 4 * channels, 2 * reduction

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        patches = torch.nn.functional.pixel_unshuffle(vae.encode(pixels.to(vae.dtype)).latent_dist.mean.float(), 2)
        spread = (vae.bn.running_var.float() + (self.batch_norm_eps or vae.config.batch_norm_eps)).sqrt()
        latents = (patches - vae.bn.running_mean[:, None, None]) / spread[:, None, None]
        return latents.to(vae.dtype)
