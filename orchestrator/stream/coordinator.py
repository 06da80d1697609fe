"""The one actor that outlives a stream's Datasets.

A stream is a series of executions, each of one Dataset with pools of one size, from one cursor. A new execution
resizes the pools, replaces a stalled graph, or frees the memory that Ray Data's executor gathers. Executions overlap a
little, and each rank drops the micro-steps that it has had, so ranks need not agree on when to change over.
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

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.micro_steps import MAX_BLOCK_BYTES, BlockSize
from orchestrator.schedule import Cursor
from orchestrator.schedule.state import Member, Window

BLOCKS_PER_ENCODER = 2
_BREAKS_IN_A_ROW = 3
_MOST_BLOCKS_A_SECOND = 16  # the executor moves 40 to 100, and each takes CPU time from the trainer's node
_HANDOVER_SECONDS = 8
_RECENT_BLOCKS = 8
_RATE_SECONDS = 6
_SIZE_SLACK = 1.4


def groups_ahead(plan: ScalingPlan) -> int:
    in_work = plan.prefetch * plan.actors + BLOCKS_PER_ENCODER * (plan.pooled - plan.actors)
    return 2 + -(-in_work // max(1, plan.workers))


def _blocks_a_second(plan: ScalingPlan) -> int:
    """Two for each rank and one or two for each actor, so that none is held up for long by one block."""
    return min(_MOST_BLOCKS_A_SECOND, max(2 * plan.workers, plan.actors, min(2 * plan.actors, 8)))


class BlockAck(NamedTuple):
    """A rank has taken a block."""

    group: int
    cursor: Cursor | None
    micro_steps: int
    size: int
    warm: bool


class BlockSizer:
    """Blocks as small as the executor allows, at the speed at which rank 0 takes them.

    Their size holds steady. Ray balances actors by the number of blocks, so all would wait for one with larger ones.
    """

    def __init__(self) -> None:
        self._taken: deque[tuple[float, BlockAck]] = deque()
        self._micro_steps = 1

    def note(self, ack: BlockAck, now: float) -> None:
        self._taken.append((now, ack))
        while len(self._taken) > _RECENT_BLOCKS and self._taken[1][0] < now - _RATE_SECONDS:
            self._taken.popleft()

    def block_size(self, plan: ScalingPlan) -> BlockSize:
        if len(self._taken) < 4:
            return BlockSize()
        (began, _), *rest = self._taken
        speed = sum(one.micro_steps for _, one in rest) / max(1e-3, rest[-1][0] - began)
        wanted = speed * max(1, plan.workers) / _blocks_a_second(plan)
        recent = [one for _, one in self._taken][-_RECENT_BLOCKS:]
        if not self._micro_steps / _SIZE_SLACK < wanted < self._micro_steps * _SIZE_SLACK:
            # A burst is no measure of the speed, so blocks grow by steps.
            self._micro_steps = max(1, min(round(wanted), 4 * max(one.micro_steps for one in recent)))
        fitting = MAX_BLOCK_BYTES * sum(one.micro_steps for one in recent) // max(1, sum(one.size for one in recent))
        return BlockSize(max(1, min(self._micro_steps, fitting)), all(one.warm for one in recent))


@dataclass
class _ExecutionState:
    cursor: Cursor
    plan: ScalingPlan
    limit: int
    """The first block group that may not start yet. Batch specs are too small for Ray's own backpressure."""
    closing: bool = False
    """The limit moves no more, and the execution ends there."""
    last: bool = False
    """It reached the end of the schedule."""
    following: Cursor | None = None
    """Where the next begins, once all of this one is scheduled."""
    delivered: set[tuple[int, int]] = field(default_factory=set)
    executor: bytes = b""
    iterators: Sequence[bytes] = ()


