"""Keeping sweep.json true: which trials there are, what has become of them, and which is best."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from orchestrator.api.sweeps.space import Candidate
from orchestrator.driver.continuation import LENGTH, REMEDIES, comparable, differences, is_operational, plain
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.runfolder import JsonObject, recovery
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord, Trial

# The held-out loss is the training loss at fixed noise, so under other values of these it measures something else.
_OF_THE_HELD_OUT_LOSS = (
    *("train.loss", "train.huber_delta", "train.min_snr_gamma", "train.noise_offset", "train.timestep", "train.logit_"),
    *("train.seed", "validation.holdout", "validation.data", "model.path", "model.vae", "model.prediction"),
    *("data.path", "data.filter", "data.resolution", "data.max_aspect"),
)


def take_up(folder: SweepFolder, record: SweepRecord, job: Job, wanted: Sequence[Candidate]) -> dict[str, Job]:
    """Adds the trials that the record lacks. Returns the job of each wanted one, by its name.

    A trial that has begun stays in the record, also if it is no longer wanted.
    """
    settings = comparable(job)
    begun = [one for one in record.trials if recovery.saved_steps(folder.run_of(one))]
    if begun:
        record.warnings += _judge_changes(folder, record.settings, settings, wanted)
    else:
        record.warnings, record.listings = [], {}
    record.settings, known, jobs = settings, record.trials, dict[str, Job]()
    numbers = (number for number in range(1, 2**62) if f"trial-{number}" not in {one.name for one in known})
    for overrides, own in wanted:
        now = comparable(own)
        changed = {key: now.get(key) for key in differences(settings, now)}
        if (trial := next((one for one in known if one.differences == changed), None)) is None:
            known.append(
                trial := Trial(name=f"trial-{next(numbers)}", overrides=overrides, run="", differences=changed)
            )
        jobs[trial.name] = own
    record.trials = [one for one in known if one.name in jobs or folder.run_of(one).is_run()]
    for trial in record.trials:
        trial.run = folder.run_of(trial).location.uri
        read_outcome(folder, trial, jobs.get(trial.name, job))
    return jobs


def _judge_changes(
    folder: SweepFolder, before: JsonObject, now: JsonObject, wanted: Sequence[Candidate]
) -> Iterator[str]:
    """Trials that had other settings than the rest would be compared for more than what is varied."""
    changes = {key: text for key, text in differences(before, now).items() if not is_operational(key)}
    if all(one.job.train.lr_schedule == "constant" for one in wanted):  # then it is as if it had been so from the start
        changes = {k: text for k, text in changes.items() if not (k in LENGTH and 0 < (before[k] or 0) < (now[k] or 0))}
    if fixed := [text for key, text in changes.items() if plain(key) not in REMEDIES]:
        raise JobError(
            f"{folder} holds a sweep with other settings: {'; '.join(fixed)}. Restore them to carry it on. With the "
            "new ones, --fresh starts another sweep."
        )
    return (f"Since the first trials, {text}. The trials differ in that too." for text in changes.values())


def read_outcome(folder: SweepFolder, trial: Trial, job: Job) -> None:
    """From the trial's own folder, which is right also after a kill, or if the trial was carried on by itself."""
    run = folder.run_of(trial)
    summary = (run.read_summary(quiet=True) if run.is_run() else None) or {}
    trial.step = summary.get("steps") or max(run.checkpoints.steps(), default=0)
    trial.metrics = summary.get("metrics", {})
    trial.validation_loss = trial.metrics.get("validation_loss")
    with suppress(JobError):  # a launch says what is wrong with the folder
        if summary.get("status") == "finished" and run.model.exists() and _is_as_long(run.read_job(), trial, job):
            trial.status, trial.error = "finished", None
            return
    if trial.status in ("finished", "running") or (trial.status == "stopped_early" and not trial.step):
        trial.status = "interrupted" if trial.step else "pending"


def _is_as_long(trained: Job, trial: Trial, job: Job) -> bool:
    steps, epochs = (trial.differences.get(key, getattr(job.train, key.partition(".")[2])) for key in LENGTH)
    return (trained.train.steps or 0) >= (steps or 0) and (trained.train.epochs or 0) >= (epochs or 0)


def choose_best(record: SweepRecord) -> None:
    sign = 1 if record.mode == "min" else -1
    scored = [(one.metrics.get(record.metric), one.run) for one in record.trials if one.status == "finished"]
    finite = [(sign * value, run) for value, run in scored if value is not None and math.isfinite(value)]
    record.best = min(finite, key=lambda one: one[0])[1] if finite else None


def unfair_keys(record: SweepRecord) -> list[str]:
    """The varied settings that change what the held-out loss measures."""
    if not record.metric.startswith("validation_loss"):
        return []
    keys = dict.fromkeys(key for one in record.trials for key in one.differences)
    return [key for key in keys if plain(key).startswith(_OF_THE_HELD_OUT_LOSS)]
