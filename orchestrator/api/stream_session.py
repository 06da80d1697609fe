"""A stream for a loop that is not ours: the connection to Ray, the meeting of its ranks, and the pools' steering."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot
from orchestrator.cluster.connection import connected, joined
from orchestrator.cluster.pool_autoscaler import Load, PoolAutoscaler
from orchestrator.cluster.scaling_policy import ScalingPolicy
from orchestrator.cluster.sizing import ActorDemand, Request, ScalingPlan, refit, with_cpus
from orchestrator.errors import JobError, RunError
from orchestrator.job import Resources
from orchestrator.text import printable

log = logging.getLogger("orchestrator")
_FIRST_ACTORS = 4
_SECONDS_BETWEEN_REMARKS = 60
_connection, _users = ExitStack(), 0


class Ranks:
    """Those of torch.distributed, where the loop has set it up."""

    def __init__(self) -> None:
        self._dist = cast(Any, sys.modules.get("torch.distributed"))
        together = self._dist is not None and self._dist.is_available() and self._dist.is_initialized()
        self.rank: int = self._dist.get_rank() if together else 0
        self.size: int = self._dist.get_world_size() if together else 1
        if not together and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise JobError("Each rank would get the same batches. Call torch.distributed.init_process_group first.")
        # A group on the CPUs, since NCCL would need each rank to have chosen its GPU by now.
        self._group = self._dist.new_group(backend="gloo") if self.size > 1 else None

    def gather(self, own: Any) -> list[Any]:
        everyone = [own] * self.size
        if self.size > 1:
            self._dist.all_gather_object(everyone, own, group=self._group)
        return everyone

    def from_first(self, make: Callable[[], Any]) -> Any:
        """What rank 0 makes, or on all ranks its fault."""
        own: tuple[Any, Exception | None]
        try:
            own = (make() if self.rank == 0 else None), None
        except (JobError, RunError) as error:
            own = None, error
        made, raised = self.gather(own)[0]
        if raised:
            raise raised
        return made


@contextmanager
def _shared_connection(address: str | None) -> Iterator[None]:
    """It lasts until the last of this process's streams is closed."""
    global _users
    if not _users:
        known = address is None or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
        _connection.enter_context(connected() if known else joined(str(address)))
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _connection.close()


class StreamSession:
    """All ranks make one together. `open_with(shape, post)` opens the stream, on rank 0."""

    def __init__(self, ranks: Ranks, resources: Resources, open_with: Callable[..., Any]) -> None:
        self._stack, self._closed, self._loads = ExitStack(), threading.Event(), list[Load]()
        try:
            address, authentication = ranks.from_first(self._connect)
            if ranks.rank:
                os.environ.update(authentication)
                self._stack.enter_context(_shared_connection(address))
            after_stream = self._stack.enter_context(ExitStack())
            import ray

            context = ray.get_runtime_context()
            in_actor = context.worker.mode == ray.WORKER_MODE
            bundles = ranks.gather(
                Bundle(context.get_node_id(), context.get_assigned_resources().get("CPU", 0) if in_actor else 0)
            )
            stream_iterators = ranks.from_first(
                lambda: ray.cloudpickle.dumps(self._open(bundles, resources, open_with))
            )
            block_reader = ray.cloudpickle.loads(stream_iterators)[ranks.rank].block_reader()
            self._stack.callback(block_reader.close)
            after_stream.callback(block_reader.join)
            self.micro_steps = iter(block_reader)
        except BaseException:
            self.close()
            raise

    def note(self, load: Load) -> None:
        self._loads.append(load)

    def close(self) -> None:
        self._closed.set()
        self._stack.close()

    def _connect(self) -> tuple[str, dict[str, str]]:
        self._stack.enter_context(_shared_connection(None))
        mode = {name: os.environ[name] for name in ["RAY_AUTH_MODE"] if name in os.environ}
        return sys.modules["ray"].get_runtime_context().gcs_address, mode

    def _open(self, bundles: list[Bundle], resources: Resources, open_with: Callable[..., Any]) -> Any:
        import ray

        from orchestrator.cluster.event_queue import messenger, open_event_queue
        from orchestrator.cluster.node_requests import NodeRequests
        from orchestrator.driver.pools import Pools

        snapshot, workers, autoscaler = ClusterSnapshot.first(), len(bundles), PoolAutoscaler()
        request = with_cpus(Request(workers, workers, 0), resources, snapshot.capacity(bundles))
        bare = ScalingPlan(workers, 0, 1, 0, prefetch=resources.prefetch)
        plan = refit(request, bare, snapshot.capacity(bundles), snapshot.capacity().present, ActorDemand(_FIRST_ACTORS))
        assert plan is not None
        policy, event_queue = ScalingPolicy(request, plan, autoscaler, outage_seconds=120), open_event_queue()
        policy.workers, policy.worth_growing = dict(enumerate(bundles)), True
        autoscaler.demand = ActorDemand(plan.actors / workers)
        stream_iterators = open_with(plan, messenger(event_queue))
        pools = Pools(
            policy,
            NodeRequests(),
            lambda: ClusterSnapshot.take(snapshot.scaled),
            lambda text: log.info(printable(text)),
        )
        pools.coordinator = stream_iterators[0].actors.coordinator
        thread = threading.Thread(target=self._rescale, args=(pools, event_queue), daemon=True, name="pools")
        thread.start()

        def end() -> None:
            thread.join()
            with suppress(ray.exceptions.RayError):
                if ray.is_initialized():
                    pools.release()
                    ray.get(pools.coordinator.close.remote())
                    for actor in (event_queue, pools.coordinator, *stream_iterators[0].actors.servers):
                        ray.kill(actor)

        self._stack.callback(end)
        return stream_iterators

    def _rescale(self, pools: Any, event_queue: Any) -> None:
        import ray

        remarked = 0.0
        while not self._closed.wait(0.5) and ray.is_initialized():
            for kind, content in ray.get(event_queue.collect.remote(False)):
                pools.hear(kind, content)
                if kind == "hungry" and content > remarked + _SECONDS_BETWEEN_REMARKS:
                    started, remarked = f"{len(pools.policy.actors)} of {pools.policy.plan.actors}", content
                    log.warning(
                        f"No batch for {content:.0f} s: waiting for the actors, of which {started} have started."
                    )
            while self._loads:
                pools.policy.stepped(self._loads.pop(0))
                remarked = 0
            pools.rescale()