class StreamCoordinator:
    def __init__(self, cursor: Cursor, plan: ScalingPlan, most_blocks: float) -> None:
        self._plan, self._most_blocks = plan, most_blocks
        self._executions = {0: _ExecutionState(cursor, plan, groups_ahead(plan))}
        self._newest = self._floor = self._breaks = 0
        self._received = [(0, cursor)] * max(1, plan.workers)  # each rank's execution, and its last whole step
        self._closed, self._sizer = False, BlockSizer()
        self._changed = asyncio.Event()
        self._ending: set[asyncio.Future[None]] = set()
        self._begun: set[Hashable] = set()
        self._quarantined: dict[str, str] = {}
        self._windows: dict[tuple[int, int], Window] = {}
        self._holdout: Sequence[Member] | None = None

    # For whoever scales the run.

    async def reopen(self, plan: ScalingPlan, at_once: bool) -> None:
        """With `at_once`, what is under way is thrown away. Otherwise ranks train on it while the pools start."""
        if self._closed:
            return
        self._plan = plan
        if at_once:
            self._retire(self._newest + 1)
            self._floor = self._newest + 1
            self._add(min(cursor for _, cursor in self._received))
        else:
            execution = self._executions[self._newest]
            self._wind_down(execution, stock_up=plan.pooled <= execution.plan.pooled)
        self._notify()

    async def close(self) -> None:
        self._closed = True
        self._retire(self._newest + 1)
        self._notify()
        await asyncio.gather(*self._ending)  # the caller may end this actor next

    # For the thread that builds the Datasets.

    async def next_execution(self, after: int) -> tuple[int, Cursor, ScalingPlan] | None:
        if not await self._until(lambda: self._newest > after):
            return None
        return self._newest, self._executions[self._newest].cursor, self._executions[self._newest].plan

    async def publish(self, number: int, executor: bytes, iterators: Sequence[bytes]) -> None:
        if execution := self._executions.get(number):
            execution.executor, execution.iterators = executor, iterators
            self._notify()
        else:
            self._end(executor)

    # For the schedule's task.

    async def admit(self, number: int, group: int) -> tuple[int, BlockSize]:
        """Wait until a block group may start, and return the first that may not, or 0 to end the execution."""
        execution = self._executions.get(number)
        if execution is None or not await self._until(lambda: group < execution.limit or execution.closing):
            return 0, BlockSize()
        return execution.limit if group < execution.limit else 0, self._sizer.block_size(execution.plan)

    async def note_opened(self, windows: Sequence[Window], holdout: Sequence[Member] | None) -> None:
        oldest = min(cursor for _, cursor in self._received)[1:3]
        known = self._windows | {window[:2]: window for window in windows}
        self._windows = {place: window for place, window in known.items() if place >= oldest}
        self._holdout = self._holdout if holdout is None else holdout

    async def opened(self, cursor: Cursor) -> tuple[Window | None, Sequence[Member] | None] | None:
        """The cursor's window and the holdout, as an earlier execution had them."""
        return None if self._holdout is None else (self._windows.get(cursor[1:3]), self._holdout)

    async def ended(self, number: int, cursor: Cursor | None) -> None:
        """`cursor` follows the last whole step that was scheduled, and is None at the end of the schedule."""
        if number == self._newest and not self._closed:
            self._executions[number].last, self._executions[number].following = cursor is None, cursor
            self._hand_over()

    # For the last pool.

    async def delivered(self, number: int, address: tuple[int, int]) -> None:
        if number == self._newest and not self._closed and math.isfinite(self._most_blocks):
            self._executions[number].delivered.add(address)
            self._hand_over()

    # For the ranks.

    async def execution(self, after: int, rank: int) -> tuple[int, int, bytes] | None:
        """The next execution's number, the oldest number that still counts, and the rank's iterator."""

        def ready() -> list[int]:
            return [number for number, one in self._executions.items() if number > after and one.iterators]

        if not await self._until(ready):
            return None
        return min(ready()), self._floor, self._executions[min(ready())].iterators[rank]

    async def reached(self, number: int, rank: int, ack: BlockAck) -> None:
        before = min(cursor for _, cursor in self._received)
        own = self._received[rank]
        self._received[rank] = max(number, own[0]), max(ack.cursor or own[1], own[1])
        if min(cursor for _, cursor in self._received) > before:
            self._breaks = 0
        self._retire(min(number for number, _ in self._received))
        if rank == 0:
            self._sizer.note(ack, time.monotonic())
        if rank == 0 and (execution := self._executions.get(number)) and not execution.closing:
            execution.limit = max(execution.limit, ack.group + 1 + groups_ahead(execution.plan))
            if execution.limit * len(self._received) >= self._most_blocks:
                self._wind_down(execution, stock_up=True)
            self._notify()

    async def is_last(self, number: int) -> bool:
        return self._closed or (number in self._executions and self._executions[number].last)

    async def broke(self, number: int) -> int | None:
        """A rank's iterator failed. Returns the execution to go on with, or None if rebuilding does not help."""
        if number >= self._floor:
            self._breaks += 1
            if self._breaks > _BREAKS_IN_A_ROW:
                return None
            await self.reopen(self._plan, at_once=True)
        return self._floor

    # For decoders. Work that was begun and never finished may have killed whoever began it.

    async def begin(self, keys: Collection[Hashable]) -> tuple[bool, Mapping[str, str]]:
        """Whether to isolate the decoder for this work, and the samples that are known to crash a decoder."""
        suspect = not self._begun.isdisjoint(keys)
        self._begun.update(keys)
        return suspect, self._quarantined

    async def finish(self, keys: Collection[Hashable], quarantined: Mapping[str, str]) -> None:
        self._begun.difference_update(keys)
        self._quarantined |= quarantined

    def _wind_down(self, execution: _ExecutionState, stock_up: bool) -> None:
        """Pools with time to spare first run ahead by what the ranks will use while the next pools start."""
        if stock_up and not execution.closing:
            execution.limit += _HANDOVER_SECONDS * _blocks_a_second(execution.plan) // len(self._received)
        execution.closing = True

    def _hand_over(self) -> None:
        """Not before the old pools are done, or new actors would wait for their CPUs, and the autoscaler add nodes."""
        execution = self._executions[self._newest]
        if execution.following is not None and len(execution.delivered) >= execution.limit * len(self._received):
            self._add(execution.following)
            self._notify()

    def _add(self, cursor: Cursor) -> None:
        self._newest += 1
        self._executions[self._newest] = _ExecutionState(cursor, self._plan, groups_ahead(self._plan))

    def _retire(self, below: int) -> None:
        for number in [number for number in self._executions if number < below]:
            execution = self._executions.pop(number)
            execution.closing, execution.limit = True, 0
            if execution.executor:
                self._end(execution.executor)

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
