"""Which nodes a pool's decoding actors go to, where that matters: beside the shards that they read."""

from collections import Counter
from collections.abc import Iterable

from orchestrator.cluster.capacity import Bundle, ClusterSnapshot
from orchestrator.cluster.sizing import ScalingPlan


def actors_by_node(plan: ScalingPlan, snapshot: ClusterSnapshot, own: Iterable[Bundle] = ()) -> dict[str, int]:
    """Evenly over the free CPUs and those that `own` holds, on the nodes without GPUs first.

    Actors for which no CPU is free are left out.
    """
    cpus = Counter({node: snapshot.free.get(node, {}).get("CPU", 0) for node in snapshot.totals})
    for bundle in own:
        cpus[bundle.node] += bundle.cpus  # type: ignore[assignment]
    nodes = sorted(node for node in cpus if snapshot.keeps(node) and node not in plan.avoid)
    room = {node: int(cpus[node] / plan.cpus_each_actor + 1e-3) if plan.cpus_each_actor else 0 for node in nodes}
    placed = Counter[str]()
    for _ in range(min(plan.actors, sum(room.values()))):
        free = (node for node in nodes if placed[node] < room[node])
        placed[min(free, key=lambda node: (snapshot.totals[node].gpus > 0, placed[node]))] += 1
    return dict(placed)
