"""A rank's end of the stream: every micro-step once and in order, across the stream's executions."""

import pickle
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa
import ray

from orchestrator.errors import Stopped
from orchestrator.events import Starved
from orchestrator.loading.micro_steps import Block, MicroStep, cursor_after
from orchestrator.loading.prefetcher import Prefetcher
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.blocks import unpack
from orchestrator.stream.coordinator import BlockAck

T = TypeVar("T")

_POLL_SECONDS = 0.5
_STARVED_SECONDS = 3
_CLOSING_SECONDS = 5


@dataclass(frozen=True)
class StreamIterator:
    """It can be sent to its rank."""

    rank: int
    actors: StreamActors

    def reader(self, stopping: Callable[[], bool] = lambda: False) -> "BlockReader":
        """The stream starts as soon as every rank has called this.

        If no data comes while `stopping` holds, a micro-step with the error `Stopped` ends the wait.
        """
        return BlockReader(self.rank, self.actors, stopping)

    def close(self) -> None:
        """End the stream for all ranks, so that the pools' resources come free without this process ending."""
        self.actors.coordinator.close.remote()


class BlockReader:
    """Before Ray shuts down: `close` this, then close the stream, then `join`.

    Ray Data's iterator calls Ray from our threads as it ends. After a shutdown, that call would start a new Ray.
    """

    def __init__(self, rank: int, actors: StreamActors, stopping: Callable[[], bool]) -> None:
        self._rank, self._coordinator, self._emit, self._stopping = rank, actors.coordinator, actors.emit, stopping
        self._execution = self._floor = 0
        self._lock, self._closed = threading.RLock(), False  # garbage collection may call `close` in any thread
        self._readers: weakref.WeakSet[Prefetcher[pa.Table]] = weakref.WeakSet()
        self._executions = Prefetcher(self._follow_executions(), 0)  # last, since its thread uses these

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

    def __iter__(self) -> Iterator[MicroStep]:
        newest, pools = (-1, 0), None
        try:
            for block in self._blocks():
                for micro_step in block:
                    if micro_step.error or micro_step.place > newest:
                        if pools not in (None, micro_step.pools):
                            micro_step.spent.add(resized=1)
                        newest, pools = micro_step.place, micro_step.pools
                        yield micro_step
        except Stopped as stop:
            yield MicroStep(closes=True, error=stop)

    def _follow_executions(self) -> Iterator[tuple[int, Prefetcher[pa.Table]]]:
        """Each execution starts as soon as it exists, while the one before is still being read."""
        number = -1
        while execution := ray.get(self._coordinator.execution.remote(number, self._rank)):
            number, floor, iterator = execution
            self._raise_floor(floor)
            tables = pickle.loads(iterator).iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
            with self._lock:
                if self._closed:
                    return
                self._readers.add(reader := Prefetcher(tables, 1))
            yield number, reader

    def _raise_floor(self, floor: int) -> None:
        with self._lock:
            self._floor = max(self._floor, floor)

    def _blocks(self) -> Iterator[Block]:
        while execution := self._wait_for(self._executions, lambda: False):
            self._execution, tables = execution
            try:
                yield from self._blocks_of(tables)
            except Stopped:
                raise
            except Exception as error:
                self._check_open()
                if (floor := ray.get(self._coordinator.broke.remote(self._execution))) is None:
                    raise
                print(f"Execution {self._execution} of the stream ended with {error!r}")
                self._raise_floor(floor)
            finally:
                tables.close()
            if self._execution >= self._floor and ray.get(self._coordinator.is_last.remote(self._execution)):
                return

    def _blocks_of(self, tables: Prefetcher[pa.Table]) -> Iterator[Block]:
        number = 0
        while (table := self._wait_for(tables, lambda: self._execution < self._floor)) is not None:
            address, block = unpack(table)
            # Ray gives one-row blocks to the ranks in rotation, but does not promise to.
            if address != (number, self._rank):
                raise RuntimeError(f"Rank {self._rank} expected block group {number} and got (group, rank) {address}.")
            warm = not any(micro_step.spent.get("opened") for micro_step in block)
            ack = BlockAck(number, cursor_after(block), len(block), table.nbytes, warm)
            self._coordinator.reached.remote(self._execution, self._rank, ack)
            number += 1
            yield block

    def _wait_for(self, items: Prefetcher[T], superseded: Callable[[], bool]) -> T | None:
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
            if (waited := time.monotonic() - began) > _STARVED_SECONDS:
                if self._stopping():
                    raise Stopped("The run was asked to stop while it waited for data.")
                self._emit(Starved(waited))
        return None

    def _check_open(self) -> None:
        """Another thread or a signal handler may close this during a wait, which is not the schedule's end."""
        if self._closed:
            raise Stopped("The stream was closed while it waited for data.")
