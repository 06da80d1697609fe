"""The Ray Data graph: a task reads the schedule, actor pools decode and encode, and a split serves the ranks."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import ray
from ray import cloudpickle

from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import NODE_LABEL
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.events import Emit, ExecutionOpened
from orchestrator.loading.config import StreamConfig
from orchestrator.ray_compat import data as ray_data
from orchestrator.schedule import Cursor
from orchestrator.stream.actors import CacheActor, StreamActors
from orchestrator.stream.coordinator import BLOCKS_PER_ENCODER, StreamCoordinator, groups_ahead
from orchestrator.stream.iterator import StreamIterator
from orchestrator.stream.shard_servers import start_shard_servers
from orchestrator.stream.source import Execution, ImageSource, StreamSource
from orchestrator.stream.stages import Decode, Encode, ScheduleDatasource

BLOCKS_PER_EXECUTION = 20_000  # the executor keeps about 4 kB for each


def open_stream(
    config: StreamConfig, cursor: Cursor, plan: ScalingPlan, node: str, emit: Emit, quiet: bool = False
) -> list[StreamIterator]:
    """Every rank's end of the stream that follows `cursor`. It lives until it is closed, or this process ends.

    The schedule's task and the `StreamActors` run on `node`. `quiet` is for a process that shows Ray's output.
    """
    brief, manager, most_blocks = config.without_shards(), None, math.inf if config.filling else BLOCKS_PER_EXECUTION
    coordinator = side_actor(StreamCoordinator, node).remote(cursor, plan, most_blocks)
    servers = start_shard_servers(brief, plan.actors, groups_ahead(plan) * max(1, plan.workers), node)
    if config.cache:
        manager = side_actor(CacheActor, node, restarts=True).remote(config.cache, config.credentials, emit)
    first = Execution(0, cursor, True, plan, StreamActors(node, emit, coordinator, servers, manager, config.cache))
    return _open(partial(_dataset, ray.put(ImageSource(config)), ray.put(ImageSource(brief)), brief), first, quiet)


def restart_stream(
    actors: StreamActors, config: StreamConfig, cursor: Cursor, plan: ScalingPlan
) -> list[StreamIterator]:
    """Every rank's end for the next group of workers. The earlier ones end."""
    close_stream(actors)
    return open_stream(config, cursor, plan, actors.node, actors.emit)


def close_stream(actors: StreamActors) -> None:
    ray.get(actors.coordinator.close.remote())
    for actor in filter(None, (actors.coordinator, actors.manager, *actors.servers)):
        ray.kill(actor)


def open_records(
    source: StreamSource, cursor: Cursor, plan: ScalingPlan, node: str, emit: Emit
) -> list[StreamIterator]:
    """As `open_stream`, for a source that needs neither shard servers nor a cache."""
    actors = StreamActors(node, emit, side_actor(StreamCoordinator, node).remote(cursor, plan, BLOCKS_PER_EXECUTION))
    shared = ray.put(source)
    return _open(partial(_dataset, shared, shared, None), Execution(0, cursor, True, plan, actors), quiet=True)


def _open(dataset_of: Callable[[Execution], ray.data.Dataset], first: Execution, quiet: bool) -> list[StreamIterator]:
    actors, workers = first.actors, max(1, first.plan.workers)

    def publish(execution: Execution) -> None:
        actors.emit(ExecutionOpened(execution.number, execution.plan))
        iterators = dataset_of(execution).streaming_split(workers, equal=True)
        if quiet:
            ray_data.silence(ray_data.actor_of(iterators[0]))
        # Pickled, so that the coordinator need not import Ray Data before the first step.
        actor, *pickled = map(cloudpickle.dumps, (ray_data.actor_of(iterators[0]), *iterators))
        actors.coordinator.publish.remote(execution.number, actor, pickled)

    def publish_the_rest() -> None:
        number = 0
        with suppress(ray.exceptions.RayActorError):
            while following := ray.get(actors.coordinator.next_execution.remote(number)):
                number, cursor, plan = following
                publish(Execution(number, cursor, cursor == first.cursor, plan, actors))

    publish(first)
    threading.Thread(target=publish_the_rest, daemon=True, name="executions").start()
    return [StreamIterator(rank, actors) for rank in range(workers)]


def _dataset(
    to_read: ray.ObjectRef, to_decode: ray.ObjectRef, config: StreamConfig | None, execution: Execution
) -> ray.data.Dataset:
    """The references are to the source, as the schedule's task and as the actors need it."""
    plan, pinned = execution.plan, {NODE_LABEL: execution.actors.node}
    schedule = ScheduleDatasource(to_read, execution)
    dataset = ray.data.read_datasource(schedule, override_num_blocks=1, num_cpus=0, label_selector=pinned)
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    ray_data.leave_backpressure_to_us(context)
    stage = {"batch_size": 1, "batch_format": "pyarrow", "zero_copy_batch": True}
    # An actor that reserves nothing could land anywhere, a small head included.
    on_cpu = {"num_cpus": plan.cpus_each_actor, "label_selector": plan.selector if plan.cpus_each_actor else pinned}
    threaded = ray.data.ActorPoolStrategy(
        size=plan.actors,
        max_tasks_in_flight_per_actor=plan.prefetch,
        max_concurrent_calls_per_actor=plan.prefetch,
        enable_true_multi_threading=True,
    )
    arguments: tuple[object, ...] = ([to_decode], execution)
    dataset = dataset.map_batches(Decode, fn_constructor_args=arguments, compute=threaded, **stage, **on_cpu)
    if pool := plan.encoders:
        # Decoders may hold that node's CPUs.
        on_gpu: dict[str, object] = {"num_gpus": pool.gpus, "num_cpus": 0, "label_selector": plan.selector}
        on_gpu |= {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
        stage |= on_gpu if pool.gpus else on_cpu
        plain = ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=BLOCKS_PER_ENCODER)
        arguments = (config, execution, bool(pool.gpus))
        dataset = dataset.map_batches(Encode, fn_constructor_args=arguments, compute=plain, **stage)
    return dataset
