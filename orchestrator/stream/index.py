"""The schedule's view of the shards: indexes built when they are first needed, a window ahead of training."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.schedule import MicroBatch, Schedule
from orchestrator.sources.base import Sample, Shard
from orchestrator.sources.kept import KeptIndex
from orchestrator.sources.listing import uncaptioned
from orchestrator.sources.reader import Reader
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.cache.keys import latent_key
from orchestrator.stream.plan import Plan


def schedule_of(plan: Plan, reader: Reader, cache: Cache | None = None) -> Schedule:
    indexes = Indexes(plan, reader, cache)
    return Schedule(plan.settings, plan.listing.shards, indexes.get, indexes.foresee)


class Indexes:
    """Holds the window in use and the next, and no more."""

    def __init__(self, plan: Plan, reader: Reader, cache: Cache | None) -> None:
        self._plan, self._reader, self._cache = plan, reader, cache
        self._kept = KeptIndex(plan.index_folder, reader.sources) if plan.index_folder else None
        self._threads, self._preloader = ThreadPoolExecutor(16, "index"), ThreadPoolExecutor(1, "preload")
        self._sifting = threading.Lock()
        self._known: dict[tuple[int, str], Future[list[Sample]]] = {}
        # A caption file or column may turn out blank, so only a listing that also found gaps is taken at its word.
        self._unsure = {number for number, origin in enumerate(plan.listing.origins) if not origin.uncaptioned}

    def foresee(
        self, shards: Sequence[Shard], batches_of: Callable[[list[list[Sample]]], Sequence[MicroBatch]]
    ) -> None:
        """Index a window, and have its held shards read, unless the cache has all that it needs of them."""
        new = {shard for shard in shards if shard.held and (shard.dataset, shard.name) not in self._known}
        indexes = self._started(shards)

        def preload() -> None:
            lacking = new
            if self._cache and "latents" in self._plan.kinds:
                batches, sources = batches_of([index.result() for index in indexes]), self._reader.sources
                visits = [(visit, batch.bucket) for batch in batches for visit in batch.visits if visit.shard in new]
                stages = self._plan.stages
                keys = [("latents", latent_key(sources[one.shard.dataset], one, size, stages)) for one, size in visits]
                cached = self._cache.keeper.has(keys)
                lacking = {visit.shard for (visit, _), there in zip(visits, cached, strict=True) if not there}
            for shard in lacking:
                self._reader.hold(shard)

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
        if self._plan.needs_captions and self._unsure:
            self._check_captions(shards, indexes)
        return indexes

    def _samples(self, shard: Shard) -> list[Sample]:
        records = self._kept.get(shard, self._reader.index) if self._kept else self._reader.index(shard)
        samples = self._reader.samples(shard, records)
        if not self._plan.stages.calls:
            return samples
        with self._sifting:  # users' functions need not be safe in threads
            return [self._plan.stages.sifted(sample) for sample in samples]

    def _check_captions(self, shards: Sequence[Shard], indexes: Sequence[Sequence[Sample]]) -> None:
        """A data set must show a caption in the first window that it appears in."""
        captioned: dict[int, bool] = {}
        for shard, samples in zip(shards, indexes, strict=True):
            for sample in samples:
                if shard.dataset in self._unsure and not sample.skipped:
                    captioned[shard.dataset] = captioned.get(shard.dataset, False) or bool(sample.captions)
        for dataset, found in captioned.items():
            if not found:
                raise uncaptioned(self._plan.listing.origins[dataset])
            self._unsure.remove(dataset)
