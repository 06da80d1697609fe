"""Each process that encodes packs its own entries into segments, and shares them until they are written."""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from orchestrator.cache import segments
from orchestrator.cache.manager import CacheManager, CacheSettings
from orchestrator.errors import Outage

SEGMENT_BYTES = 32 << 20
_MAX_HELD_BYTES = 256 << 20  # beyond this, storage is too slow, and new entries are let go
_ASKING_SECONDS = 0.5


class SegmentWriter:
    """Safe to share between threads. It has a thread of its own only while it holds entries."""

    def __init__(self, settings: CacheSettings, manager: CacheManager, share: Callable[[np.ndarray], object]) -> None:
        self._settings, self._manager, self._share, self._name = settings, manager, share, uuid.uuid4().hex
        self._held: dict[str, dict[bytes, bytes]] = {}
        self._bytes = 0
        self._full = self._unshared = self._running = False
        self._lock, self._writing, self._wake = threading.Lock(), threading.Lock(), threading.Event()

    def put(self, kind: str, precision: str, entries: Mapping[bytes, bytes]) -> None:
        """Every process of the run can find them at once."""
        if self._full or self._bytes >= _MAX_HELD_BYTES or kind not in self._settings.writes:
            return
        namespace, lengths = self._settings.namespaces[kind][precision], {key: len(entries[key]) for key in entries}
        shared = self._share(np.frombuffer(b"".join(entries.values()), np.uint8))
        with self._lock:
            # In a list, or Ray would bring the bytes to the cache manager.
            taken = self._manager.offer(self._name, namespace, lengths, [shared])
            self._full = taken is None
            for key in taken or ():
                held = self._held.setdefault(namespace, {})
                self._bytes += 0 if key in held else lengths[key]
                held[key] = entries[key]
            if self._held and not self._running:
                self._running = True
                threading.Thread(target=self._write_when_due, daemon=True, name="segments").start()
            if self._bytes >= SEGMENT_BYTES:
                self._wake.set()

    def flush(self) -> None:
        self._write_if_due(ready=True)

    def _write_when_due(self) -> None:
        while True:
            self._wake.wait(_ASKING_SECONDS)
            self._wake.clear()
            self._write_if_due(ready=False)
            with self._lock:
                if not self._held:
                    self._running = False
                    return

    def _write_if_due(self, ready: bool) -> None:
        with self._writing:
            taken: dict[str, dict[bytes, bytes]] = {}
            try:
                if self._held and self._manager.is_due(self._name, ready or self._bytes >= SEGMENT_BYTES):
                    taken = self._take()
                    self._write_all(taken)
            except Exception as error:  # the cache manager has ended, and lost entries cost only time
                print(f"Entries did not reach the cache: {error!r}")
                taken = taken or self._take()
            with self._lock:
                self._bytes -= sum(len(data) for entries in taken.values() for data in entries.values())

    def _take(self) -> dict[str, dict[bytes, bytes]]:
        with self._lock:
            taken, self._held = self._held, {}
        return taken

    def _write_all(self, held: Mapping[str, Mapping[bytes, bytes]]) -> None:
        failure: Exception | None = None
        for namespace, all_entries in held.items():
            for entries in _cut(all_entries):
                try:
                    if failure is None:  # or each would wait out the same outage
                        self._write(namespace, entries)
                        continue
                except (OSError, Outage) as error:
                    failure = error
                self._manager.unwritable(self._name, namespace, list(entries), failure)

    def _write(self, namespace: str, entries: Mapping[bytes, bytes]) -> None:
        folder = self._settings.folder
        if not self._unshared:
            try:
                segment, locations = segments.write(folder, namespace, entries)
            except (OSError, Outage):
                if not folder.is_local:
                    raise
            else:
                if self._manager.written(self._name, segment, segments.plain(locations)):
                    return
                with suppress(OSError):
                    (folder / segment.path).remove()
        self._unshared = self._manager.write(self._name, namespace, entries)


def _cut(entries: Mapping[bytes, bytes]) -> Iterator[dict[bytes, bytes]]:
    """Into segments of about equal size, since a remainder would make a tiny one."""
    total = sum(map(len, entries.values()))
    most, part, size = total / max(1, total // SEGMENT_BYTES), {}, 0
    for key, data in entries.items():
        part[key], size = data, size + len(data)
        if size >= most:
            yield part
            part, size = {}, 0
    if part:
        yield part
