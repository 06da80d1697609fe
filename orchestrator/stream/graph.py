"""The Ray Data graph: a task walks the schedule, actor pools decode and encode, and a split deals to the ranks."""

import math
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray import cloudpickle

from orchestrator.cluster.mailbox import Post
from orchestrator.cluster.sizing import Shape
from orchestrator.schedule import Cursor
from orchestrator.stream import executor
from orchestrator.stream.cache.keeper import Keeper
from orchestrator.stream.desk import PARCELS_PER_ACTOR, PARCELS_PER_ENCODER, Desk, rounds_ahead
from orchestrator.stream.holders import start_holders
from orchestrator.stream.outlet import Helpers, Outlet
from orchestrator.stream.plan import Plan
from orchestrator.stream.stages import Decode, Encode, Orders, Walk

BLOCKS_AN_EDITION = 20_000  # the executor keeps about 4 kB for each


def _printed(kind: str, content: Any) -> None:
    if kind == "say":
        print(content)


def open_stream(plan: Plan, cursor: Cursor, shape: Shape, post: Post = _printed) -> list[Outlet]:
    """Every rank's end of the stream that follows `cursor`. It lives until it is closed, or this process ends.

    `helpers.desk.reopen` changes its pools.
    """
    here, workers = _here(), max(1, shape.workers)
    keeper = ray.remote(num_cpus=0, max_concurrency=64, max_restarts=-1, max_task_retries=-1, label_selector=here)
    desk = ray.remote(num_cpus=0, label_selector=here)(Desk)
    helpers = Helpers(
        desk.remote(cursor, shape, math.inf if plan.filling else BLOCKS_AN_EDITION),
        start_holders(plan, shape.actors, rounds_ahead(shape) * workers, here),
        keeper(Keeper).remote(plan.cache, partial(post, "say"), plan.credentials) if plan.cache else None,
        plan.cache,
        post,
    )
    reference, brief = ray.put(plan), plan.without_shards()

    def publish(edition: int, start: Cursor, shape: Shape) -> None:
        walk = Walk(reference, edition, start, start == cursor, workers, helpers, min(16, max(2, shape.actors)))
        post("opened", (edition, shape))
        iterators = _dataset(walk, brief, shape).streaming_split(workers, equal=True)
        packed = [cloudpickle.dumps(one) for one in iterators]  # so that the desk need not import Ray Data
        helpers.desk.publish.remote(edition, executor.actor_of(iterators[0]), packed)

    def publish_the_rest() -> None:
        edition = 0
        with suppress(ray.exceptions.RayActorError):
            while order := ray.get(helpers.desk.order.remote(edition)):
                publish(*order)
                edition = order[0]

    publish(0, cursor, shape)
    threading.Thread(target=publish_the_rest, daemon=True, name="editions").start()
    return [Outlet(rank, helpers) for rank in range(workers)]


def _dataset(walk: Walk, plan: Plan, shape: Shape) -> Any:
    dataset = ray.data.read_datasource(Orders(walk), override_num_blocks=1, num_cpus=0, label_selector=_here())
    context = dataset.context
    context.target_max_block_size = 1  # or rows would be merged into blocks of 128 MB
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # a long validation is no stall
    stage = {"batch_size": 1, "batch_format": "pyarrow", "zero_copy_batch": True}
    # An actor that reserves nothing could land anywhere, a small head included.
    on_cpu = {"num_cpus": shape.cpus_each_actor, "label_selector": shape.selector if shape.cpus_each_actor else _here()}
    threaded = ray.data.ActorPoolStrategy(
        size=shape.actors,
        max_tasks_in_flight_per_actor=PARCELS_PER_ACTOR,
        max_concurrent_calls_per_actor=PARCELS_PER_ACTOR,
        enable_true_multi_threading=True,
    )
    arguments = (plan, walk.helpers, walk.edition)
    last = shape.encoders is None
    dataset = dataset.map_batches(Decode, fn_constructor_args=(*arguments, last), compute=threaded, **stage, **on_cpu)
    if pool := shape.encoders:
        # Decoders may hold that node's CPUs.
        on_gpu: dict[str, Any] = {"num_gpus": pool.gpus, "num_cpus": 0, "label_selector": shape.selector}
        on_gpu |= {"accelerator_type": pool.accelerator_type} if pool.accelerator_type else {}
        stage |= on_gpu if pool.gpus else on_cpu
        plain = ray.data.ActorPoolStrategy(size=pool.actors, max_tasks_in_flight_per_actor=PARCELS_PER_ENCODER)
        dataset = dataset.map_batches(Encode, fn_constructor_args=(*arguments, bool(pool.gpus)), compute=plain, **stage)
    return dataset


def _here() -> dict[str, str]:
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
