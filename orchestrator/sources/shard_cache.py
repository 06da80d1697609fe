"""Sequential shards: read once from end to end, then served image by image from a temporary file."""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import IO

from orchestrator.errors import RunError, Unusable
from orchestrator.sources.base import Record, Shard, Source

Key = tuple[int, str]


def key_of(shard: Shard) -> Key:
    return shard.dataset, shard.name


class CachedShard:
    """One shard's records and images. The file has no name, so it goes with its process, however that ends."""

    _file: IO[bytes] | None = None

    def __init__(self, source: Source, shard: Shard) -> None:
        self._file = tempfile.TemporaryFile(buffering=0) if shard.sequential else None  # noqa: SIM115
        self._ranges: dict[str, tuple[int, int]] = {}
        self.bytes = 0
        self.records: list[Record] = []
        self.damage: str | None = None
        try:
            self.records.extend(source.records(shard, self._keep))
        except Unusable as error:
            self.damage = str(error)

    def _keep(self, part: str, data: bytes | Iterable[bytes]) -> None:
        start = self.bytes
        for piece in [data] if isinstance(data, bytes) else data:
            self._write(piece)
        self._ranges[part] = (start, self.bytes - start)

    def _write(self, data: bytes) -> None:
        assert self._file is not None, "only a sequential shard gives up its images"
        try:
            if self._file.write(data) < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            raise RunError(
                f"Cannot store a shard in {tempfile.gettempdir()} ({error}). "
                "Point TMPDIR at a larger disk and run the same command. A new run can also lower data.window_mb."
            ) from None
        self.bytes += len(data)

    def read(self, part: str, length: int, offset: int = 0) -> bytes:
        if self._file is None or part not in self._ranges:
            raise Unusable(self.damage or "it is gone from its shard")
        start, size = self._ranges[part]
        return os.pread(self._file.fileno(), max(0, min(length, size - offset)), start + offset)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()


class ShardCache:
    """The shards used last, up to a number of bytes and of samples. Threads that want one shard share one read."""

    def __init__(self, sources: Sequence[Source], max_bytes: int, max_samples: int) -> None:
        self._sources, self._max_bytes, self._max_samples = sources, max_bytes, max_samples
        self._cached: OrderedDict[Key, Future[CachedShard]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, shard: Shard) -> CachedShard:
        key = key_of(shard)
        with self._lock:
            missing = key not in self._cached
            future = self._cached.setdefault(key, Future())
            self._cached.move_to_end(key)
        if missing:
            try:
                future.set_result(CachedShard(self._sources[shard.dataset], shard))
            except BaseException as error:
                with self._lock:
                    del self._cached[key]
                future.set_exception(error)
            self._evict()
        return future.result()

    def keys(self) -> set[Key]:
        with self._lock:
            return set(self._cached)

    def discard(self, keys: Iterable[Key]) -> None:
        """One that is still being read stays."""
        with self._lock:
            for key in keys:
                if key in self._cached and self._cached[key].done():
                    del self._cached[key]

    def _evict(self) -> None:
        with self._lock:
            ready = [(key, future.result()) for key, future in self._cached.items() if future.done()]
            size = sum(cached.bytes for _, cached in ready)
            samples = sum(len(cached.records) for _, cached in ready)
            for key, cached in ready[:-1]:
                if size <= self._max_bytes and samples <= self._max_samples and len(self._cached) <= 768:  # open files
                    break
                del self._cached[key]
                size, samples = size - cached.bytes, samples - len(cached.records)
