"""A straight path from the image, at level 0, to noise, at level 1. The target is its velocity."""

from orchestrator.models import experts
from orchestrator.models.noise_levels import WHOLE_RANGE, LevelRange
from orchestrator.models.objectives import Objective, Predict, broadcast
from orchestrator.models.types import Inputs, Tensor


class Flow(Objective):
    def timesteps(self, quantiles: Tensor, clean: Tensor, expert: experts.Expert | None = None) -> Tensor:
        shift, is_whole = self.train.timestep_shift, self.train.timestep_range == WHOLE_RANGE
        shift = self.family.shift(*clean.shape[-2:]) if shift == "auto" else shift
        within = expert.levels(self.train) if expert else None
        if is_whole and not within:
            levels = self.levels(quantiles)
        else:
            levels = LevelRange.of(self.train, True, shift, within).at(quantiles)
        shifted = shift * levels / (1 + (shift - 1) * levels)
        return shifted.clamp(*within) if within else shifted

    def loss(self, predict: Predict, inputs: Inputs) -> Tensor:
        clean, noise = inputs["clean"], inputs["noise"]
        # A subclass for a family without experts may have `timesteps` without that argument.
        expert = [experts.of_inputs(self.family, inputs)] if self.family.experts else []
        timesteps = self.timesteps(inputs["quantiles"], clean, *expert)
        level = broadcast(timesteps, clean)
        noisy = (1 - level) * clean + level * noise
        return self.compare(predict(noisy, timesteps), noise - clean, noisy, timesteps, inputs)
