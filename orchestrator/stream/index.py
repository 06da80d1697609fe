"""The schedule's view of the shards: indexes built when they are first needed, a window ahead of training."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.schedule import Schedule
from orchestrator.sources.base import Sample, Shard
from orchestrator.sources.kept import KeptIndex
from orchestrator.sources.listing import uncaptioned
from orchestrator.sources.reader import Reader
from orchestrator.stream.plan import Plan


def schedule_of(plan: Plan, reader: Reader, at_once: int = 4) -> Schedule:
    indexes = Indexes(plan, reader, at_once)
    return Schedule(plan.settings, plan.listing.shards, indexes.get, indexes.foresee)


class Indexes:
    """Holds the window in use and the next, and no more."""

    def __init__(self, plan: Plan, reader: Reader, at_once: int) -> None:
        self._plan, self._reader = plan, reader
        self._kept = KeptIndex(plan.index_folder, reader.sources) if plan.index_folder else None
        self._threads = ThreadPoolExecutor(at_once, "index")
        self._known: dict[tuple[int, str], Future[list[Sample]]] = {}
        # A caption file or column may turn out blank, so only a listing that also found gaps is taken at its word.
        self._unsure = {number for number, origin in enumerate(plan.listing.origins) if not origin.uncaptioned}

    def foresee(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if (shard.dataset, shard.name) not in self._known:
                self._known[shard.dataset, shard.name] = self._threads.submit(self._samples, shard)

    def get(self, shards: Sequence[Shard]) -> list[list[Sample]]:
        self.foresee(shards)
        self._known = {key: self._known[key] for shard in shards for key in [(shard.dataset, shard.name)]}
        indexes = [self._known[shard.dataset, shard.name].result() for shard in shards]
        if self._plan.needs_captions and self._unsure:
            self._check_captions(shards, indexes)
        return indexes

    def _samples(self, shard: Shard) -> list[Sample]:
        records = self._kept.get(shard, self._reader.index) if self._kept else self._reader.index(shard)
        if shard.held:
            self._reader.hold(shard)
        return self._reader.samples(shard, records)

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
