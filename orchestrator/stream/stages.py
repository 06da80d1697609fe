"""The stages of the Ray Data graph: a task that takes the parts, and the actors that decode and encode."""

import gc
import itertools
import os
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import ray

from orchestrator.cluster.capacity import own_bundle
from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.loading import allocator
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import StageTimings
from orchestrator.sources.images import isolation
from orchestrator.stream.blocks import pack, table_of, unpack
from orchestrator.stream.datasource import CoordinatorDatasource
from orchestrator.stream.executor import Execution


class PartsDatasource(CoordinatorDatasource):
    def get_name(self) -> str:
        return "Parts"

    def _read(self) -> Iterator[pa.Table]:
        position = 0
        while True:
            parts, quarantined = ray.get(self._coordinator.take.remote(self._number, position))
            if not parts:
                return
            position += len(parts)
            for part, suspect in parts:
                yield table_of(part).append_column("cautions", [[pickle.dumps((suspect, quarantined))]])


def _report_start(execution: Execution, encodes: bool) -> None:
    actor = ray.get_runtime_context().get_actor_id()
    ray.get(execution.actors.coordinator.placed.remote(execution.number, actor, own_bundle(), encodes))


class Decode:
    def __init__(self, execution: Execution) -> None:
        self._execution, self._coordinator = execution, execution.actors.coordinator
        self._decode = ray.get(execution.source).decoder(execution.actors, execution.reading_threads)
        # Ray first gives a restarted actor the parts that it died with, perhaps mixed with the next ones.
        with warnings.catch_warnings(action="ignore"):  # of a deprecated call that Ray itself makes in there
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._calls, self._retried = itertools.count(), 2 * execution.plan.prefetch * restarted
        allocator.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all of the libraries' objects
        _report_start(execution, encodes=False)
        self._cpu_seconds = time.process_time()

    def __call__(self, table: pa.Table) -> pa.Table:
        if sys.platform == "linux":  # decoding runs ahead, so where cores are shared it gives way to a trainer
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        key, block = unpack(table)
        suspect, quarantined = pickle.loads(table["cautions"][0].as_py())
        suspect |= next(self._calls) < self._retried
        with isolation.Isolated() as isolated:
            block = self._decode(block, isolated if suspect else isolation.directly, quarantined)
        skips = [skip for one in block if one.batch for skip in one.batch.skipped]
        if fatal := dict(skip[:2] for skip in skips if skip.reason in isolation.REASONS):
            self._coordinator.quarantine.remote(fatal)
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        StageTimings(actor_cpu=self._cpu_seconds - before).share_among(block)
        return pack(key, [replace(one, pools=self._execution.plan.sizes) for one in block])


class Encode:
    def __init__(self, execution: Execution) -> None:
        config: StreamConfig = ray.get(execution.source).config
        on_gpu = bool(execution.plan.encoders and execution.plan.encoders.gpus)
        config.credentials.adopt()
        from orchestrator.loading.encode import Encoder
        from orchestrator.models.catalog import quiet_libraries

        assert config.family is not None
        quiet_libraries()
        self._unusable_gpu = on_gpu and not torch.cuda.is_available()
        device = torch.device("cuda", 0) if on_gpu and not self._unusable_gpu else torch.device("cpu")
        self._filling = config.filling
        self._encoder = Encoder(config.family, config.precisions, device, execution.actors.cache())
        _report_start(execution, encodes=True)

    def __call__(self, table: pa.Table) -> pa.Table:
        key, block = unpack(table)
        if self._unusable_gpu:
            text = "An encoder actor has a GPU that its torch cannot use. Install a CUDA build, or set its gpus to 0."
            return pack(key, [replace(micro_step, batch=None, error=JobError(text)) for micro_step in block])
        with (spent := StageTimings()).on("pool"):
            block = [self._encoder.complete(micro_step, self._filling) for micro_step in block]
        return pack(key, spent.share_among(block))
