"""A run's summary: what it did, where its time went, and the setting that would make it faster."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.cluster.sizing import Shape
from orchestrator.job import Job
from orchestrator.telemetry.clock import PHASES

_NOTABLE = 0.1  # a share of the training time below which nothing but compute is blamed


@dataclass
class Tally:
    """What the workers report. Counts cover the whole run; seconds cover this launch, as a mean over the ranks."""

    status: str = "failed"
    steps: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    skipped: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)
    samples_per_second: float = 0.0
    precision: str | None = None
    eager_reason: str | None = None
    encoders_in_workers: bool = False


def summarise(tally: Tally, job: Job, shape: Shape, startup: float, wall: float) -> dict[str, Any]:
    seconds = {phase: tally.seconds.get(phase, 0.0) for phase in PHASES}
    seconds["startup"] += startup
    seconds["other"] = max(0.0, wall - sum(value for phase, value in seconds.items() if phase != "other"))
    counts = tally.counts
    graphed_share = counts.get("graphed", 0) / max(1, counts.get("micro_batches", 0))
    launching = (
        bool(shape.gpus_each) and graphed_share < 0.5 and tally.seconds.get("launch", 0) > 0.9 * seconds["compute"]
    )
    bottleneck, advice = diagnose(seconds, launching, job, shape, tally.eager_reason)
    return {
        "status": tally.status,
        "steps": tally.steps,
        "samples": counts.get("samples", 0),
        "skipped": tally.skipped,
        "restarts": counts.get("restarts", 0),
        "images_encoded": counts.get("images_encoded", 0),
        "captions_encoded": counts.get("captions_encoded", 0),
        "captions_truncated": counts.get("truncated", 0),
        "graphed_share": graphed_share,
        "samples_per_second": round(tally.samples_per_second, 3),
        "seconds": {phase: round(value, 3) for phase, value in seconds.items()},
        "wall_seconds": round(wall, 3),
        "bottleneck": bottleneck,
        "advice": advice,
        "workers": shape.workers,
        "actors": shape.actors,
        "encoders_in_workers": tally.encoders_in_workers,
        "precision": tally.precision,
        "eager_reason": tally.eager_reason,
    }


def diagnose(
    seconds: Mapping[str, float], launching: bool, job: Job, shape: Shape, eager_reason: str | None
) -> tuple[str, str]:
    """The largest cost other than the model's arithmetic, if it is notable, and what to change."""
    costs = {"input": seconds["data_wait"], **{name: seconds[name] for name in ("encode", "sync", "checkpoint")}}
    training = max(1e-9, seconds["compute"] + sum(costs.values()))
    name = max(costs, key=costs.__getitem__)
    share, train = costs[name] / training, job.train
    if launching and share < 0.5:
        remedy = f"CUDA graphs were off because {eager_reason}" if eager_reason else "Set train.cuda_graphs=true"
        return "launch", f"The GPU waits for Python to launch kernels. {remedy}; or raise train.micro_batch_size."
    if share < _NOTABLE:
        if not shape.gpus_each:
            return "compute", "The model's arithmetic on CPU sets the pace. Use a GPU, or lower data.resolution."
        if train.gradient_checkpointing:
            return "compute", "The GPU is busy. If memory allows, set train.gradient_checkpointing=false."
        return "compute", "The GPU is busy. To go faster, raise resources.workers."
    more_cpus = -(-shape.actors // max(0.1, 1 - share) // shape.workers)
    return name, {
        "input": f"Workers waited for data {share:.0%} of the time. Raise resources.cpus_per_worker to {more_cpus:g}"
        + (", or resources.encoders.actors." if shape.encoders else "."),
        "encode": f"The frozen encoders took {share:.0%} of the time. "
        + (
            "What they encoded is free once cached; to move the rest off the workers, set resources.encoders."
            if job.cache.enabled
            else "Set cache.enabled=true, or move them off the workers with resources.encoders."
        ),
        "sync": f"Exchanging gradients and waiting for other workers took {share:.0%} of the time. "
        "Raise train.batch_size, to a multiple of resources.workers times train.micro_batch_size.",
        "checkpoint": f"Checkpoints and the export took {share:.0%} of the time. Raise train.checkpoint_every.",
    }[name]
