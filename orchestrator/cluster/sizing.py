"""How many workers and actors a job gets, or why the cluster can never supply what it asks for."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.cluster.capacity import NODE_LABEL, Bundle, Capacity, ClusterSnapshot, Nodes, cpus_of, gpus_of
from orchestrator.cluster.stage_pools import StagePool, place, pools_of
from orchestrator.errors import JobError
from orchestrator.job import EncoderPool, Resources
from orchestrator.ray_compat.core import ACCELERATOR_PREFIX
from orchestrator.sources.user_stages import Stages
from orchestrator.text import count

_AUTO_CPUS_PER_GPU = 8
_MOST_AUTO_CPUS_PER_WORKER = 32
_MOST_AUTO_ENCODERS_PER_WORKER = 4
_WORKERS_PER_CPU = 2  # CPU workers may share a core, so that two workers can be tried on a laptop
_SHARES = (1, 0.5, 0.25, 0.125)


class ActorDemand(NamedTuple):
    """The actors for each worker that measurements call for; 0 before there are any."""

    actors: float = 0
    encoders: float = 0


_UNKNOWN = ActorDemand()


@dataclass(frozen=True)
class Pool:
    """Of encoders."""

    actors: int
    gpus: float
    accelerator_type: str | None = None

    def __str__(self) -> str:
        kind = self.accelerator_type or "GPU"
        return f"{count(self.actors, 'encoder actor')} on " + (f"{self.gpus} {kind} each" if self.gpus else "CPU")


@dataclass(frozen=True)
class Request:
    """What a job asks for. It is judged once, so a job that wants GPUs wants them whatever nodes come and go."""

    low: int
    high: int
    gpus_each: float
    cpus_per_worker: tuple[float, float] = (0, _MOST_AUTO_CPUS_PER_WORKER)
    accelerator_type: str | None = None
    encoders: Pool | None = None
    """At its smallest."""
    most_encoders: int | None = None
    """None for a few to each worker."""
    prefetch: int = 3
    remarks: Sequence[str] = ()
    stages: tuple[StagePool, ...] = ()
    """At their smallest. The functions here leave no room for them, so give those the cluster without it."""

    def actors(self, workers: int, wish: float) -> int:
        """The number nearest to `wish` that the job allows."""
        least, most = (max(1, math.ceil(workers * one - 1e-9)) for one in self.cpus_per_worker)
        return min(max(int(wish), least), most)

    def pool(self, workers: int, demand: ActorDemand) -> Pool | None:
        if self.encoders is None:
            return None
        most = self.most_encoders or _MOST_AUTO_ENCODERS_PER_WORKER * workers
        return replace(self.encoders, actors=min(most, max(self.encoders.actors, _whole(demand.encoders * workers))))

    def decoders(self, workers: int, demand: ActorDemand) -> int:
        """Those that it would like. Before any measurement that is the least, since a guess is not worth a new node."""
        return self.actors(workers, _whole(demand.actors * workers))

    def __str__(self) -> str:
        """The least that it can start with."""
        kind = f"{self.accelerator_type or 'GPU'} worker" if self.gpus_each else "CPU worker"
        pool = self.encoders and replace(self.encoders, actors=1)
        return count(self.low, kind) + (f" and {pool}" if pool else "")


@dataclass(frozen=True)
class ScalingPlan:
    workers: int
    gpus_each: float
    actors: int
    cpus_each: float
    """Reserved by each worker. Under 1 where processes outnumber the CPUs, or they would never all start."""
    encoders: Pool | None = None
    accelerator_type: str | None = None
    """The workers'."""
    actor_cpus: float | None = None
    """Reserved by each actor, where that is not `cpus_each`."""
    avoid: frozenset[str] = frozenset()
    """Nodes that are gone, though Ray does not know it yet."""
    prefetch: int = 3
    stages: tuple[StagePool, ...] = ()

    @property
    def cpus_each_actor(self) -> float:
        return self.cpus_each if self.actor_cpus is None else self.actor_cpus

    @property
    def sizes(self) -> tuple[int, int]:
        """The decoding and the encoding actors."""
        return self.actors, self.encoders.actors if self.encoders else 0

    @property
    def pooled(self) -> int:
        return sum(self.sizes)

    @property
    def selector(self) -> dict[str, str]:
        return {NODE_LABEL: f"!in({','.join(sorted(self.avoid))})"} if self.avoid else {}

    @property
    def pools(self) -> str:
        return count(self.actors, "CPU actor") + (f" and {self.encoders}" if self.encoders else "")

    def __str__(self) -> str:
        stages = "".join(f", {pool}" for pool in self.stages)
        return f"{count(self.workers, 'GPU worker' if self.gpus_each else 'CPU worker')} fed by {self.pools}{stages}"


