"""A model of a step on several workers. It is arithmetic on measured times, and no measurement itself."""

import math
from dataclasses import dataclass

from orchestrator.telemetry.timings import RankTimings

EFFICIENCY = 0.9


def exchanged_bytes(gradient_bytes: float, workers: int) -> float:
    """What each worker sends in a ring all-reduce."""
    return 2 * (workers - 1) / workers * gradient_bytes


@dataclass(frozen=True)
class StepModel:
    """In seconds."""

    micro_batch: float
    update: float
    """The optimiser, and all else that a step does once."""
    exchange: float = 0.0

    @staticmethod
    def of(timings: RankTimings) -> "StepModel":
        passes = timings.total("compute") + timings.total("encode")
        once = timings.mean("update") + timings.mean("other")
        micro_batch = passes / max(1, timings.total("micro_batches"))
        return StepModel(micro_batch, once / timings.steps, timings.cost("exchange") / timings.steps)

    def seconds(self, micro_batches_each: int) -> float:
        return micro_batches_each * self.micro_batch + self.update + self.exchange

    def accumulation(self, workers: int) -> int:
        """The micro-batches for each worker from which the speed-up over one is 90% of their number: 1.8 for two."""
        fixed = EFFICIENCY * (self.update + self.exchange) - self.update / workers
        return max(1, math.ceil(fixed / ((1 - EFFICIENCY) * max(1e-9, self.micro_batch)) - 1e-9))
