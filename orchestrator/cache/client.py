"""The cache in one process: the cache manager says where an entry lies, and the process reads and writes for itself."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from orchestrator.cache.manager import RELIST_SECONDS, CacheManager, CacheSettings, Key, Unwritten
from orchestrator.cache.segments import EntryLocation, Stored
from orchestrator.cache.writer import SegmentWriter
from orchestrator.errors import Outage

_REMEMBERED_BYTES = 256 << 20

Found = bytes | Stored | Unwritten


def _itself(value: Any) -> Any:
    return value


class Cache:
    """Safe to share between threads."""

    def __init__(
        self,
        settings: CacheSettings,
        manager: CacheManager,
        share: Callable[[np.ndarray], object] = _itself,
        fetch: Callable[[Any], np.ndarray] = _itself,
    ) -> None:
        """`share` and `fetch` are `ray.put` and `ray.get`, through which unwritten entries reach other processes."""
        self.settings, self.manager, self._fetch = settings, manager, fetch
        self.writer = SegmentWriter(settings, manager, share)
        self._threads, self._lock = ThreadPoolExecutor(64, "entries"), threading.Lock()
        self._remembered: OrderedDict[Key, bytes] = OrderedDict()
        self._remembered_bytes = 0
        self._reading: dict[Stored, Future[bytes | Exception]] = {}
        self._outage: tuple[float, Outage] | None = None

    def locate(self, wanted: Iterable[Key]) -> dict[Key, Found]:
        """Of those that the cache has."""
        distinct = dict.fromkeys(wanted)
        found: dict[Key, Found] = dict(self._recall(distinct))
        if asked := [key for key in distinct if key not in found]:
            found |= {key: answer for key, answer in zip(asked, self.manager.find(asked), strict=True) if answer}
        return found

    def get(self, wanted: Sequence[Key]) -> list[bytes | None]:
        return self.read(wanted, {})

    def read(
        self, wanted: Sequence[Key], found: Mapping[Key, Found], shared: Container[Key] = ()
    ) -> list[bytes | None]:
        """Each entry, or None. `found` is from `locate`. The `shared`, which many draws need, are kept in memory."""
        places = {key: found[key] for key in wanted if key in found}
        places |= self.locate(key for key in wanted if key not in found)
        places |= self._recall(places)
        unwritten = {key: one for key, one in places.items() if not isinstance(one, bytes) and len(one) == 3}
        fetched = self._from_writers(unwritten)
        if gone := [key for key in unwritten if key not in fetched]:  # it may have written them before it ended
            self.manager.forget(gone)
            places |= self.locate(gone)
        stored = {key: one for key, one in places.items() if not isinstance(one, bytes) and len(one) == 4}
        read = {key: one for key, one in places.items() if isinstance(one, bytes)} | fetched
        read |= self._from_segments(stored)
        self._remember({key: data for key, data in read.items() if key in shared})
        with self._lock:  # only now, so that no other thread finds an entry neither here nor in memory
            for location in stored.values():
                self._reading.pop(location, None)
        return [read.get(key) for key in wanted]

    def _from_writers(self, wanted: Mapping[Key, Unwritten]) -> dict[Key, bytes]:
        joined = {}
        for identity, (shared,) in {id(one[0]): one[0] for one in wanted.values()}.items():
            with suppress(Exception):  # whichever of Ray's errors it is, the writer has ended
                joined[identity] = self._fetch(shared)
        return {
            key: joined[id(shared)][offset : offset + length].tobytes()
            for key, (shared, offset, length) in wanted.items()
            if id(shared) in joined
        }

    def _from_segments(self, wanted: Mapping[Key, Stored]) -> dict[Key, bytes]:
        with self._lock:
            # Another thread may have finished reading one since this one last looked.
            known = {key: self._remembered[key] for key in wanted if key in self._remembered}
            wanted = {key: location for key, location in wanted.items() if key not in known}
            for location in wanted.values():
                if location not in self._reading:
                    self._reading[location] = self._threads.submit(self._read, location)
            reads = {key: self._reading[location] for key, location in wanted.items()}
        results = {key: future.result() for key, future in reads.items()}
        read = known | {key: data for key, data in results.items() if isinstance(data, bytes)}
        failed = [(key, wanted[key], error) for key, error in results.items() if not isinstance(error, bytes)]
        if failed and self.settings.folder.is_local:  # perhaps on a disk that only the cache manager's node has
            unseen = any(isinstance(error, OSError) for *_, error in failed)
            served = self.manager.read([(key, location) for key, location, _ in failed], unseen)
            read |= {key: data for (key, *_), data in zip(failed, served, strict=True) if data}
        elif failed:
            self.manager.lost(failed)
        return read

    def _read(self, location: Stored) -> bytes | Exception:
        if self._outage and time.monotonic() < self._outage[0] + RELIST_SECONDS:  # one has waited long enough for all
            return self._outage[1]
        try:
            return EntryLocation(*location).read(self.settings.folder)
        except Outage as error:
            self._outage = time.monotonic(), error
            return error
        except (OSError, ValueError) as error:
            return error

    def _recall(self, wanted: Iterable[Key]) -> dict[Key, bytes]:
        with self._lock:
            return {key: self._remembered[key] for key in wanted if key in self._remembered}

    def _remember(self, entries: Mapping[Key, bytes]) -> None:
        with self._lock:
            for key, data in entries.items():
                self._remembered_bytes += len(data) - len(self._remembered.pop(key, b""))
                self._remembered[key] = data
            while self._remembered_bytes > _REMEMBERED_BYTES:
                self._remembered_bytes -= len(self._remembered.popitem(last=False)[1])