def judge(wanted: Resources, micro_batches: int, capacity: Capacity, stages: Stages | None = None) -> Request:
    """Raises `JobError` for what neither the cluster nor its autoscaler can ever supply."""
    request = _judge(wanted, micro_batches, capacity)
    if not (pools := pools_of(stages or Stages())):
        return request
    if on_gpus := [pool for pool in pools if pool.gpus]:
        request = _beside(on_gpus, request, wanted, micro_batches, capacity)
    others = request.low + request.actors(request.low, 0) + (request.encoders.actors if request.encoders else 0)
    if others + sum(pool.actors * pool.cpus for pool in pools) > cpus_in_reach(capacity):
        pools = tuple(replace(pool, cpus=0) for pool in pools)
    return replace(request, stages=pools)


def _beside(
    pools: Sequence[StagePool], alone: Request, wanted: Resources, micro_batches: int, capacity: Capacity
) -> Request:
    """The request on the GPUs that these pools leave. If that is no whole one, `auto` takes the rest of one."""
    possible, homeless = place(pools, capacity.possible)
    if homeless:
        raise JobError(f"data.stages asks for {homeless[0]}, but {capacity}. Lower its actors, or set its gpus to 0.")
    left, share = Capacity(place(pools, capacity.present)[0], possible, capacity.scales), alone.gpus_each
    if share and wanted.gpus_per_worker == "auto" and not _room(possible, 1, alone.accelerator_type):
        share = max(nodes.gpus for nodes in possible) % 1 or share
    room = _room(possible, share, alone.accelerator_type, alone.encoders) if share else alone.high
    if room < alone.low:
        raise JobError(
            f"The GPUs of data.stages leave room for {count(room, 'worker')}, not {alone.low}: {capacity}. Lower the "
            "stages' gpus, and share a GPU by lowering resources.gpus_per_worker."
        )
    request = _judge(wanted.model_copy(update={"gpus_per_worker": share}), micro_batches, left)
    return replace(request, high=min(request.high, room))


def _judge(wanted: Resources, micro_batches: int, capacity: Capacity) -> Request:
    gpus, kind = gpus_of(capacity.possible), wanted.accelerator_type
    gpus_each = float(gpus > 0 or bool(kind)) if wanted.gpus_per_worker == "auto" else wanted.gpus_per_worker
    if kind and not _room(capacity.possible, gpus_each or 1, kind):
        raise JobError(f"resources.accelerator_type is {kind}, but {capacity}. Correct or remove it.")
    if gpus_each and not gpus:
        raise JobError(f"resources.gpus_per_worker is {gpus_each:g}, but {capacity}. Set it to 0, or add a GPU.")

    pool = None if wanted.encoders == "trainer" else _check_pool(wanted.encoders, capacity)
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
    remarks = []
    if high > micro_batches:
        remarks.append(
            f"A step has {count(micro_batches, 'micro-batch')}, so at most that many of {high} workers are used. "
            "To use more, lower train.micro_batch_size, or raise train.batch_size in a new run."
        )
    request = Request(low, min(high, micro_batches), gpus_each, encoders=pool, remarks=remarks)
    if wanted.encoders != "trainer" and (actors := wanted.encoders.actors) != "auto":
        request = replace(request, most_encoders=actors if isinstance(actors, int) else actors[1])
    return with_cpus(replace(request, accelerator_type=kind if gpus_each else None), wanted, capacity)


