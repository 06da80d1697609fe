"""How a plan's pools are divided among Ray Data executions, and the nodes that their decoding actors go to."""

import math
from collections import Counter
from typing import NamedTuple

from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.cluster.sizing import ScalingPlan

# An executor moves 40 to 100 blocks a second, which is what so many ask for.
_ACTORS_PER_EXECUTION = 32
_WORKERS_PER_EXECUTION = 16


class Share(NamedTuple):
    """One execution's actors."""

    actors: int
    encoders: int = 0
    node: str | None = None
    """Where they run, unless Ray chooses."""


def actors_by_node(plan: ScalingPlan, snapshot: ClusterSnapshot) -> dict[str, int]:
    """Evenly over the free CPUs, on the nodes without GPUs first. Actors for which no CPU is free are left out."""
    nodes = sorted(node for node in snapshot.totals if snapshot.keeps(node) and node not in plan.avoid)
    if not plan.cpus_each_actor:  # an actor that reserves nothing could land anywhere, a small head included
        return {max(nodes, key=lambda node: snapshot.totals[node].cpus): plan.actors} if nodes else {}
    room = {node: int(snapshot.free.get(node, {}).get("CPU", 0) / plan.cpus_each_actor + 1e-3) for node in nodes}
    placed = Counter[str]()
    for _ in range(min(plan.actors, sum(room.values()))):
        free = (node for node in nodes if placed[node] < room[node])
        placed[min(free, key=lambda node: (snapshot.totals[node].gpus > 0, placed[node]))] += 1
    return dict(placed)


def shares_of(plan: ScalingPlan, nodes: dict[str, int], beside_shards: bool) -> list[Share]:
    """One for each of `nodes` where decoders should run beside the shard servers, and otherwise as few as will do."""
    actors, encoders = plan.sizes
    if not plan.cpus_each_actor and nodes:
        return [Share(actors, encoders, next(iter(nodes)))]
    if beside_shards and not encoders and nodes:
        unplaced = actors - sum(nodes.values())
        return [Share(own, 0, node) for node, own in [*nodes.items(), (None, unplaced)] if own]
    needed = math.ceil(max(actors / _ACTORS_PER_EXECUTION, plan.workers / _WORKERS_PER_EXECUTION))
    number = min(needed, actors, encoders or actors)
    return [Share((actors + at) // number, (encoders + at) // number) for at in range(number)]
