"""What the denoiser is asked to predict. Noise and timesteps are arguments, and the result is a loss per sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Diffusion:
    """Discrete-time diffusion, predicting the noise (`epsilon`), the velocity or the clean `sample`."""

    alphas_cumprod: Tensor
    prediction: str

    @staticmethod
    def of(scheduler_config: Mapping[str, Any]) -> "Diffusion":
        from diffusers import DDPMScheduler

        scheduler = DDPMScheduler.from_config(dict(scheduler_config))
        return Diffusion(scheduler.alphas_cumprod, scheduler.config.prediction_type)

    def to(self, device: torch.device) -> "Diffusion":
        return replace(self, alphas_cumprod=self.alphas_cumprod.to(device))

    def timesteps(self, quantiles: Tensor) -> Tensor:
        """The timesteps at quantiles in [0, 1) of the training distribution."""
        count = len(self.alphas_cumprod)
        return (quantiles * count).long().clamp(max=count - 1)

    def losses(
        self, predict: Callable[[Tensor, Tensor], Tensor], clean: Tensor, noise: Tensor, timesteps: Tensor
    ) -> Tensor:
        kept = self.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
        signal, spread = kept.sqrt(), (1 - kept).sqrt()
        if self.prediction == "v_prediction":
            target = signal * noise - spread * clean
        else:
            target = noise if self.prediction == "epsilon" else clean
        return (predict(signal * clean + spread * noise, timesteps).float() - target).square().mean(dim=(1, 2, 3))
