"""A run's one cache manager: it knows where every entry lies, and packs new ones into segments."""

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.cache import segments
from orchestrator.cache.segments import EntryLocation, Locations, Segment
from orchestrator.errors import Outage
from orchestrator.logs import log
from orchestrator.storage import Location
from orchestrator.storage.location import free_bytes

SEGMENT_BYTES = 32 << 20
COMMIT_SECONDS = 10.0
DISK_RESERVE = 1 << 30
_RELIST_SECONDS = 60
_MAX_WAITING_BYTES = 512 << 20  # beyond this, storage is too slow, and new entries are let go
_SERVED_BYTES = 256 << 20


@dataclass(frozen=True)
class CacheSettings:
    folder: Location
    namespaces: Mapping[str, Mapping[str, str]]
    """For each encoder's kind, the namespace of each precision that the run accepts."""
    writes: frozenset[str]
    """The kinds that this run adds to."""
    max_bytes: int


class CacheManager:
    """Safe to share between threads. No error of the storage leaves it: each costs one warning, and misses."""

    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        namespaces = [namespace for by_precision in settings.namespaces.values() for namespace in by_precision.values()]
        self._locations: dict[str, Locations] = {namespace: {} for namespace in namespaces}
        self._waiting: dict[str, dict[bytes, bytes]] = {namespace: {} for namespace in namespaces}
        self._served: OrderedDict[EntryLocation, Future[bytes | None]] = OrderedDict()
        self._known: set[str] = set()
        self._warned: set[str] = set()
        self._bytes = self._waiting_bytes = self._served_bytes = 0
        self._reserve, self._full, self._away_until = DISK_RESERVE, False, 0.0
        self._lock, self._committing = threading.Lock(), threading.Lock()
        self._threads = ThreadPoolExecutor(32, "cache")
        self._wake, self._closed = threading.Event(), False
        self._relist()
        threading.Thread(target=self._commit_now_and_then, daemon=True, name="cache-commit").start()

    def find(self, wanted: Sequence[tuple[str, bytes, bool]]) -> list[bytes | EntryLocation | None]:
        """For each (kind, key, serve): the entry, or its location for the caller to read, or None.

        With `serve`, the cache manager reads the entry itself and remembers it: for those that many samples share, and
        those that the caller could not read.
        """
        with self._lock:
            found = [self._lookup(kind, key) for kind, key, _ in wanted]
            reads = {}
            for at, (location, (_, key, serve)) in enumerate(zip(found, wanted, strict=True)):
                if serve and isinstance(location, EntryLocation):
                    reads[at] = self._serve(location, key)
        return [reads[at].result() if at in reads else one for at, one in enumerate(found)]

    def has(self, wanted: Sequence[tuple[str, bytes]]) -> list[bool]:
        with self._lock:
            return [self._lookup(kind, key) is not None for kind, key in wanted]

    def put(self, entries: Sequence[tuple[str, str, bytes, bytes]]) -> None:
        """Each is (kind, precision, key, data). It can be found at once, and is written within seconds."""
        with self._lock:
            for kind, precision, key, data in entries:
                wanted = kind in self._settings.writes and not self._full and self._lookup(kind, key) is None
                if wanted and self._waiting_bytes < _MAX_WAITING_BYTES:
                    self._waiting[self._settings.namespaces[kind][precision]][key] = data
                    self._waiting_bytes += len(data)
            if self._waiting_bytes >= SEGMENT_BYTES:
                self._wake.set()

    def leave_room(self, size: int) -> None:
        """Keep this many more bytes of the disk free, for the run's checkpoints."""
        self._reserve = DISK_RESERVE + size

    def is_full(self) -> bool:
        return self._full

    def commit(self) -> None:
        with self._committing:
            for namespace, waiting in self._waiting.items():
                with self._lock:
                    backlog = list(waiting.items())
                while backlog:
                    entries, size = {}, 0
                    while backlog and size < SEGMENT_BYTES:
                        key, entries[key] = backlog.pop()
                        size += len(entries[key])
                    locations = self._write(namespace, entries)
                    with self._lock:
                        self._locations[namespace] |= locations
                        for key in entries:
                            del waiting[key]
                        self._waiting_bytes -= size

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self.commit()

    def _lookup(self, kind: str, key: bytes) -> bytes | EntryLocation | None:
        reachable = time.monotonic() >= self._away_until
        for namespace in self._settings.namespaces[kind].values():
            if found := self._waiting[namespace].get(key) or (reachable and self._locations[namespace].get(key)):
                return found
        return None

    def _serve(self, location: EntryLocation, key: bytes) -> "Future[bytes | None]":
        if location not in self._served:
            self._served[location] = self._threads.submit(self._read, location, key)
            self._served_bytes += location.length
        self._served.move_to_end(location)
        while self._served_bytes > _SERVED_BYTES and len(self._served) > 1:
            self._served_bytes -= self._served.popitem(last=False)[0].length
        return self._served[location]

    def _read(self, location: EntryLocation, key: bytes) -> bytes | None:
        try:
            return location.read(self._settings.folder)
        except Outage as error:
            self._back_off(error)
        except (OSError, ValueError) as error:
            self._warn_damaged(location.path, "it is gone" if isinstance(error, FileNotFoundError) else error)
            with self._lock:
                self._locations[location.path.rpartition("/")[0]].pop(key, None)
        with self._lock:
            if self._served.pop(location, None):
                self._served_bytes -= location.length
        return None

    def _write(self, namespace: str, entries: dict[bytes, bytes]) -> Locations:
        """Write what there is room for."""
        folder, limit = self._settings.folder, self._settings.max_bytes
        if self._full or time.monotonic() < self._away_until:
            return {}
        try:
            disk, fitting = free_bytes(folder) - self._reserve, {}
            room = min(limit - self._bytes, disk) - segments.FOOTER_BYTES
            for key, data in entries.items():
                if (room := room - len(data) - segments.ROW_BYTES) >= 0:
                    fitting[key] = data
            if len(fitting) < len(entries):
                cause = "its disk is nearly full" if disk < limit - self._bytes else "it has reached cache.max_gb"
                remedy = "Raise cache.max_gb, move cache.path, or make room with 'orchestrator cache JOB --prune'."
                self._stop_writing(f"The cache in {folder} takes no more, because {cause}.", remedy)
            if not fitting:
                return {}
            segment, locations = segments.write(folder, namespace, fitting)
        except Outage as error:
            self._back_off(error)
            return {}
        except OSError as error:
            self._stop_writing(f"Cannot write to the cache in {folder} ({error.strerror or error}).")
            return {}
        self._known.add(segment.path)
        self._bytes += segment.size
        return locations

    def _relist(self) -> None:
        """Learn of the segments that earlier runs, and other runs just now, have written."""
        try:
            found = segments.listed(self._settings.folder)
        except (OSError, Outage) as error:
            self._back_off(error)
            return
        self._bytes = sum(segment.size for segment in found)
        new = [segment for segment in found if segment.namespace in self._locations and segment.path not in self._known]
        # Oldest first, so that an entry which was encoded again wins over its damaged copy.
        for segment, locations in zip(new, self._threads.map(self._table, new), strict=True):
            with self._lock:
                self._locations[segment.namespace] |= locations

    def _table(self, segment: Segment) -> Locations:
        try:
            locations = segments.locations(self._settings.folder, segment)
            self._known.add(segment.path)
            return locations
        except ValueError as error:
            self._warn_damaged(segment.path, error)
            with suppress(OSError, Outage):
                (self._settings.folder / segment.path).remove()
        except FileNotFoundError:  # pruned since the listing
            pass
        except (OSError, Outage) as error:
            self._back_off(error)
        return {}

    def _commit_now_and_then(self) -> None:
        listed_at = time.monotonic()
        while True:
            self._wake.wait(COMMIT_SECONDS)
            self._wake.clear()
            if self._closed:
                return
            self.commit()
            if time.monotonic() - listed_at > _RELIST_SECONDS:
                with self._committing:
                    self._relist()
                listed_at = time.monotonic()

    def _stop_writing(self, cause: str, *remedy: str) -> None:
        self._full = True
        self._warn("full", " ".join([cause, "The rest is encoded at every draw.", *remedy]))

    def _warn_damaged(self, path: str, reason: object) -> None:
        self._warn("damage", f"The cache segment {path} is damaged ({reason}). What it lost is encoded again.")

    def _back_off(self, error: Exception) -> None:
        self._away_until = time.monotonic() + _RELIST_SECONDS
        reason = (error.reason if isinstance(error, Outage) else str(error)).rstrip(".")
        self._warn("away", f"The cache cannot be read ({reason}). Until it can, samples are encoded again.")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.info(message)
