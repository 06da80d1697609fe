"""`train.timesteps` cut to `train.timestep_range`. A level is 0 for no noise and 1 for pure noise.

Within the range the distribution keeps its shape: a draw's quantile is taken among those that the range holds.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

from orchestrator.job import Train
from orchestrator.lazy import torch
from orchestrator.models.types import Tensor

WHOLE_RANGE = (0, 1)
LEAST_SHARE = 1e-9
"""Of the distribution, that a range must hold for fp64 to tell its quantiles apart."""


def is_uniform(train: Train, flow: bool) -> bool:
    return train.timesteps == "uniform" or (train.timesteps == "auto" and not flow)


class LevelRange(NamedTuple):
    """Before a flow's shift."""

    low: float
    high: float
    logits: NormalDist | None
    """None for uniform levels."""

    @staticmethod
    def of(train: Train, flow: bool, shift: float = 1, within: tuple[float, float] | None = None) -> "LevelRange":
        """The levels that `shift` moves into the job's range, or `within` another."""
        low, high = (level / (level + shift * (1 - level)) for level in within or train.timestep_range)
        return LevelRange(low, high, None if is_uniform(train, flow) else NormalDist(train.logit_mean, train.logit_std))

    @property
    def share(self) -> float:
        return self._below(self.high) - self._below(self.low)

    def _below(self, level: float) -> float:
        return self.logits.cdf(math.log(level / (1 - level))) if self.logits and 0 < level < 1 else level

    def at(self, quantiles: Tensor) -> Tensor:
        levels = self._below(self.low) + self.share * quantiles.double().clamp(1e-6, 1 - 1e-6)
        if self.logits:
            levels = torch.sigmoid(self.logits.mean + self.logits.stdev * 2**0.5 * torch.erfinv(2 * levels - 1))
        return levels.clamp(self.low, self.high).float()


def timestep_bounds(train: Train, count: int) -> tuple[int, int]:
    """The first and the last of a diffusion model's `count` timesteps. [0.1, 0.5] of 1,000 is 100 to 499."""
    low, high = (round(level * count, 6) for level in train.timestep_range)
    first = min(count - 1, math.floor(low))
    return first, max(first, math.ceil(high) - 1)
