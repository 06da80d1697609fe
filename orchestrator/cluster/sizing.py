"""How many workers and actors a job gets, or why the cluster can never supply what it asks for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.job import EncoderPool, Resources
from orchestrator.text import count

_AUTO_CPUS_PER_GPU = 8
_WORKERS_PER_CPU = 2  # CPU workers may share a core, so that two workers can be tried on a laptop
_UNBOUNDED = 10**6


class Nodes(NamedTuple):
    number: int
    cpus: float
    gpus: float
    accelerator: str | None = None

    @staticmethod
    def of(number: int, resources: Mapping[str, float]) -> "Nodes":
        kinds = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
        return Nodes(number, resources.get("CPU", 0), resources.get("GPU", 0), kinds[0] if kinds else None)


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

        present = [Nodes.of(1, node["Resources"]) for node in ray.nodes() if node["Alive"]]
        config = state.get_cluster_config()
        scaled = [
            Nodes.of(group.max_count if group.max_count >= 0 else _UNBOUNDED, group.resources)
            for group in (config.node_group_configs if config else ())
        ]
        grows = _cpus(scaled) > _cpus(present) or _gpus(scaled) > _gpus(present)
        return Capacity(present, scaled if grows else present, ray.available_resources().get("CPU", 0))

    def __str__(self) -> str:
        kinds = sorted({nodes.accelerator for nodes in self.possible if nodes.accelerator and nodes.gpus})
        gpus = count(int(_gpus(self.possible)), "GPU") + (f" ({', '.join(kinds)})" if kinds else "")
        return f"the cluster can supply at most {gpus} and {count(int(_cpus(self.possible)), 'CPU')}"


@dataclass(frozen=True)
class Shape:
    workers: int
    gpus_each: float
    actors: int
    cpus_each: float
    """Reserved by each worker and each actor. Under 1 where they outnumber the CPUs, or they would never all start."""
    remarks: Sequence[str] = ()
    encoders: EncoderPool | None = None
    accelerator_type: str | None = None
    """The workers'."""

    def __str__(self) -> str:
        workers = count(self.workers, "GPU worker" if self.gpus_each else "CPU worker")
        return f"{workers} fed by {count(self.actors, 'CPU actor')}" + (
            f" and {self.encoders}" if self.encoders else ""
        )


def fit(wanted: Resources, micro_batches: int, capacity: Capacity) -> Shape:
    gpus, kind = _gpus(capacity.possible), wanted.accelerator_type
    gpus_each = float(gpus > 0 or bool(kind)) if wanted.gpus_per_worker == "auto" else wanted.gpus_per_worker
    if kind and not _room(capacity.possible, gpus_each or 1, kind):
        raise JobError(f"resources.accelerator_type is {kind}, but {capacity}. Correct or remove it.")
    if gpus_each and not gpus:
        raise JobError(f"resources.gpus_per_worker is {gpus_each:g}, but {capacity}. Set it to 0, or add a GPU.")

    pool = None if wanted.encoders == "trainer" else _checked(wanted.encoders, capacity)
    if pool and pool.gpus and pool.accelerator_type and gpus_each and not kind:
        # Workers are placed first, and one that took the pool's kind of GPU would leave the pool waiting for ever.
        others = {nodes.accelerator for nodes in capacity.possible if nodes.gpus} - {pool.accelerator_type}
        if len(others) > 1 or None in others:
            raise JobError(
                f"With a pool on {pool.accelerator_type}, set the workers' resources.accelerator_type: {capacity}."
            )
        kind = next(iter(others), None)
    room_now, room = (_room(groups, gpus_each, kind, pool) for groups in (capacity.present, capacity.possible))
    if wanted.workers == "auto":
        low, high = 1, max(1, room_now) if gpus_each else 1
    else:
        low, high = (wanted.workers, wanted.workers) if isinstance(wanted.workers, int) else wanted.workers
    if pool and room < low <= _room(capacity.possible, gpus_each, kind):
        raise JobError(
            f"resources.encoders leaves room for {count(room, 'worker')}, not {low}: {capacity}. "
            "Shrink the pool, or share a GPU by lowering resources.gpus_per_worker."
        )
    if low > room:
        raise JobError(
            f"resources.workers asks for {low}, but {capacity}, which is room for {room}. Lower it, or add nodes."
        )
    workers = max(low, min(high, room_now if gpus_each else int(_cpus(capacity.present)), micro_batches))
    remarks = []
    if high > micro_batches:
        remarks.append(
            f"A step has {count(micro_batches, 'micro-batch')}, so at most that many of {high} workers are used. "
            "To use more, raise train.batch_size or lower train.micro_batch_size."
        )
    encoders = pool.actors if pool else 0
    spare = (capacity.free_cpus if room_now >= workers else _cpus(capacity.possible)) - workers - encoders
    actors = _actors(wanted, workers, min(spare, workers * (_AUTO_CPUS_PER_GPU * gpus_each or 1)), capacity)
    share = _share(workers, gpus_each, actors + encoders, capacity)
    return Shape(workers, gpus_each, actors, share, remarks, pool, kind if gpus_each else None)


