"""The shard servers, and the actor that starts them, shares the shards among them and notices their loss."""

import asyncio
import math
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import ray
from ray.actor import ActorHandle

from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import ClusterSnapshot, unreachable_nodes
from orchestrator.errors import Unusable
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import MAX_BLOCK_BYTES, MAX_BLOCK_IMAGES
from orchestrator.sources.base import ImageRef, Record, Shard
from orchestrator.sources.images.isolation import IsolatedPool
from orchestrator.sources.reader import File, Reader, cached_size
from orchestrator.sources.shard_cache import Key, key_of
from orchestrator.stream.downloads import MOST_DOWNLOADS, Downloads
from orchestrator.stream.shard_assignment import SHARDS_AHEAD, Assignment, Size, Slot

T = TypeVar("T")
_UNLIMITED = (1 << 62, 1 << 62)
_CHECK_SECONDS = 1
_AWAY_SECONDS = 15
_HUNG_SECONDS = 120
_IDLE_SECONDS = 600
_IDLE_SECONDS_OUTSIDE_THE_POOL = 30


class ShardServer:
    """It holds nothing that it cannot read again, so it may be killed at any time."""

    def __init__(self, config: StreamConfig) -> None:
        config.credentials.adopt()
        # The directory sets the limit. A thread that a video hung would go unnoticed, and keep its download's turn.
        self._reader = Reader(config.data, config.listing.datasets, lead=_UNLIMITED, video_call=IsolatedPool())
        self._downloads, self._downloading = Downloads(), ThreadPoolExecutor(MOST_DOWNLOADS, "download")
        self._reads = ThreadPoolExecutor(64, "serve")
        self._before: set[Key] = set()
        self._calls, self._used = 0, time.monotonic()

    async def preload(self, shard: Shard, window: int = 0) -> None:
        async with self._downloads.turn(window):
            await self._run(self._downloading, lambda: self._reader.preload(shard))

    async def index(self, shard: Shard, earlier: Sequence[Record], isolate: bool, window: int = 0) -> list[Record]:
        async with self._downloads.turn(window):
            return await self._run(self._downloading, lambda: self._reader.index(shard, earlier, isolate))

    async def read_all(self, wanted: Sequence[tuple[Shard, ImageRef]]) -> list[File | Exception]:
        return await self._run(self._reads, lambda: self._reader.read_all(wanted))

    async def read_range(self, shard: Shard, ref: ImageRef, offset: int, length: int) -> bytes | Unusable:
        try:
            return await self._run(self._reads, lambda: self._reader.read_range(shard, ref, offset, length))
        except Unusable as error:  # Ray would put a traceback into its reason
            return error

    async def keep_only(self, shards: set[Key]) -> None:
        """A shard that came since the last call is spared, as the word that it belongs here may be on its way."""
        cache = self._reader.shard_cache
        cache.discard(self._before - shards)
        self._before = cache.keys() | shards

    async def idle_seconds(self) -> float:
        return 0 if self._calls else time.monotonic() - self._used

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        self._calls += 1
        try:
            return await asyncio.wrap_future(threads.submit(work))
        finally:
            self._calls, self._used = self._calls - 1, time.monotonic()


class Address(NamedTuple):
    """A handle is dear to send, so readers fetch each once, by this."""

    node: str
    actor: str


@dataclass
class _Server:
    actor: ActorHandle
    address: Address
    shards: set[Key] = field(default_factory=set)
    watcher: "asyncio.Task[None] | None" = None


