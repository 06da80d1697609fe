"""How steps are dealt to the ranks.

In a *turn* each rank gets one micro-batch, or none when the step has run out. A *round* is several turns, which
travel as one *parcel* for each rank, because Ray Data moves only so many blocks a second.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from orchestrator.errors import JobError, RunError
from orchestrator.schedule import Cursor, MicroBatch, Schedule, Skip, Step

MAX_PARCEL_BYTES = 48 << 20
MAX_PARCEL_IMAGES = 512
_RAMP = 32  # a parcel holds at most this fraction of the turns so far, so a trainer never waits for a long one


class Entry(NamedTuple):
    """One slot's latent moments or text embedding."""

    key: bytes
    data: bytes | None
    """As safetensors. None until it is encoded."""
    cacheable: bool = True


@dataclass(frozen=True)
class Batch:
    """A decoded micro-batch. Every list and array has one entry for each slot, padding included."""

    arrays: dict[str, Any]
    """`weights` (0 for padding), and `image` and `control` as (slots, height, width, 3) uint8. There is no
    `image` when every slot has its latents."""
    ids: Sequence[str | None]
    """None for padding."""
    captions: Sequence[str]
    size: tuple[int, int]
    """Width and height in pixels."""
    entries: Mapping[str, Sequence[Entry | None]]
    """`latents` and `text`, where the model has those encoders. None for padding."""
    skipped: Sequence[Skip] = ()
    encoded: Counter[str] = field(default_factory=Counter)
    """What the encoder pool encoded for it, by kind."""
    truncated: int = 0
    """Its captions that are too long for the model. They are counted in the first epoch."""


@dataclass(frozen=True)
class Turn:
    step: Step | None = None
    """Without its micro-batches. None for the held-out samples, which come before the first step."""
    position: int = 0
    """Of the micro-batch in its step."""
    closes: bool = False
    """The step's, or the holdout's, last turn."""
    order: MicroBatch | None = None
    batch: Batch | None = None
    """The order, once it is decoded."""
    fault: JobError | RunError | None = None
    """Why this step cannot be trained. The run stops with a checkpoint of the step before."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """The batch as tensors on the device."""

    @property
    def place(self) -> tuple[int, int]:
        """Rises from each of a rank's turns to the next."""
        return self.step.number if self.step else 0, self.position


def cursor_after(parcel: Sequence[Turn]) -> Cursor | None:
    """Where the last step that the parcel completes ends."""
    return next((turn.step.after for turn in reversed(parcel) if turn.closes and turn.step), None)


def dealt(schedule: Schedule, cursor: Cursor, workers: int, with_holdout: bool = True) -> Iterator[list[Turn]]:
    """Each turn's share for every rank. A fault travels in line, so that all ranks meet it at the same step."""
    try:
        if with_holdout:
            yield from _deal(None, schedule.holdout, workers)
        for step in schedule.steps(cursor):
            yield from _deal(replace(step, micro_batches=()), step.micro_batches, workers)
    except (JobError, RunError) as fault:
        yield [Turn(closes=True, fault=fault)] * workers


def _deal(step: Step | None, batches: Sequence[MicroBatch], workers: int) -> Iterator[list[Turn]]:
    brief = step and replace(step, skipped=())
    for first in range(0, max(1, len(batches)), workers):
        closes = first + workers >= len(batches)
        yield [
            Turn(step if closes and position == first else brief, position, closes, order)
            for position in range(first, first + workers)
            for order in [batches[position] if position < len(batches) else None]
        ]


def rounds(turns: Iterable[list[Turn]], text_bytes: int = 0) -> Iterator[list[list[Turn]]]:
    """Each round's parcel for every rank. `text_bytes` is the size of an encoded caption."""
    pending: list[list[Turn]] = []
    size = images = 0
    for number, shares in enumerate(turns):
        pending.append(shares)
        size += max(_bytes(turn.order, text_bytes) for turn in shares)
        images += max(len(turn.order.visits) if turn.order else 0 for turn in shares)
        if len(pending) > number // _RAMP or size >= MAX_PARCEL_BYTES or images >= MAX_PARCEL_IMAGES:
            yield [list(parcel) for parcel in zip(*pending, strict=True)]
            pending, size, images = [], 0, 0
    if pending:
        yield [list(parcel) for parcel in zip(*pending, strict=True)]


def _bytes(order: MicroBatch | None, text_bytes: int) -> int:
    """What an actor holds for a micro-batch: the files, their pixels and the captions' embeddings."""
    if order is None:
        return 0
    pixels = 3 * order.bucket.width * order.bucket.height
    pictures = [picture for visit in order.visits for picture in visit.sample.images.values()]
    return sum(pixels + picture.size for picture in pictures) + text_bytes * len(order.visits)
