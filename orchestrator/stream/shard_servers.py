"""A `Reader` that works through the cluster: shard servers cache sequential shards, and tasks index the others."""

import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import ray
from ray.actor import ActorHandle

from orchestrator.cluster.actors import get_result, side_actor
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import MAX_BLOCK_BYTES, MAX_BLOCK_IMAGES
from orchestrator.sources.base import ImageRef, Record, Sample, Shard
from orchestrator.sources.images.isolation import Isolated, directly
from orchestrator.sources.reader import Reader
from orchestrator.sources.user_stages import Stages

if TYPE_CHECKING:
    from orchestrator.stream.actors import StreamActors

_INDEX_TRIES = 12
_FEW_SAMPLES = 4096  # starting a process for so few local files takes longer than reading their headers


class ShardServer(Reader):
    """It holds nothing that it cannot read again, so it may be killed at any time."""

    def __init__(self, config: StreamConfig, blocks: int) -> None:
        config.credentials.adopt()
        lead = (blocks * MAX_BLOCK_BYTES, blocks * MAX_BLOCK_IMAGES)
        super().__init__(config.data, config.listing.datasets, config.largest_sequential, lead)


def _index(config: StreamConfig, shard: Shard, earlier: Sequence[Record], isolate: bool) -> list[Record]:
    config.credentials.adopt()
    return Reader(config.data, config.listing.datasets).index(shard, earlier, isolate)


def start_shard_servers(config: StreamConfig, actors: int, blocks_ahead: int, node: str) -> list[ActorHandle]:
    if config.largest_sequential is None:
        return []
    server, count = side_actor(ShardServer, node, restarts=True), min(4, 1 + actors // 8)
    return [server.remote(config, -(-blocks_ahead // count)) for _ in range(count)]


class ClusterReader(Reader):
    def __init__(self, config: StreamConfig, actors: "StreamActors", tasks: int = 1, threads: int = 64) -> None:
        config.credentials.adopt()
        super().__init__(config.data, config.listing.datasets, threads=threads)
        self._config, self._servers, self._coordinator = config.without_shards(), actors.servers, actors.coordinator
        self._task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD", max_retries=0)(_index)
        self._task_limit = threading.Semaphore(tasks)  # they reserve no CPU, so nothing else limits them

    def _server(self, shard: Shard) -> int:
        return zlib.crc32(shard.name.encode(errors="replace")) % len(self._servers)

    def preload(self, shard: Shard) -> None:
        self._servers[self._server(shard)].preload.remote(shard)

    def index(self, shard: Shard, earlier: Sequence[Record] = (), isolate: bool = False) -> list[Record]:
        """If a process died over this shard, this one included, the next try isolates the decoder."""
        keys, tries = [("index", shard.dataset, shard.name)], 1
        isolate = ray.get(self._coordinator.begin.remote(keys))[0] or isolate
        while True:
            try:
                records = self._index_once(shard, earlier, isolate)
                self._coordinator.finish.remote(keys, {})
                return records
            except ray.exceptions.RayError as error:
                if isinstance(error, ray.exceptions.RayTaskError) or tries == _INDEX_TRIES:
                    raise
                time.sleep(min(5, tries))  # a shard server takes a moment to come back
                isolate, tries = True, tries + 1

    def sift(self, shard: Shard, samples: Sequence[Sample], stages: Stages) -> list[Sample]:
        """If the filters were begun on this shard and never finished, they run in a process of their own."""
        keys = [("sift", shard.dataset, shard.name)]
        with Isolated() as isolated:
            sifted = stages.sift(samples, isolated if ray.get(self._coordinator.begin.remote(keys))[0] else directly)
        self._coordinator.finish.remote(keys, {})
        return sifted

    def _index_once(self, shard: Shard, earlier: Sequence[Record], isolate: bool) -> list[Record]:
        if shard.sequential:
            index = self._servers[self._server(shard)].index.options(max_task_retries=0)
            return get_result(index.remote(shard, earlier, isolate))
        if self._config.listing.datasets[shard.dataset].samples <= _FEW_SAMPLES:
            return super().index(shard, earlier, isolate)
        with self._task_limit:
            return get_result(self._task.remote(self._config, shard, earlier, isolate))

    def read_all(self, wanted: Sequence[tuple[Shard, ImageRef]]) -> list[bytes | Exception]:
        places: dict[int, list[int]] = defaultdict(list)
        for place, (shard, ref) in enumerate(wanted):
            places[self._server(shard) if shard.sequential and ref.part else -1].append(place)
        direct = places.pop(-1, [])
        calls = {one: self._servers[one].read_all.remote([wanted[i] for i in own]) for one, own in places.items()}
        found = dict(zip(direct, super().read_all([wanted[i] for i in direct]), strict=True))
        for one, call in calls.items():
            found.update(zip(places[one], get_result(call), strict=True))
        return [found[place] for place in range(len(wanted))]