def fit(request: Request, capacity: Capacity, demand: ActorDemand = _UNKNOWN) -> ScalingPlan | None:
    """The largest plan that can start now, if any can."""
    present, gpus_each, kind = capacity.present, request.gpus_each, request.accelerator_type
    pool = _encoders(request, request.low, present, _UNKNOWN)
    room = _room(present, gpus_each, kind, pool)
    if room < request.low or (request.encoders and not pool):
        return None
    workers = max(request.low, min(request.high, room if gpus_each else int(cpus_of(present))))
    pool = _encoders(request, workers, present, demand)
    actors = _actors(request, workers, pool, capacity, demand)
    plan = ScalingPlan(workers, gpus_each, actors, 1, pool, kind, prefetch=request.prefetch, stages=request.stages)
    return replace(plan, cpus_each=_share(workers, gpus_each, plan.pooled, present, kind))


def refit(
    request: Request, plan: ScalingPlan, capacity: Capacity, left: Sequence[Nodes], demand: ActorDemand = _UNKNOWN
) -> ScalingPlan | None:
    """The pools for workers that stay as they are. `left` is what those leave.

    One decoding actor always fits, so None means that no encoder does.
    """
    pool = _encoders(request, plan.workers, capacity.present, demand)
    if request.encoders and not pool:
        return None
    plan = replace(plan, actors=_actors(request, plan.workers, pool, capacity, demand), encoders=pool)
    return replace(plan, actor_cpus=_share(0, 0, plan.pooled, left))


def place_workers(
    plan: ScalingPlan, others: Sequence[Bundle], snapshot: ClusterSnapshot, own: Sequence[Bundle] = ()
) -> list[Bundle]:
    """For the workers that the plan has beyond the `others`, as far as what is free or `own` has room.

    GPU workers keep together, for the links between GPUs. CPU workers keep apart, since each uses every core. Where
    actors hold the CPUs, a worker reserves what is left, and the pools shrink once it trains.
    """
    gpus_each, usable = plan.gpus_each, snapshot.usable(own)
    cpus = {node: one.cpus for node, one in usable.items() if gpus_each or snapshot.totals[node].cpus}
    beside, placed = Counter(bundle.node for bundle in others), list[Bundle]()
    room = {node: _room([usable[node]], gpus_each, plan.accelerator_type) if gpus_each else math.inf for node in cpus}

    def merit(node: str) -> tuple[float, ...]:
        return (beside[node], room[node]) if gpus_each else (cpus[node] >= plan.cpus_each, -beside[node], cpus[node])

    while len(others) + len(placed) < plan.workers and any(room.values()):
        node = max(filter(room.__getitem__, room), key=merit)
        placed.append(Bundle(node, min(plan.cpus_each, math.floor(8 * cpus[node]) / 8), gpus_each))
        beside[node], room[node], cpus[node] = beside[node] + 1, room[node] - 1, cpus[node] - placed[-1].cpus
    return placed


def missing_workers(request: Request, workers: int, capacity: Capacity) -> list[dict[str, float]]:
    """A bundle of resources for each further worker that the autoscaler could supply."""
    pool, gpus_each, kind = request.encoders, request.gpus_each, request.accelerator_type
    room = _room(capacity.possible, gpus_each, kind, pool) if gpus_each else int(cpus_of(capacity.possible))
    return [bundle_of(gpus_each, kind)] * (max(request.low, min(request.high, room)) - workers) * capacity.scales


