"""A stream for a loop that is not ours: the connection to Ray, the meeting of its ranks, and the pools' scaling."""

import io
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import TYPE_CHECKING

from orchestrator.api.stream_setup import request_of
from orchestrator.cluster.capacity import Bundle, ClusterSnapshot, this_node
from orchestrator.cluster.connection import connected, is_connected, joined
from orchestrator.cluster.event_queue import EventQueue
from orchestrator.cluster.pool_autoscaler import Load, PoolAutoscaler
from orchestrator.cluster.scaling_policy import ScalingPolicy
from orchestrator.cluster.sizing import ActorDemand, ScalingPlan, refit
from orchestrator.cluster.stage_pools import reserving
from orchestrator.driver.pools import NodeRequests, Pools
from orchestrator.errors import JobError
from orchestrator.events import Emit, Event, Message, Starved
from orchestrator.job import Resources
from orchestrator.lazy import ray
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.logs import WARNING, shown_by
from orchestrator.ray_compat.core import in_worker
from orchestrator.sources.user_stages import Stages
from orchestrator.text import printable
from orchestrator.training.distributed.context import DistributedContext

if TYPE_CHECKING:
    from orchestrator.stream.iterator import StreamIterator

Iterators = list["StreamIterator"]
OpenStream = Callable[[ScalingPlan, str, Emit], Iterators]

logger = logging.getLogger("orchestrator")
"""A stream has no console, so its messages go to the user's own logging."""
_FIRST_ACTORS = 4
_SECONDS_BETWEEN_REMARKS = 60
_connection, _users = ExitStack(), 0


def to_logger(message: str) -> None:
    """For `shown_by`."""
    level = logging.WARNING if message.startswith(WARNING) else logging.INFO
    logger.log(level, printable(message.removeprefix(WARNING)))


@contextmanager
def _shared_connection(address: str | None) -> Iterator[None]:
    """It lasts until the last of this process's streams is closed."""
    global _users
    if not _users:
        _connection.enter_context(connected() if address is None or is_connected() else joined(address))
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _connection.close()


class StreamSession:
    """All ranks make one together. On rank 0, `open_stream(plan, node, emit)` opens the stream."""

    def __init__(
        self, world: DistributedContext, resources: Resources, stages: Stages, open_stream: OpenStream
    ) -> None:
        self._stack, self.loads, self._stages = ExitStack(), list[Load](), stages
        try:
            address, authentication = world.broadcast(self._connect)
            if world.rank:
                os.environ.update(authentication)
                self._stack.enter_context(_shared_connection(address))
            after_stream = self._stack.enter_context(ExitStack())
            cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 0) if in_worker() else 0
            bundles = world.gather(Bundle(this_node(), cpus))
            iterators = world.broadcast(lambda: ray.cloudpickle.dumps(self._open(bundles, resources, open_stream)))
            iterator: StreamIterator = ray.cloudpickle.loads(iterators)[world.rank]
            self.actors, reader = iterator.actors, iterator.reader()
            self._stack.callback(reader.close)
            after_stream.callback(reader.join)
            self.micro_steps: Iterator[MicroStep] = iter(reader)
            self._stack.callback(self._drop_reader)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._stack.close()

    def before_closing(self, callback: Callable[[], object]) -> None:
        """It may call Ray, so it is left out if the user has shut that down, or it would start another."""
        self._stack.callback(lambda: ray.is_initialized() and callback())

    def _drop_reader(self) -> None:
        """A generator that is left until Python unloads Ray complains as it ends."""
        self.micro_steps = iter(())

    def _connect(self) -> tuple[str, dict[str, str]]:
        self._stack.enter_context(_shared_connection(None))
        mode = {name: os.environ[name] for name in ["RAY_AUTH_MODE"] if name in os.environ}
        return ray.get_runtime_context().gcs_address, mode

    def _open(self, bundles: list[Bundle], resources: Resources, open_stream: OpenStream) -> Iterators:
        snapshot, workers = ClusterSnapshot.first(), len(bundles)
        request = request_of(resources, self._stages, workers, snapshot.capacity(bundles))
        bare = ScalingPlan(workers, 0, 1, 0, prefetch=resources.prefetch, stages=request.stages)
        room = reserving(snapshot, request.stages)
        plan = refit(request, bare, room.capacity(bundles), room.capacity().present, ActorDemand(_FIRST_ACTORS))
        if plan is None:
            remedy = "Free some, lower the pool's gpus, or encode in the loop's process"
            raise JobError(f"No encoder actor fits beside the loop: {snapshot.capacity(bundles)}. {remedy}.")
        policy = ScalingPolicy(request, plan, PoolAutoscaler(ActorDemand(plan.actors / workers)), outage_seconds=120)
        policy.workers, policy.worth_growing = dict(enumerate(bundles)), True
        queue, pools = EventQueue(), Pools(policy, NodeRequests(), lambda: ClusterSnapshot.take(snapshot.scaled))
        with redirect_stderr(remarks := io.StringIO()):  # Ray's, on actors that can restart
            iterators = open_stream(plan, this_node(), queue.emit)
        if remarks.getvalue():
            logger.debug(remarks.getvalue())
        actors, remarked = iterators[0].actors, 0.0
        pools.coordinator = actors.coordinator

        def rescale(events: list[Event]) -> None:
            nonlocal remarked
            for event in events:
                pools.handle(event)
                if isinstance(event, Message):
                    to_logger(event.text)
                if isinstance(event, Starved) and event.seconds > remarked + _SECONDS_BETWEEN_REMARKS:
                    remarked = event.seconds
                    started = f"{len(policy.actors)} of {policy.plan.actors} have started"
                    cause = f"the actors, of which {started}" if policy.has_pools else "the index of the first shards"
                    cause = f"the stages {pools.awaited_stages}" if pools.awaited_stages else cause
                    logger.warning(f"No batch for {remarked:.0f} s: waiting for {cause}.")
            while self.loads:
                policy.stepped(self.loads.pop(0))
                remarked = 0
            with shown_by(to_logger):
                pools.rescale()

        def end() -> None:
            from orchestrator.stream.graph import close_stream

            with suppress(ray.exceptions.RayError):
                if ray.is_initialized():
                    pools.release()
                    close_stream(actors)
                    ray.kill(queue.actor)

        self._stack.callback(end)
        self._stack.enter_context(queue.polling(rescale))
        return iterators
