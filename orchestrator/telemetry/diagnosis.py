"""From where the seconds went to the bottleneck, the setting to change, and the gain to expect."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from orchestrator.cluster.pool_autoscaler import actor_seconds, enough
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.cluster.stage_pools import STAGE_POOLS
from orchestrator.job import Job
from orchestrator.telemetry.scaling import StepModel
from orchestrator.telemetry.timings import RankTimings
from orchestrator.text import count, size

NOTABLE = 0.1
"""A share of the training time below which nothing but compute is blamed."""
_BUSY = 0.6
MOST_PREFETCH = 64


@dataclass(frozen=True)
class Diagnosis:
    bottleneck: str
    cause: str
    finding: str
    remedy: str
    changes: Mapping[str, object] = field(default_factory=dict)
    """The remedy, as settings."""
    gain: float | None = None
    """The speed to expect with them, over the present one."""
    share: float = 0.0
    """Of the training time."""

    @property
    def advice(self) -> str:
        expected = f", for about {self.gain:.1f}x the speed" if self.gain else ""
        return f"{self.finding}. {self.remedy}{expected}."

    def to_dict(self) -> dict[str, object]:
        share, gain = round(self.share, 3), self.gain and round(self.gain, 2)
        return {"cause": self.cause, "share": share, "changes": dict(self.changes), "expected_gain": gain}


@dataclass(frozen=True)
class RunContext:
    """What the run was, beside its timings."""

    job: Job
    plan: ScalingPlan
    eager_reason: str | None = None
    gradient_bytes: int = 0
    """In one exchange."""
    checkpoint_minutes: float | None = None
    caches_latents: bool = False
    recomputed: float = 0.0
    """The share of the blocks."""


def diagnose(timings: RankTimings, context: RunContext) -> Diagnosis:
    """The largest cost other than the model's arithmetic, if it is notable."""
    if not timings.steps:
        return Diagnosis("compute", "unknown", "No step was timed", "Run for more steps")
    training = timings.seconds + timings.cost("checkpoint")
    costs = {
        _input: timings.cost("data_wait"),
        _copy: timings.cost("copy"),
        _encode: timings.cost("encode"),
        _exchange: timings.cost("exchange") if context.plan.workers > 1 else 0,
        _imbalance: timings.cost("imbalance"),
        _checkpoint: timings.cost("checkpoint"),
        _callbacks: timings.cost("callbacks"),
        _launch: _launch_seconds(timings, context),
    }
    explain = max(costs, key=costs.__getitem__)
    share = min(0.99, costs[explain] / training)
    if costs[explain] < NOTABLE * training:
        explain, share = _compute, min(1, (timings.mean("compute") + timings.mean("update")) / training)
    return replace(explain(timings, context, share), share=share)


def _launch_seconds(timings: RankTimings, context: RunContext) -> float:
    if not context.plan.gpus_each or timings.total("graphed") > timings.total("micro_batches") / 2:
        return 0
    if timings.total("gpu_busy"):
        return float(timings.launch_overhead().mean())
    # Without the GPU's utilisation, all that shows is that the host was never ahead of it.
    return timings.mean("compute") / 2 if timings.total("launch") > 0.9 * timings.total("compute") else 0


