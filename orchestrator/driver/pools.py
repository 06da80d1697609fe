"""Scaling a stream's pools from what it reports. Training and users' own loops share this."""

import time
from collections.abc import Callable

from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.cluster.node_requests import NodeRequests
from orchestrator.cluster.scaling_policy import ScalingDecision, ScalingPolicy
from orchestrator.events import ActorPlaced, Event, ExecutionOpened, Starved, StreamOpened
from orchestrator.lazy import ray
from orchestrator.logs import log


class Pools:
    def __init__(self, policy: ScalingPolicy, requests: NodeRequests, snapshot: Callable[[], ClusterSnapshot]) -> None:
        self.policy, self.snapshot, self._requests = policy, snapshot, requests
        self.coordinator: ray.actor.ActorHandle | None = None
        self._execution, self._opened_at = 0, time.monotonic()

    def handle(self, event: Event) -> None:
        policy = self.policy
        match event:
            case StreamOpened(coordinator):
                self.coordinator = coordinator
            case ExecutionOpened(execution, plan):
                self._execution, self._opened_at = execution, time.monotonic()
                policy.opened(plan)
            case ActorPlaced(execution, actor, bundle) if execution == self._execution:
                policy.actors[actor] = bundle
            case Starved(seconds):  # for any execution, since an older one may still be draining
                policy.starved_seconds = max(policy.starved_seconds, min(seconds, time.monotonic() - self._opened_at))

    def rescale(self, stopping: bool = False) -> ScalingDecision | None:
        """Resize the pools if they need it. Returns a decision that concerns the workers."""
        decision = self.policy.decide(self.snapshot(), self._requests.arrived(), time.monotonic())
        self._requests.set(() if stopping else self.policy.wanted)
        if decision is None or decision.plan is None:
            return decision
        if self.coordinator and not stopping:
            log.info(f"{decision.reason}. Going on with {decision.plan.pools}.")
            self.coordinator.reopen.remote(decision.plan, decision.kind == "rebuild")
        return None

    def release(self) -> None:
        self._requests.set(())
