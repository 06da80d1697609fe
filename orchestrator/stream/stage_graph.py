"""The Ray Data graph of the model stages: a task takes chunks from the coordinator, and each pool is an operator."""

import faulthandler
import os
import pickle
import sys
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import pyarrow as pa
import ray
from ray.actor import ActorHandle

from orchestrator.cluster.capacity import own_bundle
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.model_stages.work import Attempts, StageWorker, Watchdog
from orchestrator.stream.blocks import pack, table_of, unpack
from orchestrator.stream.datasource import CoordinatorDatasource
from orchestrator.stream.executor import endless_dataset, operator_options
from orchestrator.stream.shard_servers import ClusterReader
from orchestrator.stream.stage_executions import CHUNKS_PER_ACTOR, StageExecution


class ChunksDatasource(CoordinatorDatasource):
    def get_name(self) -> str:
        return "Chunks"

    def _read(self) -> Iterator[pa.Table]:
        position = 0
        while chunks := ray.get(self._coordinator.take_chunks.remote(self._number, position)):
            position += len(chunks)
            yield from map(table_of, chunks)


class _ActorWatchdog(Watchdog):
    """Ray starts an actor that has ended again, and gives it the same chunks. The coordinator remembers why."""

    def __init__(self, coordinator: ActorHandle) -> None:
        self._coordinator, self._born = coordinator, time.monotonic()

    @contextmanager
    def attempt(self, work: Hashable, seconds: float) -> Iterator[Attempts]:
        earlier = ray.get(self._coordinator.begin_attempt.remote(work, seconds, time.monotonic() - self._born))
        # It needs no interpreter's lock, and leaves each thread's traceback in the log.
        faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
        try:
            yield earlier
        finally:
            self.pause()
            self._coordinator.end_attempt.remote(work)  # it arrives before the next attempt begins

    def pause(self) -> None:
        faulthandler.cancel_dump_traceback_later()


class ModelStage:
    def __init__(self, execution: StageExecution, pool: int) -> None:
        self._coordinator, self._is_last = execution.actors.coordinator, pool == len(execution.pools) - 1
        watchdog = _ActorWatchdog(self._coordinator)
        if not execution.pools[pool].gpus:  # or a stage that takes any GPU that it sees would take a worker's
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        config: StreamConfig = ray.get(execution.source).config
        self._worker = StageWorker(config, ClusterReader(config, execution.actors), pool, watchdog)
        actor = ray.get_runtime_context().get_actor_id()
        ray.get(self._coordinator.stage_placed.remote(execution.number, pool, actor, own_bundle()))

    def __call__(self, table: pa.Table) -> pa.Table:
        number, chunk = unpack(table)
        chunk = self._worker(chunk)
        if not self._is_last:
            return pack(number, chunk)
        ray.get(self._coordinator.staged.remote(number, pickle.dumps(chunk)))  # it has no image any more
        return table_of(b"")


def dataset_of(execution: StageExecution) -> ray.data.Dataset:
    dataset = endless_dataset(ChunksDatasource(execution.number, execution.actors.coordinator), in_order=False)
    for number, pool in enumerate(execution.pools):
        resources: dict[str, object] = {"num_cpus": pool.cpus, "num_gpus": pool.gpus}
        resources |= {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
        compute = ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=CHUNKS_PER_ACTOR)
        dataset = dataset.map_batches(ModelStage, compute=compute, **operator_options(execution, number), **resources)
    return dataset
