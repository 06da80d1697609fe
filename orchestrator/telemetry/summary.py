"""A run's summary: what it did, where its time went, and the setting that would make it faster."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orchestrator.cluster.pool_autoscaler import actor_seconds
from orchestrator.cluster.stage_pools import STAGE_POOLS
from orchestrator.events import Event
from orchestrator.runfolder.early_stop import EarlyStop
from orchestrator.telemetry.diagnosis import RunContext, diagnose
from orchestrator.telemetry.timings import RankTimings

BUCKET = "bucket "
"""Leads the counts of each bucket's samples."""
_WARMING_STEPS = 3
_SLICE_SECONDS = 5
_STAGES = {"fetch": "fetch", "decode": "decode", "own_stages": "stages", "encode": "pool", "copy": "prepare"}
_RECENT_SLICES = 6


@dataclass
class RunStats(Event):
    """What rank 0 reports beside the timings. Counts cover the whole run."""

    status: str = "failed"
    steps: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    epoch: int = 0
    """Of this launch's latest micro-batch, from 0."""
    samples_per_second: float = 0.0
    learning_rate: float | None = None
    validation_loss: float | None = None
    """This and the rate are the latest that these workers have written."""
    precision: str | None = None
    eager_reason: str | None = None
    encoders_in_workers: bool = False
    gradient_bytes: int = 0
    exchange: str | None = None
    compiled: int = 0
    """Shapes of input that run compiled."""
    checkpoint_minutes: float | None = None
    """The interval in force."""
    gradient_checkpointing: float = 0.0
    offloaded_blocks: int = 0
    encoders_offloaded: bool = False
    attention_backend: str | None = None
    peak_flops: float | None = None
    peak_source: str | None = None
    early_stop: EarlyStop | None = None


class RunTimings:
    """The ranks' timings over one launch."""

    def __init__(self) -> None:
        self.whole = self._before_last = RankTimings()
        self.memory: dict[int, tuple[int, int]] = {}
        """Each rank's peak and total bytes of GPU memory."""
        self.phases = Counter[str]()
        self.restart()

    def restart(self) -> None:
        """For other workers or pools, of which earlier steps show nothing."""
        self.settled = RankTimings()
        """Since the pools last changed, without the first steps and any that capture or compile."""
        self._recent, self._warming = deque([RankTimings()], _RECENT_SLICES), _WARMING_STEPS

    def add(self, table: np.ndarray, last: bool = False) -> RankTimings:
        """The `last` table holds the final checkpoint and the export, which no setting spares."""
        timings = RankTimings.of_step(table)
        self.whole += timings
        self._before_last += RankTimings() if last else timings
        self.phases.update(timings.phases())
        if timings.total("resized"):
            self.restart()
        if self._warming > 0:
            self._warming -= round(timings.steps)
        elif not last and not timings.total("startup"):
            self.settled += timings
            if self._recent[-1].seconds >= _SLICE_SECONDS:
                self._recent.append(RankTimings())
            self._recent[-1] += timings
        return timings

    @property
    def steady(self) -> RankTimings:
        """The settled steps, or for want of any, all."""
        return self.settled if self.settled.steps else self._before_last

    @property
    def recent(self) -> RankTimings:
        """About the last half minute of that."""
        return sum(self._recent, RankTimings())


def summarise(
    run_stats: RunStats, run_timings: RunTimings, context: RunContext, wall: float, timings: RankTimings | None = None
) -> dict[str, Any]:
    """The diagnosis is of `timings`, by default the steady steps."""
    seconds = RankTimings().phases() | dict(run_timings.phases)
    seconds["startup"] += max(0.0, wall - sum(seconds.values()))  # waiting for, starting and stopping the workers
    timings, counts, plan = timings if timings and timings.steps else run_timings.steady, run_stats.counts, context.plan
    context = replace(context, eager_reason=run_stats.eager_reason, gradient_bytes=run_stats.gradient_bytes)
    context = replace(context, checkpoint_minutes=run_stats.checkpoint_minutes)
    context = replace(context, recomputed=run_stats.gradient_checkpointing)
    found, stop = diagnose(timings, context), run_stats.early_stop
    return {
        "status": run_stats.status,
        "steps": run_stats.steps,
        "stopped_early": stop and {"callback": stop.callback, "reason": stop.reason},
        "samples": counts.get("samples", 0),
        "skipped": counts.get("skipped", 0),
        "empty_steps": counts.get("empty_steps", 0),
        "filtered": counts.get("filtered", 0),
        "restarts": counts.get("restarts", 0),
        "images_encoded": counts.get("images_encoded", 0),
        "captions_encoded": counts.get("captions_encoded", 0),
        "captions_truncated": counts.get("truncated", 0),
        "files_not_utf8": counts.get("not_utf8", 0),
        "graphed_share": counts.get("graphed", 0) / max(1, counts.get("micro_batches", 0)),
        "samples_per_second": round(run_stats.samples_per_second or timings.total("images") / timings.seconds, 3),
        "seconds": {phase: round(value, 3) for phase, value in seconds.items()},
        "wall_seconds": round(wall, 3),
        "bottleneck": found.bottleneck,
        "advice": found.advice,
        "diagnosis": found.to_dict(),
        "ranks": run_timings.whole.ranks(run_timings.memory),
        "stages": {name: _spent(run_timings.whole, column) for name, column in _STAGES.items()},
        "stage_pools": [
            {"name": pool.name, "actors": pool.actors, "gpus": pool.gpus, **_spent(run_timings.whole, column)}
            for pool, column in zip(plan.stages, STAGE_POOLS, strict=False)
        ],
        "actors_busy": round(actor_seconds(timings.spent, plan.prefetch) / plan.actors / timings.seconds, 3),
        "buckets": {name.removeprefix(BUCKET): number for name, number in counts.items() if name.startswith(BUCKET)},
        "workers": plan.workers,
        "actors": plan.actors,
        "encoder_actors": plan.sizes[1],
        "encoders_in_workers": run_stats.encoders_in_workers,
        "precision": run_stats.precision,
        "eager_reason": run_stats.eager_reason,
        "compiled_shapes": run_stats.compiled,
        "attention_backend": run_stats.attention_backend,
        "gradient_checkpointing": round(run_stats.gradient_checkpointing, 3),
        "offloaded_blocks": run_stats.offloaded_blocks,
        "encoders_offloaded": run_stats.encoders_offloaded,
        "mfu": _figure(timings.mean("at_peak") / timings.seconds),
        "tflops_per_worker": _figure(timings.mean("flops") / timings.seconds / 1e12),
        "peak_tflops": _figure((run_stats.peak_flops or 0) / 1e12),
        "peak_source": run_stats.peak_source,
        "exchange": run_stats.exchange,
        "gradient_bytes": run_stats.gradient_bytes,
        "checkpoint_minutes": run_stats.checkpoint_minutes and round(run_stats.checkpoint_minutes, 3),
    }


def _figure(value: float) -> float | None:
    return float(f"{value:.4g}") or None


def _spent(timings: RankTimings, column: str) -> dict[str, float]:
    """Of some work beside the step, over all actors and ranks."""
    seconds = timings.total(column)
    return {"seconds": round(seconds, 3), "ms_per_image": round(1000 * seconds / max(1, timings.total("images")), 3)}
