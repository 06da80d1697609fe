"""The Ray Data graph of one execution: a task takes parts from the coordinator, and actor pools decode and encode."""

import os
import queue
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import ray

from orchestrator.cluster.capacity import NODE_LABEL, this_node
from orchestrator.cluster.placement import Share
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.prefetcher import Prefetcher
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.block_sizes import BLOCKS_PER_ENCODER

_INLINED_BYTES = 100 << 10  # Ray's `max_direct_call_object_size`


@dataclass(frozen=True)
class Execution:
    """One Dataset of a stream, with its share of the pools."""

    number: int
    share: Share
    plan: ScalingPlan
    actors: StreamActors
    source: ray.ObjectRef

    @property
    def reading_threads(self) -> int:
        return min(512, max(64, 16 * self.plan.prefetch))


class Executor:
    """It owns the pools and what they make, which end with it. Only its process imports Ray Data."""

    def run(self, execution: Execution, quiet: bool) -> None:
        if quiet:
            silence()
        ready = Prefetcher(_stored_tables(_dataset(execution)), 0)
        for table in ready:
            several = [table]  # with those that came during the last call, since each costs a round trip
            with suppress(queue.Empty, StopIteration):
                while True:
                    several.append(ready.take(0))
            ray.get(execution.actors.coordinator.delivered.remote(execution.number, several))
            del table, several  # or they would stay in the object store until the next


def silence() -> None:
    """This process's remarks then stay out of a user's own output. Ray Data has a log file."""
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def endless_dataset(source: "ray.data.Datasource", in_order: bool) -> "ray.data.Dataset":
    """Of blocks with one row, from one task on this node. Call it in an executor's process."""
    from orchestrator.ray_compat import data as ray_data

    ray_data.leave_scaling_to_us()
    ray_data.keep_no_block_stats()
    here = {NODE_LABEL: this_node()}
    dataset = ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0, label_selector=here)
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = in_order
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    ray_data.leave_backpressure_to_us(context)
    return dataset


def operator_options(*constructor_args: object) -> dict[str, object]:
    options = {"batch_size": 1, "batch_format": "pyarrow", "zero_copy_batch": True}
    # With task events, the head would keep 3 kB for each call.
    return options | {"fn_constructor_args": constructor_args, "enable_task_events": False}


def _stored_tables(dataset: "ray.data.Dataset") -> Iterator[ray.ObjectRef]:
    """Ray sends a small object along with its reference, and the owner never frees one that a borrower drops last."""
    for bundle in dataset.iter_internal_ref_bundles():
        is_small = bundle.size_bytes() < _INLINED_BYTES
        yield from (ray.put(ray.get(table)) if is_small else table for table in bundle.block_refs)


def _dataset(execution: Execution) -> "ray.data.Dataset":
    from orchestrator.stream.stages import Decode, Encode, PartsDatasource

    plan, share, here = execution.plan, execution.share, {NODE_LABEL: this_node()}
    source = PartsDatasource(execution.number, execution.actors.coordinator)
    dataset, stage = endless_dataset(source, in_order=True), operator_options(execution)
    on_cpu = {"num_cpus": plan.cpus_each_actor, "label_selector": here if share.node else plan.selector}
    threaded = ray.data.ActorPoolStrategy(
        size=share.actors,
        max_tasks_in_flight_per_actor=plan.prefetch,
        max_concurrent_calls_per_actor=plan.prefetch,
        enable_true_multi_threading=True,
    )
    dataset = dataset.map_batches(Decode, compute=threaded, **stage, **on_cpu)
    if pool := plan.encoders:
        # Decoders may hold that node's CPUs.
        on_gpu: dict[str, object] = {"num_gpus": pool.gpus, "num_cpus": 0, "label_selector": plan.selector}
        on_gpu |= {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
        plain = ray.data.ActorPoolStrategy(size=share.encoders, max_tasks_in_flight_per_actor=BLOCKS_PER_ENCODER)
        dataset = dataset.map_batches(Encode, compute=plain, **stage, **(on_gpu if pool.gpus else on_cpu))
    return dataset
