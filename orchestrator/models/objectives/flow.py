"""A straight path from the image, at level 0, to noise, at level 1. The target is its velocity."""

from orchestrator.models.objectives import Objective, Predict, broadcast
from orchestrator.models.types import Inputs, Tensor


class Flow(Objective):
    def timesteps(self, quantiles: Tensor, clean: Tensor) -> Tensor:
        levels, shift = self.levels(quantiles), self.train.timestep_shift
        shift = self.family.shift(*clean.shape[-2:]) if shift == "auto" else shift
        return shift * levels / (1 + (shift - 1) * levels)

    def loss(self, predict: Predict, inputs: Inputs) -> Tensor:
        clean, noise, timesteps = inputs["clean"], inputs["noise"], self.timesteps(inputs["quantiles"], inputs["clean"])
        level = broadcast(timesteps, clean)
        noisy = (1 - level) * clean + level * noise
        return self.compare(predict(noisy, timesteps), noise - clean, noisy, timesteps, inputs)