def shortfall(
    request: Request, plan: ScalingPlan | None, capacity: Capacity, demand: ActorDemand = _UNKNOWN
) -> list[dict[str, float]]:
    """What to ask the autoscaler for: a bundle of resources for each worker and actor that the job lacks."""
    if not capacity.scales:
        return []
    bundles = missing_workers(request, plan.workers if plan else 0, capacity)
    if pool := request.pool(plan.workers if plan else request.low, demand):
        most = _room(capacity.possible, pool.gpus, pool.accelerator_type)
        pool = replace(pool, actors=min(pool.actors, most))
        running = plan.encoders.actors if plan and plan.encoders else 0
        bundles += [bundle_of(pool.gpus, pool.accelerator_type)] * (pool.actors - running)
    if plan:  # not before, since the workers' nodes bring CPUs of their own
        reach = cpus_in_reach(capacity) - plan.workers - (pool.actors if pool else 0)
        bundles += [bundle_of(0, None)] * (min(request.decoders(plan.workers, demand), int(reach)) - plan.actors)
    return bundles


def fit_fill(wanted: Resources, capacity: Capacity, stages: Stages | None = None) -> ScalingPlan:
    """For filling the cache: the job's encoder pool, or else an encoder on each GPU, or else on the CPUs."""
    pools = judge(Resources(gpus_per_worker=0), 1, capacity, stages).stages if stages and stages.models else ()
    capacity = Capacity(place(pools, capacity.present)[0], place(pools, capacity.possible)[0], capacity.scales)
    share = 0 if wanted.gpus_per_worker == 0 else min(1, max(nodes.gpus for nodes in capacity.possible))
    gpus = share and (_room(capacity.present, share) or 1)
    free = cpus_of(capacity.present)
    whatever = EncoderPool(actors=int(gpus) or max(1, int(free * 0.8)), gpus=share)
    pool = _check_pool(whatever if wanted.encoders == "trainer" else wanted.encoders, capacity)
    if wanted.encoders != "trainer" and not isinstance(actors := wanted.encoders.actors, int):  # it gets all the room
        room = _room(capacity.present, pool.gpus, pool.accelerator_type) if pool.gpus else int(free * 0.8)
        pool = replace(pool, actors=max(pool.actors, room if actors == "auto" else min(room, actors[1])))
    enough = pool.actors * (_AUTO_CPUS_PER_GPU * pool.gpus or 0.25)
    request = with_cpus(Request(1, 1, 0), wanted, capacity)
    decoders = request.actors(1, min(free - pool.actors, enough) if free else enough)
    groups = capacity.possible if capacity.scales else capacity.present  # Ray asks for nodes for actors that wait
    cpus_each = _share(0, 0, decoders + pool.actors, groups)
    return ScalingPlan(0, pool.gpus, decoders, cpus_each, pool, prefetch=wanted.prefetch, stages=pools)


def with_cpus(request: Request, wanted: Resources, capacity: Capacity) -> Request:
    request = replace(request, prefetch=wanted.prefetch)
    if (given := wanted.cpus_per_worker) != "auto":
        request = replace(request, cpus_per_worker=given if isinstance(given, tuple) else (given, given))
    if (least := request.actors(request.low, 0)) > cpus_of(capacity.possible):
        raise JobError(
            f"resources.cpus_per_worker asks for {count(least, 'CPU')} in all, but {capacity}. Lower it, or add nodes."
        )
    return request


def _check_pool(wanted: EncoderPool, capacity: Capacity) -> Pool:
    """At its smallest."""
    least = 1 if wanted.actors == "auto" else wanted.actors if isinstance(wanted.actors, int) else wanted.actors[0]
    has_gpus = gpus_of(capacity.possible) > 0 or bool(wanted.accelerator_type)
    pool = Pool(least, float(has_gpus) if wanted.gpus == "auto" else wanted.gpus, wanted.accelerator_type)
    if pool.actors > _room(capacity.possible, pool.gpus, pool.accelerator_type):
        raise JobError(f"resources.encoders asks for {pool}, but {capacity}. Shrink the pool, or set its gpus to 0.")
    return pool


