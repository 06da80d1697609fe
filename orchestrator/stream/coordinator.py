"""The actor that a stream's ranks and pools meet at. It outlives both, and carries specs and references, never images.

A rank gets its blocks of specs here, and hands back the parts that the cache cannot serve. For each it gets a
reference to the decoded table, which it fetches from the node that made it.
"""

import asyncio
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import ray

from orchestrator.cluster.capacity import Bundle
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.cluster.stage_pools import StagePool
from orchestrator.errors import RunError
from orchestrator.loading.micro_steps import BlockSize
from orchestrator.loading.model_stages.work import Attempts
from orchestrator.sources.base import ImageRef
from orchestrator.storage import Location
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.block_sizes import BlockAck, BlockSizer, Lead, parts_a_second
from orchestrator.stream.executions import Executions
from orchestrator.stream.parts import PartKey
from orchestrator.stream.scheduler import BlockGroups, SchedulerProcess
from orchestrator.stream.source import Position
from orchestrator.stream.stage_executions import StageExecutions
from orchestrator.stream.waiting import Changes

_HANDOVER_SECONDS = 8
_IDLE_SECONDS = 60
_IDLE_BLOCKS = 32  # of each rank, since a pause for validation says nothing about the cache


class Served(NamedTuple):
    """A rank's next block."""

    specs: bytes | None
    """None at the schedule's end."""
    lead: Lead
    has_pools: bool


