"""The Ray Data graph: a task walks the schedule, actor pools decode and encode, and a split deals to the ranks."""

import math
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.cache.manager import CacheManager
from orchestrator.cluster.capacity import SIDE_ACTOR
from orchestrator.cluster.event_queue import Emit
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.config import StreamConfig
from orchestrator.ray_compat import data as ray_data
from orchestrator.schedule import Cursor
from orchestrator.stream.coordinator import BLOCKS_PER_ENCODER, StreamCoordinator, groups_ahead
from orchestrator.stream.iterator import StreamActors, StreamIterator
from orchestrator.stream.shard_servers import start_shard_servers
from orchestrator.stream.source import ImageSource, StreamSource
from orchestrator.stream.stages import Decode, Encode, ScheduleDatasource, ScheduleReader

BLOCKS_PER_EXECUTION = 20_000  # the executor keeps about 4 kB for each


def _printed(kind: str, content: Any) -> None:
    if kind == "say":
        print(content)


def open_stream(
    config: StreamConfig, cursor: Cursor, plan: ScalingPlan, post: Emit = _printed, quiet: bool = False
) -> list[StreamIterator]:
    """Every rank's end of the stream that follows `cursor`. It lives until it is closed, or this process ends.

    Its coordinator's `reopen` changes its pools. `quiet` is for a process that shows Ray's output.
    """
    here, workers, brief = _here(), max(1, plan.workers), config.without_shards()
    manager = ray.remote(**SIDE_ACTOR, max_concurrency=64, max_restarts=-1, max_task_retries=-1, label_selector=here)
    actors = StreamActors(
        _coordinator(cursor, plan, math.inf if config.filling else BLOCKS_PER_EXECUTION),
        start_shard_servers(config, plan.actors, groups_ahead(plan) * workers, here),
        manager(CacheManager).remote(config.cache, partial(post, "say"), config.credentials) if config.cache else None,
        config.cache,
        post,
    )
    return _open(ray.put(ImageSource(config)), ray.put(ImageSource(brief)), brief, cursor, plan, actors, quiet)


def open_records(
    records: StreamSource, cursor: Cursor, plan: ScalingPlan, post: Emit = _printed
) -> list[StreamIterator]:
    """As `open_stream`, for work that needs neither shard servers nor a cache."""
    reference = ray.put(records)
    actors = StreamActors(_coordinator(cursor, plan, BLOCKS_PER_EXECUTION), (), None, None, post)
    return _open(reference, reference, None, cursor, plan, actors, quiet=True)


def _coordinator(cursor: Cursor, plan: ScalingPlan, most_blocks: float) -> Any:
    return ray.remote(**SIDE_ACTOR, label_selector=_here())(StreamCoordinator).remote(cursor, plan, most_blocks)


def _open(
    walked: Any,
    decoded: Any,
    config: StreamConfig | None,
    cursor: Cursor,
    plan: ScalingPlan,
    actors: StreamActors,
    quiet: bool,
) -> list[StreamIterator]:
    """`walked` and `decoded` refer to the work, as the schedule's task and as the actors need it."""
    workers = max(1, plan.workers)

    def publish(execution: int, start: Cursor, plan: ScalingPlan) -> None:
        schedule_reader = ScheduleReader(walked, execution, start, start == cursor, plan, actors)
        actors.post("opened", (execution, plan))
        iterators = _dataset(schedule_reader, decoded, config).streaming_split(workers, equal=True)
        if quiet:
            ray_data.silence(ray_data.actor_of(iterators[0]))
        # Packed, so that the coordinator need not import Ray Data before the first step.
        actor, *packed = map(cloudpickle.dumps, (ray_data.actor_of(iterators[0]), *iterators))
        actors.coordinator.publish.remote(execution, actor, packed)

    def publish_the_rest() -> None:
        execution = 0
        with suppress(ray.exceptions.RayActorError):
            while next_execution := ray.get(actors.coordinator.next_execution.remote(execution)):
                publish(*next_execution)
                execution = next_execution[0]

    publish(0, cursor, plan)
    threading.Thread(target=publish_the_rest, daemon=True, name="editions").start()
    return [StreamIterator(rank, actors) for rank in range(workers)]


def _dataset(schedule_reader: ScheduleReader, source: Any, config: StreamConfig | None) -> Any:
    plan = schedule_reader.plan
    dataset = ray.data.read_datasource(
        ScheduleDatasource(schedule_reader), override_num_blocks=1, num_cpus=0, label_selector=_here()
    )
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    ray_data.leave_backpressure_to_us(context)
    stage = {"batch_size": 1, "batch_format": "pyarrow", "zero_copy_batch": True}
    # An actor that reserves nothing could land anywhere, a small head included.
    on_cpu = {"num_cpus": plan.cpus_each_actor, "label_selector": plan.selector if plan.cpus_each_actor else _here()}
    threaded = ray.data.ActorPoolStrategy(
        size=plan.actors,
        max_tasks_in_flight_per_actor=plan.prefetch,
        max_concurrent_calls_per_actor=plan.prefetch,
        enable_true_multi_threading=True,
    )
    arguments: tuple[Any, ...] = ([source], schedule_reader.actors, schedule_reader.execution, plan)
    dataset = dataset.map_batches(Decode, fn_constructor_args=arguments, compute=threaded, **stage, **on_cpu)
    if pool := plan.encoders:
        # Decoders may hold that node's CPUs.
        on_gpu: dict[str, Any] = {"num_gpus": pool.gpus, "num_cpus": 0, "label_selector": plan.selector}
        on_gpu |= {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
        stage |= on_gpu if pool.gpus else on_cpu
        plain = ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=BLOCKS_PER_ENCODER)
        arguments = (config, schedule_reader.actors, schedule_reader.execution, bool(pool.gpus))
        dataset = dataset.map_batches(Encode, fn_constructor_args=arguments, compute=plain, **stage)
    return dataset


def _here() -> dict[str, str]:
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
