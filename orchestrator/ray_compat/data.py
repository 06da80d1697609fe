"""Ray Data: what the stream needs of its executor."""

import os

import ray
from ray._common.usage.usage_lib import usage_stats_enabled
from ray.actor import ActorHandle
from ray.data import DataContext, DataIterator, ExecutionResources
from ray.data._internal.cluster_autoscaler import ClusterAutoscaler
from ray.data._internal.execution import streaming_executor
from ray.data._internal.execution.node_trackers.actor_location import get_or_create_actor_location_tracker
from ray.data._internal.execution.operators import map_operator
from ray.data._internal.stats import get_or_create_stats_actor
from ray.data._internal.usage.actor import get_or_create_usage_collection_actor

_PLENTY = 10**6


class _NoScaling(ClusterAutoscaler):
    def __init__(self, *args: object, **kwargs: object) -> None:
        memory = ray.cluster_resources().get("object_store_memory", 0)
        self._total = ExecutionResources(cpu=_PLENTY, gpu=_PLENTY, object_store_memory=memory, memory=float(1 << 60))

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass

    def get_total_resources(self) -> ExecutionResources:
        return self._total


def leave_scaling_to_us() -> None:
    """Call in the process of an executor that has not started.

    Ray Data asks the autoscaler for more nodes whenever its actors reserve half of the cluster, though a pool of a
    fixed size cannot use them. It holds them, and its share of the cluster, for three minutes after it was ended.
    """
    assert hasattr(streaming_executor, "create_cluster_autoscaler")
    streaming_executor.create_cluster_autoscaler = _NoScaling


def keep_no_block_stats() -> None:
    """Call in the process of an executor.

    Each operator keeps 1.5 kB for every block until its Dataset ends, for a `Dataset.stats()` that nobody asks for.
    """
    assert hasattr(map_operator, "to_stats")
    map_operator.to_stats = lambda metadata: []


def leave_backpressure_to_us(context: DataContext) -> None:
    """A task may be only two blocks ahead of the executor, which looks ten times a second.

    That would hold the schedule's one task, and so the whole stream, under 20 blocks a second.
    """
    assert hasattr(context, "_max_num_blocks_in_streaming_gen_buffer")
    context._max_num_blocks_in_streaming_gen_buffer = None


def start_shared_actors() -> None:
    """Call in the driver. Ray Data starts actors that never end on the first node that runs a Dataset.

    That would be rank 0's, which the autoscaler could then never remove.
    """
    get_or_create_stats_actor()
    get_or_create_actor_location_tracker()
    if usage_stats_enabled():
        get_or_create_usage_collection_actor()


def actor_of(iterator: DataIterator) -> ActorHandle:
    """The actor that runs a split's executor. It owns the pools, which end with it."""
    return iterator._coord_actor


def silence(actor: ActorHandle) -> None:
    """Its remarks would appear among a user's own output. Its errors reach the ranks, and Ray Data has a log file."""

    def redirect(_: object) -> None:
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

    ray.get(actor.__ray_call__.remote(redirect))
