"""The schedule's view of the shards: indexes built when they are first needed, a window ahead of training."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from orchestrator.cache.client import Cache
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import cache_keys
from orchestrator.schedule import BatchSpec, Schedule
from orchestrator.schedule.steps import BatchesOf
from orchestrator.sources.base import Sample, Shard
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import uncaptioned
from orchestrator.sources.reader import Reader


def schedule_of(config: StreamConfig, reader: Reader, cache: Cache | None = None) -> Schedule:
    indexes = Indexes(config, reader, cache)
    return Schedule(config.settings, config.listing.shards, indexes.get, indexes.prefetch)


class Indexes:
    """Holds the window in use and the next, and no more."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None) -> None:
        self._config, self._reader, self._cache = config, reader, cache
        self._stored = IndexCache(config.index_folder, reader.sources) if config.index_folder else None
        self._threads, self._preloader = ThreadPoolExecutor(16, "index"), ThreadPoolExecutor(1, "preload")
        self._filtering = threading.Lock()
        self._known: dict[tuple[int, str], Future[list[Sample]]] = {}
        # A caption file or column may turn out blank, so only a listing that also found gaps is taken at its word.
        self._unsure = {number for number, info in enumerate(config.listing.datasets) if not info.uncaptioned}

    def prefetch(self, shards: Sequence[Shard], batches_of: BatchesOf) -> None:
        """Index a window, and have its sequential shards read, unless the cache has all that it needs of them."""
        new = {shard for shard in shards if shard.sequential and (shard.dataset, shard.name) not in self._known}
        indexes = self._start(shards)
        if new:
            self._preloader.submit(self._preload, new, lambda: batches_of([index.result() for index in indexes]))

    def _preload(self, shards: set[Shard], batches: Callable[[], Sequence[BatchSpec]]) -> None:
        if self._cache and (kinds := self._config.image_kinds):
            draws = [(draw, spec.bucket) for spec in batches() for draw in spec.draws if draw.shard in shards]
            keys_of = partial(cache_keys, self._config, self._reader)
            keys = [(draw.shard, key) for draw, bucket in draws for key in keys_of(draw, bucket)]
            wanted = [(shard, key) for shard, key in keys if key[0] in kinds]
            cached = self._cache.manager.has([key for _, key in wanted])
            shards = {shard for (shard, _), there in zip(wanted, cached, strict=True) if not there}
        for shard in shards:
            self._reader.preload(shard)

    def _start(self, shards: Sequence[Shard]) -> list[Future[list[Sample]]]:
        for shard in shards:
            if (shard.dataset, shard.name) not in self._known:
                self._known[shard.dataset, shard.name] = self._threads.submit(self._samples, shard)
        return [self._known[shard.dataset, shard.name] for shard in shards]

    def get(self, shards: Sequence[Shard]) -> list[list[Sample]]:
        started = self._start(shards)
        self._known = {(shard.dataset, shard.name): index for shard, index in zip(shards, started, strict=True)}
        indexes = [index.result() for index in started]
        if self._config.needs_captions and self._unsure:
            self._check_captions(shards, indexes)
        return indexes

    def _samples(self, shard: Shard) -> list[Sample]:
        records = self._stored.get(shard, self._reader.index) if self._stored else self._reader.index(shard)
        samples = self._reader.samples(shard, records)
        if not self._config.stages.calls:
            return samples
        with self._filtering:  # users' functions need not be safe in threads
            return self._reader.sift(shard, samples, self._config.stages)

    def _check_captions(self, shards: Sequence[Shard], indexes: Sequence[Sequence[Sample]]) -> None:
        """A data set must show a caption in the first window that it appears in."""
        captioned: dict[int, bool] = {}
        for shard, samples in zip(shards, indexes, strict=True):
            for sample in samples:
                if shard.dataset in self._unsure and not sample.skipped:
                    captioned[shard.dataset] = captioned.get(shard.dataset, False) or bool(sample.captions)
        for dataset, found in captioned.items():
            if not found:
                raise uncaptioned(self._config.listing.datasets[dataset])
            self._unsure.remove(dataset)
