"""The stages of the Ray Data graph: a task that reads the schedule, and the actors that decode and encode."""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import ray
from ray.data.block import BlockMetadata

from orchestrator.cluster.capacity import Bundle
from orchestrator.errors import JobError
from orchestrator.events import ActorPlaced
from orchestrator.lazy import torch
from orchestrator.loading import allocator
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import StageTimings, cursor_after
from orchestrator.ray_compat import data as ray_data
from orchestrator.sources.images import isolation
from orchestrator.stream.blocks import pack, unpack
from orchestrator.stream.source import Execution

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at Python's 700, a third of the schedule's time goes to walking its windows


class ScheduleDatasource(ray.data.Datasource):
    """One task, which reads an execution's part of the schedule."""

    def __init__(self, source: ray.ObjectRef, execution: Execution) -> None:
        super().__init__()
        self._source, self._execution, self._pid = source, execution, os.getpid()

    def get_name(self) -> str:
        return "Schedule"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: object, **kwargs: object) -> list[ray.data.ReadTask]:
        if os.getpid() != self._pid:  # this is the executor's process, which is about to start
            ray_data.leave_scaling_to_us()
        return [ray.data.ReadTask(lambda: self._read(), BlockMetadata(None, None, None, None))]

    def _read(self) -> Iterator[pa.Table]:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        execution = self._execution
        coordinator, cursor = execution.actors.coordinator, execution.cursor
        limit, size = ray.get(coordinator.admit.remote(execution.number, 0))
        block_groups = ray.get(self._source).block_groups(execution, lambda: size)
        for group, blocks in enumerate(block_groups):
            if group >= limit:
                limit, size = ray.get(coordinator.admit.remote(execution.number, group))
            if not limit:
                ray.get(coordinator.ended.remote(execution.number, cursor))
                return
            cursor = cursor_after(blocks[0]) or cursor
            for rank, block in enumerate(blocks):
                yield pack((group, rank), block)
        ray.get(coordinator.ended.remote(execution.number, None))


def _report_bundle(execution: Execution) -> None:
    context = ray.get_runtime_context()
    reserved = context.get_assigned_resources()
    bundle = Bundle(context.get_node_id(), reserved.get("CPU", 0), reserved.get("GPU", 0))
    execution.actors.emit(ActorPlaced(execution.number, context.get_actor_id(), bundle))


class Decode:
    def __init__(self, source: Sequence[ray.ObjectRef], execution: Execution) -> None:
        """`source` holds a reference, which Ray would otherwise resolve in the executor."""
        self._execution, self._coordinator = execution, execution.actors.coordinator
        self._decode = ray.get(source[0]).decoder(execution)
        _report_bundle(execution)
        allocator.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all of the libraries' objects
        self._cpu_seconds = time.process_time()

    def __call__(self, table: pa.Table) -> pa.Table:
        if sys.platform == "linux":  # decoding runs ahead, so where cores are shared it gives way to a trainer
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        address, block = unpack(table)
        places, plan = [one.place for one in block if one.spec], self._execution.plan
        suspect, quarantined = ray.get(self._coordinator.begin.remote(places))
        with isolation.Isolated() as isolated:
            block = self._decode(block, isolated if suspect else isolation.directly, quarantined)
        skips = [skip for one in block if one.batch for skip in one.batch.skipped]
        fatal = dict(skip[:2] for skip in skips if skip.reason in (isolation.CRASHES, isolation.HANGS))
        self._coordinator.finish.remote(places, fatal)
        if plan.encoders is None:
            self._coordinator.delivered.remote(self._execution.number, address)
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        StageTimings(actor_cpu=self._cpu_seconds - before).share_among(block)
        return pack(address, [replace(one, pools=plan.sizes) for one in block])


class Encode:
    def __init__(self, config: StreamConfig, execution: Execution, on_gpu: bool) -> None:
        config.credentials.adopt()
        self._coordinator, self._execution = execution.actors.coordinator, execution.number
        from orchestrator.loading.encode import Encoder
        from orchestrator.models.catalog import quiet_libraries

        assert config.family is not None
        quiet_libraries()
        self._unusable_gpu = on_gpu and not torch.cuda.is_available()
        device = torch.device("cuda", 0) if on_gpu and not self._unusable_gpu else torch.device("cpu")
        self._encoder = Encoder(config.family, config.precisions, device, execution.actors.cache())
        _report_bundle(execution)

    def __call__(self, table: pa.Table) -> pa.Table:
        address, block = unpack(table)
        if self._unusable_gpu:
            text = "An encoder actor has a GPU that its torch cannot use. Install a CUDA build, or set its gpus to 0."
            return pack(address, [replace(micro_step, batch=None, error=JobError(text)) for micro_step in block])
        with (spent := StageTimings()).on("pool"):
            block = [self._encoder.complete(micro_step) for micro_step in block]
        self._coordinator.delivered.remote(self._execution, address)
        return pack(address, spent.share_among(block))
