"""A run's one cache manager: it knows where every entry lies and how much room is left, and moves no entry's bytes.

The exception is a folder that other nodes cannot see, for which it reads and writes in their place.
"""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.cache import segments
from orchestrator.cache.segments import EntryLocation, Segment, Stored
from orchestrator.errors import Outage
from orchestrator.logs import log
from orchestrator.storage import Location
from orchestrator.storage.location import free_bytes

COMMIT_SECONDS = 10.0
DISK_RESERVE = 1 << 30
RELIST_SECONDS = 60
_PROMPT_WRITERS = 4  # more hold their entries for longer, so that together they write no more small segments
_MOST_WRITERS = 48  # which makes it two minutes
_SILENT_SECONDS = 5
_WRITING_SECONDS = 60

Key = tuple[str, bytes]
"""An encoder's kind, and the key of its output."""
Unwritten = tuple[Sequence[object], int, int]
"""What a writer shared for some entries that it still holds, with one entry's offset and length in that."""


@dataclass(frozen=True)
class CacheSettings:
    folder: Location
    namespaces: Mapping[str, Mapping[str, str]]
    """For each encoder's kind, the namespace of each precision that the run accepts."""
    writes: frozenset[str]
    """The kinds that this run adds to."""
    max_bytes: int


@dataclass
class _Writer:
    """One that holds unwritten entries."""

    since: float
    """When it got its first, or last began to write."""
    deadline: float
    """If it has not been heard from by then, it has died."""
    entries: dict[Key, int] = field(default_factory=dict)
    """The room that is kept for each."""


