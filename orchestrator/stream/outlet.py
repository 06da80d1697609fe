"""A rank's end of the stream: every turn once and in order, across the stream's editions."""

import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.cluster.mailbox import Post
from orchestrator.errors import Stopped
from orchestrator.stream.ahead import Ahead
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.cache.keeper import CacheSettings
from orchestrator.stream.desk import Receipt
from orchestrator.stream.parcels import unpack
from orchestrator.stream.turns import Turn, cursor_after

_POLL_SECONDS = 0.5
_HUNGRY_SECONDS = 3
_CLOSING_SECONDS = 5


@dataclass(frozen=True)
class Helpers:
    """The actors beside the graph. They live on the node that opened it, so the loss of another cannot take them."""

    desk: Any
    holders: Sequence[Any]
    keeper: Any
    cache_settings: CacheSettings | None
    post: Post

    def cache(self) -> Cache | None:
        return Cache(self.cache_settings, self.keeper) if self.cache_settings else None


@dataclass(frozen=True)
class Outlet:
    """It can be sent to its rank."""

    rank: int
    helpers: Helpers

    def receiver(self, stopping: Callable[[], bool] = lambda: False) -> "Receiver":
        """The stream starts as soon as every rank has called this.

        If no data comes while `stopping` holds, a turn with the fault `Stopped` ends the wait.
        """
        return Receiver(self.rank, self.helpers, stopping)

    def turns(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[Turn]:
        """For a process that does not shut Ray down."""
        return iter(self.receiver(stopping))

    def close(self) -> None:
        """End the stream for all ranks, so that the pools' resources come free without this process ending."""
        self.helpers.desk.close.remote()


class Receiver:
    """Before Ray shuts down: `close` this, then close the stream, then `join`.

    Ray Data's iterator calls Ray from our threads as it ends. After a shutdown, that call would start a new Ray.
    """

    def __init__(self, rank: int, helpers: Helpers, stopping: Callable[[], bool]) -> None:
        self._rank, self._desk, self._post, self._stopping = rank, helpers.desk, helpers.post, stopping
        self._edition = self._floor = 0
        self._lock, self._closed = threading.RLock(), False  # garbage collection may call `close` in any thread
        self._readers: weakref.WeakSet[Ahead[Any]] = weakref.WeakSet()
        self._editions: Ahead[tuple[int, Ahead[Any]]] = Ahead(self._published(), 0)  # last, since its thread uses these

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for reader in self._readers:
                reader.close()

    def join(self) -> None:
        """A thread that waits for data ends only once the stream is closed."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for reader in list(self._readers):
            reader.join(max(0, deadline - time.monotonic()))

    def __iter__(self) -> Iterator[Turn]:
        newest, pools = (-1, 0), None
        try:
            for parcel in self._parcels():
                for turn in parcel:
                    if turn.fault or turn.place > newest:
                        if pools not in (None, turn.pools):
                            turn.spent.add(resized=1)
                        newest, pools = turn.place, turn.pools
                        yield turn
        except Stopped as stop:
            yield Turn(closes=True, fault=stop)

    def _published(self) -> Iterator[tuple[int, Ahead[Any]]]:
        """Each edition starts as soon as it exists, while the one before is still being read."""
        number = -1
        while edition := ray.get(self._desk.edition.remote(number, self._rank)):
            number, floor, iterator = edition
            self._raise_floor(floor)
            tables = pickle.loads(iterator).iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            with self._lock:
                if self._closed:
                    return
                self._readers.add(reader := Ahead(tables, 1))
            yield number, reader

    def _raise_floor(self, floor: int) -> None:
        with self._lock:
            self._floor = max(self._floor, floor)

    def _parcels(self) -> Iterator[list[Turn]]:
        while edition := self._awaited(self._editions, lambda: False):
            self._edition, tables = edition
            try:
                yield from self._parcels_of(tables)
            except Stopped:
                raise
            except Exception as error:
                self._check_open()
                if (floor := ray.get(self._desk.broke.remote(self._edition))) is None:
                    raise
                print(f"Edition {self._edition} of the stream ended with {error!r}")
                self._raise_floor(floor)
            finally:
                tables.close()
            if self._edition >= self._floor and ray.get(self._desk.is_last.remote(self._edition)):
                return

    def _parcels_of(self, tables: Ahead[Any]) -> Iterator[list[Turn]]:
        number = 0
        while (table := self._awaited(tables, lambda: self._edition < self._floor)) is not None:
            address, parcel = unpack(table)
            # Ray gives one-row blocks to the ranks in rotation, but does not promise to.
            if address != (number, self._rank):
                raise RuntimeError(f"Rank {self._rank} expected round {number} and got (round, rank) {address}.")
            warm = not any(turn.spent.get("opened") for turn in parcel)
            receipt = Receipt(number, cursor_after(parcel), len(parcel), table.nbytes, warm)
            self._desk.reached.remote(self._edition, self._rank, receipt)
            number += 1
            yield parcel

    def _awaited(self, items: Ahead[Any], superseded: Callable[[], bool]) -> Any:
        """The next item, or None when there is none to wait for."""
        began = time.monotonic()
        while not superseded():
            with suppress(queue.Empty):
                try:
                    return items.take(_POLL_SECONDS)
                except StopIteration:
                    return None
                finally:
                    self._check_open()
            if (waited := time.monotonic() - began) > _HUNGRY_SECONDS:
                if self._stopping():
                    raise Stopped("The run was asked to stop while it waited for data.")
                self._post("hungry", waited)
        return None

    def _check_open(self) -> None:
        """Another thread or a signal handler may close this during a wait, which is not the schedule's end."""
        if self._closed:
            raise Stopped("The stream was closed while it waited for data.")
