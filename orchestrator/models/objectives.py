"""What the denoiser is asked to predict. Noise and timesteps are arguments, and the result is a loss per sample."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from orchestrator.job import Train
from orchestrator.models.family import Family

Predict = Callable[[Tensor, Tensor], Tensor]


def objective_of(family: Family, train: Train, device: torch.device) -> "Diffusion | Flow":
    logit_normal = train.timesteps == "logit_normal" or (train.timesteps == "auto" and family.flow)
    levels = Levels((train.logit_mean, train.logit_std) if logit_normal else None)
    if family.flow:
        shift = train.timestep_shift
        return Flow(levels, family.shift if shift == "auto" else lambda height, width: shift)
    diffusion = Diffusion.of(family.scheduler_config)
    return replace(
        diffusion, alphas_cumprod=diffusion.alphas_cumprod.to(device), levels=levels, gamma=train.min_snr_gamma
    )


@dataclass(frozen=True)
class Levels:
    """The distribution of noise levels in [0, 1]: uniform, or logit-normal with this mean and deviation."""

    normal: tuple[float, float] | None = None

    def at(self, quantiles: Tensor) -> Tensor:
        if self.normal is None:
            return quantiles
        standard = torch.erfinv(2 * quantiles.clamp(1e-6, 1 - 1e-6) - 1) * 2**0.5
        return torch.sigmoid(self.normal[0] + self.normal[1] * standard)


@dataclass(frozen=True)
class Diffusion:
    """Discrete-time diffusion, predicting the noise (`epsilon`), the velocity or the clean `sample`."""

    alphas_cumprod: Tensor
    prediction: str
    levels: Levels = Levels()
    gamma: float | None = None
    """Min-SNR's cap on the signal-to-noise ratio."""

    @staticmethod
    def of(scheduler_config: Mapping[str, Any]) -> "Diffusion":
        from diffusers import DDPMScheduler

        scheduler = DDPMScheduler.from_config(dict(scheduler_config))
        return Diffusion(scheduler.alphas_cumprod, scheduler.config.prediction_type)

    def timesteps(self, quantiles: Tensor, latents: Tensor) -> Tensor:
        """The timesteps at quantiles in [0, 1) of the training distribution."""
        count = len(self.alphas_cumprod)
        return (self.levels.at(quantiles) * count).long().clamp(max=count - 1)

    def losses(self, predict: Predict, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        kept = self.alphas_cumprod[timesteps]
        signal, spread = kept.sqrt().view(-1, 1, 1, 1), (1 - kept).sqrt().view(-1, 1, 1, 1)
        if self.prediction == "v_prediction":
            target = signal * noise - spread * clean
        else:
            target = noise if self.prediction == "epsilon" else clean
        losses = _errors(predict(signal * clean + spread * noise, timesteps), target)
        return losses if self.gamma is None else losses * self._weights(kept / (1 - kept), self.gamma)

    def _weights(self, ratios: Tensor, gamma: float) -> Tensor:
        if self.prediction == "epsilon":
            return (gamma / ratios).clamp(max=1)  # so written, it is 1 and not 0/0 at a ratio of zero
        return ratios.clamp(max=gamma) / (ratios + 1 if self.prediction == "v_prediction" else 1)


@dataclass(frozen=True)
class Flow:
    """A straight path from the image, at level 0, to noise, at level 1. The target is its velocity."""

    levels: Levels
    shift: Callable[[int, int], float]
    """For latents of a height and width."""

    def timesteps(self, quantiles: Tensor, latents: Tensor) -> Tensor:
        levels, shift = self.levels.at(quantiles), self.shift(latents.shape[2], latents.shape[3])
        return shift * levels / (1 + (shift - 1) * levels)

    def losses(self, predict: Predict, clean: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
        level = timesteps.view(-1, 1, 1, 1)
        return _errors(predict((1 - level) * clean + level * noise, timesteps), noise - clean)


def _errors(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction.float() - target).square().mean(dim=(1, 2, 3))
