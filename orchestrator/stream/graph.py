"""The Ray Data graph: one task walks the schedule, an actor pool decodes, and a split deals parcels to the ranks."""

import asyncio
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
from ray.data.block import BlockMetadata

from orchestrator.schedule import Cursor
from orchestrator.stream.ahead import Ahead
from orchestrator.stream.decode import Decoder
from orchestrator.stream.holders import ClusterReader, start_holders
from orchestrator.stream.index import schedule_of
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Turn, dealt, rounds

_PARCELS_PER_ACTOR = 3  # one is decoded while the others are fetched


@dataclass(frozen=True)
class Pool:
    actors: int
    cpus_each: float = 1


@dataclass(frozen=True)
class Outlet:
    """One rank's end of a stream. It can be sent to that rank."""

    rank: int
    iterator: Any
    gate: Any
    holders: Sequence[Any]

    def turns(self) -> Iterator[Turn]:
        """The stream starts as soon as every rank has called this."""
        return self._unpacked(
            Ahead(self.iterator.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0), 1)
        )

    def close(self) -> None:
        """End the schedule, so that the pool's CPUs come free without this process ending."""
        self.gate.close.remote()

    def _unpacked(self, tables: Iterator[pa.Table]) -> Iterator[Turn]:
        for number, table in enumerate(tables):
            address, parcel = unpack(table)
            # Ray gives one-row blocks to the ranks in rotation, but does not promise to.
            if address != (number, self.rank):
                raise RuntimeError(f"Rank {self.rank} expected round {number} and got (round, rank) {address}.")
            if self.rank == 0:
                self.gate.reached.remote(number)
            yield from parcel


def open_stream(plan: Plan, cursor: Cursor, workers: int, pool: Pool) -> list[Outlet]:
    """Every rank's end of the stream that follows `cursor`. It lives as long as the calling process keeps them."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}  # helpers must not die with some other node
    rounds_ahead = 2 + -(-_PARCELS_PER_ACTOR * pool.actors // workers)
    gate = ray.remote(num_cpus=0, label_selector=here)(_Gate).remote(rounds_ahead)
    holders = start_holders(plan, pool.actors, here)

    source = _Orders(ray.put(plan), cursor, workers, gate, holders, min(16, max(4, pool.actors)))
    dataset = ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0, label_selector=here)
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    dataset = dataset.map_batches(
        Decode,
        fn_constructor_args=(plan.without_shards(), holders),
        batch_size=None,
        batch_format="pyarrow",
        zero_copy_batch=True,
        num_cpus=pool.cpus_each,
        compute=ray.data.ActorPoolStrategy(
            size=pool.actors,
            max_tasks_in_flight_per_actor=_PARCELS_PER_ACTOR,
            max_concurrent_calls_per_actor=_PARCELS_PER_ACTOR,
            enable_true_multi_threading=True,
        ),
    )
    return [Outlet(rank, one, gate, holders) for rank, one in enumerate(dataset.streaming_split(workers, equal=True))]


def pack(address: tuple[int, int], parcel: Sequence[Turn]) -> pa.Table:
    """A parcel as one row. Arrays lie beside the pickle, so a rank reads them in place from shared memory."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps((address, parcel), protocol=5, buffer_callback=buffers.append)
    return pa.table({"parcel": pa.array([[head, *(one.raw() for one in buffers)]], pa.list_(pa.large_binary()))})


def unpack(table: pa.Table) -> tuple[tuple[int, int], list[Turn]]:
    (row,) = table["parcel"]
    head, *buffers = (cell.as_buffer() for cell in row.values)
    address, parcel = pickle.loads(head, buffers=buffers)
    return address, parcel


class _Gate:
    """Holds the schedule to a few rounds ahead of the trainers. Orders are too small for Ray's own backpressure."""

    def __init__(self, rounds_ahead: int) -> None:
        self._ahead = self._limit = rounds_ahead
        self._moved = asyncio.Event()
        self._closed = False

    async def reached(self, number: int) -> None:
        self._limit = max(self._limit, number + 1 + self._ahead)
        self._moved.set()

    async def close(self) -> None:
        self._closed = True
        self._moved.set()

    async def admit(self, number: int) -> int:
        """Wait until round `number` may start, and return the first that may not. 0 means that the stream is over."""
        while number >= self._limit and not self._closed:
            self._moved.clear()
            await self._moved.wait()
        return 0 if self._closed else self._limit


class _Orders(ray.data.Datasource):
    def __init__(
        self, plan: Any, cursor: Cursor, workers: int, gate: Any, holders: Sequence[Any], at_once: int
    ) -> None:
        super().__init__()
        self._arguments = (plan, cursor, workers, gate, holders, at_once)

    def get_name(self) -> str:
        return "Schedule"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
        plan_reference, cursor, workers, gate, holders, at_once = self._arguments

        def orders() -> Iterator[pa.Table]:
            plan, limit = ray.get(plan_reference), 0
            schedule = schedule_of(plan, ClusterReader(plan, holders), at_once)
            for number, parcels in enumerate(rounds(dealt(schedule, cursor, workers))):
                if number >= limit and not (limit := ray.get(gate.admit.remote(number))):
                    return
                for rank, parcel in enumerate(parcels):
                    yield pack((number, rank), parcel)

        return [ray.data.ReadTask(orders, BlockMetadata(None, None, None, None))]


class Decode:
    def __init__(self, plan: Plan, holders: Sequence[Any]) -> None:
        self._decode = Decoder(ClusterReader(plan, holders), plan.settings.micro_batch_size)

    def __call__(self, table: pa.Table) -> pa.Table:
        address, parcel = unpack(table)
        return pack(address, self._decode(parcel))
