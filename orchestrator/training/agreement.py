"""What the ranks tell each other once a step, in one small collective on the CPU."""

from collections import Counter
from dataclasses import dataclass, field

from orchestrator.errors import JobError, RunError
from orchestrator.schedule import Skip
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
    waited: float = 0
    """Seconds of waiting for data in the step last timed."""
    ids: list[tuple[int, list[str]]] = field(default_factory=list)
    """Each micro-batch's position and its samples."""
    skipped: list[Skip] = field(default_factory=list)
    fault: JobError | RunError | None = None

    def note(self, turn: Turn) -> None:
        self.fault = self.fault or turn.fault
        if turn.batch:
            ids = [one for one in turn.batch.ids if one is not None]
            self.ids.append((turn.position, ids))
            self.samples += len(ids)
            self.unreadable += len(turn.batch.skipped)
            self.skipped += turn.batch.skipped
            self.truncated += turn.batch.truncated
            self.note_encoded(turn.batch.encoded)

    def note_encoded(self, encoded: Counter[str]) -> None:
        self.images_encoded += encoded["latents"]
        self.captions_encoded += encoded["text"]


def combined(team: Team, own: Share, with_ids: bool) -> Share:
    news = bool(own.skipped or own.fault or with_ids)
    *numbers, waited, any_news = team.totals([*(getattr(own, name) for name in _NUMBERS), own.waited, news])
    everyone = Share(waited=waited / team.size)
    for name, number in zip(_NUMBERS, numbers, strict=True):
        setattr(everyone, name, round(number))
    if any_news:  # objects cost a second and larger collective, so most steps go without
        for ids, skipped, fault in team.gather((own.ids if with_ids else [], own.skipped, own.fault)):
            everyone.ids += ids
            everyone.skipped += skipped
            everyone.fault = everyone.fault or fault
        everyone.ids.sort()
    return everyone
