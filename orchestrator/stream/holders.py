"""A `Reader` that works through the cluster: holder actors keep held shards, and tasks index the others."""

import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import ray

from orchestrator.cluster.capacity import HELPER
from orchestrator.errors import JobError, RunError
from orchestrator.sources.base import Picture, Record, Shard
from orchestrator.sources.reader import Reader
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import MAX_PARCEL_BYTES, MAX_PARCEL_IMAGES

_INDEX_TRIES = 12
_FEW_SAMPLES = 4096  # starting a process for so few local files takes longer than reading their headers


class _Holder:
    """It holds nothing that it cannot read again, so it may be killed at any time."""

    def __init__(self, plan: Plan, parcels: int) -> None:
        plan.credentials.adopt()
        lead = (parcels * MAX_PARCEL_BYTES, parcels * MAX_PARCEL_IMAGES)
        self._reader = Reader(plan.data, plan.listing.origins, plan.largest_held, lead)

    def hold(self, shard: Shard) -> None:
        self._reader.hold(shard)

    def index(self, shard: Shard, earlier: Sequence[Record], careful: bool) -> list[Record]:
        return self._reader.index(shard, earlier, careful)

    def read_all(self, wanted: Sequence[tuple[Shard, Picture]]) -> list[bytes | Exception]:
        return self._reader.read_all(wanted)


def _index(plan: Plan, shard: Shard, earlier: Sequence[Record], careful: bool) -> list[Record]:
    plan.credentials.adopt()
    return Reader(plan.data, plan.listing.origins).index(shard, earlier, careful)


def start_holders(plan: Plan, actors: int, parcels_ahead: int, here: dict[str, str]) -> list[Any]:
    if plan.largest_held is None:
        return []
    holder = ray.remote(**HELPER, max_concurrency=64, max_restarts=-1, max_task_retries=-1, label_selector=here)
    count = min(4, 1 + actors // 8)
    return [holder(_Holder).remote(plan.without_shards(), -(-parcels_ahead // count)) for _ in range(count)]


class ClusterReader(Reader):
    def __init__(self, plan: Plan, holders: Sequence[Any], tasks: int = 1, desk: Any = None, threads: int = 64) -> None:
        plan.credentials.adopt()
        super().__init__(plan.data, plan.listing.origins, threads=threads)
        self._plan, self._holders, self._desk = plan.without_shards(), holders, desk
        self._task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD", max_retries=0)(_index)
        self._task_slots = threading.Semaphore(tasks)  # they reserve no CPU, so nothing else limits them

    def _holder(self, shard: Shard) -> int:
        return zlib.crc32(shard.name.encode(errors="replace")) % len(self._holders)

    def hold(self, shard: Shard) -> None:
        self._holders[self._holder(shard)].hold.remote(shard)

    def index(self, shard: Shard, earlier: Sequence[Record] = (), careful: bool = False) -> list[Record]:
        """If a process died over this shard, this one included, the next try takes care."""
        keys, tries = [("index", shard.dataset, shard.name)], 1
        careful = ray.get(self._desk.begin.remote(keys))[0] or careful
        while True:
            try:
                records = self._index_once(shard, earlier, careful)
                self._desk.finish.remote(keys, {})
                return records
            except ray.exceptions.RayError as error:
                if isinstance(error, ray.exceptions.RayTaskError) or tries == _INDEX_TRIES:
                    raise
                time.sleep(min(5, tries))  # a holder takes a moment to come back
                careful, tries = True, tries + 1

    def _index_once(self, shard: Shard, earlier: Sequence[Record], careful: bool) -> list[Record]:
        records: list[Record]
        if shard.held:
            index = self._holders[self._holder(shard)].index.options(max_task_retries=0)
            records = _result(index.remote(shard, earlier, careful))
        elif self._plan.listing.origins[shard.dataset].samples <= _FEW_SAMPLES:
            records = super().index(shard, earlier, careful)
        else:
            with self._task_slots:
                records = _result(self._task.remote(self._plan, shard, earlier, careful))
        return records

    def read_all(self, wanted: Sequence[tuple[Shard, Picture]]) -> list[bytes | Exception]:
        places: dict[int, list[int]] = defaultdict(list)
        for place, (shard, picture) in enumerate(wanted):
            places[self._holder(shard) if shard.held and picture.part else -1].append(place)
        direct = places.pop(-1, [])
        calls = {one: self._holders[one].read_all.remote([wanted[i] for i in own]) for one, own in places.items()}
        found = dict(zip(direct, super().read_all([wanted[i] for i in direct]), strict=True))
        for one, call in calls.items():
            found.update(zip(places[one], _result(call), strict=True))
        return [found[place] for place in range(len(wanted))]


def _result(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, JobError | RunError):
            raise error.cause from None
        raise