class ShardDirectory:
    """No image passes through it. A server starts with its first shard, so a warm run has none."""

    def __init__(self, config: StreamConfig, node: str) -> None:
        largest = config.largest_sequential
        assert largest is not None
        self._config, self._node = config, node
        self._assignment = Assignment(Size(*cached_size(config.data, largest)), Size(largest.bytes, largest.samples))
        self._servers: dict[Slot, _Server] = {}
        self._pool: Mapping[str, int] = {}
        self._away: dict[str, asyncio.Task[None]] = {}
        self._lead, self._asked = Size(), time.monotonic()
        self._probe: asyncio.Task[set[str]] | None = None
        self._share_out()

    async def place(self, actors: Mapping[str, int], blocks_ahead: int) -> None:
        """`actors` are the decoding actors on each node. `blocks_ahead` may be under way, for all ranks together."""
        self._pool = actors
        self._lead = Size(blocks_ahead * MAX_BLOCK_BYTES, blocks_ahead * MAX_BLOCK_IMAGES)
        self._share_out()

    async def shards_ahead(self) -> int:
        return SHARDS_AHEAD * len(self._assignment.actors)

    async def locate(self, shards: Sequence[Shard], lost: Collection[Address] = ()) -> list[Address]:
        """`lost` are servers that the caller found dead."""
        for slot in [slot for slot, server in self._servers.items() if server.address in lost]:
            self._end(slot)
        return [server.address for server in self._servers_of(shards)]

    async def handle(self, address: Address) -> ActorHandle | None:
        """None for a server that has ended."""
        return next((server.actor for server in self._servers.values() if server.address == address), None)

    async def living(self) -> set[Address]:
        return {server.address for server in self._servers.values()}

    async def renew(self, shards: Sequence[Shard], epoch: int) -> None:
        self._assignment.renew(shards, epoch)
        self._trim()

    async def preload(self, shard: Shard, window: int) -> None:
        self._servers_of([shard])[0].actor.preload.remote(shard, window)

    def _share_out(self) -> None:
        there = {node: actors for node, actors in self._pool.items() if actors and node not in self._away}
        self._assignment.place(there or {self._node: 1}, self._lead)

    def _servers_of(self, shards: Sequence[Shard]) -> list[_Server]:
        slots, self._asked = list(map(self._assignment.slot_of, shards)), time.monotonic()
        for slot in set(slots) - self._servers.keys():
            actor = side_actor(ShardServer, slot.node).remote(self._config)
            server = self._servers[slot] = _Server(actor, Address(slot.node, uuid.uuid4().hex))
            server.watcher = asyncio.create_task(self._watch(slot, server))
        servers = [self._servers[slot] for slot in slots]
        if any(key_of(shard) not in server.shards for shard, server in zip(shards, servers, strict=True)):
            self._trim()
        return servers

    def _trim(self) -> None:
        self._assignment.trim()
        held = self._assignment.by_slot()
        for slot, server in self._servers.items():
            if (shards := held.get(slot, set())) != server.shards:
                server.shards = shards
                server.actor.keep_only.remote(shards)

    def _end(self, slot: Slot) -> None:
        server = self._servers.pop(slot)
        self._assignment.forget(slot)
        ray.kill(server.actor)

    async def _watch(self, slot: Slot, server: _Server) -> None:
        """Ends a server that is dead, hung, cut off or not needed. An idle one would keep its node in the cluster."""
        patience = math.inf  # at first, since a new node may have packages to install
        with suppress(ray.exceptions.RayError, TimeoutError):
            while self._servers.get(slot) is server:
                idle = await self._answer(slot, asyncio.ensure_future(server.actor.idle_seconds.remote()), patience)
                patience = _HUNG_SECONDS
                if self._is_spare(slot, idle):
                    break
                await asyncio.sleep(_CHECK_SECONDS)
        if self._servers.get(slot) is server:
            self._end(slot)

    def _is_spare(self, slot: Slot, idle_seconds: float) -> bool:
        """While any shard is asked for, an idle server of the pool may be holding those that were read ahead."""
        if slot in self._assignment.actors:
            return min(idle_seconds, time.monotonic() - self._asked) > _IDLE_SECONDS
        return idle_seconds > _IDLE_SECONDS_OUTSIDE_THE_POOL

    async def _answer(self, slot: Slot, call: "asyncio.Future[float]", patience: float) -> float:
        """Ray takes up to a minute to notice a lost node, and waits for ever to start an actor on one."""
        deadline = time.monotonic() + patience
        while not (await asyncio.wait([call], timeout=_CHECK_SECONDS))[0]:
            if self._probe is None or self._probe.done():
                self._probe = asyncio.create_task(asyncio.to_thread(_nodes_that_answer))
            if slot.node not in await self._probe and slot.node != self._node and not call.done():
                if slot.node not in self._away:
                    self._away[slot.node] = asyncio.create_task(self._await_return(slot.node))
                self._share_out()
            elif time.monotonic() < deadline:
                continue
            call.cancel()
            raise TimeoutError
        return call.result()

    async def _await_return(self, node: str) -> None:
        """Its link may only have been congested."""
        await asyncio.sleep(_AWAY_SECONDS)
        while node in self._pool and node not in await asyncio.to_thread(_nodes_that_answer):
            await asyncio.sleep(_AWAY_SECONDS)
        del self._away[node]
        self._share_out()


def _nodes_that_answer() -> set[str]:
    snapshot = ClusterSnapshot.take(without=unreachable_nodes())
    return set(filter(snapshot.keeps, snapshot.totals))