def _input(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    plan, spent, seconds = context.plan, timings.spent, timings.seconds
    fed, waited = max(1e-9, seconds - timings.cost("data_wait")), f"Workers waited for data {share:.0%} of the time"
    working = max(spent["decode"] + spent["stages"], spent["actor_cpu"])
    occupied = actor_seconds(spent, plan.prefetch)
    pooled = spent["pool"] / plan.encoders.actors if plan.encoders else 0

    staged = {name: spent[name] / pool.actors for name, pool in zip(STAGE_POOLS, plan.stages, strict=False)}

    def gain(decoders: int = plan.actors, prefetch: int = plan.prefetch, encoding: float = pooled) -> float:
        return seconds / max(fed, actor_seconds(spent, prefetch) / decoders, encoding, *staged.values())

    if timings.column("cache").max() > max(_BUSY * seconds, pooled, occupied / plan.actors):
        finding = f"{waited}, because the cache's storage is slow"
        return Diagnosis("input", "cache", finding, "Move cache.path to faster storage, or nearer to the workers")
    if max(staged.values(), default=0) > max(pooled, occupied / plan.actors, _BUSY * timings.cost("data_wait")):
        name = max(staged, key=staged.__getitem__)
        pool = plan.stages[STAGE_POOLS.index(name)]
        actors = max(pool.actors + 1, enough(spent[name] / fed))
        staged[name] = spent[name] / actors
        sizes = {pool.setting: actors} if pool.setting else {}
        finding = f"{waited}, because {pool} cannot keep up. A later epoch or run finds its outputs kept"
        where = f" on a cluster that has the {'GPUs' if pool.gpus else 'CPUs'}"
        remedy = _set(sizes) + where if sizes else f"Add CPUs, for {actors} such actors"
        return Diagnosis("input", "model_stage", finding, remedy, sizes, gain())
    if max(pooled, occupied / plan.actors) < _BUSY * seconds:
        finding = f"{waited}, though the actors were mostly idle: the schedule waited for shards to be indexed or read"
        remedy = "Keep cache.enabled, so that later epochs find the index, or pack the data into fewer, larger shards"
        return Diagnosis("input", "index", finding, remedy)
    if pooled > occupied / plan.actors:
        actors = enough(spent["pool"] / fed)
        changes: dict[str, float] = {"resources.encoders.actors": actors}
        finding = f"{waited}, because the encoder pool is too small"
        return Diagnosis("encode", "pool", finding, _set(changes), changes, gain(encoding=spent["pool"] / actors))

    each = _per_worker(enough(working / fed), plan.workers)
    if occupied > 1.2 * working:  # the actors' CPUs were idle while every block was being fetched
        actors = max(plan.actors, enough(working / fed))
        prefetch = min(MOST_PREFETCH, 1 + enough(1.2 * occupied * plan.prefetch / fed / actors))
        actors = max(actors, enough(actor_seconds(spent, prefetch) / fed))
        changes = {"resources.prefetch": prefetch} if prefetch > plan.prefetch else {}
        changes |= {"resources.cpus_per_worker": _per_worker(actors, plan.workers)} if actors > plan.actors else {}
        finding = f"{waited}, because storage is slow. "
        finding += "If its bandwidth is used up, only a nearer copy of the data helps"
        remedy = f"{_set(changes)}, to have more reads under way"
        return Diagnosis("input", "storage", finding, remedy, changes, gain(actors, prefetch))
    changes = {"resources.cpus_per_worker": max(each, _per_worker(plan.actors + 1, plan.workers))}
    what = "your stages" if spent["stages"] > spent["decode"] else "decoding"
    finding = f"{waited}, because {count(plan.actors, 'CPU actor')} cannot keep up with {what}"
    actors = math.ceil(changes["resources.cpus_per_worker"] * plan.workers)
    where = " on a cluster that has the CPUs" if context.job.resources.cpus_per_worker == "auto" else ""
    return Diagnosis("input", "cpus", finding, _set(changes) + where, changes, gain(actors))


def _copy(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    finding = f"Workers waited {share:.0%} of the time for batches that had arrived to reach the device"
    remedy = "Leave each worker two CPUs of its own, by lowering resources.cpus_per_worker"
    return Diagnosis("input", "copy", finding, remedy)


def _encode(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    finding, job = f"The frozen encoders took {share:.0%} of the time", context.job
    changes: dict[str, object] = {}
    if context.caches_latents:
        remedy = "What they encoded is cached, so run on, or move them off the workers with resources.encoders"
    elif not job.cache.enabled:
        changes = {"cache.enabled": True}
        remedy = f"{_set(changes)} to spare them after the first epoch"
    else:
        changes = {"resources.encoders": {"actors": "auto"}}
        remedy = "Set resources.encoders.actors=auto to move them to other hardware"
    return Diagnosis("encode", "encoders", finding, remedy, changes, 1 / (1 - share))


def _exchange(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    train, workers, model = context.job.train, context.plan.workers, StepModel.of(timings)
    each = -(-train.micro_batches // workers)
    needed = max(each + 1, model.accumulation(workers))
    changes = {"train.batch_size": needed * workers * train.micro}
    gain = (needed * workers / model.seconds(needed)) / (train.micro_batches / model.seconds(each))
    volume = f" ({size(context.gradient_bytes)} a step)" if context.gradient_bytes else ""
    finding = f"Exchanging gradients{volume} took {share:.0%} of the time"
    if train.shard:
        return Diagnosis("sync", "exchange", finding, f"{_larger_micro_batches(context)}, or use a faster link")
    if train.compress_gradients == "none":
        finding += ", which train.compress_gradients=bf16 would halve"
    reach = f"{workers} workers reach {0.9 * workers:.1f}x one worker"
    remedy = f"{_set(changes)} in a new run: with {needed} micro-batches each, {reach}"
    return Diagnosis("sync", "exchange", finding, remedy, changes, gain)


def _imbalance(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    train, workers = context.job.train, context.plan.workers
    finding = f"Workers waited for a slower one {share:.0%} of the time"
    if train.micro_batches % workers and not context.job.data.has_clips:  # those are dealt by cost, not by number
        changes = {"train.batch_size": -(-train.micro_batches // workers) * workers * train.micro}
        finding += f", because {count(train.micro_batches, 'micro-batch')} do not divide among {workers}"
        return Diagnosis("sync", "uneven", finding, f"{_set(changes)} in a new run", changes, 1 / (1 - share))
    slowest = int(timings.column("compute").argmax())
    if timings.column("compute").max() - timings.mean("compute") < timings.cost("imbalance") / 2:
        remedy = "Raise train.batch_size in a new run, so that they even out within a step"
        return Diagnosis("sync", "uneven", f"{finding}, because micro-batches take unequal times", remedy)
    remedy = "Give all workers the same kind of GPU with resources.accelerator_type, or take that node out"
    return Diagnosis("sync", "slower_rank", f"{finding}: rank {slowest}", remedy, {}, 1 / (1 - share))


def _checkpoint(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    train, factor = context.job.train, math.ceil(share / (1 - share) / 0.02)
    # A snapshot's step has a checkpoint too.
    intervals = {"train.checkpoint_every": train.checkpoint_every, "train.snapshot_every": train.snapshot_every}
    shortest = min(filter(None, intervals.values()))
    changes = {key: shortest * factor for key, every in intervals.items() if every and every < shortest * factor}
    minutes = context.checkpoint_minutes if train.checkpoint_minutes == "auto" else train.checkpoint_minutes
    if minutes and timings.seconds / timings.steps * shortest > 60 * minutes:
        changes = {"train.checkpoint_minutes": math.ceil(minutes * factor)}
    finding = f"Checkpoints took {share:.0%} of the time"
    return Diagnosis("checkpoint", "checkpoint", finding, _set(changes), changes, 0.98 / (1 - share))


def _callbacks(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    names = ", ".join(map(os.path.basename, context.job.train.callbacks))
    finding = f"Your callbacks ({names}) took {share:.0%} of the time"
    remedy = "Have them do their work at fewer steps, or in a thread"
    return Diagnosis("callbacks", "callbacks", finding, remedy, {}, 1 / (1 - share))


def _launch(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    finding, train = "The GPU waits for Python to launch kernels", context.job.train
    gain = 1 / (1 - share) if timings.total("gpu_busy") else None
    finding += f" {share:.0%} of the time" if gain else ""
    if not train.cuda_graphs:
        changes = {"train.cuda_graphs": True}
        return Diagnosis("launch", "launch", finding, _set(changes), changes, gain)
    finding += f", and CUDA graphs are off because {context.eager_reason}" if context.eager_reason else ""
    return Diagnosis("launch", "launch", finding, _larger_micro_batches(context), {}, gain)


def _compute(timings: RankTimings, context: RunContext, share: float) -> Diagnosis:
    finding = f"The model's arithmetic takes {share:.0%} of a step, so more CPUs would not help"
    if context.recomputed and context.job.train.gradient_checkpointing != "auto":
        changes = {"train.gradient_checkpointing": "auto"}
        gain = 1 / (1 - share * context.recomputed / (3 + context.recomputed))  # a forward pass is a third of the work
        return Diagnosis("compute", "model", finding, f"{_set(changes)}, if memory is to spare", changes, gain)
    remedy = "Raise resources.workers" if context.plan.gpus_each else "Use a GPU"
    return Diagnosis("compute", "model", finding, f"{remedy}, or lower data.resolution in a new run")


def _larger_micro_batches(context: RunContext) -> str:
    """A run keeps its batch size, which must leave a micro-batch for each worker."""
    train = context.job.train
    if train.largest_micro(train.batch_size // context.plan.workers) > train.micro:
        return "Raise train.micro_batch_size"
    return "Raise train.micro_batch_size and train.batch_size in a new run"


def _per_worker(actors: int, workers: int) -> float:
    """The value of `cpus_per_worker` that gives so many actors."""
    each = math.floor(100 * actors / workers) / 100
    return int(each) if each.is_integer() else each


def _set(changes: Mapping[str, object]) -> str:
    return "Set " + " and ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
