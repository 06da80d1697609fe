"""The schedule's view of the shards: indexes built when they are first needed, a window ahead of training."""

import statistics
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
    return Schedule(config.settings, config.listing.shards, indexes.get, indexes.prefetch, config.state, config.earlier)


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
        return [self._with_estimate(shard, one, shards, indexes) for shard, one in zip(shards, indexes, strict=True)]

    def _with_estimate(
        self, shard: Shard, samples: list[Sample], shards: Sequence[Shard], indexes: Sequence[Sequence[Sample]]
    ) -> list[Sample]:
        """A tar does not say how many samples it lost, nor a cut one how long it was. Its neighbours suggest both."""
        listing = self._config.listing
        if not (samples and samples[-1].is_rest) or listing.datasets[shard.dataset].counted:
            return samples
        listed = [(one.samples, one.bytes) for one in listing.shards if one.dataset == shard.dataset]
        sound = [
            (len(index), one.bytes)
            for one, index in zip(shards, indexes, strict=True)
            if one.dataset == shard.dataset and index and not index[-1].is_rest
        ]
        number, size = map(sum, zip(*sound or listed, strict=True))
        whole = max(shard.bytes, statistics.median_low(size for _, size in listed))
        lost = round(whole * number / max(1, size)) - len(samples) + 1
        return [*samples[:-1], samples[-1]._replace(lost=max(1, lost))]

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
