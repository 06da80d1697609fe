"""When the model stages' pools change their size. They do so apart from the others, since their models must load."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot
from orchestrator.cluster.pool_autoscaler import Load, StageAutoscaler
from orchestrator.cluster.sizing import ScalingPlan, bundle_of, cpus_in_reach
from orchestrator.cluster.stage_pools import StagePool, place, reserving

_CONFIRMING_SECONDS = 2
_SETTLING_SECONDS = 10
_UNPLACED_SECONDS = 30


class StageDecision(NamedTuple):
    reason: str
    pools: tuple[StagePool, ...] | None
    """None if the workers must make room."""
    at_once: bool = False


class StagePolicy:
    def __init__(self, least: tuple[StagePool, ...]) -> None:
        self.pools = self._least = least
        self.actors: dict[tuple[int, str], Bundle] = {}
        """By pool and id."""
        self.running = self._asked = False
        self.wanted: Sequence[Mapping[str, float]] = ()
        """What to ask the autoscaler for."""
        self._autoscaler = StageAutoscaler()
        self._better: tuple[object, float] | None = None
        self._unplaced_since: float | None = None

    def opened(self, pools: tuple[StagePool, ...]) -> None:
        self.closed()
        self.pools, self.running = pools, True
        self._autoscaler.reset()

    def closed(self) -> None:
        self.actors, self.running, self._asked, self._unplaced_since, self.wanted = {}, False, False, None, ()

    @property
    def _placed(self) -> Counter[int]:
        return Counter(pool for pool, _ in self.actors)

    @property
    def _is_whole(self) -> bool:
        return all(self._placed[number] >= pool.actors for number, pool in enumerate(self.pools))

    def stepped(self, load: Load, plan: ScalingPlan) -> None:
        if self.running and self._is_whole and not self._asked:
            self._autoscaler.note(load, replace(plan, stages=self.pools))

    def reserving(self, snapshot: ClusterSnapshot, workers: Sequence[Bundle]) -> ClusterSnapshot:
        """The cluster as the rest of the job may use it. The pools may start at any time, so their room is kept."""
        sizes = zip(self.pools, self.pools if self.running else self._least, strict=True)
        waiting = [replace(pool, actors=max(0, own.actors - self._placed[at])) for at, (pool, own) in enumerate(sizes)]
        return reserving(snapshot, waiting, workers)

    def decide(
        self,
        snapshot: ClusterSnapshot,
        others: Sequence[StagePool],
        workers: int,
        arrived: Sequence[Bundle],
        now: float,
    ) -> StageDecision | None:
        """`others` stand for the job's actors that have not started. `arrived` is what was supplied of `wanted`."""
        if not self.running or self._asked:
            return None
        if (decision := self._decide(reserving(snapshot, others), workers, arrived, now)) is not None:
            self.wanted, self._better, self._unplaced_since = (), None, None
            self._asked = decision.pools is not None
        return decision

    def _decide(
        self, snapshot: ClusterSnapshot, workers: int, arrived: Sequence[Bundle], now: float
    ) -> StageDecision | None:
        wishes = [pool.allowed(self._autoscaler.wish(at) or pool.actors, workers) for at, pool in enumerate(self.pools)]
        pools, is_short = self._fitted(wishes, snapshot, arrived)
        if any(not snapshot.keeps(one.node) for one in self.actors.values()):
            is_gone = any(one.node not in snapshot.totals for one in self.actors.values())
            return StageDecision(f"A stage's node is {'gone' if is_gone else 'being taken away'}", pools, is_gone)
        capacity, sizes = snapshot.capacity([*self.actors.values(), *arrived]), [pool.actors for pool in self.pools]
        if not self._is_whole:
            self.wanted, self._unplaced_since = (), self._unplaced_since or now
            if now - self._unplaced_since < _UNPLACED_SECONDS or capacity.scales:  # Ray asks for actors that wait
                return None
            if is_short:
                return StageDecision("A stage finds no GPU", None)
            pairs = list(zip(pools, self.pools, strict=True))
            if not any(new.actors < old.actors or new.cpus < old.cpus for new, old in pairs):
                return None  # they are only slow to start
            return StageDecision("Not all of the stages' actors found room", pools, True)
        self._unplaced_since = None
        self.wanted = [
            bundle_of(pool.gpus, pool.accelerator_type)
            for pool, wish in zip(self.pools, wishes, strict=True)
            for reach in [sum(one.number * pool.room_on(one) for one in capacity.possible)]
            for _ in range(min(wish, reach if pool.gpus else int(cpus_in_reach(capacity))) - pool.actors)
            if capacity.scales
        ]
        new = [pool.actors for pool in pools]
        grows = any(one > old for one, old in zip(new, sizes, strict=True))
        if not (grows or any(wish < old for wish, old in zip(wishes, sizes, strict=True))):
            self._better = None
            return None
        if self._better is None or self._better[0] != new:
            self._better = new, now
        if now - self._better[1] < (_CONFIRMING_SECONDS if len(arrived) >= len(self.wanted) else _SETTLING_SECONDS):
            return None
        return StageDecision("A stage needs more actors" if grows else "Fewer actors are enough for a stage", pools)

    def _fitted(
        self, wishes: Sequence[int], snapshot: ClusterSnapshot, arrived: Sequence[Bundle]
    ) -> tuple[tuple[StagePool, ...], bool]:
        """As near to the wishes as there is room, and whether a pool on GPUs has room for no actor at all."""
        groups = list(snapshot.usable([*self.actors.values(), *arrived]).values())
        least = [replace(pool, actors=pool.least, cpus=int(not pool.gpus)) for pool in self.pools]
        groups, homeless = place(least, groups)
        pools, is_short = [], False
        for pool, wish in zip(least, wishes, strict=True):
            if lacking := homeless.count(pool):
                is_short |= bool(pool.gpus) and lacking == pool.actors
                pools.append(
                    replace(pool, actors=max(1, pool.actors - lacking)) if pool.gpus else replace(pool, cpus=0)
                )
                continue
            groups, left_out = place([replace(pool, actors=wish - pool.actors)], groups)
            pools.append(replace(pool, actors=wish - len(left_out)))
        return tuple(pools), is_short
