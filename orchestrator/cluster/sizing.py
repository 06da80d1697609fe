"""How many workers and actors a job gets, or why the cluster can never supply what it asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.job import Resources
from orchestrator.text import count

_AUTO_CPUS_PER_GPU = 8
_WORKERS_PER_CPU = 2  # CPU workers may share a core, so that two workers can be tried on a laptop
_UNBOUNDED = 10**6


class Nodes(NamedTuple):
    number: int
    cpus: float
    gpus: float


@dataclass(frozen=True)
class Capacity:
    present: Sequence[Nodes]
    possible: Sequence[Nodes]
    """With all that an autoscaler may add."""
    free_cpus: float

    @staticmethod
    def of_cluster() -> "Capacity":
        import ray
        from ray._private.state import state

        alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        present = [Nodes(1, node.get("CPU", 0), node.get("GPU", 0)) for node in alive]
        config = state.get_cluster_config()
        scaled = [
            Nodes(
                group.max_count if group.max_count >= 0 else _UNBOUNDED,
                *map(group.resources.get, ("CPU", "GPU"), (0, 0)),
            )
            for group in (config.node_group_configs if config else ())
        ]
        grows = _cpus(scaled) > _cpus(present) or _gpus(scaled) > _gpus(present)
        return Capacity(present, scaled if grows else present, ray.available_resources().get("CPU", 0))


@dataclass(frozen=True)
class Shape:
    workers: int
    gpus_each: float
    actors: int
    cpus_each: float
    """Reserved by each worker and each actor. Under 1 where they outnumber the CPUs, or they would never all start."""
    remarks: Sequence[str] = ()

    def __str__(self) -> str:
        workers = count(self.workers, "GPU worker" if self.gpus_each else "CPU worker")
        return f"{workers} fed by {count(self.actors, 'CPU actor')}"


def fit(wanted: Resources, micro_batches: int, capacity: Capacity) -> Shape:
    cpus, gpus = _cpus(capacity.possible), _gpus(capacity.possible)
    has = f"the cluster can supply at most {count(int(gpus), 'GPU')} and {count(int(cpus), 'CPU')}"
    gpus_each = float(gpus > 0) if wanted.gpus_per_worker == "auto" else wanted.gpus_per_worker
    if gpus_each and not gpus:
        raise JobError(f"resources.gpus_per_worker is {gpus_each:g}, but {has}. Set it to 0, or add a GPU.")

    room_now, room = _room(capacity.present, gpus_each), _room(capacity.possible, gpus_each)
    if wanted.workers == "auto":
        low, high = 1, max(1, room_now) if gpus_each else 1
    else:
        low, high = (wanted.workers, wanted.workers) if isinstance(wanted.workers, int) else wanted.workers
    if low > room:
        raise JobError(
            f"resources.workers asks for {low}, but {has}, which is room for {room}. Lower it, or add nodes."
        )
    workers = max(low, min(high, room_now if gpus_each else int(_cpus(capacity.present)), micro_batches))
    remarks = []
    if high > micro_batches:
        remarks.append(
            f"A step has {count(micro_batches, 'micro-batch')}, so at most that many of {high} workers are used. "
            "To use more, raise train.batch_size or lower train.micro_batch_size."
        )

    spare = (capacity.free_cpus if room_now >= workers else cpus) - workers
    actors = max(1, int(min(spare, workers * (_AUTO_CPUS_PER_GPU * gpus_each or 1))))
    if wanted.cpus_per_worker != "auto":
        least, most = (
            wanted.cpus_per_worker if isinstance(wanted.cpus_per_worker, tuple) else 2 * (wanted.cpus_per_worker,)
        )
        actors = min(max(actors, math.ceil(workers * least - 1e-9)), math.ceil(workers * most - 1e-9))
        if actors > cpus:
            raise JobError(
                f"resources.cpus_per_worker asks for {actors} CPUs in all, but {has}. Lower it, or set it to auto."
            )

    def all_fit(share: float) -> bool:
        slots = [(nodes, int(nodes.cpus / share)) for nodes in capacity.possible]
        for_workers = sum(nodes.number * min(own, _room([nodes._replace(number=1)], gpus_each)) for nodes, own in slots)
        return for_workers >= workers and sum(nodes.number * own for nodes, own in slots) >= workers + actors

    share = next((share for share in (1, 0.5, 0.25, 0.125) if all_fit(share)), 0)
    return Shape(workers, gpus_each, actors, share, remarks)


def _room(groups: Sequence[Nodes], gpus_each: float) -> int:
    if gpus_each:
        return sum(nodes.number * int(nodes.gpus) * int(1 / gpus_each + 1e-9) for nodes in groups)
    return sum(nodes.number * int(nodes.cpus * _WORKERS_PER_CPU) for nodes in groups)


def _cpus(groups: Sequence[Nodes]) -> float:
    return sum(nodes.number * nodes.cpus for nodes in groups)


def _gpus(groups: Sequence[Nodes]) -> float:
    return sum(nodes.number * nodes.gpus for nodes in groups)
