"""The schedule's view of the shards: indexes built when they are first needed, a window ahead of training."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.cache.client import Cache
from orchestrator.cache.keys import latent_key
from orchestrator.loading.config import StreamConfig
from orchestrator.schedule import BatchSpec, Schedule
from orchestrator.sources.base import Sample, Shard
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import uncaptioned
from orchestrator.sources.reader import Reader


def schedule_of(config: StreamConfig, reader: Reader, cache: Cache | None = None) -> Schedule:
    indexes = Indexes(config, reader, cache)
    return Schedule(config.settings, config.listing.shards, indexes.get, indexes.foresee)


class Indexes:
    """Holds the window in use and the next, and no more."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None) -> None:
        self._config, self._reader, self._cache = config, reader, cache
        self._kept = IndexCache(config.index_folder, reader.sources) if config.index_folder else None
        self._threads, self._preloader = ThreadPoolExecutor(16, "index"), ThreadPoolExecutor(1, "preload")
        self._sifting = threading.Lock()
        self._known: dict[tuple[int, str], Future[list[Sample]]] = {}
        # A caption file or column may turn out blank, so only a listing that also found gaps is taken at its word.
        self._unsure = {number for number, info in enumerate(config.listing.datasets) if not info.uncaptioned}

    def foresee(self, shards: Sequence[Shard], batches_of: Callable[[list[list[Sample]]], Sequence[BatchSpec]]) -> None:
        """Index a window, and have its held shards read, unless the cache has all that it needs of them."""
        new = {shard for shard in shards if shard.sequential and (shard.dataset, shard.name) not in self._known}
        indexes = self._started(shards)

        def preload() -> None:
            lacking = new
            if self._cache and "latents" in self._config.kinds:
                batches, sources = batches_of([index.result() for index in indexes]), self._reader.sources
                draws = [(draw, batch.bucket) for batch in batches for draw in batch.draws if draw.shard in new]
                stages = self._config.stages
                keys = [("latents", latent_key(sources[one.shard.dataset], one, size, stages)) for one, size in draws]
                cached = self._cache.manager.has(keys)
                lacking = {draw.shard for (draw, _), there in zip(draws, cached, strict=True) if not there}
            for shard in lacking:
                self._reader.preload(shard)

        if new:
            self._preloader.submit(preload)

    def _started(self, shards: Sequence[Shard]) -> list[Future[list[Sample]]]:
        for shard in shards:
            if (shard.dataset, shard.name) not in self._known:
                self._known[shard.dataset, shard.name] = self._threads.submit(self._samples, shard)
        return [self._known[shard.dataset, shard.name] for shard in shards]

    def get(self, shards: Sequence[Shard]) -> list[list[Sample]]:
        self._started(shards)
        self._known = {key: self._known[key] for shard in shards for key in [(shard.dataset, shard.name)]}
        indexes = [self._known[shard.dataset, shard.name].result() for shard in shards]
        if self._config.needs_captions and self._unsure:
            self._check_captions(shards, indexes)
        return indexes

    def _samples(self, shard: Shard) -> list[Sample]:
        records = self._kept.get(shard, self._reader.index) if self._kept else self._reader.index(shard)
        samples = self._reader.samples(shard, records)
        if not self._config.stages.calls:
            return samples
        with self._sifting:  # users' functions need not be safe in threads
            return [self._config.stages.sifted(sample) for sample in samples]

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
