"""The stages of the Ray Data graph: a task that walks the schedule, and the actors that decode and encode."""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
from ray.data.block import BlockMetadata

from orchestrator.cluster.capacity import Seat
from orchestrator.cluster.sizing import Shape
from orchestrator.errors import JobError
from orchestrator.schedule import Cursor
from orchestrator.sources import isolation
from orchestrator.stream import allocator, executor
from orchestrator.stream.outlet import Helpers
from orchestrator.stream.parcels import pack, unpack
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Spent, cursor_after

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at Python's 700, a third of the schedule's time goes to walking its windows


@dataclass(frozen=True)
class Walk:
    """An edition's part of the schedule."""

    work: Any
    """In the object store."""
    edition: int
    cursor: Cursor
    with_holdout: bool
    shape: Shape
    helpers: Helpers

    def tables(self) -> Iterator[pa.Table]:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        desk, cursor = self.helpers.desk, self.cursor
        limit, pace = ray.get(desk.admit.remote(self.edition, 0))
        rounds = ray.get(self.work).rounds(self.helpers, self.shape, cursor, lambda: pace, self.with_holdout)
        for number, parcels in enumerate(rounds):
            if number >= limit:
                limit, pace = ray.get(desk.admit.remote(self.edition, number))
            if not limit:
                ray.get(desk.ended.remote(self.edition, cursor))
                return
            cursor = cursor_after(parcels[0]) or cursor
            for rank, parcel in enumerate(parcels):
                yield pack((number, rank), parcel)
        ray.get(desk.ended.remote(self.edition, None))


class Orders(ray.data.Datasource):
    def __init__(self, walk: Walk) -> None:
        super().__init__()
        self._walk, self._origin = walk, os.getpid()

    def get_name(self) -> str:
        return "Schedule"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
        if os.getpid() != self._origin:  # this is the executor's process, which is about to start
            executor.leave_scaling_to_us()
        walk = self._walk
        return [ray.data.ReadTask(lambda: walk.tables(), BlockMetadata(None, None, None, None))]


def _take_seat(helpers: Helpers, edition: int) -> None:
    context = ray.get_runtime_context()
    reserved = context.get_assigned_resources()
    seat = Seat(context.get_node_id(), reserved.get("CPU", 0), reserved.get("GPU", 0))
    helpers.post("actor", (edition, context.get_actor_id(), seat))


class Decode:
    def __init__(self, work: Sequence[Any], helpers: Helpers, edition: int, shape: Shape) -> None:
        """`work` holds a reference, which Ray would otherwise resolve in the executor."""
        self._edition, self._last, self._pools = edition, shape.encoders is None, shape.sizes
        self._decode, self._desk = ray.get(work[0]).decoder(helpers, shape), helpers.desk
        _take_seat(helpers, edition)
        allocator.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all of the libraries' objects
        self._cpu_seconds = time.process_time()

    def __call__(self, table: pa.Table) -> pa.Table:
        if sys.platform == "linux":  # decoding runs ahead, so where cores are shared it gives way to a trainer
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        address, parcel = unpack(table)
        places = [turn.place for turn in parcel if turn.order]
        suspect, condemned = ray.get(self._desk.begin.remote(places))
        with isolation.Isolated() as isolated:
            turns = self._decode(parcel, isolated if suspect else isolation.directly, condemned)
        skips = [skip for turn in turns if turn.batch for skip in turn.batch.skipped]
        self._desk.finish.remote(
            places, dict(one for one in skips if one.reason in (isolation.CRASHES, isolation.HANGS))
        )
        if self._last:
            self._desk.delivered.remote(self._edition, address)
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        turns = Spent(actor_cpu=self._cpu_seconds - before).shared_among(turns)
        return pack(address, [replace(turn, pools=self._pools) for turn in turns])


class Encode:
    def __init__(self, plan: Plan, helpers: Helpers, edition: int, on_gpu: bool) -> None:
        plan.credentials.adopt()
        self._desk, self._edition = helpers.desk, edition
        import torch

        from orchestrator.models.catalog import quiet_libraries
        from orchestrator.stream.encode import Encoder

        assert plan.family is not None
        quiet_libraries()
        self._unusable_gpu = on_gpu and not torch.cuda.is_available()
        device = torch.device("cuda", 0) if on_gpu and not self._unusable_gpu else torch.device("cpu")
        self._encoder = Encoder(plan.family, plan.precisions, device, helpers.cache())
        _take_seat(helpers, edition)

    def __call__(self, table: pa.Table) -> pa.Table:
        address, parcel = unpack(table)
        if self._unusable_gpu:
            fault = JobError(
                "An encoder actor has a GPU that its torch cannot use. Install a CUDA build, or set its gpus to 0."
            )
            return pack(address, [replace(turn, batch=None, fault=fault) for turn in parcel])
        with (spent := Spent()).on("pool"):
            turns = [self._encoder.completed(turn) for turn in parcel]
        self._desk.delivered.remote(self._edition, address)
        return pack(address, spent.shared_among(turns))
