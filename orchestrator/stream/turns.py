"""How steps are dealt to the ranks.

In a *turn* each rank gets one micro-batch, or none when the step has run out. A *round* is several turns, which
travel as one *parcel* for each rank, because Ray Data moves only so many blocks a second.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from orchestrator.errors import JobError, RunError
from orchestrator.schedule import Cursor, MicroBatch, Skip, Step

MAX_PARCEL_BYTES = 48 << 20
MAX_PARCEL_IMAGES = 512
_WARM_SHRINKAGE = 8  # of a sample's bytes, when its latents come in place of its file and pixels


class Pace(NamedTuple):
    """How the next parcels are cut."""

    turns: int = 1
    warm: bool = False
    """Lately, no image has been opened."""


class Spent(dict[str, float]):
    """What the stream spent on a turn: seconds by stage, and `opened` images.

    `resized` marks the first turn from pools of a new size. Timings are shared some steps late, so only this tells
    which of them holds the wait for those pools to start.
    """

    def add(self, **amounts: float) -> None:
        for name, amount in amounts.items():
            self[name] = self.get(name, 0) + amount

    @contextmanager
    def on(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.add(**{stage: time.perf_counter() - began})

    def shared_among(self, turns: list["Turn"]) -> list["Turn"]:
        """A parcel's, as equal parts of its turns'."""
        parts = {name: amount / len(turns) for name, amount in self.items()}
        for turn in turns:
            turn.spent.add(**parts)
        return turns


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
    spent: Spent = field(default_factory=Spent, compare=False)
    pools: tuple[int, int] = field(default=(0, 0), compare=False)
    """The decoding and the encoding actors of the edition that it came through."""

    @property
    def place(self) -> tuple[int, int]:
        """Rises from each of a rank's turns to the next."""
        return self.step.number if self.step else 0, self.position


def cursor_after(parcel: Sequence[Turn]) -> Cursor | None:
    """Where the last step that the parcel completes ends."""
    return next((turn.step.after for turn in reversed(parcel) if turn.closes and turn.step), None)


class Steps(Protocol):
    @property
    def holdout(self) -> Sequence[MicroBatch]: ...

    def steps(self, cursor: Cursor) -> Iterator[Step]: ...


def dealt(schedule: Steps, cursor: Cursor, workers: int, with_holdout: bool = True) -> Iterator[list[Turn]]:
    """Each turn's share for every rank. A fault travels in line, so that all ranks meet it at the same step."""
    try:
        if with_holdout:
            yield from _deal(None, schedule.holdout, workers)
        for step in schedule.steps(cursor):
            yield from _deal(replace(step, micro_batches=()), step.micro_batches, workers)
    except (JobError, RunError) as fault:
        yield [Turn(closes=True, fault=fault) for _ in range(workers)]


def _deal(step: Step | None, batches: Sequence[MicroBatch], workers: int) -> Iterator[list[Turn]]:
    brief = step and replace(step, skipped=())
    for first in range(0, max(1, len(batches)), workers):
        closes = first + workers >= len(batches)
        yield [
            Turn(step if closes and position == first else brief, position, closes, order)
            for position in range(first, first + workers)
            for order in [batches[position] if position < len(batches) else None]
        ]


def rounds(
    turns: Iterable[list[Turn]], pace: Callable[[], Pace], weigh: Callable[[MicroBatch, bool], int]
) -> Iterator[list[list[Turn]]]:
    """Each round's parcel for every rank. `weigh` gives the bytes that an actor holds for a micro-batch."""
    pending: list[list[Turn]] = []
    size = images = 0
    for shares in turns:
        pending.append(shares)
        most, warm = pace()
        size += max(weigh(turn.order, warm) if turn.order else 0 for turn in shares)
        images += max(len(turn.order.visits) if turn.order else 0 for turn in shares)
        if len(pending) >= most or size >= MAX_PARCEL_BYTES or images >= MAX_PARCEL_IMAGES:
            yield [list(parcel) for parcel in zip(*pending, strict=True)]
            pending, size, images = [], 0, 0
    if pending:
        yield [list(parcel) for parcel in zip(*pending, strict=True)]


def weight_of(order: MicroBatch, warm: bool, text_bytes: int = 0) -> int:
    """The files, their pixels and the captions' embeddings, each of `text_bytes`."""
    pixels = 3 * order.bucket.width * order.bucket.height
    cold = sum(pixels + picture.size for visit in order.visits for picture in visit.sample.images.values())
    return cold // (_WARM_SHRINKAGE if warm else 1) + text_bytes * len(order.visits)
