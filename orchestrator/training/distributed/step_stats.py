"""What the ranks tell each other once a step, in one small collective on the CPU."""

import pickle
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from orchestrator.errors import JobError, RunError
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.schedule import Skip
from orchestrator.schedule.steps import Findings
from orchestrator.sources.base import FILTERED
from orchestrator.training.distributed.context import DistributedContext

_NOTHING = Findings()


@dataclass
class StepStats:
    """One rank's part in a step, or the sum of all ranks' parts."""

    samples: int = 0
    unreadable: int = 0
    micro_batches: int = 0
    graphed: int = 0
    images_encoded: int = 0
    captions_encoded: int = 0
    truncated: int = 0
    stop: int = 0
    """Ranks that were asked to stop."""
    checkpoint: int = 0
    """Ranks whose checkpoint timer ran out, or that were asked for a checkpoint."""
    validate: int = 0
    """Ranks that were asked for a validation."""
    durable: int = 0
    """From rank 0: the step up to which its lines are safely stored."""
    out_of_memory: int = 0
    """Ranks whose GPU had no room for the step."""
    filtered: int = 0
    pools: tuple[int, int] = (0, 0)
    ids: list[tuple[int, list[str]]] = field(default_factory=list)
    """Each micro-batch's position and its samples."""
    skipped: list[tuple[int, Skip]] = field(default_factory=list)
    """Each with its micro-batch's position."""
    error: JobError | RunError | None = None
    findings: Findings = field(default_factory=Findings)
    """The step's. The stream gives them to rank 0."""

    def note(self, micro_step: MicroStep) -> None:
        self.error, self.pools = self.error or micro_step.error, micro_step.pools
        if micro_step.step and micro_step.step.findings != _NOTHING:
            self.findings = micro_step.step.findings
        if micro_step.batch:
            ids = [one for one in micro_step.batch.ids if one is not None]
            self.ids.append((micro_step.position, ids))
            self.samples += len(ids)
            unusable = [skip for skip in micro_step.batch.skipped if skip.reason != FILTERED]
            self.unreadable += len(unusable)
            self.filtered += len(micro_step.batch.skipped) - len(unusable)
            self.skipped += [(micro_step.position, skip) for skip in unusable]
            self.truncated += micro_step.batch.truncated
            self.note_encoded(micro_step.batch.encoded)

    def note_encoded(self, encoded: Counter[str]) -> None:
        self.images_encoded += encoded["latents"]
        self.captions_encoded += encoded["text"]


_NUMBERS = [one.name for one in fields(StepStats) if isinstance(one.default, int)]


def all_reduce(
    world: DistributedContext, own: StepStats, timings: Sequence[float], with_ids: bool
) -> tuple[StepStats, np.ndarray]:
    """The sum of all ranks' stats, and each one's `timings`."""
    news = bool(own.skipped or own.error or with_ids)
    found = pickle.dumps(own.findings) if world.size > 1 and not world.rank and own.findings != _NOTHING else b""
    table = world.table([*(getattr(own, name) for name in _NUMBERS), news, len(found), *timings])
    *numbers, any_news, length = table[:, : len(_NUMBERS) + 2].sum(axis=0).tolist()
    everyone = StepStats(pools=own.pools, findings=own.findings)
    if length:  # once a window, so that any rank could write a checkpoint
        everyone.findings = pickle.loads(world.relay(found, round(length)))
    for name, number in zip(_NUMBERS, numbers, strict=True):
        setattr(everyone, name, round(number))
    if any_news:  # objects cost a second and larger collective, so most steps go without
        for ids, skipped, error in world.gather((own.ids if with_ids else [], own.skipped, own.error)):
            everyone.ids += ids
            everyone.skipped += skipped
            everyone.error = everyone.error or error
        everyone.ids.sort()
    return everyone, table[:, len(_NUMBERS) + 2 :]