class CacheManager:
    """Safe to share between threads. No error of the storage leaves it: each costs one warning, and misses."""

    def __init__(self, settings: CacheSettings) -> None:
        self._settings = settings
        self._kinds = {one: kind for kind, own in settings.namespaces.items() for one in own.values()}
        self._stored: dict[str, dict[bytes, Stored]] = {namespace: {} for namespace in self._kinds}
        self._tables = {kind: [self._stored[one] for one in own.values()] for kind, own in settings.namespaces.items()}
        self._unwritten: dict[Key, Unwritten] = {}
        self._writers: dict[str, _Writer] = {}
        self._known: set[str] = set()
        """The segments whose entries count."""
        self._warned: set[str] = set()
        self._prepared: set[str] = set()
        self._bytes = self._unwritten_bytes = 0
        self._reserve, self._full = DISK_RESERVE, False
        self._away_until = self._commit_at = self._relist_at = self._measure_at = self._sweep_at = 0.0
        self._free = 0
        self._lock, self._listing = threading.RLock(), threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._threads = ThreadPoolExecutor(32, "cache")
        self._relist()

    # For readers.

    def find(self, wanted: Sequence[Key]) -> list[Stored | Unwritten | None]:
        now = time.monotonic()
        with self._lock:
            self._maintain(now)
            unwritten, known, found = self._unwritten, self._known if now >= self._away_until else (), []
            for key in wanted:
                answer: Stored | Unwritten | None = None
                for table in self._tables[key[0]]:
                    if (stored := table.get(key[1])) and stored[0] in known:
                        answer = stored
                        break
                found.append(answer or unwritten.get(key))
            return found

    def has(self, wanted: Sequence[Key]) -> list[bool]:
        return [one is not None for one in self.find(wanted)]

    def lost(self, failed: Sequence[tuple[Key, Stored, Exception]]) -> None:
        """Reading these entries failed."""
        for (_, key), location, error in failed:
            if isinstance(error, Outage):
                self._back_off(error)
                continue
            path, gone = location[0], isinstance(error, FileNotFoundError)
            with self._lock:
                table = self._stored[path.rpartition("/")[0]]
                if gone and path in self._known:
                    self._known.remove(path)
                    self._relist_at = 0  # a pruning takes many segments, and each would cost some rank a decoding
                elif table.get(key) == location:
                    del table[key]
            self._warn_damaged(path, "it is gone" if gone else error)

    def forget(self, keys: Sequence[Key]) -> None:
        """The writer that held these entries does not answer."""
        with self._lock:
            for key in keys:
                self._unwritten.pop(key, None)

    # For writers.

    def offer(
        self, writer: str, namespace: str, lengths: Mapping[bytes, int], shared: Sequence[object]
    ) -> list[bytes] | None:
        """The keys for the writer to write, or None if the cache takes no more. They can be found at once.

        `shared` lets other processes fetch the entries, joined in this order, from the writer.
        """
        kind, taken, offset, now = self._kinds[namespace], [], 0, time.monotonic()
        if now < self._away_until:
            return []
        if self._full or not self._prepare(namespace, now):
            return None
        with self._lock:
            disk, allowed = self._free - self._reserve, self._settings.max_bytes - self._bytes
            for (key, length), there in zip(lengths.items(), self.has([(kind, key) for key in lengths]), strict=True):
                room = length + segments.ROW_BYTES + segments.FOOTER_BYTES
                if not there:
                    if self._unwritten_bytes + room > min(disk, allowed):
                        cause = "its disk is nearly full" if disk < allowed else "it has reached cache.max_gb"
                        self._stop_writing(
                            f"The cache in {self._settings.folder} takes no more, because {cause}.",
                            "Raise cache.max_gb, move cache.path, or make room with 'orchestrator cache JOB --prune'.",
                        )
                        break
                    own = self._writers.setdefault(writer, _Writer(now, now + _SILENT_SECONDS))
                    self._unwritten_bytes += room - own.entries.get((kind, key), 0)
                    own.entries[kind, key], self._unwritten[kind, key] = room, (shared, offset, length)
                    taken.append(key)
                offset += length
        return taken

    def is_due(self, writer: str, ready: bool) -> bool:
        """Whether it should write what it holds now. Asking also shows that it is alive."""
        now = time.monotonic()
        with self._lock:
            if (own := self._writers.get(writer)) is None:
                return True
            hold = COMMIT_SECONDS * max(1, min(len(self._writers), _MOST_WRITERS) / _PROMPT_WRITERS)
            due = ready or self._full or own.since <= max(self._commit_at, now - hold)
            own.since, own.deadline = (now, now + _WRITING_SECONDS) if due else (own.since, now + _SILENT_SECONDS)
            return due

    def written(self, writer: str, segment: Segment, locations: Mapping[bytes, Stored]) -> bool:
        """False if the segment cannot be seen from here, and so went to a disk of the writer's own node."""
        if self._settings.folder.is_local and not Path((self._settings.folder / segment.path).path).exists():
            return False
        with self._lock:
            if segment.path not in self._known:  # or a listing has counted it
                self._known.add(segment.path)
                self._bytes, self._free = self._bytes + segment.size, self._free - segment.size
            self._stored[segment.namespace] |= locations
            self._release(writer, [(self._kinds[segment.namespace], key) for key in locations])
        return True

    def unwritable(self, writer: str, namespace: str, keys: Sequence[bytes], error: Exception) -> None:
        if isinstance(error, OSError):
            self._cannot_write(error)
        else:
            self._back_off(error)
        self._release(writer, [(self._kinds[namespace], key) for key in keys])

    # For processes that cannot see the folder.

    def read(self, wanted: Sequence[tuple[Key, Stored]], unseen: bool) -> list[bytes | None]:
        """`unseen` says that the caller could not open the files."""

        def attempt(key: Key, location: Stored) -> bytes | None:
            try:
                return EntryLocation(*location).read(self._settings.folder)
            except (OSError, Outage, ValueError) as error:
                self.lost([(key, location, error)])
                return None

        found = list(self._threads.map(attempt, *zip(*wanted, strict=True)))
        if unseen and any(found):
            self._warn_unshared()
        return found

    def write(self, writer: str, namespace: str, entries: Mapping[bytes, bytes]) -> bool:
        """Returns whether it could."""
        try:
            segment, locations = segments.write(self._settings.folder, namespace, entries)
        except (OSError, Outage) as error:
            self.unwritable(writer, namespace, list(entries), error)
            return False
        self._warn_unshared()
        return self.written(writer, segment, segments.plain(locations))

    # For the run.

    def leave_room(self, size: int) -> None:
        """Keep this many more bytes of the disk free, for the run's checkpoints."""
        self._reserve = DISK_RESERVE + size

    def is_full(self) -> bool:
        return self._full

    def commit(self) -> None:
        """Have every writer write what it holds now, and wait for those that are alive."""
        with self._changed:
            asked = self._commit_at = time.monotonic()
            waiting = {name: set(own.entries) for name, own in self._writers.items()}
            while time.monotonic() < asked + _WRITING_SECONDS and any(
                not keys.isdisjoint(own.entries) for name, keys in waiting.items() if (own := self._writers.get(name))
            ):
                self._changed.wait(1)
                self._maintain(time.monotonic())

    close = commit
    """For the end of a run. The cache manager has nothing of its own to stop, and goes on serving."""

    def _release(self, writer: str, keys: Sequence[Key]) -> None:
        with self._changed:
            if (own := self._writers.get(writer)) is None:
                return
            for key in keys:
                self._unwritten_bytes -= own.entries.pop(key, 0)
                self._unwritten.pop(key, None)
            if not own.entries:
                del self._writers[writer]
            own.deadline = time.monotonic() + _WRITING_SECONDS  # it may have more to write
            self._changed.notify_all()

    def _maintain(self, now: float) -> None:
        if now >= self._sweep_at:
            self._sweep_at = now + 1
            for name, own in list(self._writers.items()):
                if now > own.deadline:
                    self._release(name, list(own.entries))
        if now >= self._relist_at and not self._listing.locked():
            self._relist_at = now + RELIST_SECONDS
            threading.Thread(target=self._relist, daemon=True, name="cache-listing").start()

    def _prepare(self, namespace: str, now: float) -> bool:
        """Measure the disk. The folder is made here, or a network mount would remember for a while that it has none."""
        folder = self._settings.folder
        try:
            if namespace not in self._prepared and folder.is_local:
                Path((folder / namespace).path).mkdir(parents=True, exist_ok=True)
            self._prepared.add(namespace)
            if now >= self._measure_at:
                self._free, self._measure_at = free_bytes(folder), now + 1
        except OSError as error:
            self._cannot_write(error)
        return not self._full

    def _relist(self) -> None:
        """Learn of the segments that other runs have written or pruned."""
        with self._listing:
            with self._lock:
                self._relist_at, before, counted = time.monotonic() + RELIST_SECONDS, set(self._known), self._bytes
            try:
                found = segments.listed(self._settings.folder)
            except (OSError, Outage) as error:
                self._back_off(error)
                return
            with self._lock:
                recent = self._known - before  # the listing may or may not have them
                self._known -= before - {segment.path for segment in found}
                self._bytes += sum(segment.size for segment in found if segment.path not in recent) - counted
                new = [one for one in found if one.namespace in self._stored and one.path not in self._known]
            # Oldest first, so that an entry which was encoded again wins over its damaged copy.
            for segment, locations in zip(new, self._threads.map(self._table, new), strict=True):
                with self._lock:
                    if locations:
                        self._stored[segment.namespace] |= locations
                        self._known.add(segment.path)

    def _table(self, segment: Segment) -> dict[bytes, Stored]:
        try:
            return segments.plain(segments.locations(self._settings.folder, segment))
        except ValueError as error:
            self._warn_damaged(segment.path, error)
            with suppress(OSError, Outage):
                (self._settings.folder / segment.path).remove()
        except FileNotFoundError:  # pruned since the listing
            pass
        except (OSError, Outage) as error:
            self._back_off(error)
        return {}

    def _cannot_write(self, error: OSError) -> None:
        self._stop_writing(f"Cannot write to the cache in {self._settings.folder} ({error.strerror or error}).")

    def _stop_writing(self, cause: str, *remedy: str) -> None:
        self._full = True
        self._say("full", " ".join([cause, "The rest is encoded at every draw.", *remedy]))

    def _warn_damaged(self, path: str, reason: object) -> None:
        self._say("damage", f"The cache segment {path} is damaged ({reason}). What it lost is encoded again.")

    def _warn_unshared(self) -> None:
        self._say(
            "unshared",
            f"Not every node can use the cache in {self._settings.folder}, so its entries pass through the node that "
            "started the run, which limits the speed. Set cache.path to object storage, or to a folder that all share.",
            logging.WARNING,
        )

    def _back_off(self, error: Exception) -> None:
        self._away_until = time.monotonic() + RELIST_SECONDS
        reason = (error.reason if isinstance(error, Outage) else str(error)).rstrip(".")
        self._say("away", f"The cache cannot be read ({reason}). Until it can, samples are encoded again.")

    def _say(self, topic: str, message: str, level: int = logging.INFO) -> None:
        with self._lock:
            new = topic not in self._warned
            self._warned.add(topic)
        if new:
            log.log(level, message)
