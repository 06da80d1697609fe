"""A `Reader` that works through the cluster: shard servers keep sequential shards, and tasks index the others."""

import itertools
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cluster.actors import get_result, side_actor
from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.errors import RunError, Unusable
from orchestrator.loading.config import StreamConfig
from orchestrator.sources.base import ImageRef, Record, Sample, Shard
from orchestrator.sources.images.isolation import Isolated, IsolatedPool, directly
from orchestrator.sources.reader import File, Reader
from orchestrator.sources.shard_cache import Key, key_of
from orchestrator.sources.user_stages import Stages
from orchestrator.sources.videos.files import VideoFile
from orchestrator.storage import Location
from orchestrator.stream.shard_directory import Address, ShardDirectory

if TYPE_CHECKING:
    from orchestrator.stream.actors import StreamActors

_TRIES = 12
_FEW_SAMPLES = 4096  # starting a process for so few local files takes longer than reading their headers
_SNAPSHOT_SECONDS = 5
_TRUSTED_SECONDS = 1  # for which the directory's word holds, and between questions whether a slow server lives


class _Lost(Exception):
    """A server, or a task's process, ended before it answered."""


def _index(config: StreamConfig, shard: Shard, earlier: Sequence[Record], isolate: bool) -> list[Record]:
    config.credentials.adopt()
    with IsolatedPool() as pool:
        reader = Reader(config.data, config.listing.datasets, video_call=pool if config.filling else None)
        return reader.index(shard, earlier, isolate)


def index_nodes(snapshot: ClusterSnapshot, own: str) -> list[str]:
    """Where index tasks go: not to the workers' nodes, nor to the supervisor's `own`, while there are others."""
    nodes = {node: one for node, one in snapshot.totals.items() if one.cpus and snapshot.keeps(node)}
    return [node for node, one in nodes.items() if not one.gpus and node != own] or list(nodes) or [own]


def start_shard_servers(config: StreamConfig, node: str) -> ActorHandle | None:
    """Their `ShardDirectory`, on `node`. They end with it."""
    if config.largest_sequential is None:
        return None
    return side_actor(ShardDirectory, node, restarts=True).remote(config.without_shards(), node)


class _Servers:
    """Calls to the shard servers, which never wait for one that is lost."""

    def __init__(self, directory: ActorHandle) -> None:
        self.directory = directory
        self._handles: dict[Address, ActorHandle] = {}
        self._addresses: dict[Shard, Address] = {}
        self._expiry = 0.0

    def locate(self, shards: Collection[Shard]) -> dict[Shard, Address]:
        if time.monotonic() > self._expiry:
            self._addresses, self._expiry = {}, time.monotonic() + _TRUSTED_SECONDS
        known = self._addresses
        if asked := [shard for shard in shards if shard not in known]:
            known.update(zip(asked, ray.get(self.directory.locate.remote(asked)), strict=True))
        return {shard: known[shard] for shard in shards}

    def start(self, address: Address, method: str, *arguments: object) -> Future[Any]:
        """`ray.get` has a thread of its own, since its timeout would cancel a transfer that is merely slow."""
        reply = Future[Any]()
        if (server := self._handles.get(address) or ray.get(self.directory.handle.remote(address))) is None:
            reply.set_exception(_Lost("it was lost"))
            return reply
        self._handles[address] = server

        def receive(call: ray.ObjectRef) -> None:
            try:
                reply.set_result(_result(call))
            except BaseException as error:
                reply.set_exception(error)

        threading.Thread(target=receive, args=[getattr(server, method).remote(*arguments)], daemon=True).start()
        return reply

    def finish(self, address: Address, reply: Future[Any]) -> Any:
        try:
            while not wait([reply], _TRUSTED_SECONDS).done:
                if address not in ray.get(self.directory.living.remote()):
                    raise _Lost("it does not answer")
            return reply.result()
        except _Lost:
            ray.get(self.directory.locate.remote([], [address]))
            self._handles.pop(address, None)
            self._addresses = {}
            raise


def _result(call: ray.ObjectRef) -> Any:
    try:
        return get_result(call)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise _Lost(str(error)) from None


def _given_up(shard: Shard, error: _Lost) -> RunError:
    return RunError(
        f"{_TRIES} processes in a row ended while they read {shard.name}. If it is too large for their memory, "
        f"split it or use larger nodes, then run the same command. Of the last, Ray says: {error}"
    )


