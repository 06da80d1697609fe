"""Scaling a stream's pools, and asking the autoscaler for nodes. Training and users' own loops share this."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot
from orchestrator.cluster.scaling_policy import ScalingDecision, ScalingPolicy
from orchestrator.events import (
    ActorPlaced,
    Event,
    ExecutionOpened,
    PoolsIdle,
    StageActorPlaced,
    StagePoolsChanged,
    StagesAwaited,
    Starved,
)
from orchestrator.lazy import ray
from orchestrator.logs import log

_AWAITED_SECONDS = 15


class NodeRequests:
    """Each missing worker or actor is one pending placement group.

    Unlike `request_resources`, these add to other jobs' requests, end with the job, and hold what arrives for it.
    """

    def __init__(self) -> None:
        self._groups: list[tuple[Mapping[str, float], Any]] = []

    def set(self, bundles: Sequence[Mapping[str, float]]) -> None:
        missing, kept = list(bundles), []
        for bundle, group in self._groups:
            if bundle in missing:
                missing.remove(bundle)
                kept.append((bundle, group))
            else:
                ray.util.remove_placement_group(group)
        self._groups = kept + [(bundle, ray.util.placement_group([dict(bundle)])) for bundle in missing]

    def arrived(self) -> list[Bundle]:
        tables = [(bundle, ray.util.placement_group_table(group)) for bundle, group in self._groups]
        return [
            Bundle(table["bundles_to_node_id"][0], bundle.get("CPU", 0), bundle.get("GPU", 0))
            for bundle, table in tables
            if table["state"] == "CREATED"
        ]


class Pools:
    def __init__(self, policy: ScalingPolicy, requests: NodeRequests, snapshot: Callable[[], ClusterSnapshot]) -> None:
        self.policy, self.snapshot, self._requests = policy, snapshot, requests
        self.coordinator: ray.actor.ActorHandle | None = None
        self._execution, self._opened_at, self._stage_requests = 0, time.monotonic(), NodeRequests()
        self._awaited = "", 0.0

    def handle(self, event: Event) -> None:
        policy = self.policy
        match event:
            case ExecutionOpened(execution, plan):
                self._execution, self._opened_at = execution, time.monotonic()
                policy.opened(plan)
            case ActorPlaced(execution, actor, bundle) if execution == self._execution and policy.has_pools:
                policy.actors[actor] = bundle
            case PoolsIdle():
                policy.closed()
            case StagePoolsChanged(pools) if pools:
                policy.stages.opened(pools)
            case StagePoolsChanged():
                policy.stages.closed()
            case StageActorPlaced(pool, actor, bundle) if policy.stages.running:
                policy.stages.actors[pool, actor] = bundle
            case StagesAwaited(names):  # new decoding actors would not help
                self._opened_at, policy.starved_seconds = time.monotonic(), 0
                self._awaited = names, self._opened_at
            case Starved(seconds):  # for any execution, since an older one may still be draining
                policy.starved_seconds = max(policy.starved_seconds, min(seconds, time.monotonic() - self._opened_at))

    @property
    def awaited_stages(self) -> str:
        """Their names, if they have work."""
        return self._awaited[0] if time.monotonic() - self._awaited[1] < _AWAITED_SECONDS else ""

    def rescale(self) -> ScalingDecision | None:
        """Resize the pools if they need it. Returns a decision that concerns the workers."""
        policy, snapshot = self.policy, self.snapshot()
        if decision := self._rescale_stages(snapshot):
            return decision
        snapshot = policy.stages.reserving(snapshot, list(policy.workers.values()))
        decision = policy.decide(snapshot, self._requests.arrived(), time.monotonic())
        if decision and decision.kind == "grow":  # the nodes that have arrived stay held for the new workers
            return decision
        self._requests.set(self.policy.wanted)
        if decision is None or decision.plan is None:
            return decision
        if self.coordinator:
            if self.policy.has_pools or decision.kind == "rebuild":
                log.info(f"{decision.reason}. Going on with {decision.plan.pools}.")
            self.coordinator.reopen.remote(decision.plan, decision.kind == "rebuild")
        return None

    def _rescale_stages(self, snapshot: ClusterSnapshot) -> ScalingDecision | None:
        policy, arrived = self.policy, self._stage_requests.arrived()
        decision = policy.stages.decide(snapshot, policy.unstarted, policy.plan.workers, arrived, time.monotonic())
        self._stage_requests.set(policy.stages.wanted)
        if decision and decision.pools and self.coordinator:
            log.info(f"{decision.reason}. Going on with {' and '.join(map(str, decision.pools))}.")
            self.coordinator.resize_stages.remote(decision.pools, decision.at_once)
        elif decision and policy.plan.workers > policy.request.low:
            return ScalingDecision("restart", f"{decision.reason} beside the workers")
        return None

    def release(self) -> None:
        self._requests.set(())
        self._stage_requests.set(())
