"""The coordinator's pools: Ray Data executions that start at the first miss, take parts, and end when none comes.

An execution's pools have a fixed size, so a resize replaces all executions. The parts that one held when it ended go
back into the queue.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import ray

from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import Bundle, ClusterSnapshot
from orchestrator.cluster.placement import Share, actors_by_node, shares_of
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.events import ActorPlaced, Event, ExecutionOpened, PoolsIdle
from orchestrator.ray_compat import core
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.block_sizes import BLOCKS_PER_ENCODER, groups_ahead
from orchestrator.stream.executor import Execution, Executor
from orchestrator.stream.parts import PATIENCE_SECONDS, Part, PartKey, PartQueue
from orchestrator.stream.waiting import Changes

_BREAKS_PER_PART = 3
_RELEASE_SECONDS = 3
_PLACING_SECONDS = 10
_BORROWED_SECONDS = 0.5


@dataclass
class _Running:
    execution: Execution
    executor: ray.actor.ActorHandle
    place: int
    """Of its share among the pools'."""
    parts: deque[Part] = field(default_factory=deque)
    """Taken and not yet delivered, in order."""
    taken: int = 0
    newest: PartKey | None = None
    """Of those delivered. The executor owns their tables."""
    decoders: dict[str, int] = field(default_factory=dict)
    encoders: dict[str, int] = field(default_factory=dict)
    killed: bool = False

    @property
    def is_up(self) -> bool:
        return bool(self.decoders) and bool(self.encoders or not self.execution.share.encoders)

    @property
    def places(self) -> int:
        share = self.execution.share
        decoding = self.execution.plan.prefetch * min(share.actors, len(self.decoders))
        return decoding + BLOCKS_PER_ENCODER * min(share.encoders, len(self.encoders))

    def kill(self) -> None:
        self.killed = True
        ray.kill(self.executor)


