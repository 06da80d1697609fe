"""When a running job changes its size. This only decides, from what it is given, so it is tested without Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot, cpus_of
from orchestrator.cluster.pool_autoscaler import Load, PoolAutoscaler
from orchestrator.cluster.sizing import ActorDemand, Request, ScalingPlan, fit, missing_workers, refit, shortfall
from orchestrator.cluster.stage_policy import StagePolicy
from orchestrator.cluster.stage_pools import StagePool
from orchestrator.text import count

_SETTLING_SECONDS = 10  # nodes that were asked for together arrive a little apart
_CONFIRMING_SECONDS = 2
STALL_SECONDS = 60


class ScalingDecision(NamedTuple):
    kind: Literal["abandon", "restart", "grow", "reopen", "rebuild"]
    """Give a worker up; stop all with a checkpoint; add workers; replace the pools as they drain, or at once."""
    reason: str
    plan: ScalingPlan | None = None


class ScalingPolicy:
    """For one stream, and one group of workers after another. Times are in seconds, on any steady clock."""

    def __init__(self, request: Request, plan: ScalingPlan, autoscaler: PoolAutoscaler, outage_seconds: float) -> None:
        self.request, self.plan, self._autoscaler, self._outage_seconds = request, plan, autoscaler, outage_seconds
        self.workers: dict[int, Bundle] = {}
        self.actors: dict[str, Bundle] = {}
        self.stages = StagePolicy(request.stages)
        self.has_pools = False
        """Not before the first miss, nor while the cache serves every sample. `plan` has those that would start."""
        self.had_pools = False
        self.growing = False
        """Further workers are loading the model."""
        self.starved_seconds = 0.0
        """The longest that a rank has now gone without data."""
        self.worth_growing = False
        """The workers are training, and will be for longer than a restart takes."""
        self.wanted: Sequence[Mapping[str, float]] = ()
        """What to ask the autoscaler for."""
        self._asked = False  # for pools that are not open yet
        self._rebuilds, self._nodes = 0, set[str]()
        self._better: tuple[tuple[int, ...], float] | None = None

    def regrouped(self, plan: ScalingPlan, workers: Sequence[Bundle]) -> None:
        self.plan, self.workers, self.starved_seconds, self._better = plan, dict(enumerate(workers)), 0, None
        self.wanted, self.worth_growing = (), False
        self._autoscaler.reset()

    def opened(self, plan: ScalingPlan) -> None:
        """The pools may have been planned for an earlier group."""
        self.plan, self.actors, self.starved_seconds = replace(plan, workers=self.plan.workers), {}, 0
        self.has_pools, self._asked, self._nodes = True, False, set()
        self.had_pools = True
        self._autoscaler.reset()

    def closed(self) -> None:
        self.actors, self.has_pools, self._asked = {}, False, False

    @property
    def placed(self) -> bool:
        return self.has_pools and len(self.actors) >= self.plan.pooled

    def pools_can_stay(self, snapshot: ClusterSnapshot) -> bool:
        return self.placed and not self._asked and all(snapshot.keeps(one.node) for one in self.actors.values())

    def stepped(self, load: Load) -> None:
        self._rebuilds, self.starved_seconds = 0, 0
        if self.placed and not self._asked:
            self._autoscaler.note(load, self.plan)
        self.stages.stepped(load, self.plan)

    @property
    def unstarted(self) -> list[StagePool]:
        """The room that the decoding and encoding actors will take, while they do not run."""
        plan, pool = self.plan, self.plan.encoders
        if self.has_pools:
            return []
        on_cpu = math.ceil((plan.actors if pool and pool.gpus else plan.pooled) * plan.cpus_each_actor)
        on_gpu = (
            [StagePool.fixed("encoders", pool.actors, pool.gpus, pool.accelerator_type)] if pool and pool.gpus else []
        )
        return [StagePool.fixed("decoders", on_cpu), *on_gpu]

    def decide(self, snapshot: ClusterSnapshot, arrived: Sequence[Bundle], now: float) -> ScalingDecision | None:
        """`arrived` is what the autoscaler has supplied of `wanted`."""
        if (decision := self._decide(snapshot, arrived, now)) is None:
            return None
        self.wanted, self._better, self.starved_seconds = (), None, 0
        if decision.kind not in ("reopen", "rebuild"):
            return decision
        if decision.plan is None:
            return ScalingDecision("restart", f"{decision.reason}, and no encoder fits beside the workers")
        if decision.kind == "rebuild":
            self.closed()
        self._asked = self.has_pools
        self.plan = self.plan if self.has_pools else decision.plan
        return decision

    def _decide(self, snapshot: ClusterSnapshot, arrived: Sequence[Bundle], now: float) -> ScalingDecision | None:
        if any(bundle.node not in snapshot.totals for bundle in self.workers.values()):
            return ScalingDecision("abandon", "A worker's node is gone")
        if any(bundle.node in snapshot.leaving for bundle in self.workers.values()):
            return ScalingDecision("restart", "A worker's node is being taken away")

        pooled, demand = [*self.actors.values(), *arrived], self._autoscaler.demand
        plan = replace(self.plan, avoid=self.plan.avoid.difference(snapshot.totals))  # a node may have come back
        capacity, left = snapshot.capacity([*self.workers.values(), *pooled]), snapshot.capacity(pooled).present
        pools = refit(self.request, plan, capacity, left, demand)
        # Storage is retried for a while before the run stops, which a rebuild would only start again.
        patience = (STALL_SECONDS + self.placed * self._outage_seconds) * 2**self._rebuilds
        if self.has_pools and self.starved_seconds > patience:
            self._rebuilds += 1
            return ScalingDecision("rebuild", f"No data came for {self.starved_seconds:.0f} s", pools)
        if any(bundle.node not in snapshot.totals for bundle in self.actors.values()):
            return ScalingDecision("rebuild", "An actor's node is gone", pools)
        gone, self._nodes = self._nodes - snapshot.totals.keys(), set(snapshot.totals)
        if gone and self.has_pools and not self.placed:  # actors that were to run there would never start
            return ScalingDecision("rebuild", "A node went while the actors started", pools)
        if self._asked:
            return None
        if any(bundle.node in snapshot.leaving for bundle in self.actors.values()):
            return ScalingDecision("reopen", "An actor's node is being taken away", pools)
        if self.growing or not self.worth_growing or self.has_pools != self.placed:
            self.wanted = ()
            return None

        whole, sizes = fit(self.request, capacity, demand), (pools or plan).sizes
        workers, grows = max(plan.workers, whole.workers if whole else 0), False
        if self.has_pools:
            self.wanted = shortfall(self.request, plan, capacity, demand)
            grows = any(new > old for new, old in zip(sizes, plan.sizes, strict=True))
            # Workers that came later than the actors found too few CPUs free.
            crowded = sizes[0] < plan.actors and any(one.cpus < plan.cpus_each for one in self.workers.values())
            resizes = grows or crowded or self._has_spare(demand)
        else:  # only so that the next miss does not wait for actors on nodes that have gone meanwhile
            self.wanted = missing_workers(self.request, plan.workers, capacity)
            resizes = pools is not None and (
                plan.actors * plan.cpus_each_actor > cpus_of(left) or sizes[1] < plan.sizes[1]
            )
        if workers == plan.workers and not resizes:
            self._better = None
            return None
        if self._better is None or self._better[0] != (workers, *sizes):
            self._better = (workers, *sizes), now
        more_workers = workers > plan.workers
        complete = workers == self.request.high if more_workers else self.has_pools and len(arrived) >= len(self.wanted)
        if now - self._better[1] < (_CONFIRMING_SECONDS if complete else _SETTLING_SECONDS):
            return None
        if more_workers:
            return ScalingDecision("grow", f"There is room for {count(workers, 'worker')}", whole)
        return ScalingDecision("reopen", "There is room for more actors" if grows else "Fewer actors are enough", pools)

    def _has_spare(self, demand: ActorDemand) -> bool:
        request, plan = self.request, self.plan
        pool = request.pool(plan.workers, demand)
        decoders = bool(demand.actors) and request.decoders(plan.workers, demand) < plan.actors
        return decoders or bool(pool and demand.encoders and pool.actors < plan.sizes[1])
