"""How steps are split among the ranks.

In a micro-step each rank gets one micro-batch, or none when the step has run out. Several of a rank's micro-steps
travel as one block, because Ray Data moves only so many blocks a second. A block group has one block for each rank.
Micro-batches of unequal cost are split by `dealing.py`.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from orchestrator.errors import JobError, RunError
from orchestrator.models.types import Tensors
from orchestrator.schedule import BatchSpec, BucketKey, Cursor, Skip, Step
from orchestrator.schedule.steps import Findings

MAX_BLOCK_BYTES = 48 << 20
MAX_BLOCK_IMAGES = 512
_WARM_SHRINKAGE = 8  # of a sample's bytes, when its latents come in place of its file and pixels


class BlockSize(NamedTuple):
    """How the next blocks are cut."""

    micro_steps: int = 1
    warm: bool = False
    """Lately, no image has been opened."""


class StageTimings(dict[str, float]):
    """What the stream spent on a micro-step: seconds by stage, and `opened` images.

    `resized` marks the first from pools of a new size. Timings are shared some steps late, so only this tells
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

    def share_among(self, block: "Block") -> "Block":
        """The block is empty when a new scheduler has repeated all of it."""
        parts = {name: amount / max(1, len(block)) for name, amount in self.items()}
        for micro_step in block:
            micro_step.spent.add(**parts)
        return block


class CacheEntry(NamedTuple):
    """One row's output of an encoder."""

    key: bytes
    data: bytes | None
    """As safetensors. None until it is encoded, and `IN_CACHE` until its rank has read it."""
    cacheable: bool = True


IN_CACHE = b""
Entries = dict[str, CacheEntry]
"""A draw's, by the encoder's kind."""


@dataclass(frozen=True)
class MicroBatch:
    """A decoded micro-batch. Every list and array has one entry for each row, padding included."""

    fields: Mapping[str, np.ndarray | list[str]]
    """Images are (rows, height, width, 3) uint8, and clips (rows, frames, height, width, 3). A field that no row
    needed, thanks to the cache, is absent."""
    ids: Sequence[str | None]
    """None for padding."""
    bucket: BucketKey
    entries: Mapping[str, list[CacheEntry | None]]
    """By the encoder's kind. None for padding."""
    skipped: Sequence[Skip] = ()
    encoded: Counter[str] = field(default_factory=Counter)
    """What the encoder pool encoded for it, by kind."""
    truncated: int = 0
    """Its captions that are too long for the model. They are counted in the first epoch."""

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: one for name, one in self.fields.items() if isinstance(one, np.ndarray)}

    @property
    def captions(self) -> list[str]:
        return list(self.fields["caption"])

    def row(self, at: int) -> dict[str, np.ndarray | str]:
        return {name: one[at, ...] if isinstance(one, np.ndarray) else one[at] for name, one in self.fields.items()}


@dataclass(frozen=True)
class MicroStep:
    step: Step | None = None
    """Without its micro-batches. None for the held-out samples, which come before the first step."""
    position: int = 0
    """Of the micro-batch in its step."""
    closes: bool = False
    """The step's, or the holdout's, last micro-step."""
    spec: BatchSpec | None = None
    batch: MicroBatch | None = None
    """The spec, once it is decoded."""
    error: JobError | RunError | None = None
    """Why this step cannot be trained. The run stops with a checkpoint of the step before."""
    inputs: Tensors = field(default_factory=dict)
    """The batch as tensors on the device."""
    spent: StageTimings = field(default_factory=StageTimings, compare=False)
    pools: tuple[int, int] = field(default=(0, 0), compare=False)
    """The decoding and the encoding actors of the execution that it came through."""
    entries: Sequence[Entries] = ()
    """In a part for the actors: what its rank found in the cache for each of the spec's draws."""
    turn: int = 0
    """How many of the step's micro-steps its rank has before it."""
    joins_next: bool = False
    """It shares a forward pass with the next one."""

    @property
    def place(self) -> tuple[int, int]:
        """The same on any number of ranks."""
        return self.step.number if self.step else 0, self.position

    @property
    def order(self) -> tuple[int, int, int]:
        """Rises from each of a rank's micro-steps to the next."""
        return self.place[0], self.turn, self.position

    @property
    def has_samples(self) -> bool:
        return self.batch is not None and any(name is not None for name in self.batch.ids)

    @property
    def skipped(self) -> list[Skip]:
        return [*(self.step.skipped if self.step else ()), *(self.batch.skipped if self.batch else ())]


