"""A flow model with a denoiser, an expert, for each range of noise levels. A whole optimiser step trains one of them.

A micro-batch names its expert by a key among its inputs, so the host knows it, and each expert has graphs of its own.
"""

import copy
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.job import Train
from orchestrator.models.noise_levels import LevelRange
from orchestrator.models.types import Inputs
from orchestrator.seeding import seed_for

if TYPE_CHECKING:
    from orchestrator.models.family import Family

_GOLDEN = (5**0.5 - 1) / 2
_KEY = "expert."
_GAP = 1e-6  # which keeps a level on its side of the boundary, however fp32 rounds it


class Expert(NamedTuple):
    name: str
    """As `model.expert` has it."""
    part: str
    low: float
    high: float
    """It serves the shifted levels from `low` to below this, or to 1."""

    @property
    def title(self) -> str:
        return f"{self.name.replace('_', '-')} expert"

    @property
    def key(self) -> str:
        return _KEY + self.name

    def levels(self, train: Train) -> tuple[float, float]:
        """The least and the greatest that it trains on. Where the job's range has none, the first is the greater."""
        low, high = train.timestep_range
        return max(low, self.low), min(high, self.high - _GAP * (self.high < 1))


def each_alone(family: "Family") -> list["Family"]:
    """The family as if each expert that trains were the only one."""
    views = [copy.copy(family) for _ in family.trained_experts]
    for view, expert in zip(views, family.trained_experts, strict=True):
        view.trained_experts, view.denoiser_folder = (expert,), expert.part
    return views or [family]


def shares(family: "Family", train: Train) -> dict[Expert, float]:
    """Of the job's distribution of noise levels, for each expert that trains."""
    if len(family.trained_experts) < 2:
        return dict.fromkeys(family.trained_experts, 1.0)
    held = {one: mass(family, train, one) for one in family.trained_experts}
    return {one: share / sum(held.values()) for one, share in held.items()}


def mass(family: "Family", train: Train, expert: Expert) -> float:
    """The probability of the expert's `levels`, before the distribution is cut to any range."""
    side, shift = family.resolution, train.timestep_shift
    shift = family.shift(*family.latent_shape(side, side)[1:]) if shift == "auto" else shift
    return max(0, LevelRange.of(train, True, shift, expert.levels(train)).share)


def of_step(family: "Family", train: Train, step: int) -> Expert | None:
    """Strides of the golden ratio from a random start give each its share of any run of steps, however short."""
    if not (own := shares(family, train)):
        return None
    place = (seed_for(train.seed, "expert") / 2**63 + step * _GOLDEN) % 1
    ends = zip(own, accumulate(own.values()), strict=True)
    return next((one for one, end in ends if place < end), family.trained_experts[-1])


def of_inputs(family: "Family", inputs: Inputs) -> Expert | None:
    """Inputs that name none, as those of a forecast, are for the last."""
    trained = family.trained_experts
    return next((one for one in trained if one.key in inputs), trained[-1]) if trained else None


def naming(expert: Expert | None, inputs: Inputs) -> Inputs:
    """The inputs for this expert, unless they name one already. Only the key counts, and not its tensor."""
    if expert is None or any(name.startswith(_KEY) for name in inputs):
        return inputs
    return {**inputs, expert.key: inputs["weights"]}


def for_each(family: "Family", train: Train, inputs: Inputs) -> list[Inputs]:
    """A micro-batch for each expert that trains, with its weights times that expert's share."""
    own = shares(family, train).items()
    plain = {name: tensor for name, tensor in inputs.items() if not name.startswith(_KEY)}
    return [naming(one, plain | {"weights": share * inputs["weights"]}) for one, share in own] or [inputs]