def fit_fill(wanted: Resources, capacity: Capacity) -> Shape:
    """For filling the cache: the job's encoder pool, or else an encoder on each GPU, or else on the CPUs."""
    gpus = 0 if wanted.gpus_per_worker == 0 else int(_gpus(capacity.present) or min(1, _gpus(capacity.possible)))
    whatever = EncoderPool(actors=gpus or max(1, int(capacity.free_cpus * 0.8)), gpus=min(1, gpus))
    pool = _checked(whatever if wanted.encoders == "trainer" else wanted.encoders, capacity)
    enough = pool.actors * (_AUTO_CPUS_PER_GPU * float(pool.gpus) or 0.25)
    actors = _actors(wanted, 1, min(capacity.free_cpus - pool.actors, enough), capacity)
    return Shape(0, float(pool.gpus), actors, _share(0, 0, actors + pool.actors, capacity), encoders=pool)


def _checked(pool: EncoderPool, capacity: Capacity) -> EncoderPool:
    if pool.gpus == "auto":
        pool = pool.model_copy(update={"gpus": float(_gpus(capacity.possible) > 0 or bool(pool.accelerator_type))})
    if pool.actors > _room(capacity.possible, float(pool.gpus), pool.accelerator_type):
        raise JobError(f"resources.encoders asks for {pool}, but {capacity}. Shrink the pool, or set its gpus to 0.")
    return pool


def _actors(wanted: Resources, workers: int, automatic: float, capacity: Capacity) -> int:
    actors, given = max(1, int(automatic)), wanted.cpus_per_worker
    if given == "auto":
        return actors
    least, most = (
        max(1, math.ceil(workers * one - 1e-9)) for one in (given if isinstance(given, tuple) else (given,) * 2)
    )
    if least > _cpus(capacity.possible):
        raise JobError(
            f"resources.cpus_per_worker asks for {least} CPUs in all, but {capacity}. Lower it, or set it to auto."
        )
    return min(max(actors, least), most, int(_cpus(capacity.possible)))


def _share(workers: int, gpus_each: float, actors: int, capacity: Capacity) -> float:
    def all_fit(share: float) -> bool:
        slots = [(nodes, int(nodes.cpus / share)) for nodes in capacity.possible]
        for_workers = sum(nodes.number * min(own, _room([nodes._replace(number=1)], gpus_each)) for nodes, own in slots)
        return for_workers >= workers and sum(nodes.number * own for nodes, own in slots) >= workers + actors

    return next((share for share in (1, 0.5, 0.25, 0.125) if all_fit(share)), 0)


def _room(groups: Sequence[Nodes], gpus_each: float, kind: str | None = None, pool: EncoderPool | None = None) -> int:
    """How many workers fit, once the pool has its GPUs."""
    if not gpus_each:
        return sum(nodes.number * int(nodes.cpus * _WORKERS_PER_CPU) for nodes in groups)
    pool_gpus = float(pool.gpus) if pool else 0
    room, unplaced = 0, pool.actors if pool and pool_gpus else 0
    whole = int(1 / gpus_each + 1e-9)
    for nodes in sorted(groups, key=lambda nodes: kind in (None, nodes.accelerator)):  # the pool takes others first
        untouched, shared = nodes.number * int(nodes.gpus), 0
        while unplaced and untouched and pool and pool.accelerator_type in (None, nodes.accelerator):
            placed = min(unplaced, int(1 / pool_gpus + 1e-9))
            unplaced, untouched = unplaced - placed, untouched - 1
            shared += int((1 - placed * pool_gpus) / gpus_each + 1e-9)
        if kind in (None, nodes.accelerator):
            room += untouched * whole + shared
    return room


def _cpus(groups: Sequence[Nodes]) -> float:
    return sum(nodes.number * nodes.cpus for nodes in groups)


def _gpus(groups: Sequence[Nodes]) -> float:
    return sum(nodes.number * nodes.gpus for nodes in groups)
