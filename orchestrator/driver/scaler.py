"""What a launch holds of the cluster: its workers, its stream and its requests for nodes. They outlive any group."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot, Nodes, describe, this_node, unreachable_nodes
from orchestrator.cluster.pool_autoscaler import PoolAutoscaler
from orchestrator.cluster.scaling_policy import ScalingPolicy
from orchestrator.cluster.sizing import Request, ScalingPlan, fit, place_workers, refit, shortfall
from orchestrator.driver.pools import NodeRequests, Pools
from orchestrator.driver.train_worker import Start
from orchestrator.driver.workers import Worker, Workers
from orchestrator.events import Message
from orchestrator.logs import log
from orchestrator.stream.graph import close_stream, open_stream, restart_stream
from orchestrator.stream.iterator import StreamIterator
from orchestrator.telemetry.progress import duration
from orchestrator.training.config import WorkerConfig

_SETTLING_SECONDS = 0.3
_RELEASE_SECONDS = 10
_GONE_SECONDS = 60  # by then Ray has noticed too, or the node is back
_SECONDS_BETWEEN_REMARKS = 60


class Scaler:
    def __init__(self, request: Request, scaled: Sequence[Nodes], outage_seconds: float) -> None:
        self._request, self._scaled, self._gone = request, scaled, frozenset[str]()
        self._node_requests, self._autoscaler, self.workers = NodeRequests(), PoolAutoscaler(), Workers()
        least = ScalingPlan(request.low, request.gpus_each, 1, 1, request.encoders)
        self.policy = ScalingPolicy(request, least, self._autoscaler, outage_seconds)
        self.pools = Pools(self.policy, self._node_requests, self.snapshot)
        self.start_seconds = 0.0
        """The longest that a group has taken to its first step."""
        self._looked_at = 0.0
        self._iterators: Sequence[StreamIterator] = ()

    def snapshot(self) -> ClusterSnapshot:
        if self._gone and time.monotonic() - self._looked_at > _GONE_SECONDS:
            self.look_for_lost_nodes()
        return ClusterSnapshot.take(self._scaled, self._gone)

    def _room(self) -> ClusterSnapshot:
        """Without what is kept for the model stages."""
        return self.policy.stages.reserving(self.snapshot(), self.workers.bundles)

    def look_for_lost_nodes(self) -> None:
        """Snapshots then leave them out, though Ray still counts them."""
        self._gone, self._looked_at = frozenset(unreachable_nodes()), time.monotonic()

    def next_group(self, config: WorkerConfig, stop_level: Callable[[], int], encoding: bool) -> list[Worker]:
        """Its workers by rank, or none if the run is interrupted first. The stream is then at `config.cursor`.

        Workers that have the model go on at once, without those that are still to load it.
        """
        if (plan := self._wait_for_plan(stop_level)) is None:
            return []
        workers, policy = self.workers, self.policy
        snapshot, arrived, others = self._room(), self._node_requests.arrived(), workers.bundles
        new = place_workers(plan, others, snapshot, arrived)
        if stay := policy.pools_can_stay(snapshot) and len(others) + len(new) == plan.workers:
            running = policy.plan
            plan = replace(plan, actors=running.actors, encoders=running.encoders, actor_cpus=running.cpus_each_actor)
        else:
            own, demand = [*arrived, *policy.actors.values()], self._autoscaler.demand
            new = place_workers(plan, others, snapshot, own)
            left = list(snapshot.usable(own, new).values())
            plan = refit(self._request, plan, snapshot.capacity([*others, *own]), left, demand) or plan
        loaded = [worker for worker in workers if worker.ready]
        self.pools.release()
        workers.start(Start(config, bool(loaded), encoding), new, replaces=True)
        if not (ranks := loaded or list(workers)):  # another job has taken the room meanwhile
            return self.next_group(config, stop_level, encoding)
        nodes = [worker.bundle.node for worker in ranks]
        ranks.sort(key=lambda worker: nodes.index(worker.bundle.node))
        self._seek(config, plan := replace(plan, workers=len(ranks)), stay)
        policy.regrouped(plan, [worker.bundle for worker in ranks])
        self._await(lambda: not any(worker.process.unplaced for worker in workers))
        self._iterators[0].actors.coordinator.ranks_placed.remote()
        return ranks

    def join(self, ranks: Sequence[Worker], config: WorkerConfig) -> None:
        self.workers.join(ranks, config, self._iterators)

    def grow(self, plan: ScalingPlan, config: WorkerConfig, encoding: bool) -> int:
        """Start the workers that the plan adds. Returns their number, or 0 if it takes a restart."""
        others = self.workers.bundles
        new = place_workers(plan, others, self._room(), self._node_requests.arrived())
        # A sharded worker's part of the model depends on their number, and an encoder pool may hold the GPUs.
        if config.train.shard or len(others) + len(new) < plan.workers:
            return 0
        self.workers.start(Start(config, True, encoding), new, replaces=False)
        self.pools.release()
        return len(new)

    def close(self) -> None:
        self.pools.release()
        self.workers.dismiss(self.workers)
        try:
            if self._iterators:
                close_stream(self._iterators[0].actors)
            self._take_events()
        finally:
            self.workers.queue.close()

    def _seek(self, config: WorkerConfig, plan: ScalingPlan, pools_stay: bool) -> None:
        if earlier := self._iterators:
            self._iterators = restart_stream(earlier[0].actors, config.stream, config.cursor, plan)
        else:
            self._iterators = open_stream(config.stream, config.cursor, plan, this_node(), self.workers.queue.emit)
        coordinator = self._iterators[0].actors.coordinator
        is_new, self.pools.coordinator = coordinator != self.pools.coordinator, coordinator
        if self.policy.has_pools and not (is_new or pools_stay):
            coordinator.reopen.remote(plan, True)
        if is_new:
            self.policy.stages.closed()
        if is_new or not pools_stay:
            self.policy.closed()

    def _take_events(self) -> None:
        for event in self.workers.poll():
            if isinstance(event, Message):
                log.info(event.text)
            self.pools.handle(event)

    def _wait_for_plan(self, stop_level: Callable[[], int]) -> ScalingPlan | None:
        """For no fewer workers than are left. None if the run is interrupted first."""
        began, remarked, workers = time.monotonic(), None, self.workers
        while not stop_level():
            self._take_events()
            snapshot = self.snapshot()
            workers.dismiss(worker for worker in workers if worker.ended or not snapshot.keeps(worker.bundle.node))
            self._await_release()
            own = [*workers.bundles, *self.policy.actors.values(), *self._node_requests.arrived()]
            capacity = self._room().capacity(own)
            plan = fit(self._request, capacity, self._autoscaler.demand)
            room = plan.workers if plan else 0
            if surplus := list(workers)[room:]:  # two jobs that wait must not hold each other up
                workers.dismiss(surplus)
                continue
            if plan:
                return replace(plan, avoid=self._gone)
            if (self.policy.has_pools or self.policy.stages.running) and self._iterators:
                self._end_pools()
                continue
            self._node_requests.set(shortfall(self._request, None, capacity))
            if remarked is None or time.monotonic() - remarked > _SECONDS_BETWEEN_REMARKS:
                since = "" if remarked is None else f" since {duration(time.monotonic() - began)}"
                source = "the autoscaler was asked for more" if capacity.scales else "add a node, or end another job"
                free, remarked = describe(capacity.present), time.monotonic()
                log.info(f"Waiting{since} for room for {self._request}. {free} are free; {source}.")
            time.sleep(1)
        return None

    def _end_pools(self) -> None:
        """With their stream. Nobody knows how long the wait will be."""
        close_stream(self._iterators[0].actors)
        self._take_events()
        self.workers.released += [*self.policy.actors.values(), *self.policy.stages.actors.values()]
        self._iterators = ()
        self.policy.stages.closed()
        self.policy.closed()

    def _await_release(self) -> None:
        """Ray frees resources within moments, and the next group must not be fitted to less."""
        bundles, self.workers.released = self.workers.released, list[Bundle]()

        def are_free() -> bool:
            snapshot, short = self.snapshot(), Counter[tuple[str, str]]()
            for bundle in filter(lambda bundle: snapshot.keeps(bundle.node), bundles):
                short.update({(bundle.node, "CPU"): bundle.cpus, (bundle.node, "GPU"): bundle.gpus})
            return all(snapshot.free.get(node, {}).get(name, 0) >= need - 1e-3 for (node, name), need in short.items())

        if bundles:
            time.sleep(_SETTLING_SECONDS)
            self._await(are_free)

    def _await(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.1)
