"""The one actor that outlives a stream's Datasets.

A stream is a series of *editions*: each is one Dataset with pools of one size, from one cursor. A new edition resizes
the pools, replaces a stalled graph, or lets go of the memory that Ray Data's executor gathers. Editions overlap a
little, and each rank drops the turns that it has had already, so ranks need not agree on when to change over.
"""

import asyncio
import math
import pickle
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import ray

from orchestrator.cluster.sizing import Shape
from orchestrator.schedule import Cursor
from orchestrator.stream.turns import MAX_PARCEL_BYTES, Pace

PARCELS_PER_ENCODER = 2
_BREAKS_IN_A_ROW = 3
_MOST_BLOCKS_A_SECOND = 16  # the executor moves 40 to 100, and each takes CPU time from the trainer's node
_HANDOVER_SECONDS = 8
_RECENT_PARCELS = 8
_PACE_SECONDS = 6
_PACE_SLACK = 1.4


def rounds_ahead(shape: Shape) -> int:
    in_work = shape.prefetch * shape.actors + PARCELS_PER_ENCODER * (shape.pooled - shape.actors)
    return 2 + -(-in_work // max(1, shape.workers))


def _blocks_a_second(shape: Shape) -> int:
    """Two for each rank and one or two for each actor, so that none is held up for long by one parcel."""
    return min(_MOST_BLOCKS_A_SECOND, max(2 * shape.workers, shape.actors, min(2 * shape.actors, 8)))


class Receipt(NamedTuple):
    """A rank has taken a parcel."""

    round: int
    cursor: Cursor | None
    turns: int
    size: int
    warm: bool


class Pacer:
    """Parcels as small as the executor allows, at the speed at which rank 0 takes them.

    Their size holds steady. Ray balances actors by the number of parcels, so all would wait for one with larger ones.
    """

    def __init__(self) -> None:
        self._taken: deque[tuple[float, Receipt]] = deque()
        self._turns = 1

    def note(self, receipt: Receipt, now: float) -> None:
        self._taken.append((now, receipt))
        while len(self._taken) > _RECENT_PARCELS and self._taken[1][0] < now - _PACE_SECONDS:
            self._taken.popleft()

    def pace(self, shape: Shape) -> Pace:
        if len(self._taken) < 4:
            return Pace()
        (began, _), *rest = self._taken
        speed = sum(one.turns for _, one in rest) / max(1e-3, rest[-1][0] - began)
        wanted = speed * max(1, shape.workers) / _blocks_a_second(shape)
        recent = [one for _, one in self._taken][-_RECENT_PARCELS:]
        if not self._turns / _PACE_SLACK < wanted < self._turns * _PACE_SLACK:
            # A burst is no measure of the pace, so parcels grow by steps.
            self._turns = max(1, min(round(wanted), 4 * max(one.turns for one in recent)))
        fitting = MAX_PARCEL_BYTES * sum(one.turns for one in recent) // max(1, sum(one.size for one in recent))
        return Pace(max(1, min(self._turns, fitting)), all(one.warm for one in recent))


@dataclass
class _Edition:
    cursor: Cursor
    shape: Shape
    limit: int
    """The first round that may not start yet. Orders are too small for Ray's own backpressure."""
    closing: bool = False
    """The limit moves no more, and the edition ends there."""
    last: bool = False
    """It reached the end of the schedule."""
    following: Cursor | None = None
    """Where the next begins, once all of this one is ordered."""
    delivered: set[tuple[int, int]] = field(default_factory=set)
    executor: bytes = b""
    iterators: Sequence[bytes] = ()


class Desk:
    def __init__(self, cursor: Cursor, shape: Shape, most_blocks: float) -> None:
        self._shape, self._most_blocks = shape, most_blocks
        self._editions = {0: _Edition(cursor, shape, rounds_ahead(shape))}
        self._newest = self._floor = self._breaks = 0
        self._received = [(0, cursor)] * max(1, shape.workers)  # each rank's edition, and its last whole step
        self._closed, self._pacer = False, Pacer()
        self._changed = asyncio.Event()
        self._ending: set[asyncio.Future[None]] = set()
        self._begun: set[Hashable] = set()
        self._condemned: dict[str, str] = {}

    # For whoever steers the run.

    async def reopen(self, shape: Shape, at_once: bool) -> None:
        """With `at_once`, what is under way is thrown away. Otherwise ranks train on it while the pools start."""
        if self._closed:
            return
        self._shape = shape
        if at_once:
            self._retire(self._newest + 1)
            self._floor = self._newest + 1
            self._add(min(cursor for _, cursor in self._received))
        else:
            edition = self._editions[self._newest]
            self._wind_down(edition, stock_up=shape.pooled <= edition.shape.pooled)
        self._notify()

    async def close(self) -> None:
        self._closed = True
        self._retire(self._newest + 1)
        self._notify()
        await asyncio.gather(*self._ending)  # the caller may end this actor next

    # For the thread that builds the Datasets.

    async def order(self, after: int) -> tuple[int, Cursor, Shape] | None:
        if not await self._until(lambda: self._newest > after):
            return None
        return self._newest, self._editions[self._newest].cursor, self._editions[self._newest].shape

    async def publish(self, number: int, executor: bytes, iterators: Sequence[bytes]) -> None:
        if edition := self._editions.get(number):
            edition.executor, edition.iterators = executor, iterators
            self._notify()
        else:
            self._end(executor)

    # For the schedule's task.

    async def admit(self, number: int, round_: int) -> tuple[int, Pace]:
        """Wait until a round may start, and return the first that may not, or 0 to end the edition."""
        edition = self._editions.get(number)
        if edition is None or not await self._until(lambda: round_ < edition.limit or edition.closing):
            return 0, Pace()
        return edition.limit if round_ < edition.limit else 0, self._pacer.pace(edition.shape)

    async def ended(self, number: int, cursor: Cursor | None) -> None:
        """`cursor` follows the last whole step that was ordered, and is None at the end of the schedule."""
        if number == self._newest and not self._closed:
            self._editions[number].last, self._editions[number].following = cursor is None, cursor
            self._hand_over()

    # For the last pool.

    async def delivered(self, number: int, address: tuple[int, int]) -> None:
        if number == self._newest and not self._closed and math.isfinite(self._most_blocks):
            self._editions[number].delivered.add(address)
            self._hand_over()

    # For the ranks.

    async def edition(self, after: int, rank: int) -> tuple[int, int, bytes] | None:
        """The next edition's number, the oldest number that still counts, and the rank's iterator."""

        def ready() -> list[int]:
            return [number for number, one in self._editions.items() if number > after and one.iterators]

        if not await self._until(ready):
            return None
        return min(ready()), self._floor, self._editions[min(ready())].iterators[rank]

    async def reached(self, number: int, rank: int, receipt: Receipt) -> None:
        before = min(cursor for _, cursor in self._received)
        own = self._received[rank]
        self._received[rank] = max(number, own[0]), max(receipt.cursor or own[1], own[1])
        if min(cursor for _, cursor in self._received) > before:
            self._breaks = 0
        self._retire(min(number for number, _ in self._received))
        if rank == 0:
            self._pacer.note(receipt, time.monotonic())
        if rank == 0 and (edition := self._editions.get(number)) and not edition.closing:
            edition.limit = max(edition.limit, receipt.round + 1 + rounds_ahead(edition.shape))
            if edition.limit * len(self._received) >= self._most_blocks:
                self._wind_down(edition, stock_up=True)
            self._notify()

    async def is_last(self, number: int) -> bool:
        return self._closed or (number in self._editions and self._editions[number].last)

    async def broke(self, number: int) -> int | None:
        """A rank's iterator failed. Returns the edition to go on with, or None if rebuilding does not help."""
        if number >= self._floor:
            self._breaks += 1
            if self._breaks > _BREAKS_IN_A_ROW:
                return None
            await self.reopen(self._shape, at_once=True)
        return self._floor

    # For decoders. Work that was begun and never finished may have killed whoever began it.

    async def begin(self, keys: Collection[Hashable]) -> tuple[bool, Mapping[str, str]]:
        """Whether to take care with this work, and the samples that are known to crash a decoder."""
        suspect = not self._begun.isdisjoint(keys)
        self._begun.update(keys)
        return suspect, self._condemned

    async def finish(self, keys: Collection[Hashable], condemned: Mapping[str, str]) -> None:
        self._begun.difference_update(keys)
        self._condemned |= condemned

    def _wind_down(self, edition: _Edition, stock_up: bool) -> None:
        """Pools with time to spare first run ahead by what the ranks will use while the next pools start."""
        if stock_up and not edition.closing:
            edition.limit += _HANDOVER_SECONDS * _blocks_a_second(edition.shape) // len(self._received)
        edition.closing = True

    def _hand_over(self) -> None:
        """Not before the old pools are done, or new actors would wait for their CPUs, and the autoscaler add nodes."""
        edition = self._editions[self._newest]
        if edition.following is not None and len(edition.delivered) >= edition.limit * len(self._received):
            self._add(edition.following)
            self._notify()

    def _add(self, cursor: Cursor) -> None:
        self._newest += 1
        self._editions[self._newest] = _Edition(cursor, self._shape, rounds_ahead(self._shape))

    def _retire(self, below: int) -> None:
        for number in [number for number in self._editions if number < below]:
            edition = self._editions.pop(number)
            edition.closing, edition.limit = True, 0
            if edition.executor:
                self._end(edition.executor)

    def _end(self, executor: bytes) -> None:
        """In a thread, since unpacking the first such handle imports Ray Data."""
        ending = asyncio.get_running_loop().run_in_executor(None, lambda: ray.kill(pickle.loads(executor)))
        self._ending.add(ending)
        ending.add_done_callback(self._ending.discard)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], object]) -> bool:
        """False once the stream is closed."""
        while not self._closed and not condition():
            await self._changed.wait()
        return not self._closed
