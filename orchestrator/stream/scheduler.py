"""The actor that reads the schedule, and the coordinator's store of what it has read."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle

from orchestrator.cluster.actors import side_actor
from orchestrator.events import Message
from orchestrator.loading.micro_steps import Block, BlockSize, cursor_after
from orchestrator.logs import CallbackHandler, log
from orchestrator.schedule import Cursor
from orchestrator.schedule.state import Member, Window
from orchestrator.schedule.steps import Findings
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.source import Pending, Position, StreamSource
from orchestrator.stream.specs import pack_specs
from orchestrator.stream.waiting import Changes

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at Python's 700, a third of the schedule's time goes to walking its windows
_BREAKS_IN_A_ROW = 3
_PROBED_GROUPS = 2  # the first may be the holdout's


class BlockGroup(NamedTuple):
    blocks: Sequence[bytes]
    """Each rank's, packed."""
    after: Cursor | None
    windows: Sequence[Window]
    holdout: Sequence[Member] | None
    misses: bool
    """Whether it is known to need the actors."""


class Scheduler:
    """A process of its own, since the user's filters and the decoders that index a shard may crash it."""

    def __init__(self, actors: StreamActors) -> None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        log.addHandler(CallbackHandler(lambda text: actors.emit(Message(text))))
        self._actors, self._size, self._number = actors, BlockSize(), 0
        self._kept: tuple[object, Callable[[Block], Pending]] | None = None

    def seek(self, source: StreamSource, position: Position) -> None:
        actors, plan = self._actors, position.plan
        indexes, self._loader = self._kept = self._kept or (source.indexes(actors, plan), source.loader(actors, plan))
        self._groups, self._number = source.block_groups(indexes, position, lambda: self._size), 0

    def next_group(self, size: BlockSize) -> BlockGroup | None:
        self._size, self._number = size, self._number + 1
        if (blocks := next(self._groups, None)) is None:
            return None
        if any(one.error for one in blocks[0]):  # an index may hold it, and would raise it again
            self._kept = None
        findings = sum((one.step.findings for one in blocks[0] if one.step and one.step.findings.windows), Findings())
        misses = self._number <= _PROBED_GROUPS and bool(self._loader(blocks[0]).parts)
        return BlockGroup(pack_specs(blocks), cursor_after(blocks[0]), findings.windows, findings.holdout, misses)


class SchedulerProcess:
    """It outlives a set of ranks, and is started again when it has died."""

    def __init__(self, actors: StreamActors) -> None:
        self._actors = actors
        self._actor: ActorHandle | None = None

    @property
    def actor(self) -> ActorHandle:
        self._actor = self._actor or side_actor(Scheduler, self._actors.node).remote(self._actors)
        return self._actor

    def end(self) -> None:
        if self._actor:
            ray.kill(self._actor)
        self._actor = None


class BlockGroups:
    """The schedule for one set of ranks, read a little ahead of the fastest and kept until the slowest has it."""

    def __init__(
        self,
        scheduler: SchedulerProcess,
        source: ray.ObjectRef,
        position: Position,
        size: Callable[[], BlockSize],
        on_miss: Callable[[], None],
        stages_busy_at: Callable[[], float] = lambda: 0,
    ) -> None:
        self._scheduler, self._source, self._position = scheduler, source, position
        self._size, self._on_miss, self._stages_busy_at = size, on_miss, stages_busy_at
        self._blocks = [dict[int, bytes]() for _ in range(max(1, position.plan.workers))]
        self._windows: dict[tuple[int, int], Window] = {}
        self._read, self._wanted, self._changes = 0, _PROBED_GROUPS, Changes()
        self._reading = asyncio.create_task(self._read_all())
        self._reading.add_done_callback(lambda _: self._changes.notify())

    async def take(self, rank: int, number: int) -> bytes | None:
        """None at the schedule's end, and once this is closed."""
        if number + _PROBED_GROUPS > self._wanted:
            self._wanted = number + _PROBED_GROUPS
            self._changes.notify()
        await self._changes.until(lambda: number < self._read or self._reading.done())
        if number >= self._read and not self._reading.cancelled():
            self._reading.result()
        return self._blocks[rank].pop(number, None)

    def close(self) -> None:
        self._reading.cancel()

    async def _read_all(self) -> None:
        """After a crash it reads on from the last whole step, and the ranks drop the micro-steps that they have had."""
        breaks, patience = 0, self._position.patience
        while True:
            try:
                actor = self._scheduler.actor
                await self._answer(actor.seek.remote(self._source, self._position), patience)
                while True:
                    await self._changes.until(lambda: self._read < self._wanted)
                    group = await self._answer(actor.next_group.remote(self._size()), patience)
                    if group is None:
                        return
                    breaks *= group.after is None
                    self._keep(group)
            except ray.exceptions.RayError as error:
                breaks += 1
                self._scheduler.end()
                if breaks > _BREAKS_IN_A_ROW:
                    raise
                print(f"The stream's schedule ended with {error!r}")
                await asyncio.sleep(1)
            except TimeoutError:  # the next isolates the filter or decoder that hung, and so can name its sample
                self._scheduler.end()
                print(f"The stream's schedule gave nothing for {patience:.0f} s, and starts again")
                patience = patience and 2 * patience  # it may only be slow

    async def _answer(self, call: ray.ObjectRef, patience: float | None) -> Any:
        """The time for which it waits for the model stages does not count."""
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(patience):  # `wait_for` may swallow the cancellation by `close`
                    return await call
            except TimeoutError:
                if self._stages_busy_at() < began:
                    raise

    def _keep(self, group: BlockGroup) -> None:
        for own, block in zip(self._blocks, group.blocks, strict=True):
            own[self._read] = block
        self._read += 1
        self._changes.notify()
        if group.misses:
            self._on_miss()
        # A process that takes over within a window must find it as it was, whatever has been mended since.
        position, cursor = self._position, group.after or self._position.cursor
        known = self._windows | {window[:2]: window for window in group.windows}
        self._windows = {place: window for place, window in known.items() if place >= cursor[1:3]}
        holdout = position.holdout if group.holdout is None else group.holdout
        self._position = replace(position, cursor=cursor, window=self._windows.get(cursor[1:3]), holdout=holdout)
        if group.after:
            self._position = replace(self._position, with_holdout=False)
