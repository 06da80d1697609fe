"""What the ranks tell each other once a step, in one small collective on the CPU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.errors import JobError, RunError
from orchestrator.schedule import Skip
from orchestrator.sources.base import FILTERED
from orchestrator.stream.turns import Turn
from orchestrator.training.team import Team

_NUMBERS = (
    "samples",
    "unreadable",
    "micro_batches",
    "graphed",
    "images_encoded",
    "captions_encoded",
    "truncated",
    "filtered",
    "stop",
    "checkpoint",
)


@dataclass
class Share:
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
    """Ranks whose checkpoint timer ran out."""
    filtered: int = 0
    pools: tuple[int, int] = (0, 0)
    ids: list[tuple[int, list[str]]] = field(default_factory=list)
    """Each micro-batch's position and its samples."""
    skipped: list[Skip] = field(default_factory=list)
    fault: JobError | RunError | None = None

    def note(self, turn: Turn) -> None:
        self.fault, self.pools = self.fault or turn.fault, turn.pools
        if turn.batch:
            ids = [one for one in turn.batch.ids if one is not None]
            self.ids.append((turn.position, ids))
            self.samples += len(ids)
            faulty = [skip for skip in turn.batch.skipped if skip.reason != FILTERED]
            self.unreadable += len(faulty)
            self.filtered += len(turn.batch.skipped) - len(faulty)
            self.skipped += faulty
            self.truncated += turn.batch.truncated
            self.note_encoded(turn.batch.encoded)

    def note_encoded(self, encoded: Counter[str]) -> None:
        self.images_encoded += encoded["latents"]
        self.captions_encoded += encoded["text"]


def combined(team: Team, own: Share, timings: Sequence[float], with_ids: bool) -> tuple[Share, np.ndarray]:
    """All ranks' share, and each one's `timings`."""
    news = bool(own.skipped or own.fault or with_ids)
    table = team.table([*(getattr(own, name) for name in _NUMBERS), news, *timings])
    *numbers, any_news = table[:, : len(_NUMBERS) + 1].sum(axis=0).tolist()
    everyone = Share(pools=own.pools)
    for name, number in zip(_NUMBERS, numbers, strict=True):
        setattr(everyone, name, round(number))
    if any_news:  # objects cost a second and larger collective, so most steps go without
        for ids, skipped, fault in team.gather((own.ids if with_ids else [], own.skipped, own.fault)):
            everyone.ids += ids
            everyone.skipped += skipped
            everyone.fault = everyone.fault or fault
        everyone.ids.sort()
    return everyone, table[:, len(_NUMBERS) + 1 :]
