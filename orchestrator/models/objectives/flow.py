"""A straight path from the image, at level 0, to noise, at level 1. The target is its velocity."""

from orchestrator.models.noise_levels import WHOLE_RANGE, LevelRange
from orchestrator.models.objectives import Objective, Predict, broadcast
from orchestrator.models.types import Inputs, Tensor


class Flow(Objective):
    def timesteps(self, quantiles: Tensor, clean: Tensor) -> Tensor:
        shift, is_whole = self.train.timestep_shift, self.train.timestep_range == WHOLE_RANGE
        shift = self.family.shift(*clean.shape[-2:]) if shift == "auto" else shift
        levels = self.levels(quantiles) if is_whole else LevelRange.of(self.train, True, shift).at(quantiles)
        return shift * levels / (1 + (shift - 1) * levels)

    def loss(self, predict: Predict, inputs: Inputs) -> Tensor:
        clean, noise, timesteps = inputs["clean"], inputs["noise"], self.timesteps(inputs["quantiles"], inputs["clean"])
        level = broadcast(timesteps, clean)
        noisy = (1 - level) * clean + level * noise
        return self.compare(predict(noisy, timesteps), noise - clean, noisy, timesteps, inputs)