class StreamCoordinator:
    def __init__(self) -> None:
        self._started, self._sought = asyncio.Event(), Changes()
        self._generation, self._closed = -1, False
        self._groups: BlockGroups | None = None
        self._idle_seconds: float = _IDLE_SECONDS
        self._begun: set[Hashable] = set()
        self._quarantined: dict[str, str] = {}

    # For the supervisor.

    async def start(
        self, actors: StreamActors, source: Sequence[ray.ObjectRef], plan: ScalingPlan, most_parts: float, quiet: bool
    ) -> None:
        """`source` is as the ranks and the actors need it. It is in a list, or Ray would resolve it here."""
        self._source, self._scheduler = source, SchedulerProcess(actors)
        self._executions = Executions(actors, source[0], plan, most_parts, quiet)
        self._stages = StageExecutions(actors, source[0], plan.stages, quiet)
        await self._executions.place_servers()
        self._started.set()

    async def seek(self, generation: int, source: Sequence[ray.ObjectRef], position: Position) -> None:
        """Serve another set of ranks. The earlier ones get no more."""
        await self._started.wait()
        if self._closed or generation <= self._generation:
            return
        self._end_generation()
        plan, executions = position.plan, self._executions
        self._generation, self._sizer, self._until = generation, BlockSizer(), 0
        self._asked, self._fetched = [0] * max(1, plan.workers), [0] * max(1, plan.workers)
        self._last_miss, self._misses_ahead, self._ranks_placed = (time.monotonic(), 0), False, False
        self._groups = BlockGroups(
            self._scheduler, source[0], position, self._block_size, self._on_early_miss, lambda: self._stages.busy_at
        )
        if (plan.sizes, plan.cpus_each_actor) != (executions.plan.sizes, executions.plan.cpus_each_actor):
            executions.kill()
        executions.plan = plan
        self._sought.notify()

    async def ranks_placed(self) -> None:
        """The pools may now start without taking the workers' CPUs. They do if the first blocks have a miss."""
        await self._reach(0)
        self._ranks_placed = True
        self._stages.allow_start()
        if self._misses_ahead and not self._closed:
            self._misses_ahead = False
            self._executions.start()

    async def reopen(self, plan: ScalingPlan, at_once: bool) -> None:
        """With `at_once`, what is under way is done again. Otherwise ranks train on it while the pools start."""
        await self._reach(0)
        executions, before = self._executions, self._executions.plan
        executions.plan = plan
        if at_once:
            executions.kill()
        elif plan.pooled > before.pooled:
            executions.wind_down()
        elif not executions.winding_down:
            self._run_ahead_and_replace(before)

    async def resize_stages(self, pools: tuple[StagePool, ...], at_once: bool) -> None:
        await self._reach(0)
        self._stages.resize(pools, at_once)

    async def close(self) -> None:
        await self._started.wait()
        self._closed = True
        self._end_generation()
        self._executions.close()
        self._stages.close()
        self._scheduler.end()
        self._sought.notify()

    # For the ranks.

    async def source(self) -> Sequence[ray.ObjectRef]:
        await self._started.wait()
        return self._source

    async def next_block(self, generation: int, rank: int, number: int, fetched: int) -> Served | None:
        """`fetched` counts the blocks that the rank has whole. None once the stream has gone on without this rank."""
        await self._reach(generation)
        if not (self._groups and self._serves(generation)):
            return None
        self._fetched[rank], executions = fetched, self._executions
        executions.release((generation, min(self._fetched)))
        self._stages.allow_start()
        if rank == 0:
            self._stages.note_block()
        specs = await self._groups.take(rank, number)
        if not self._serves(generation):
            return None
        self._asked[rank], (missed_at, missed_in) = number + 1, self._last_miss
        is_warm = number - missed_in > _IDLE_BLOCKS and time.monotonic() - missed_at > self._idle_seconds
        if is_warm and executions.running and not executions.winding_down:
            executions.wind_down(idle=True)
            self._idle_seconds *= 2  # the next miss would cost a wait for new pools
        elif executions.are_old and not executions.winding_down:
            self._run_ahead_and_replace(executions.plan)
        lead = Lead.of(executions.plan, executions.nodes, self._sizer.parts, self._until)
        return Served(specs, lead, executions.running)

    async def decode(self, parts: Sequence[tuple[PartKey, bytes, str | None]]) -> list[ray.ObjectRef] | None:
        """The tables of one block's parts, each given with the node that has its shards."""
        key = parts[0][0]
        if not self._serves(key.generation):
            return None
        self._last_miss = time.monotonic(), max(key.block, self._last_miss[1])
        tables = await asyncio.gather(*(self._executions.decode(*part) for part in parts))
        return [table for (table,) in tables] if all(tables) else None

    async def reached(self, generation: int, ack: BlockAck) -> None:
        if self._serves(generation):
            self._sizer.note(ack, time.monotonic())

    # For an execution's processes.

    async def placed(self, execution: int, actor: str, bundle: Bundle, encodes: bool) -> None:
        self._executions.placed(execution, actor, bundle, encodes)

    async def take(self, execution: int, position: int) -> tuple[list[tuple[bytes, bool]], Mapping[str, str]]:
        """Parts, each with whether to isolate its decoder, and the samples that are known to crash a decoder."""
        parts = await self._executions.take(execution, position)
        return [(part.pickled, part.suspect) for part in parts], self._quarantined

    async def quarantine(self, samples: Mapping[str, str]) -> None:
        self._quarantined |= samples

    async def delivered(self, execution: int, tables: Sequence[ray.ObjectRef]) -> None:
        self._executions.delivered(execution, tables)

    # For the model stages: the scheduler's calls, and then those of their graph.

    async def stage_room(self) -> int:
        return self._stages.room

    async def stage(self, number: int, chunk: bytes) -> tuple[bytes | RunError, int]:
        """The chunk with its outputs, and how many chunks the pools have room for."""
        if not any(self._asked):  # the decoding actors would otherwise start only once the first outputs have come
            self._on_early_miss()
        return await self._stages.stage(number, chunk), self._stages.room

    async def take_chunks(self, execution: int, position: int) -> list[bytes]:
        return await self._stages.take(execution, position)

    async def stage_placed(self, execution: int, pool: int, actor: str, bundle: Bundle) -> None:
        self._stages.placed(execution, pool, actor, bundle)

    async def begin_attempt(self, work: Hashable, seconds: float, age: float) -> Attempts:
        return self._stages.begin_attempt(work, seconds, age)

    async def end_attempt(self, work: Hashable) -> None:
        self._stages.end_attempt(work)

    async def staged(self, number: int, chunk: bytes) -> None:
        self._stages.staged(number, chunk)

    async def read_made(self, ref: ImageRef) -> bytes:
        """For a node that cannot see a cache on this node's disk."""
        return await asyncio.to_thread(Location.parse(ref.path).read)

    # For the scheduler. Work on a shard that was begun and never finished may have killed whoever began it.

    async def begin(self, work: Hashable) -> bool:
        """Whether to isolate it."""
        suspect = work in self._begun
        self._begun.add(work)
        return suspect

    async def finish(self, work: Hashable) -> None:
        self._begun.discard(work)

    def _run_ahead_and_replace(self, plan: ScalingPlan) -> None:
        """Pools with time to spare first make what the ranks will use while the next pools start."""
        extra = _HANDOVER_SECONDS * parts_a_second(plan) // round(len(self._asked) * self._sizer.parts)
        self._until = until = max(self._asked) + max(1, extra)
        self._executions.wind_down(lambda first: min(self._asked) >= until and (not first or first.block >= until))

    def _block_size(self) -> BlockSize:
        return self._sizer.block_size(self._executions.plan)

    def _on_early_miss(self) -> None:
        if self._ranks_placed:
            self._executions.start()
        else:
            self._misses_ahead = True

    def _serves(self, generation: int) -> bool:
        return generation == self._generation and not self._closed

    async def _reach(self, generation: int) -> None:
        """A rank's call may overtake the supervisor's."""
        await self._sought.until(lambda: self._generation >= generation or self._closed)

    def _end_generation(self) -> None:
        if self._groups:
            self._groups.close()
        self._executions.drop_parts()
