"""The Ray Data graph: a task walks the schedule, actor pools decode and encode, and a split deals to the ranks."""

import asyncio
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
from ray.data.block import BlockMetadata

from orchestrator.cluster.sizing import Shape
from orchestrator.errors import JobError
from orchestrator.schedule import Cursor
from orchestrator.stream.ahead import Ahead
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.cache.keeper import CacheSettings, Keeper
from orchestrator.stream.decode import Decoder
from orchestrator.stream.holders import ClusterReader, start_holders
from orchestrator.stream.orders import orders
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Turn

_PARCELS_PER_ACTOR = 3  # one is decoded while the others are fetched
_PARCELS_PER_ENCODER = 2


@dataclass(frozen=True)
class Helpers:
    """The actors beside the graph. They live on the node that opened it, so the loss of another cannot take them."""

    gate: Any
    holders: Sequence[Any]
    keeper: Any
    cache_settings: CacheSettings | None

    def cache(self) -> Cache | None:
        return Cache(self.cache_settings, self.keeper) if self.cache_settings else None


@dataclass(frozen=True)
class Outlet:
    """One rank's end of a stream. It can be sent to that rank."""

    rank: int
    iterator: Any
    helpers: Helpers

    def turns(self) -> Iterator[Turn]:
        """The stream starts as soon as every rank has called this."""
        tables = self.iterator.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        return self._unpacked(Ahead(tables, 1))

    def close(self) -> None:
        """End the schedule, so that the pools' resources come free without this process ending."""
        self.helpers.gate.close.remote()

    def _unpacked(self, tables: Iterator[pa.Table]) -> Iterator[Turn]:
        for number, table in enumerate(tables):
            address, parcel = unpack(table)
            # Ray gives one-row blocks to the ranks in rotation, but does not promise to.
            if address != (number, self.rank):
                raise RuntimeError(f"Rank {self.rank} expected round {number} and got (round, rank) {address}.")
            if self.rank == 0:
                self.helpers.gate.reached.remote(number)
            yield from parcel


def open_stream(plan: Plan, cursor: Cursor, shape: Shape, say: Callable[[str], None] = print) -> list[Outlet]:
    """Every rank's end of the stream that follows `cursor`. It lives as long as the calling process keeps them."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    workers, pool = max(1, shape.workers), shape.encoders
    in_work = _PARCELS_PER_ACTOR * shape.actors + (_PARCELS_PER_ENCODER * pool.actors if pool else 0)
    rounds_ahead = 2 + -(-in_work // workers)
    keeper = ray.remote(num_cpus=0, max_concurrency=64, max_restarts=-1, max_task_retries=-1, label_selector=here)
    helpers = Helpers(
        ray.remote(num_cpus=0, label_selector=here)(_Gate).remote(rounds_ahead),
        start_holders(plan, shape.actors, rounds_ahead * workers, here),
        keeper(Keeper).remote(plan.cache, say) if plan.cache else None,
        plan.cache,
    )

    source = _Orders(ray.put(plan), cursor, workers, helpers, min(16, max(2, shape.actors)))
    dataset = ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0, label_selector=here)
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    stage = {"batch_size": 1, "batch_format": "pyarrow", "zero_copy_batch": True, "num_cpus": shape.cpus_each}
    threaded = ray.data.ActorPoolStrategy(
        size=shape.actors,
        max_tasks_in_flight_per_actor=_PARCELS_PER_ACTOR,
        max_concurrent_calls_per_actor=_PARCELS_PER_ACTOR,
        enable_true_multi_threading=True,
    )
    dataset = dataset.map_batches(
        Decode, fn_constructor_args=(plan.without_shards(), helpers), compute=threaded, **stage
    )
    if pool:
        stage |= {"num_gpus": pool.gpus, "num_cpus": 0} if pool.gpus else {}  # decoders may hold that node's CPUs
        stage |= {"accelerator_type": pool.accelerator_type} if pool.gpus and pool.accelerator_type else {}
        plain = ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=_PARCELS_PER_ENCODER)
        arguments = (plan.without_shards(), helpers, bool(pool.gpus))
        dataset = dataset.map_batches(Encode, fn_constructor_args=arguments, compute=plain, **stage)
    return [Outlet(rank, one, helpers) for rank, one in enumerate(dataset.streaming_split(workers, equal=True))]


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
    def __init__(self, plan: Any, cursor: Cursor, workers: int, helpers: Helpers, index_tasks: int) -> None:
        super().__init__()
        self._arguments = (plan, cursor, workers, helpers, index_tasks)

    def get_name(self) -> str:
        return "Schedule"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
        plan_reference, cursor, workers, helpers, index_tasks = self._arguments

        def tables() -> Iterator[pa.Table]:
            plan, limit = ray.get(plan_reference), 0
            reader = ClusterReader(plan, helpers.holders, index_tasks)
            for number, parcels in enumerate(orders(plan, reader, helpers.cache(), cursor, workers)):
                if number >= limit and not (limit := ray.get(helpers.gate.admit.remote(number))):
                    return
                for rank, parcel in enumerate(parcels):
                    yield pack((number, rank), parcel)

        return [ray.data.ReadTask(tables, BlockMetadata(None, None, None, None))]


class Decode:
    def __init__(self, plan: Plan, helpers: Helpers) -> None:
        self._decode = Decoder(plan, ClusterReader(plan, helpers.holders), helpers.cache())

    def __call__(self, table: pa.Table) -> pa.Table:
        if sys.platform == "linux":  # decoding runs ahead, so where cores are shared it gives way to a trainer
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        address, parcel = unpack(table)
        return pack(address, self._decode(parcel))


class Encode:
    def __init__(self, plan: Plan, helpers: Helpers, on_gpu: bool) -> None:
        import torch

        from orchestrator.models.catalog import quiet_libraries
        from orchestrator.stream.encode import Encoder

        assert plan.family is not None
        quiet_libraries()
        self._unusable_gpu = on_gpu and not torch.cuda.is_available()
        device = torch.device("cuda", 0) if on_gpu and not self._unusable_gpu else torch.device("cpu")
        self._encoder = Encoder(plan.family, plan.precisions, device, helpers.cache())

    def __call__(self, table: pa.Table) -> pa.Table:
        address, parcel = unpack(table)
        if self._unusable_gpu:
            fault = JobError(
                "An encoder actor has a GPU that its torch cannot use. Install a CUDA build, or set its gpus to 0."
            )
            return pack(address, [replace(turn, batch=None, fault=fault) for turn in parcel])
        return pack(address, [self._encoder.completed(turn) for turn in parcel])