def _encoders(request: Request, workers: int, groups: Sequence[Nodes], demand: ActorDemand) -> Pool | None:
    """As much of the pool as fits beside the workers."""
    if request.encoders is None or (pool := request.pool(workers, demand)) is None:
        return None
    spare = max(request.encoders.actors, int(cpus_of(groups)) - workers - 1)  # beyond it, they would only share CPUs
    room = min(_room(groups, pool.gpus, pool.accelerator_type), pool.actors if pool.gpus else spare)
    for actors in range(min(pool.actors, room), 0, -1):
        smaller = replace(pool, actors=actors)
        if _room(groups, request.gpus_each, request.accelerator_type, smaller) >= workers:
            return smaller
    return None


def _actors(request: Request, workers: int, pool: Pool | None, capacity: Capacity, demand: ActorDemand) -> int:
    cpus = cpus_of(capacity.present)
    spare = cpus - workers - (pool.actors if pool else 0)
    wish = _whole(workers * (demand.actors or _AUTO_CPUS_PER_GPU * request.gpus_each or 1))
    actors = request.actors(workers, min(spare, wish))
    # Where no more CPUs can come, the actors that the job insists on share the workers'.
    return max(1, min(actors, int(spare if cpus_in_reach(capacity) > cpus else cpus)))


def cpus_in_reach(capacity: Capacity) -> float:
    """Without the GPU nodes that are not up, which nobody wants to pay for to decode images."""
    if not capacity.scales:
        return cpus_of(capacity.present)
    plain = [nodes for nodes in capacity.possible if not nodes.gpus]
    return cpus_of([*plain, *(nodes for nodes in capacity.present if nodes.gpus)])


def _whole(actors: float) -> int:
    return math.ceil(actors - 1e-9)


def bundle_of(gpus: float, kind: str | None) -> dict[str, float]:
    return {"GPU": gpus} | ({ACCELERATOR_PREFIX + kind: 0.001} if kind else {}) if gpus else {"CPU": 1}


def _share(workers: int, gpus_each: float, actors: int, groups: Sequence[Nodes], kind: str | None = None) -> float:
    def all_fit(share: float) -> bool:
        shares = [(nodes, int(nodes.cpus / share)) for nodes in groups]
        rooms = [(nodes.number, min(own, _room([nodes._replace(number=1)], gpus_each, kind))) for nodes, own in shares]
        for_workers = sum(number * room for number, room in rooms)
        return for_workers >= workers and sum(nodes.number * own for nodes, own in shares) >= workers + actors

    return next((share for share in _SHARES if all_fit(share)), 0)


def room_for(request: Request, groups: Sequence[Nodes]) -> int:
    """How many of its workers fit."""
    return _room(groups, request.gpus_each, request.accelerator_type)


def _room(groups: Sequence[Nodes], gpus_each: float, kind: str | None = None, pool: Pool | None = None) -> int:
    """How many workers fit, once the pool has its GPUs."""
    if not gpus_each:
        return sum(nodes.number * int(nodes.cpus * _WORKERS_PER_CPU) for nodes in groups)
    pool_gpus = pool.gpus if pool else 0
    room, unplaced = 0, pool.actors if pool and pool_gpus else 0
    whole = int(1 / gpus_each + 1e-9)
    for nodes in sorted(groups, key=lambda nodes: kind in (None, nodes.accelerator)):  # the pool takes others first
        untouched, shared = nodes.number * int(nodes.gpus), int(nodes.gpus % 1 / gpus_each + 1e-9)
        while unplaced and untouched and pool and pool.accelerator_type in (None, nodes.accelerator):
            placed = min(unplaced, int(1 / pool_gpus + 1e-9))
            unplaced, untouched = unplaced - placed, untouched - 1
            shared += int((1 - placed * pool_gpus) / gpus_each + 1e-9)
        if kind in (None, nodes.accelerator):
            room += untouched * whole + shared
    return room
