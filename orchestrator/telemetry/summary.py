"""A run's summary: what it did, where its time went, and the setting that would make it faster."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orchestrator.cluster.appetite import actor_seconds
from orchestrator.telemetry.diagnosis import Diagnosis, Setting, diagnose
from orchestrator.telemetry.usage import Usage

BUCKET = "bucket "
"""Leads the counts of each bucket's samples."""
_WARMING_STEPS = 3
_SLICE_SECONDS = 5
_RECENT_SLICES = 6


@dataclass
class Tally:
    """What rank 0 reports beside the timings. Counts cover the whole run."""

    status: str = "failed"
    steps: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    skipped: int = 0
    samples_per_second: float = 0.0
    precision: str | None = None
    eager_reason: str | None = None
    encoders_in_workers: bool = False
    gradient_bytes: int = 0
    exchange: str | None = None
    compiled: int = 0
    """Shapes of input that run compiled."""


class Account:
    """The ranks' timings over one launch."""

    def __init__(self) -> None:
        self.whole = Usage()
        self.memory: dict[int, tuple[int, int]] = {}
        """Each rank's peak and total bytes of GPU memory."""
        self._phases = Counter[str]()
        self.restart()

    def restart(self) -> None:
        """For other workers or pools, of which earlier steps say nothing."""
        self._steady, self._warming = Usage(), _WARMING_STEPS
        self._recent = deque([Usage()], _RECENT_SLICES)

    def add(self, table: np.ndarray, last: bool = False) -> Usage:
        """The `last` table holds the final checkpoint and the export, which no setting spares."""
        usage = Usage.of_step(table)
        self.whole += usage
        self._phases.update(usage.phases())
        if usage.total("resized"):
            self.restart()
        if self._warming > 0:
            self._warming -= round(usage.steps)
        elif not last and not usage.total("startup"):
            self._steady += usage
            if self._recent[-1].seconds >= _SLICE_SECONDS:
                self._recent.append(Usage())
            self._recent[-1] += usage
        return usage

    @property
    def phases(self) -> Mapping[str, float]:
        return self._phases

    @property
    def settled(self) -> Usage:
        """Since the pools last changed, without the first steps and any that capture or compile."""
        return self._steady

    @property
    def steady(self) -> Usage:
        """The settled steps, or for want of any, all."""
        return self._steady if self._steady.steps else self.whole

    @property
    def recent(self) -> Usage:
        """About the last half minute of that."""
        return sum(self._recent, Usage())


def summarise(
    tally: Tally, account: Account, setting: Setting, wall: float, usage: Usage | None = None
) -> dict[str, Any]:
    """The diagnosis is of `usage`, by default the steady steps."""
    seconds = Usage().phases() | dict(account.phases)
    seconds["startup"] += max(0.0, wall - sum(seconds.values()))  # waiting for, starting and stopping the workers
    usage, counts, shape = usage if usage and usage.steps else account.steady, tally.counts, setting.shape
    setting = replace(setting, eager_reason=tally.eager_reason, gradient_bytes=tally.gradient_bytes)
    found: Diagnosis = diagnose(usage, setting)
    ranks = account.whole.ranks()
    for rank in ranks:
        peak, total = account.memory.get(rank["rank"], (None, None))
        rank |= {"gpu_memory_peak": peak, "gpu_memory_total": total}
    return {
        "status": tally.status,
        "steps": tally.steps,
        "samples": counts.get("samples", 0),
        "skipped": tally.skipped,
        "filtered": counts.get("filtered", 0),
        "restarts": counts.get("restarts", 0),
        "images_encoded": counts.get("images_encoded", 0),
        "captions_encoded": counts.get("captions_encoded", 0),
        "captions_truncated": counts.get("truncated", 0),
        "graphed_share": counts.get("graphed", 0) / max(1, counts.get("micro_batches", 0)),
        "samples_per_second": round(tally.samples_per_second or usage.total("images") / usage.seconds, 3),
        "seconds": {phase: round(value, 3) for phase, value in seconds.items()},
        "wall_seconds": round(wall, 3),
        "bottleneck": found.bottleneck,
        "advice": found.advice,
        "diagnosis": found.to_dict(),
        "ranks": ranks,
        "stages": _stages(account.whole),
        "actors_busy": round(actor_seconds(usage.spent, shape.prefetch) / shape.actors / usage.seconds, 3),
        "buckets": {name.removeprefix(BUCKET): number for name, number in counts.items() if name.startswith(BUCKET)},
        "workers": shape.workers,
        "actors": shape.actors,
        "encoder_actors": shape.sizes[1],
        "encoders_in_workers": tally.encoders_in_workers,
        "precision": tally.precision,
        "eager_reason": tally.eager_reason,
        "compiled_shapes": tally.compiled,
        "exchange": tally.exchange,
        "gradient_bytes": tally.gradient_bytes,
    }


def _stages(usage: Usage) -> dict[str, dict[str, float]]:
    """The work beside the step, over all actors and ranks."""
    names = {"fetch": "fetch", "decode": "decode", "own_stages": "stages", "encode": "pool", "copy": "prepare"}
    images = max(1, usage.total("images"))
    return {
        name: {"seconds": round(seconds, 3), "ms_per_image": round(1000 * seconds / images, 3)}
        for name, column in names.items()
        for seconds in [usage.total(column)]
    }