class ClusterReader(Reader):
    sequential_at_once = 256  # each server has a limit of its own

    def __init__(self, config: StreamConfig, actors: "StreamActors", tasks: int = 1, threads: int = 64) -> None:
        config.credentials.adopt()
        pool = IsolatedPool() if config.filling else None  # whose scheduler has no time limit
        super().__init__(config.data, config.listing.datasets, threads=threads, video_call=pool)
        self._config, self._coordinator = config.without_shards(), actors.coordinator
        self._servers = _Servers(actors.servers)
        self._task = ray.remote(num_cpus=0, max_retries=0)(_index)
        self._task_limit = threading.Semaphore(tasks)  # they reserve no CPU, so nothing else limits them
        self._node, self._nodes, self._turns = actors.node, (0.0, [actors.node]), itertools.count()
        self._expected = deque[tuple[int, set[Key]]](maxlen=self.sequential_at_once)

    def nodes_of(self, shards: Collection[Shard]) -> dict[Shard, str]:
        """The node that has, or will have, each of those that are sequential."""
        addresses = self._servers.locate(dict.fromkeys(shard for shard in shards if shard.sequential))
        return {shard: address.node for shard, address in addresses.items()}

    def shards_ahead(self) -> int:
        return int(ray.get(directory.shards_ahead.remote())) if (directory := self._servers.directory) else 0

    def expect(self, shards: Sequence[Shard], epoch: int) -> None:
        self._expected.append((time.time_ns(), set(map(key_of, shards))))
        ray.get(self._servers.directory.renew.remote(shards, epoch))

    def preload(self, shard: Shard) -> None:
        self._servers.directory.preload.remote(shard, self._window_of(shard))

    def _window_of(self, shard: Shard) -> int:
        """When it was last expected, which keeps rising for a scheduler that takes over. Any other is needed now."""
        return max((when for when, keys in list(self._expected) if key_of(shard) in keys), default=0)

    def index(self, shard: Shard, earlier: Sequence[Record] = (), isolate: bool = False) -> list[Record]:
        """If a process died over this shard, this one included, the next try isolates the decoder."""
        work, tries = ("index", shard.dataset, shard.name), 1
        isolate = ray.get(self._coordinator.begin.remote(work)) or isolate
        while True:
            try:
                records = self._index_once(shard, earlier, isolate)
                self._coordinator.finish.remote(work)
                return records
            except _Lost as error:
                if tries == _TRIES:
                    raise _given_up(shard, error) from None
                time.sleep(min(5, tries - 1))
                isolate, tries = True, tries + 1

    def sift(self, shard: Shard, samples: Sequence[Sample], stages: Stages) -> list[Sample]:
        """If the filters were begun on this shard and never finished, they run in a process of their own."""
        work = ("sift", shard.dataset, shard.name)
        with Isolated() as isolated:
            sifted = stages.sift(samples, isolated if ray.get(self._coordinator.begin.remote(work)) else directly)
        self._coordinator.finish.remote(work)
        return sifted

    def read_made(self, ref: ImageRef) -> bytes:
        if Location.parse(ref.path).is_local and not os.path.exists(ref.path):  # perhaps on the driver's node alone
            with suppress(ray.exceptions.RayTaskError):
                return bytes(ray.get(self._coordinator.read_made.remote(ref)))
        return super().read_made(ref)

    def _index_once(self, shard: Shard, earlier: Sequence[Record], isolate: bool) -> Any:
        if shard.sequential:
            address = self._servers.locate([shard])[shard]
            call = self._servers.start(address, "index", shard, earlier, isolate, self._window_of(shard))
            return self._servers.finish(address, call)
        is_few = self._config.listing.datasets[shard.dataset].samples <= _FEW_SAMPLES
        if is_few and (self.sources[shard.dataset].root.is_local or self._index_nodes() == [self._node]):
            return super().index(shard, earlier, isolate)
        with self._task_limit:
            nodes = self._index_nodes()
            there = NodeAffinitySchedulingStrategy(nodes[next(self._turns) % len(nodes)], soft=True)
            return _result(self._task.options(scheduling_strategy=there).remote(self._config, shard, earlier, isolate))

    def _index_nodes(self) -> list[str]:
        if time.monotonic() > self._nodes[0]:
            self._nodes = time.monotonic() + _SNAPSHOT_SECONDS, index_nodes(ClusterSnapshot.take(), self._node)
        return self._nodes[1]

    def read_range(self, shard: Shard, ref: ImageRef, offset: int, length: int) -> bytes:
        for tries in itertools.count(1):
            address = self._servers.locate([shard])[shard]
            try:
                call = self._servers.start(address, "read_range", shard, ref, offset, length)
                data: bytes | Unusable = self._servers.finish(address, call)
                break
            except _Lost as error:
                if tries == _TRIES:
                    raise _given_up(shard, error) from None
                time.sleep(min(5, tries - 1))
        if isinstance(data, Unusable):
            raise data
        return data

    def read_all(self, wanted: Sequence[tuple[Shard, ImageRef]]) -> list[File | Exception]:
        found: dict[int, File | Exception] = {
            place: VideoFile(ref.size, partial(self.read_range, shard, ref), is_distant=True)
            for place, (shard, ref) in enumerate(wanted)
            if shard.sequential and ref.part and ref.is_video
        }
        served = {at: shard for at, (shard, ref) in enumerate(wanted) if shard.sequential and ref.part}
        served = {place: shard for place, shard in served.items() if place not in found}
        for tries in range(1, _TRIES + 1):
            addresses, places = self._servers.locate(dict.fromkeys(served.values())), defaultdict(list)
            for place, shard in served.items():
                places[addresses[shard]].append(place)
            calls = {at: self._servers.start(at, "read_all", [wanted[i] for i in own]) for at, own in places.items()}
            direct = [place for place in range(len(wanted)) if place not in served and place not in found]
            found.update(zip(direct, super().read_all([wanted[i] for i in direct]), strict=True))
            for address, call in calls.items():
                try:
                    found.update(zip(places[address], self._servers.finish(address, call), strict=True))
                except _Lost as error:
                    if tries == _TRIES:
                        found.update({place: _given_up(served[place], error) for place in places[address]})
            if not (served := {place: shard for place, shard in served.items() if place not in found}):
                break
            time.sleep(min(5, tries - 1))
        return [found[place] for place in range(len(wanted))]
