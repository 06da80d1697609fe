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

from orchestrator.cluster.capacity import Bundle
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.errors import JobError
from orchestrator.loading import allocator
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import StageTimings, cursor_after
from orchestrator.ray_compat import data as ray_data
from orchestrator.schedule import Cursor
from orchestrator.sources.images import isolation
from orchestrator.stream.blocks import pack, unpack
from orchestrator.stream.iterator import StreamActors

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at Python's 700, a third of the schedule's time goes to walking its windows


@dataclass(frozen=True)
class ScheduleReader:
    """An execution's part of the schedule."""

    source: Any
    """In the object store."""
    execution: int
    cursor: Cursor
    with_holdout: bool
    plan: ScalingPlan
    actors: StreamActors

    def tables(self) -> Iterator[pa.Table]:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        coordinator, cursor = self.actors.coordinator, self.cursor
        limit, block_size = ray.get(coordinator.admit.remote(self.execution, 0))
        block_groups = ray.get(self.source).block_groups(
            self.actors, self.plan, cursor, lambda: block_size, self.with_holdout
        )
        for number, blocks in enumerate(block_groups):
            if number >= limit:
                limit, block_size = ray.get(coordinator.admit.remote(self.execution, number))
            if not limit:
                ray.get(coordinator.ended.remote(self.execution, cursor))
                return
            cursor = cursor_after(blocks[0]) or cursor
            for rank, block in enumerate(blocks):
                yield pack((number, rank), block)
        ray.get(coordinator.ended.remote(self.execution, None))


class ScheduleDatasource(ray.data.Datasource):
    def __init__(self, schedule_reader: ScheduleReader) -> None:
        super().__init__()
        self._schedule_reader, self._origin = schedule_reader, os.getpid()

    def get_name(self) -> str:
        return "Schedule"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
        if os.getpid() != self._origin:  # this is the executor's process, which is about to start
            ray_data.leave_scaling_to_us()
        schedule_reader = self._schedule_reader
        return [ray.data.ReadTask(lambda: schedule_reader.tables(), BlockMetadata(None, None, None, None))]


def _report_bundle(actors: StreamActors, execution: int) -> None:
    context = ray.get_runtime_context()
    reserved = context.get_assigned_resources()
    bundle = Bundle(context.get_node_id(), reserved.get("CPU", 0), reserved.get("GPU", 0))
    actors.post("actor", (execution, context.get_actor_id(), bundle))


class Decode:
    def __init__(self, source: Sequence[Any], actors: StreamActors, execution: int, plan: ScalingPlan) -> None:
        """`source` holds a reference, which Ray would otherwise resolve in the executor."""
        self._execution, self._last, self._pools = execution, plan.encoders is None, plan.sizes
        self._decode, self._coordinator = ray.get(source[0]).decoder(actors, plan), actors.coordinator
        _report_bundle(actors, execution)
        allocator.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all of the libraries' objects
        self._cpu_seconds = time.process_time()

    def __call__(self, table: pa.Table) -> pa.Table:
        if sys.platform == "linux":  # decoding runs ahead, so where cores are shared it gives way to a trainer
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        address, block = unpack(table)
        places = [micro_step.place for micro_step in block if micro_step.spec]
        suspect, quarantined = ray.get(self._coordinator.begin.remote(places))
        with isolation.Isolated() as isolated:
            micro_steps = self._decode(block, isolated if suspect else isolation.directly, quarantined)
        skips = [skip for micro_step in micro_steps if micro_step.batch for skip in micro_step.batch.skipped]
        self._coordinator.finish.remote(
            places, dict(one for one in skips if one.reason in (isolation.CRASHES, isolation.HANGS))
        )
        if self._last:
            self._coordinator.delivered.remote(self._execution, address)
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        micro_steps = StageTimings(actor_cpu=self._cpu_seconds - before).shared_among(micro_steps)
        return pack(address, [replace(micro_step, pools=self._pools) for micro_step in micro_steps])


class Encode:
    def __init__(self, config: StreamConfig, actors: StreamActors, execution: int, on_gpu: bool) -> None:
        config.credentials.adopt()
        self._coordinator, self._execution = actors.coordinator, execution
        import torch

        from orchestrator.loading.encode import Encoder
        from orchestrator.models.catalog import quiet_libraries

        assert config.family is not None
        quiet_libraries()
        self._unusable_gpu = on_gpu and not torch.cuda.is_available()
        device = torch.device("cuda", 0) if on_gpu and not self._unusable_gpu else torch.device("cpu")
        self._encoder = Encoder(config.family, config.precisions, device, actors.cache())
        _report_bundle(actors, execution)

    def __call__(self, table: pa.Table) -> pa.Table:
        address, block = unpack(table)
        if self._unusable_gpu:
            error = JobError(
                "An encoder actor has a GPU that its torch cannot use. Install a CUDA build, or set its gpus to 0."
            )
            return pack(address, [replace(micro_step, batch=None, error=error) for micro_step in block])
        with (spent := StageTimings()).on("pool"):
            micro_steps = [self._encoder.completed(micro_step) for micro_step in block]
        self._coordinator.delivered.remote(self._execution, address)
        return pack(address, spent.shared_among(micro_steps))
