"""Steering a stream's pools from what it reports. Training and users' own loops share this."""

import time
from collections.abc import Callable
from typing import Any

from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.cluster.node_requests import NodeRequests
from orchestrator.cluster.scaling_policy import ScalingDecision, ScalingPolicy


class Pools:
    def __init__(
        self,
        policy: ScalingPolicy,
        node_requests: NodeRequests,
        snapshot: Callable[[], ClusterSnapshot],
        say: Callable[[str], None],
    ) -> None:
        self.policy, self.snapshot, self._node_requests, self._say = policy, snapshot, node_requests, say
        self.coordinator: Any = None
        self._execution, self._opened_at = 0, time.monotonic()

    def hear(self, kind: str, content: Any) -> None:
        policy = self.policy
        if kind == "opened":
            self._execution, self._opened_at = content[0], time.monotonic()
            policy.opened(content[1])
        elif kind == "actor" and content[0] == self._execution:
            policy.actors[content[1]] = content[2]
        elif kind == "hungry":  # for any execution, since an older one may still be draining
            policy.starved_seconds = max(policy.starved_seconds, min(content, time.monotonic() - self._opened_at))

    def rescale(self, stopping: bool = False) -> ScalingDecision | None:
        """Resize the pools if they need it. Returns a move that concerns the workers."""
        decision = self.policy.decide(self.snapshot(), self._node_requests.arrived(), time.monotonic())
        self._node_requests.set(() if stopping else self.policy.wanted)
        if decision is None or decision.plan is None:
            return decision
        if self.coordinator and not stopping:
            self._say(f"{decision.reason}. Going on with {decision.plan.pools}.")
            self.coordinator.reopen.remote(decision.plan, decision.kind == "rebuild")
        return None

    def release(self) -> None:
        self._node_requests.set(())