class Executions:
    def __init__(
        self, actors: StreamActors, source: ray.ObjectRef, plan: ScalingPlan, most_parts: float, quiet: bool
    ) -> None:
        """After `most_parts` an execution is due to be replaced, which frees what its executor has gathered."""
        self.plan, self.running = plan, False
        self._served: dict[str, int] = {}
        self._placed_at = 0.0
        self._actors, self._source, self._most_parts, self._quiet = actors, source, most_parts, quiet
        self._queue, self._changes, self._numbers = PartQueue(), Changes(), itertools.count()
        self._running: dict[int, _Running] = {}
        self._retired: list[_Running] = []
        self._opened, self._wanted, self._idle = -1, False, False
        self._is_due: Callable[[PartKey | None], bool] | None = None
        core.allow_blocking_in_threads()
        self._events = ThreadPoolExecutor(1, "events")
        self._task = asyncio.create_task(self._run())

    @property
    def nodes(self) -> int:
        """Those with shard servers."""
        return len(self._served)

    def decode(self, key: PartKey, pickled: bytes, node: str | None) -> "asyncio.Future[list[ray.ObjectRef]]":
        if self._served and time.monotonic() > self._placed_at + _PLACING_SECONDS:
            self._tell_directory()  # one that Ray has restarted knows only its own node
        result = asyncio.get_running_loop().create_future()
        self._queue.add(Part(key, pickled, node, time.monotonic(), result))
        self._changes.notify()
        return result

    def start(self) -> None:
        """Without waiting for a part."""
        self._wanted = not self.running
        self._changes.notify()

    def wind_down(self, is_due: Callable[[PartKey | None], bool] = lambda _: True, idle: bool = False) -> None:
        """The executions end once `is_due` holds for the first part that waits. Unless `idle`, the next follow."""
        if self.running:
            self._is_due, self._idle = is_due, idle
            for running in self._running.values():
                if not running.decoders:  # it has no part, and would never start if its node has gone
                    running.kill()
            self._changes.notify()

    @property
    def winding_down(self) -> bool:
        return self._is_due is not None

    @property
    def are_old(self) -> bool:
        return any(running.taken >= self._most_parts for running in self._running.values())

    def kill(self) -> None:
        """The next start at the next part."""
        self.wind_down(idle=True)
        self._wanted = False
        for running in [*self._running.values(), *self._retired]:
            running.kill()
        self._retired = []
        if not self.running and self._opened >= 0:
            self._emit(PoolsIdle())

    def drop_parts(self) -> None:
        for part in [*self._queue.clear(), *(part for one in self._running.values() for part in one.parts)]:
            if not part.result.done():
                part.result.set_result([])
        if self._is_due:
            self._is_due = lambda _: True
        self._changes.notify()

    def release(self, fetched: tuple[int, int]) -> None:
        """All ranks have their tables up to this generation and block."""
        for running in [one for one in self._retired if one.newest is None or one.newest[:2] < fetched]:
            self._retired.remove(running)
            ray.kill(running.executor)

    def close(self) -> None:
        self.kill()
        self.drop_parts()
        self._task.cancel()

    async def place_servers(self) -> dict[str, int]:
        """Returns the decoding actors that each node has room for, where that matters and can be learnt."""
        try:
            return await self._place_servers()
        except ray.exceptions.RayError as error:  # nobody awaits the callers, so the ranks would wait for ever
            print(f"The stream's actors could not be placed: {error!r}")
            return {}

    async def _place_servers(self) -> dict[str, int]:
        plan, servers = self.plan, self._actors.servers
        if plan.cpus_each_actor and not servers:
            return {}
        deadline = time.monotonic() + _RELEASE_SECONDS * (self._opened >= 0)
        while True:  # Ray frees the last pools' CPUs within moments
            nodes = actors_by_node(plan, await asyncio.to_thread(ClusterSnapshot.take))
            if sum(nodes.values()) == plan.actors or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        if servers:
            self._served = nodes
            await self._tell_directory()
        return nodes

    def _tell_directory(self) -> ray.ObjectRef:
        assert self._actors.servers is not None
        self._placed_at, blocks = time.monotonic(), groups_ahead(self.plan, self.nodes) * max(1, self.plan.workers)
        return self._actors.servers.place.remote(self._served, blocks)

    # For an execution's task and actors.

    async def take(self, number: int, position: int) -> list[Part]:
        """All that the execution has room for, since each call costs a round trip. None at all ends it."""
        while (running := self._running.get(number)) and not running.killed:
            if position != running.taken:
                raise RuntimeError("The task that takes the parts was started again.")
            first = self._queue.first
            if self._is_due and self._is_due(first.key if first else None):
                break
            if parts := self._fill(running):
                return parts
            await self._changes.next(PATIENCE_SECONDS / 2 if first or self._is_due else None)
        if running and running.encoders and self._actors.manager:  # they end with entries that are not yet written
            await self._changes.until(lambda: not running.parts or number not in self._running)
            await self._actors.manager.commit.remote()
        return []

    def _fill(self, running: _Running) -> list[Part]:
        if not running.is_up:
            return []
        parts, node = [], running.execution.share.node
        served = {one.execution.share.node for one in self._running.values() if one.is_up} - {None}
        # One more for each actor is on its way through the executor.
        while len(running.parts) < running.places + len(running.decoders):
            if not (part := self._queue.take(node, served, len(running.parts) < running.places, time.monotonic())):
                break
            if not part.result.done():  # or its rank has gone
                parts.append(part)
                running.parts.append(part)
        running.taken += len(parts)
        return parts

    def placed(self, number: int, actor: str, bundle: Bundle, encodes: bool) -> None:
        if running := self._running.get(number):
            pool = running.encoders if encodes else running.decoders
            # Named by its place in the pools, so that it stands in for the actor of the execution before.
            place = running.place, encodes, pool.setdefault(actor, len(pool))
            self._emit(ActorPlaced(self._opened, str(place), bundle))
            self._changes.notify()

    def delivered(self, number: int, tables: Sequence[ray.ObjectRef]) -> None:
        # Ray keeps its copy of a borrowed object for ever if that is handed on and dropped before its owner subscribes.
        asyncio.get_running_loop().call_later(_BORROWED_SECONDS, len, tables)
        if running := self._running.get(number):
            for table in tables:
                part = running.parts.popleft()
                self._queue.delivered(part, time.monotonic())
                running.newest = max(part.key, running.newest or part.key)
                if not part.result.done():
                    part.result.set_result([table])
            self._changes.notify()

    async def _run(self) -> None:
        while True:
            await self._changes.until(lambda: self._wanted or self._queue.first)
            self.running, self._wanted, self._idle, plan = True, False, False, self.plan
            nodes = await self.place_servers()
            self._opened += 1
            self._emit(ExecutionOpened(self._opened, plan))
            shares = shares_of(plan, nodes, beside_shards=self._actors.servers is not None)
            # New actors must not start before all the old have ended: they would make the autoscaler add nodes.
            await asyncio.gather(*(self._keep(shares, place, plan) for place in range(len(shares))))
            self.running, self._wanted, self._is_due = False, not self._idle, None
            if self._idle and not self._queue.first:
                self._emit(PoolsIdle())

    async def _keep(self, shares: Sequence[Share], place: int, plan: ScalingPlan) -> None:
        """One execution after another for this share of the pools, until they wind down."""
        share = shares[place]
        while not self._is_due:
            execution = Execution(next(self._numbers), share, plan, self._actors, self._source)
            if node := share.node or (self._actors.node if len(shares) == 1 else None):
                executor = side_actor(Executor, node).remote()
            else:
                options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "label_selector": plan.selector}
                executor = ray.remote(**options)(Executor).remote()
            running = self._running[execution.number] = _Running(execution, executor, place)
            try:
                await executor.run.remote(execution, self._quiet)
                self._retired.append(running)
            except ray.exceptions.RayError as error:
                ray.kill(executor)
                self._put_back(running, error)
            del self._running[execution.number]
            self._changes.notify()
            await asyncio.sleep(0 if running.killed or running.taken else 1)

    def _put_back(self, running: _Running, error: Exception) -> None:
        """A part that keeps breaking executions takes the error to its rank."""
        parts = list(running.parts)
        if not parts and isinstance(error, ray.exceptions.RayTaskError):  # the pools could not even start
            parts = [first] if (first := self._queue.take(None, (), False, 0)) else []
        if not running.killed:
            print(f"Execution {running.execution.number} of the stream ended with {error!r}")
        for part in parts:
            if part.result.done():  # its rank has gone, and it would start pools before the next ranks are placed
                continue
            part.suspect = True
            part.breaks += not running.killed
            if part.breaks > _BREAKS_PER_PART:
                part.result.set_exception(error)
            else:
                self._queue.add(part)

    def _emit(self, event: Event) -> None:
        self._events.submit(self._actors.emit, event)
