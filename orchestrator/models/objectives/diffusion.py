"""Discrete-time diffusion, predicting the noise (`epsilon`), the velocity or the clean `sample`."""

import torch
from diffusers import DDPMScheduler

from orchestrator.job import Train
from orchestrator.models.family import Family
from orchestrator.models.noise_levels import timestep_bounds
from orchestrator.models.objectives import Objective, Predict, broadcast
from orchestrator.models.types import Inputs, Tensor


class Diffusion(Objective):
    def __init__(self, family: Family, train: Train, device: torch.device) -> None:
        super().__init__(family, train, device)
        scheduler = DDPMScheduler.from_config(dict(family.scheduler_config))
        self.alphas_cumprod, self.prediction = scheduler.alphas_cumprod.to(device), scheduler.config.prediction_type

    def loss(self, predict: Predict, inputs: Inputs) -> Tensor:
        clean, noise, count = inputs["clean"], inputs["noise"], len(self.alphas_cumprod)
        timesteps = (self.levels(inputs["quantiles"]) * count).long().clamp(*timestep_bounds(self.train, count))
        alphas = self.alphas_cumprod[timesteps]
        signal, spread = broadcast(alphas.sqrt(), clean), broadcast((1 - alphas).sqrt(), clean)
        if self.prediction == "v_prediction":
            target = signal * noise - spread * clean
        else:
            target = noise if self.prediction == "epsilon" else clean
        noisy = signal * clean + spread * noise
        losses = self.compare(predict(noisy, timesteps), target, noisy, timesteps, inputs)
        gamma = self.train.min_snr_gamma
        return losses if gamma is None else losses * self._min_snr_weights(alphas / (1 - alphas), gamma)

    def _min_snr_weights(self, ratios: Tensor, gamma: float) -> Tensor:
        if self.prediction == "epsilon":
            return (gamma / ratios).clamp(max=1)  # so written, it is 1 and not 0/0 at a ratio of zero
        return ratios.clamp(max=gamma) / (ratios + 1 if self.prediction == "v_prediction" else 1)
