"""The schedule's view of the shards: indexes built when they are first needed, ahead of training."""

import itertools
import statistics
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

from orchestrator.cache.client import Cache
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import cache_keys
from orchestrator.loading.overlap import Overlap
from orchestrator.schedule import BucketKey, SampleDraw, Schedule
from orchestrator.schedule.held_out import LABEL, training_of
from orchestrator.schedule.shapes import references_of
from orchestrator.schedule.steps import Coming
from orchestrator.sources.base import Record, Sample, Shard
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import labels_of, uncaptioned
from orchestrator.sources.reader import Reader
from orchestrator.sources.shard_cache import Key, key_of

_SAMPLED = 16
_MOST_SAMPLES_AHEAD = 1 << 18  # their indexes take about 200 MB


def schedule_of(
    config: StreamConfig, reader: Reader, cache: Cache | None = None, indexes: "Indexes | None" = None
) -> Schedule:
    """`indexes` are those of an earlier schedule of the same listing."""
    indexes = indexes or Indexes(config, reader, cache)
    shards, held_out = config.listing.shards, config.held_out.shards if config.held_out else ()
    return Schedule(config.settings, shards, indexes.get, indexes.prefetch, config.state, config.earlier, held_out)


class Indexes:
    """Holds the window in use and those that are read ahead, and no more."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None) -> None:
        self._config, self._reader, self._cache = config, reader, cache
        self._stored = IndexCache(config.index_folder, reader.sources) if config.index_folder else None
        self._threads, self._preloader = ThreadPoolExecutor(16, "index"), ThreadPoolExecutor(1, "preload")
        self._sequential = ThreadPoolExecutor(reader.sequential_at_once, "index")
        self._filtering = threading.Lock()
        self._known: dict[Key, Future[list[Sample]]] = {}
        self._coming: dict[tuple[int, int], Sequence[Shard]] = {}
        trained, held_out = training_of(config.listing).datasets, config.held_out
        # A caption file or column may turn out blank, so only a listing that also found gaps is taken at its word.
        self._unsure = {number for number, info in enumerate(trained) if not info.uncaptioned}
        self._held_out = dict(zip(map(key_of, held_out.shards), held_out.records, strict=True)) if held_out else {}
        self._overlap = Overlap(held_out, reader) if held_out else None
        self._labels = list(zip(labels_of(config.listing.datasets), [*labels_of(trained), LABEL], strict=False))

    def prefetch(self, windows: Iterator[Coming]) -> None:
        """Index the next window. Shard servers need more, or their links would idle between two windows."""
        told, self._coming = self._coming, {}
        wanted, sequential, samples = None, 0, 0
        for window in windows:
            self._coming[window.epoch, window.number] = window.shards
            own = [shard for shard in window.shards if shard.sequential]
            if (window.epoch, window.number) not in told:
                self._read_ahead(window, own)
            if wanted is None:
                wanted = self._reader.shards_ahead() if own else 0
            else:  # a window's shards seldom divide evenly, so some servers are done with the first long before others
                sequential += len(own)
            samples += sum(shard.samples for shard in window.shards)
            if sequential >= wanted or samples >= _MOST_SAMPLES_AHEAD:
                break

    def _read_ahead(self, window: Coming, sequential: Sequence[Shard]) -> None:
        """Its sequential shards are read too, unless the cache has all that it needs of them."""
        if sequential:
            self._reader.expect(sequential, window.epoch)
        new = [shard for shard in sequential if key_of(shard) not in self._known]
        indexes = self._start(window.shards)
        if new:
            self._preloader.submit(self._preload, new, window, indexes)

    def _preload(self, shards: Sequence[Shard], window: Coming, indexes: Sequence[Future[list[Sample]]]) -> None:
        wait(indexes)  # a shard that is being read for its index would count as two of its server's downloads
        if self._cache and self._config.image_kinds:
            draws: dict[Key, list[tuple[SampleDraw, BucketKey]]] = {key_of(shard): [] for shard in shards}
            for bucket, drawn in window.batches_of([one.result() for one in indexes]):
                for draw in drawn:
                    draws.get(key_of(draw.shard), []).append((draw, bucket))
            # A key costs more than its draw. A miss that a sample overlooks costs only the wait for its shard.
            sampled = [one for own in draws.values() for one in own[: max(_SAMPLED, len(own) // _SAMPLED)]]
            if missed := self._with_misses(self._cache, sampled):
                missed |= self._with_misses(self._cache, [one for key in draws.keys() - missed for one in draws[key]])
            shards = [shard for shard in shards if key_of(shard) in missed]
        for shard in shards:
            self._reader.preload(shard)

    def _with_misses(self, cache: Cache, draws: Sequence[tuple[SampleDraw, BucketKey]]) -> set[Key]:
        kinds, keys_of = self._config.image_kinds, partial(cache_keys, self._config, self._reader)
        wanted = [(draw.shard, key) for draw, bucket in draws for key in keys_of(draw, bucket) if key[0] in kinds]
        cached = cache.manager.has([key for _, key in wanted]) if wanted else []
        return {key_of(shard) for (shard, _), there in zip(wanted, cached, strict=True) if not there}

    def _start(self, shards: Sequence[Shard]) -> list[Future[list[Sample]]]:
        for shard in shards:
            if key_of(shard) not in self._known:
                threads = self._sequential if shard.sequential else self._threads
                self._known[key_of(shard)] = threads.submit(self._samples, shard)
        return [self._known[key_of(shard)] for shard in shards]

    def get(self, shards: Sequence[Shard]) -> list[list[Sample]]:
        started = self._start(shards)
        self._known = {key: self._known[key] for key in map(key_of, itertools.chain(shards, *self._coming.values()))}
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
        if (records := self._held_out.get(key_of(shard))) is None:
            records = self._stored.get(shard, self._reader.index) if self._stored else self._reader.index(shard)
        samples = self._named(shard, records)
        if self._reader.sources[shard.dataset].options.references:
            samples = list(map(self._within_references, samples))
        if self._config.stages.calls:
            with self._filtering:  # users' functions need not be safe in threads
                samples = self._reader.sift(shard, samples, self._config.stages)
        if refused := self._config.refused:
            samples = refused.marked(self._reader.sources[shard.dataset], shard.dataset, samples)
        if self._overlap and key_of(shard) not in self._held_out:
            return self._overlap.marked(shard, records, samples)
        return samples

    def _within_references(self, sample: Sample) -> Sample:
        most = family.max_references if (family := self._config.family) else self._config.max_references
        if sample.skipped or (found := len(references_of(sample))) <= most:
            return sample
        heading = f"it has more references than the model's {most}"
        return sample._replace(skipped=f"it has {found} references, and the model takes {most}", heading=heading)

    def _named(self, shard: Shard, records: Sequence[Record]) -> list[Sample]:
        """The reader counts a held-out set among the data sets, which must not change the training samples' ids."""
        samples, (given, wanted) = self._reader.samples(shard, records), self._labels[shard.dataset]
        if given == wanted:
            return samples
        return [
            one._replace(id=wanted + one.id[len(given) :], recoded=one.recoded and wanted + one.recoded[len(given) :])
            for one in samples
        ]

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
