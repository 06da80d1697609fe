"""Opening and closing a stream. Its actors belong to the process that opens it, and outlive any set of ranks."""

import itertools
import math
from contextlib import suppress

import ray

from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.connection import native_errors_to_sys_stderr
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.events import Emit
from orchestrator.loading.config import StreamConfig
from orchestrator.schedule import Cursor
from orchestrator.stream.actors import CacheActor, StreamActors
from orchestrator.stream.coordinator import StreamCoordinator
from orchestrator.stream.iterator import StreamIterator
from orchestrator.stream.shard_servers import start_shard_servers
from orchestrator.stream.source import ImageSource, Position, StreamSource

PARTS_PER_EXECUTION = 100_000  # a bound on whatever Ray Data keeps for each
_WAITING_CALLS = 1_000_000  # every block under way is a call that waits, and none may keep another out
_STALL_SECONDS = 60
_generations = itertools.count()


def open_stream(
    config: StreamConfig, cursor: Cursor, plan: ScalingPlan, node: str, emit: Emit, quiet: bool = False
) -> list[StreamIterator]:
    """Every rank's end of the stream that follows `cursor`. It lives until it is closed, or this process ends.

    The scheduler and the `StreamActors` run on `node`. `quiet` is for a process that shows Ray's output.
    """
    brief, manager = config.without_shards(), None
    with native_errors_to_sys_stderr():  # Ray remarks on an actor that can restart and is given a handle
        coordinator, servers = _coordinator(node), start_shard_servers(brief, node)
        if config.cache:
            manager = side_actor(CacheActor, node, restarts=True).remote(config.cache, config.credentials, emit)
    actors = StreamActors(node, emit, coordinator, servers, manager, config.cache, config.listing.key)
    most_parts = math.inf if config.filling else PARTS_PER_EXECUTION
    coordinator.start.remote(actors, [ray.put(ImageSource(brief))], plan, most_parts, quiet)
    return _seek(actors, ImageSource(config), _position(config, cursor, plan))


def open_records(
    source: StreamSource, cursor: Cursor, plan: ScalingPlan, node: str, emit: Emit
) -> list[StreamIterator]:
    """As `open_stream`, for a source that needs neither shard servers nor a cache."""
    actors = StreamActors(node, emit, _coordinator(node))
    actors.coordinator.start.remote(actors, [ray.put(source)], plan, PARTS_PER_EXECUTION, True)
    return _seek(actors, source, Position(cursor, plan))


def restart_stream(
    actors: StreamActors, config: StreamConfig, cursor: Cursor, plan: ScalingPlan
) -> list[StreamIterator]:
    """Every rank's end for the next set of ranks. The earlier ones end.

    After a new listing, or the coordinator's death, all actors are new.
    """
    if config.listing.key == actors.listing:
        with suppress(ray.exceptions.RayActorError):
            ray.get(actors.coordinator.source.remote())
            return _seek(actors, ImageSource(config), _position(config, cursor, plan))
    close_stream(actors)
    return open_stream(config, cursor, plan, actors.node, actors.emit)


def close_stream(actors: StreamActors) -> None:
    with suppress(ray.exceptions.RayActorError):
        if actors.manager:  # first, since encoder actors write their own entries
            ray.get(actors.manager.commit.remote())
        ray.get(actors.coordinator.close.remote())
    for actor in filter(None, (actors.coordinator, actors.manager, actors.servers)):
        ray.kill(actor)


def _coordinator(node: str) -> ray.actor.ActorHandle:
    from orchestrator.ray_compat.data import start_shared_actors

    start_shared_actors()
    return side_actor(StreamCoordinator, node).options(max_concurrency=_WAITING_CALLS).remote()


def _position(config: StreamConfig, cursor: Cursor, plan: ScalingPlan) -> Position:
    """Filling may pass over cached samples for any length of time."""
    return Position(cursor, plan, None if config.filling else _STALL_SECONDS + config.data.outage_seconds)


def _seek(actors: StreamActors, source: StreamSource, position: Position) -> list[StreamIterator]:
    generation, plan = next(_generations), position.plan
    actors.coordinator.seek.remote(generation, [ray.put(source)], position)
    return [StreamIterator(rank, actors, generation, plan) for rank in range(max(1, plan.workers))]
