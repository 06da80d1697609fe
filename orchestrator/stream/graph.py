"""The Ray Data graph: a task walks the schedule, actor pools decode and encode, and a split deals to the ranks."""

import math
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.cluster.capacity import HELPER
from orchestrator.cluster.mailbox import Post
from orchestrator.cluster.sizing import Shape
from orchestrator.schedule import Cursor
from orchestrator.stream import executor
from orchestrator.stream.cache.keeper import Keeper
from orchestrator.stream.desk import PARCELS_PER_ENCODER, Desk, rounds_ahead
from orchestrator.stream.holders import start_holders
from orchestrator.stream.outlet import Helpers, Outlet
from orchestrator.stream.plan import Plan
from orchestrator.stream.stages import Decode, Encode, Orders, Walk
from orchestrator.stream.work import Images, Work

BLOCKS_AN_EDITION = 20_000  # the executor keeps about 4 kB for each


def _printed(kind: str, content: Any) -> None:
    if kind == "say":
        print(content)


def open_stream(plan: Plan, cursor: Cursor, shape: Shape, post: Post = _printed, quiet: bool = False) -> list[Outlet]:
    """Every rank's end of the stream that follows `cursor`. It lives until it is closed, or this process ends.

    `helpers.desk.reopen` changes its pools. `quiet` is for a process that does not keep Ray's output off the terminal.
    """
    here, workers, brief = _here(), max(1, shape.workers), plan.without_shards()
    keeper = ray.remote(**HELPER, max_concurrency=64, max_restarts=-1, max_task_retries=-1, label_selector=here)
    helpers = Helpers(
        _desk(cursor, shape, math.inf if plan.filling else BLOCKS_AN_EDITION),
        start_holders(plan, shape.actors, rounds_ahead(shape) * workers, here),
        keeper(Keeper).remote(plan.cache, partial(post, "say"), plan.credentials) if plan.cache else None,
        plan.cache,
        post,
    )
    return _open(ray.put(Images(plan)), ray.put(Images(brief)), brief, cursor, shape, helpers, quiet)


def open_records(records: Work, cursor: Cursor, shape: Shape, post: Post = _printed) -> list[Outlet]:
    """As `open_stream`, for work that needs neither holders nor a cache."""
    reference = ray.put(records)
    helpers = Helpers(_desk(cursor, shape, BLOCKS_AN_EDITION), (), None, None, post)
    return _open(reference, reference, None, cursor, shape, helpers, quiet=True)


def _desk(cursor: Cursor, shape: Shape, most_blocks: float) -> Any:
    return ray.remote(**HELPER, label_selector=_here())(Desk).remote(cursor, shape, most_blocks)


def _open(
    walked: Any, decoded: Any, plan: Plan | None, cursor: Cursor, shape: Shape, helpers: Helpers, quiet: bool
) -> list[Outlet]:
    """`walked` and `decoded` refer to the work, as the schedule's task and as the actors need it."""
    workers = max(1, shape.workers)

    def publish(edition: int, start: Cursor, shape: Shape) -> None:
        walk = Walk(walked, edition, start, start == cursor, shape, helpers)
        helpers.post("opened", (edition, shape))
        iterators = _dataset(walk, decoded, plan).streaming_split(workers, equal=True)
        if quiet:
            executor.silence(executor.actor_of(iterators[0]))
        # Packed, so that the desk need not import Ray Data before the first step.
        actor, *packed = map(cloudpickle.dumps, (executor.actor_of(iterators[0]), *iterators))
        helpers.desk.publish.remote(edition, actor, packed)

    def publish_the_rest() -> None:
        edition = 0
        with suppress(ray.exceptions.RayActorError):
            while order := ray.get(helpers.desk.order.remote(edition)):
                publish(*order)
                edition = order[0]

    publish(0, cursor, shape)
    threading.Thread(target=publish_the_rest, daemon=True, name="editions").start()
    return [Outlet(rank, helpers) for rank in range(workers)]


def _dataset(walk: Walk, work: Any, plan: Plan | None) -> Any:
    shape = walk.shape
    dataset = ray.data.read_datasource(Orders(walk), override_num_blocks=1, num_cpus=0, label_selector=_here())
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    executor.leave_backpressure_to_us(context)
    stage = {"batch_size": 1, "batch_format": "pyarrow", "zero_copy_batch": True}
    # An actor that reserves nothing could land anywhere, a small head included.
    on_cpu = {"num_cpus": shape.cpus_each_actor, "label_selector": shape.selector if shape.cpus_each_actor else _here()}
    threaded = ray.data.ActorPoolStrategy(
        size=shape.actors,
        max_tasks_in_flight_per_actor=shape.prefetch,
        max_concurrent_calls_per_actor=shape.prefetch,
        enable_true_multi_threading=True,
    )
    arguments: tuple[Any, ...] = ([work], walk.helpers, walk.edition, shape)
    dataset = dataset.map_batches(Decode, fn_constructor_args=arguments, compute=threaded, **stage, **on_cpu)
    if pool := shape.encoders:
        # Decoders may hold that node's CPUs.
        on_gpu: dict[str, Any] = {"num_gpus": pool.gpus, "num_cpus": 0, "label_selector": shape.selector}
        on_gpu |= {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
        stage |= on_gpu if pool.gpus else on_cpu
        plain = ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=PARCELS_PER_ENCODER)
        arguments = (plan, walk.helpers, walk.edition, bool(pool.gpus))
        dataset = dataset.map_batches(Encode, fn_constructor_args=arguments, compute=plain, **stage)
    return dataset


def _here() -> dict[str, str]:
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
