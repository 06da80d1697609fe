"""The pools of the model stages: what a job asks for, and the room that they take from its workers and other actors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os.path import basename

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot, Nodes
from orchestrator.sources.user_stages import MAX_POOLS, Stages
from orchestrator.text import count

STAGE_POOLS = tuple(f"stage_pool_{number}" for number in range(MAX_POOLS))
"""The names under which the seconds of each pool's actors are timed."""
_MOST_AUTO_GPU_ACTORS, _MOST_AUTO_CPU_ACTORS = 4, 32  # for each worker
_ROUNDING = 1e-6


@dataclass(frozen=True)
class StagePool:
    name: str
    setting: str | None
    """The key that sizes it. None for the pool that only reads images."""
    actors: int
    least: int
    most: int | None
    """None for a few to each worker."""
    gpus: float = 0
    accelerator_type: str | None = None
    cpus: float = 0
    """Reserved by each actor on CPU. 0 where they must share the others'."""

    @staticmethod
    def fixed(name: str, actors: int, gpus: float = 0, accelerator_type: str | None = None) -> "StagePool":
        """For the room that other actors take."""
        return StagePool(name, None, actors, actors, actors, gpus, accelerator_type, int(not gpus))

    def allowed(self, wish: int, workers: int) -> int:
        most = self.most or workers * (_MOST_AUTO_GPU_ACTORS if self.gpus else _MOST_AUTO_CPU_ACTORS)
        return max(self.least, min(wish, most))

    def room_on(self, nodes: Nodes) -> int:
        """On one of them."""
        if not self.gpus:
            return max(0, int(nodes.cpus + _ROUNDING))
        if self.accelerator_type not in (None, nodes.accelerator) or nodes.gpus <= 0:
            return 0
        return int(nodes.gpus) * int(1 / self.gpus + _ROUNDING) + int(nodes.gpus % 1 / self.gpus + _ROUNDING)

    def __str__(self) -> str:
        where = f"{self.gpus:g} {self.accelerator_type or 'GPU'} each" if self.gpus else "CPU"
        return f"{count(self.actors, 'actor')} of {self.name} on {where}"


def pools_of(stages: Stages) -> tuple[StagePool, ...]:
    """At their smallest."""
    pools = []
    for owner, _ in stages.pools:
        if owner is None:
            pools.append(StagePool("the stages' image reader", None, 1, 1, None, cpus=1))
            continue
        stage, gpus = owner.stage, owner.stage.gpu_share
        sizes = stage.actors
        least, most = (
            (1, None) if sizes is None or sizes == "auto" else (sizes, sizes) if isinstance(sizes, int) else sizes
        )
        key = f"data.stages.{owner.place}.actors"
        pools.append(
            StagePool(basename(owner.name), key, least, least, most, gpus, stage.accelerator_type, int(not gpus))
        )
    return tuple(pools)


def place(pools: Iterable[StagePool], groups: Sequence[Nodes]) -> tuple[list[Nodes], list[StagePool]]:
    """What the pools leave of the nodes, and the pool of each actor that finds no room.

    Actors fill the shared GPUs and the small nodes first, which leaves whole ones to the workers.
    """
    left, homeless = list(groups), []
    for pool in sorted(pools, key=lambda pool: (pool.accelerator_type is None, -pool.gpus)):
        for _ in range(pool.actors if pool.gpus or pool.cpus else 0):
            if not (fitting := [at for at, nodes in enumerate(left) if nodes.number and pool.room_on(nodes)]):
                homeless.append(pool)
                continue
            at = min(fitting, key=lambda at: (not (pool.gpus and left[at].gpus % 1), left[at].gpus, -left[at].cpus))
            nodes = left[at]
            used = nodes._replace(number=1, cpus=nodes.cpus - pool.cpus, gpus=round(nodes.gpus - pool.gpus, 4))
            left[at] = used
            left += [nodes._replace(number=nodes.number - 1)] if nodes.number > 1 else []
    return left, homeless


def reserving(snapshot: ClusterSnapshot, pools: Sequence[StagePool], workers: Iterable[Bundle] = ()) -> ClusterSnapshot:
    """As if these actors, which have not started, had. Where no node can be added, they may displace `workers`."""
    if not any(pool.actors for pool in pools):
        return snapshot
    usable = snapshot.usable()
    left, homeless = place(pools, list(usable.values()))
    if any(pool.gpus for pool in homeless) and not snapshot.capacity().scales:
        usable = snapshot.usable(workers)
        left, _ = place(pools, list(usable.values()))
    free = {node: dict(own) for node, own in snapshot.free.items()}
    for (node, before), after in zip(usable.items(), left, strict=True):
        own = free.setdefault(node, {})
        own |= {
            "CPU": own.get("CPU", 0) - before.cpus + after.cpus,
            "GPU": own.get("GPU", 0) - before.gpus + after.gpus,
        }
    return replace(snapshot, free=free)
