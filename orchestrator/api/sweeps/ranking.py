"""The metric that ranks a sweep's trials, and when it can be trusted to."""

import math
from collections.abc import Sequence
from typing import Literal

from orchestrator.api.sweeps.early_stopping import EarlyStopping
from orchestrator.api.sweeps.record import CODE
from orchestrator.driver.continuation import plain
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.runfolder.sweep import SweepRecord

# The held-out loss is the training loss at fixed noise, so under other values of these it measures something else.
_OF_THE_HELD_OUT_LOSS = (
    *("train.loss", "train.huber_delta", "train.min_snr_gamma", "train.noise_offset", "train.timestep", "train.logit_"),
    *("train.seed", "validation.holdout", "validation.data", "model.path", "model.vae", "model.prediction"),
    *("data.path", "data.filter", "data.resolution", "data.max_aspect"),
    *("data.references", "data.reference_resolution", "data.mask", "data.mask_floor", "data.upscale"),
    "model.zero_terminal_snr",
)


def mode_of(metric: str, mode: str | None) -> Literal["min", "max"]:
    mode = mode or ("min" if metric.startswith("validation_loss") else "max" if metric.startswith("clip_") else None)
    if mode not in ("min", "max"):
        raise JobError(f"Say whether a lower or a higher {metric} is better, with --mode min or --mode max.")
    return "min" if mode == "min" else "max"


def has_metric(job: Job, metric: str) -> bool:
    """As far as the settings show. Users' code chooses its own names."""
    if metric.startswith("validation_loss"):
        return job.validation.has_held_out
    names = job.validation.metrics
    return metric in names or bool(job.train.callbacks) or any(":" in one for one in names)


def early_stopping(
    record: SweepRecord, jobs: Sequence[Job], stop_early: bool, grace_steps: int | None, start: int
) -> EarlyStopping | None:
    metric, is_loss = record.metric, record.metric.startswith("validation_loss")
    if (stop_early or not is_loss) and not all(has_metric(job, metric) for job in jobs):
        remedy = "Set validation.holdout or validation.data" if is_loss else "Add it to validation.metrics"
        raise JobError(f"The trials would not measure {metric}. {remedy}, or choose another --metric.")
    if not stop_early:
        if grace_steps is not None:
            raise JobError("--grace-steps has no effect without --stop-early. Add that, or remove it.")
        return None
    every = {job.validation.every for job in jobs}
    if len(every) > 1 or (None in every and (is_loss or not grace_steps)):
        raise JobError("To be stopped early, all trials must be validated at the same steps. Set validation.every.")
    if keys := unfair_keys(record):
        raise JobError(
            f"{keys[0]} changes what the held-out loss measures, so that cannot tell which trial is poor. Remove "
            "--stop-early, or choose a --metric of the sample pictures."
        )
    if grace_steps is not None and grace_steps < 1:
        raise JobError(f"--grace-steps must be at least 1, not {grace_steps}.")
    interval, steps = every.pop() or 1, min(job.train.steps or 0 for job in jobs)
    return EarlyStopping(
        record.mode, grace_steps or interval * max(1, (steps - start) // 4 // interval), interval, start
    )


def choose_best(record: SweepRecord) -> None:
    sign = 1 if record.mode == "min" else -1
    scored = [(one.metrics.get(record.metric), one.run) for one in record.trials if one.status == "finished"]
    finite = [(sign * value, run) for value, run in scored if value is not None and math.isfinite(value)]
    record.best = min(finite, key=lambda one: one[0])[1] if finite else None


def unfair_keys(record: SweepRecord) -> list[str]:
    """The varied settings that change what the held-out loss measures."""
    if not record.metric.startswith("validation_loss"):
        return []
    keys = dict.fromkeys(key.removesuffix(f" {CODE}") for one in record.trials for key in one.differences)
    return [key for key in keys if plain(key).startswith(_OF_THE_HELD_OUT_LOSS)]
