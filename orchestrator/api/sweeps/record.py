"""Keeping sweep.json true: which trials there are, and what has become of them."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from orchestrator.api.sweeps.space import Candidate
from orchestrator.driver import base_model
from orchestrator.driver.continuation import (
    LENGTH,
    REMEDIES,
    comparable,
    differences,
    is_extension,
    is_operational,
    plain,
)
from orchestrator.driver.resolve import DEFAULT_STEPS
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.loss import DIGEST, digest_of
from orchestrator.runfolder import JsonObject, recovery
from orchestrator.runfolder.stored import Damaged
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord, Trial
from orchestrator.training.config import WorkerConfig

CODE = "(code)"
"""Follows a key among a trial's `differences`, where the value tells functions of one name apart."""


def take_up(folder: SweepFolder, record: SweepRecord, job: Job, wanted: Sequence[Candidate]) -> dict[str, Job]:
    """Adds the trials that the record lacks. Returns the job of each wanted one, by its name.

    A trial that has begun stays in the record, also if it is no longer wanted.
    """
    before, settings, known, jobs = record.settings, comparable(job), record.trials, dict[str, Job]()
    begun = [one for one in known if recovery.saved_steps(run := folder.run_of(one)) or run.model.exists()]
    if not begun:
        record.warnings, record.listings = [], {}
    for trial in known:
        # What it overrides stays, also where that was the job's own value, and the job now has another.
        own = {key: before.get(key) for key in settings if _is_overridden(key, trial)} | trial.differences
        if trial in begun:
            for warning in _judge_changes(folder, before | trial.differences, settings | own):
                record.warnings += [] if warning in record.warnings else [warning]
        trial.differences = {key: one for key, one in own.items() if one != settings.get(key)}
    record.settings = settings
    numbers = (number for number in itertools.count(1) if all(one.name != f"trial-{number}" for one in known))
    for candidate in wanted:
        now = comparable(candidate.job)
        changed = {key: now.get(key) for key in differences(settings, now)}
        changed |= {f"{key} {CODE}": mark for key, mark in candidate.code.items()}
        if (found := next((one for one in known if one.differences == changed), None)) is None:
            found = Trial(name=f"trial-{next(numbers)}", overrides=candidate.overrides, run="", differences=changed)
            known.append(found)
        jobs.setdefault(found.name, candidate.job)
    record.trials = [one for one in known if one.name in jobs or folder.run_of(one).is_run()]
    for trial in record.trials:
        trial.run = folder.run_of(trial).location.uri
        read_outcome(folder, trial, jobs.get(trial.name, job))
    return jobs


def _is_overridden(key: str, trial: Trial) -> bool:
    varied = [one.partition("=")[0] for one in trial.overrides]
    return any(f"{key}.".startswith(f"{one}.") or (key in LENGTH and one in LENGTH) for one in varied)


def _judge_changes(folder: SweepFolder, before: JsonObject, now: JsonObject) -> Iterator[str]:
    """Trials that had other settings than the rest would be compared for more than what is varied."""
    free = LENGTH if is_extension(before, now) else ()
    changes = {key: text for key, text in differences(before, now).items() if not (is_operational(key) or key in free)}
    if fixed := [text for key, text in changes.items() if plain(key) not in REMEDIES]:
        raise JobError(
            f"{folder} holds a sweep with other settings: {'; '.join(fixed)}. Restore them to carry it on. With the "
            "new ones, --fresh starts another sweep."
        )
    return (f"Since the first trials, {text}. The trials differ in that too." for text in changes.values())


def changed_files(folder: SweepFolder, record: SweepRecord, config: WorkerConfig) -> Iterator[str]:
    """Warnings of what a trial that is still to run has under the same name as an earlier one, with other content."""
    job, had_base = config.job, False
    for run in (folder.run_of(one) for one in record.trials if one.step):
        with suppress(Damaged, ValueError):
            checkpoint = run.checkpoints.manifest(max(run.checkpoints.steps()))
            loss, digest = checkpoint.settings["train"]["loss"], digest_of(job.train.loss).get(DIGEST)
            if loss == job.train.loss and ".py:" in loss and checkpoint.counts.get(DIGEST) != digest:
                yield f"The code of {os.path.basename(loss)} has changed since the first trials."
            if not had_base and (had_base := checkpoint.settings["model"]["path"] == job.model.path):
                try:
                    base_model.check(job, config.family, run, checkpoint)
                except JobError:
                    yield f"The files of {config.family.parts} have changed since the first trials."


def read_outcome(folder: SweepFolder, trial: Trial, job: Job) -> None:
    """From the trial's own folder, which is right also after a kill, or if the trial was carried on by itself."""
    run = folder.run_of(trial)
    summary = (run.read_summary(quiet=True) if run.is_run() else None) or {}
    trial.step = summary.get("steps") or max(run.checkpoints.steps(), default=0)
    trial.metrics = {} if summary.get("status") == "failed" else summary.get("metrics", {})
    trial.validation_loss = trial.metrics.get("validation_loss")
    with suppress(JobError):  # a launch says what is wrong with the folder
        if summary.get("status") == "finished" and run.model.exists() and _is_as_long(run.read_job(), trial, job):
            trial.status, trial.error = "finished", None
            return
    if trial.status in ("finished", "running") or (trial.status == "stopped_early" and not trial.step):
        trial.status = "interrupted" if trial.step else "pending"


def _is_as_long(trained: Job, trial: Trial, job: Job) -> bool:
    steps, epochs = (trial.differences.get(key, getattr(job.train, key.partition(".")[2])) for key in LENGTH)
    return (trained.train.steps or 0) >= (steps or (0 if epochs else DEFAULT_STEPS)) and (
        trained.train.epochs or 0
    ) >= (epochs or 0)
