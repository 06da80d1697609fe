"""When a running job changes its size. This only decides, from what it is given, so it is tested without Ray."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot
from orchestrator.cluster.pool_autoscaler import Load, PoolAutoscaler
from orchestrator.cluster.sizing import ActorDemand, Request, ScalingPlan, fit, refit, shortfall
from orchestrator.text import count

_SETTLING_SECONDS = 10  # nodes that were asked for together arrive a little apart
_CONFIRMING_SECONDS = 2
_STALL_SECONDS = 60


class ScalingDecision(NamedTuple):
    kind: Literal["abandon", "restart", "reopen", "rebuild"]
    """Give the workers up; stop them with a checkpoint; replace the pools as they drain; replace them at once."""
    reason: str
    plan: ScalingPlan | None = None


class ScalingPolicy:
    """For one group of workers. Times are in seconds, on any steady clock."""

    def __init__(self, request: Request, plan: ScalingPlan, autoscaler: PoolAutoscaler, outage_seconds: float) -> None:
        self.request, self.plan, self._autoscaler, self._outage_seconds = request, plan, autoscaler, outage_seconds
        self.workers: dict[int, Bundle] = {}
        self.actors: dict[str, Bundle] = {}
        self.starved_seconds = 0.0
        """The longest that a rank has now gone without data."""
        self.worth_growing = False
        """The workers are training, and will be for longer than a restart takes."""
        self.wanted: Sequence[Mapping[str, float]] = ()
        """What to ask the autoscaler for."""
        self._asked = True  # for pools that are not open yet
        self._rebuilds = 0
        self._better: tuple[tuple[int, ...], float] | None = None

    def opened(self, plan: ScalingPlan) -> None:
        self.plan, self.actors, self.starved_seconds, self._asked = plan, {}, 0, False
        self._autoscaler.reset()

    def stepped(self, load: Load) -> None:
        self._rebuilds, self.starved_seconds = 0, 0
        if len(self.actors) >= self.plan.pooled and not self._asked:
            self._autoscaler.note(load, self.plan)

    def decide(self, snapshot: ClusterSnapshot, arrived: Sequence[Bundle], now: float) -> ScalingDecision | None:
        """`arrived` is what the autoscaler has supplied of `wanted`."""
        decision = self._decide(snapshot, arrived, now)
        if decision and decision.kind in ("reopen", "rebuild") and decision.plan is None:
            decision = ScalingDecision("restart", f"{decision.reason}, and no encoder fits beside the workers")
        if decision:
            self.wanted, self._better, self._asked, self.starved_seconds = (), None, True, 0
        return decision

    def _decide(self, snapshot: ClusterSnapshot, arrived: Sequence[Bundle], now: float) -> ScalingDecision | None:
        if any(bundle.node not in snapshot.totals for bundle in self.workers.values()):
            return ScalingDecision("abandon", "A worker's node is gone")
        if any(bundle.node in snapshot.leaving for bundle in self.workers.values()):
            return ScalingDecision("restart", "A worker's node is being taken away")

        pooled, demand = [*self.actors.values(), *arrived], self._autoscaler.demand
        capacity = snapshot.capacity([*self.workers.values(), *pooled])
        pools = refit(self.request, self.plan, capacity, snapshot.capacity(pooled).present, demand)
        placed = len(self.actors) >= self.plan.pooled
        # Storage is retried for a while before the run stops, which a rebuild would only start again.
        if self.starved_seconds > (_STALL_SECONDS + placed * self._outage_seconds) * 2**self._rebuilds:
            self._rebuilds += 1
            return ScalingDecision("rebuild", f"No data came for {self.starved_seconds:.0f} s", pools)
        if any(bundle.node not in snapshot.totals for bundle in self.actors.values()):
            self.actors = {}
            return ScalingDecision("rebuild", "An actor's node is gone", pools)
        if self._asked:
            return None
        if any(bundle.node in snapshot.leaving for bundle in self.actors.values()):
            return ScalingDecision("reopen", "An actor's node is being taken away", pools)
        if not (placed and self.worth_growing):
            self.wanted = ()
            return None

        self.wanted = shortfall(self.request, self.plan, capacity, demand)
        whole = fit(self.request, capacity, demand)
        workers, sizes = max(self.plan.workers, whole.workers if whole else 0), (pools or self.plan).sizes
        grows = any(new > old for new, old in zip(sizes, self.plan.sizes, strict=True))
        if workers == self.plan.workers and not grows and not self._has_spare(demand):
            self._better = None
            return None
        if self._better is None or self._better[0] != (workers, *sizes):
            self._better = (workers, *sizes), now
        more_workers = workers > self.plan.workers
        complete = workers == self.request.high if more_workers else len(arrived) >= len(self.wanted)
        if now - self._better[1] < (_CONFIRMING_SECONDS if complete else _SETTLING_SECONDS):
            return None
        if more_workers:
            return ScalingDecision("restart", f"There is room for {count(workers, 'worker')}")
        return ScalingDecision("reopen", "There is room for more actors" if grows else "Fewer actors are enough", pools)

    def _has_spare(self, demand: ActorDemand) -> bool:
        request, plan = self.request, self.plan
        pool = request.pool(plan.workers, demand)
        decoders = bool(demand.actors) and request.decoders(plan.workers, demand) < plan.actors
        return decoders or bool(pool and demand.encoders and pool.actors < plan.sizes[1])
