"""What the denoiser is asked to predict. An objective is one file here, and a line in `registry.OBJECTIVES`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch

from orchestrator import registry
from orchestrator.job import Train
from orchestrator.models.family import Family
from orchestrator.models.noise_levels import WHOLE_RANGE, LevelRange, is_uniform
from orchestrator.models.objectives.losses import Loss, LossInputs, huber, mask_like, mse
from orchestrator.models.objectives.losses import squared_error as squared_error
from orchestrator.models.types import Inputs, Tensor

Predict = Callable[[Tensor, Tensor], Tensor]
"""From noisy latents and their timesteps to the model's prediction."""


class Objective(ABC):
    def __init__(self, family: Family, train: Train, device: torch.device) -> None:
        self.family, self.train = family, train
        self.train_loss: Loss = partial(huber, train.huber_delta) if train.loss == "huber" else mse
        """Whoever runs a pass puts a user's function here. Many objectives are made only to `draw`."""
        self.has_compared = False

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> dict[str, Tensor]:
        """A micro-batch's randomness, on the CPU, because GPUs of different sizes draw differently.

        A resumed run must draw what it would have, so the order of these draws is fixed.
        """
        # The type is named because the libraries change the whole process's default while they load a model.
        uniform, normal = (partial(one, generator=generator, dtype=torch.float32) for one in (torch.rand, torch.randn))
        drawn = {"quantiles": uniform(shape[0]), "noise": normal(shape)}
        if self.family.draws_latents:
            drawn["latent_noise"] = normal(shape)
        if self.train.noise_offset:
            drawn["noise"] += self.train.noise_offset * broadcast(normal(shape[:2]), drawn["noise"])
        return drawn

    def levels(self, quantiles: Tensor) -> Tensor:
        """The noise levels in [0, 1] at these quantiles of the job's distribution, within its range."""
        train = self.train
        if train.timestep_range != WHOLE_RANGE:
            return LevelRange.of(train, self.family.flow).at(quantiles)
        if is_uniform(train, self.family.flow):
            return quantiles
        standard = torch.erfinv(2 * quantiles.clamp(1e-6, 1 - 1e-6) - 1) * 2**0.5
        return torch.sigmoid(train.logit_mean + train.logit_std * standard)

    def compare(self, prediction: Tensor, target: Tensor, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        """The job's `train.loss` of each sample, under any mask."""
        self.has_compared = True
        clean = inputs["clean"]
        if given := self.family.given_frames(clean):
            prediction, target, noisy, clean = (one[:, :, given:] for one in (prediction, target, noisy, clean))
        mask = mask_like(inputs["loss_mask"], target) if "loss_mask" in inputs else None
        weights = inputs.get("weights")
        return self.train_loss(LossInputs(prediction, target, noisy, clean, timesteps, mask, weights))

    @abstractmethod
    def loss(self, predict: Predict, inputs: Inputs) -> Tensor:
        """For each sample, from the `clean` latents and what `draw` gave. It must not make the host wait."""


def objective_of(family: Family, train: Train, device: torch.device) -> Objective:
    return registry.load(registry.OBJECTIVES[family.objective_name])(family, train, device)


def broadcast(values: Tensor, like: Tensor) -> Tensor:
    """With the trailing dimensions of `like`, each of size 1."""
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))