Block = list[MicroStep]


def cursor_after(block: Block) -> Cursor | None:
    """Where the last step that the block completes ends."""
    return next((one.step.after for one in reversed(block) if one.closes and one.step), None)


class Steps(Protocol):
    @property
    def holdout(self) -> Sequence[BatchSpec]: ...

    def steps(self, cursor: Cursor) -> Iterator[Step]: ...


Split = Callable[[Step | None, Sequence[BatchSpec], int], Iterator[list[Block]]]
"""From a step, its micro-batches and the number of ranks to the least block groups that it can travel in."""


def in_turn(
    step: Step | None, batches: Sequence[BatchSpec], workers: int, order: Sequence[int] = ()
) -> Iterator[list[Block]]:
    """A micro-step for each rank at a time. `order` has the positions, where they are not taken as they come."""
    brief, turns = step and replace(step, findings=Findings()), max(1, math.ceil(len(batches) / workers))
    positions = [*order, *range(len(order), turns * workers)]
    for turn in range(turns):
        closes = turn == turns - 1
        yield [
            [MicroStep(step if closes and not rank else brief, position, closes, spec, turn=turn)]
            for rank, position in enumerate(positions[turn * workers : (turn + 1) * workers])
            for spec in [batches[position] if position < len(batches) else None]
        ]


def split_steps(
    schedule: Steps, cursor: Cursor, workers: int, with_holdout: bool = True, split: Split = in_turn
) -> Iterator[list[Block]]:
    """An error travels in line, so that all ranks meet it at the same step."""
    try:
        if with_holdout:
            yield from in_turn(None, schedule.holdout, workers)
        for step in schedule.steps(cursor):
            yield from split(replace(step, micro_batches=()), step.micro_batches, workers)
    except (JobError, RunError) as error:
        yield [[MicroStep(closes=True, error=error)] for _ in range(workers)]


def group_blocks(
    groups: Iterable[list[Block]], block_size: Callable[[], BlockSize], weigh: Callable[[BatchSpec, bool], int]
) -> Iterator[list[Block]]:
    """Small block groups joined into larger ones. `weigh` gives the bytes that are held for a micro-batch."""
    pending: list[list[Block]] = []
    size = images = 0

    def joined() -> list[Block]:
        return [[one for block in blocks for one in block] for blocks in zip(*pending, strict=True)]

    for blocks in groups:
        pending.append(blocks)
        (most, warm), specs = block_size(), [[one.spec for one in block if one.spec] for block in blocks]
        size += max(sum(weigh(spec, warm) for spec in own) for own in specs)
        images += max(sum(len(spec.draws) for spec in own) for own in specs)
        if len(pending) >= most or size >= MAX_BLOCK_BYTES or images >= MAX_BLOCK_IMAGES:
            yield joined()
            pending, size, images = [], 0, 0
    if pending:
        yield joined()


def pixel_bytes(spec: BatchSpec) -> int:
    """Of its decoded files."""
    bucket, draws = spec.bucket, len(spec.draws)
    pixels, files = bucket.width * bucket.height, sum(len(draw.sample.fields) for draw in spec.draws)
    others = pixels * (bucket.frames - 1) + sum(width * height - pixels for width, height in bucket.references)
    return 3 * (files * pixels + draws * others)


def weight_of(spec: BatchSpec, warm: bool, text_bytes: int = 0, latent_bytes: float = 0) -> int:
    """The files and their pixels, or else the latents, and the captions' embeddings.

    `text_bytes` are those of one caption, and `latent_bytes` those for one pixel. Only a cell's video is held whole.
    """
    pixels, draws = spec.bucket.width * spec.bucket.height * spec.bucket.frames, len(spec.draws)
    files = (ref for draw in spec.draws for ref in draw.sample.fields.values())
    cold = pixel_bytes(spec) + sum(ref.size for ref in files if ref.part or not ref.is_video)
    return max(cold // (_WARM_SHRINKAGE if warm else 1), int(latent_bytes * pixels * draws)) + text_bytes * draws
