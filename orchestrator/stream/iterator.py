"""A rank's end of the stream: it reads what the cache has, has the actors make the rest, and yields both in order."""

import itertools
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.errors import Stopped
from orchestrator.events import Starved
from orchestrator.loading.micro_steps import Block, MicroStep
from orchestrator.loading.prefetcher import Prefetcher
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.block_sizes import BlockAck
from orchestrator.stream.blocks import unpack
from orchestrator.stream.parts import PartKey
from orchestrator.stream.source import Pending
from orchestrator.stream.specs import unpack_specs

_POLL_SECONDS = 0.5
_STARVED_SECONDS = 3
_CLOSING_SECONDS = 5
_FETCHED_AHEAD = 4
_FETCH_TRIES = 8
_CLOSED = "The stream was closed while it waited for data."


@dataclass(frozen=True)
class StreamIterator:
    """It can be sent to its rank."""

    rank: int
    actors: StreamActors
    generation: int
    plan: ScalingPlan

    def reader(self, stopping: Callable[[], bool] = lambda: False) -> "BlockReader":
        """It starts to read ahead at once.

        If no data comes while `stopping` holds, a micro-step with the error `Stopped` ends the wait.
        """
        return BlockReader(self, stopping)

    def close(self) -> None:
        """End the stream for all ranks, so that the pools' resources come free without this process ending."""
        self.actors.coordinator.close.remote()


class _Begun(NamedTuple):
    pending: Pending
    parts: Sequence[tuple[PartKey, bytes, str | None]]
    tables: "ray.ObjectRef | None"
    """The coordinator's answer."""
    has_pools: bool


class BlockReader:
    """Before Ray shuts down: `close` this, then close the stream, then `join`.

    Its threads call Ray. After a shutdown, such a call would start a new Ray.
    """

    def __init__(self, iterator: StreamIterator, stopping: Callable[[], bool]) -> None:
        self._rank, self._generation, self._stopping = iterator.rank, iterator.generation, stopping
        self._coordinator, self._emit = iterator.actors.coordinator, iterator.actors.emit
        (source,) = ray.get(self._coordinator.source.remote())
        self._begin = ray.get(source).loader(iterator.actors, iterator.plan)
        self._taken, self._closed = 0, False
        self._sizes: list[int] = []  # of the blocks under way
        self._moved = threading.Condition()  # its lock is re-entrant, as garbage collection may call `close` anywhere
        self._begun = Prefetcher(self._begin_all(), 0)  # last, since their threads use the above
        # A thread for each block, so that one slow entry or node does not leave this rank's link idle.
        self._fetches: list[Prefetcher[Block]] = []
        self._fetching = Prefetcher(map(self._start_fetch, self._begun), _FETCHED_AHEAD - 1)

    def close(self) -> None:
        with self._moved:
            self._closed = True
            self._moved.notify()
        self._fetching.close()

    def join(self) -> None:
        """A thread that waits for data ends only once the stream is closed."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for starter in self._begun, self._fetching:  # first, since they may still start a fetch
            starter.join(max(0, deadline - time.monotonic()))
        for fetch in self._fetches:
            fetch.join(max(0, deadline - time.monotonic()))

    def __iter__(self) -> Iterator[MicroStep]:
        pools = (0, 0)
        try:
            while started := self._wait_for(self._fetching):
                fetch, parts, has_pools = started
                self._note_taken(block := self._wait_for(fetch), parts)
                for micro_step in block:
                    before, pools = pools, micro_step.pools if any(micro_step.pools) or not has_pools else pools
                    if pools != before:
                        micro_step.spent.add(resized=1)
                    yield micro_step if micro_step.pools == pools else replace(micro_step, pools=pools)
        except Stopped as stop:
            yield MicroStep(closes=True, error=stop)
        except ray.exceptions.RayActorError as error:
            if isinstance(error, ray.exceptions.RayTaskError):  # the coordinator lives, and has given up on a process
                raise
            # All ranks meet this, so they stop with a checkpoint, and the supervisor opens a new stream.
            yield MicroStep(closes=True, error=Stopped("The stream's coordinator died."))

    def _begin_all(self) -> Iterator[_Begun]:
        newest = (-1, 0, 0)
        for number in itertools.count():
            served = self._get(self._coordinator.next_block.remote(self._generation, self._rank, number, self._taken))
            if served.specs is None:
                return
            # A scheduler that takes over begins at a whole step.
            block = [one for one in unpack_specs(served.specs) if one.error or one.order > newest]
            newest = max([newest, *(one.order for one in block)])
            pending = self._begin(block)
            keys = (PartKey(self._generation, number, self._rank, at) for at in itertools.count())
            parts = [
                (key, pickle.dumps((key, part), protocol=5), node)
                for (node, part), key in zip(pending.parts.items(), keys, strict=False)
            ]
            self._check_open()
            with self._moved:
                self._sizes.append(pending.size)
            yield _Begun(pending, parts, self._coordinator.decode.remote(parts) if parts else None, served.has_pools)
            del block, pending, parts
            with self._moved:
                while not self._closed and not served.lead.has_room(self._taken, self._sizes):
                    self._moved.wait()
            self._check_open()

    def _start_fetch(self, begun: _Begun) -> tuple[Prefetcher[Block], int, bool]:
        self._check_open()
        fetch = Prefetcher(map(self._fetch, [begun]), 0)
        self._fetches = [*self._fetches[-_FETCHED_AHEAD - 1 :], fetch]
        return fetch, len(begun.parts), begun.has_pools

    def _fetch(self, begun: _Begun) -> Block:
        tables, answer = [], begun.tables
        for tries_left in reversed(range(_FETCH_TRIES if answer else 0)):
            references = self._get(answer)
            try:
                tables = ray.get(references)
                break
            except ray.exceptions.RayError:  # their node or their executor is gone
                if not tries_left:
                    raise
                self._check_open()
                answer = self._coordinator.decode.remote(begun.parts)
        decoded = {}
        for (key, _, node), table in zip(begun.parts, tables, strict=True):
            found, decoded[node] = unpack(table)
            if found != key:  # Ray keeps one-row blocks apart and in order, but does not promise to
                raise RuntimeError(f"Rank {self._rank} expected {key} and got {found}.")
        return begun.pending.finish(decoded)

    def _get(self, call: "ray.ObjectRef | None") -> Any:
        answer = ray.get(call)
        self._check_open()
        if answer is None:
            raise Stopped(_CLOSED)
        return answer

    def _note_taken(self, block: Block, parts: int) -> None:
        with self._moved:
            self._taken += 1
            del self._sizes[0]
            self._moved.notify()
        if self._rank == 0 and block:
            warm = not any(micro_step.spent.get("opened") for micro_step in block)
            self._coordinator.reached.remote(self._generation, BlockAck(len(block), _bytes_of(block), warm, parts))

    def _wait_for(self, items: Prefetcher[Any]) -> Any:
        """The next item, or None after the last."""
        began = time.monotonic()
        while True:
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

    def _check_open(self) -> None:
        """Another thread or a signal handler may close this during a wait, which is not the schedule's end."""
        if self._closed:
            raise Stopped(_CLOSED)


def _bytes_of(block: Block) -> int:
    batches = [one.batch for one in block if one.batch]
    entries = (entry for batch in batches for own in batch.entries.values() for entry in own if entry and entry.data)
    arrays = sum(array.nbytes for batch in batches for array in batch.arrays.values())
    return arrays + sum(len(entry.data or b"") for entry in entries)
