"""A sweep from start to end: check every trial, claim the folder, run what is left, and name the best."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

from orchestrator.api.launched import options_for, request_for
from orchestrator.api.sweeps import places, ranking, sharing, space, tuner
from orchestrator.api.sweeps import record as records
from orchestrator.api.sweeps.following import Follower
from orchestrator.api.sweeps.result import Sweep
from orchestrator.api.training import FromRun, as_written
from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.cluster.connection import connected
from orchestrator.cluster.sizing import judge
from orchestrator.driver import branching
from orchestrator.driver.launch import counting_signals
from orchestrator.errors import JobError, RunError
from orchestrator.full_disk import explaining_full_disk
from orchestrator.job import Job
from orchestrator.logs import log, muted, shown_by
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.control import ControlServer
from orchestrator.runfolder.folder import Taken
from orchestrator.runfolder.origin import Origin, keep
from orchestrator.runfolder.sweep import SweepRecord
from orchestrator.telemetry.log_capture import LogCapture
from orchestrator.telemetry.progress import Console
from orchestrator.text import count
from orchestrator.training.config import WorkerConfig

_SECONDS_FOR_A_STOP = 180


def sweep(
    job: Job,
    vary: space.Vary,
    *,
    draws: int | None = None,
    metric: str = "validation_loss",
    mode: Literal["min", "max"] | None = None,
    stop_early: bool = False,
    grace_steps: int | None = None,
    at_once: int | None = None,
    from_run: FromRun = None,
    fresh: bool = False,
    quiet: bool = False,
) -> Sweep:
    """Train the job with each combination of `vary`'s values, or with that many random `draws` of them.

    `vary` maps settings to lists, or to Ray Tune's ranges. The same call carries a sweep on. A trial that fails is
    recorded as failed, and its error is raised only if all do.
    """
    console = Console(quiet=quiet)
    with shown_by(console.log), explaining_full_disk(), ExitStack() as stack:
        folder = places.output_of(job, fresh)
        job = places.with_shared_cache(job, folder)
        wanted, mode = space.candidates(job, vary, draws), ranking.mode_of(metric, mode)
        claim = RunFolder(folder.location).claimed(as_run=False)
        has_claim = stack.enter_context(claim) if folder.is_sweep() else None
        record = folder.read() if has_claim else SweepRecord()
        record.status, record.metric, record.mode = "running", metric, mode
        origin = places.origin_of(as_written(from_run), record, folder)
        jobs = records.take_up(folder, record, job, wanted)
        stopping = ranking.early_stopping(
            record, list(jobs.values()), stop_early, grace_steps, origin.step or 0 if origin else 0
        )
        ended = ("finished", "stopped_early") if stopping else ("finished",)
        runs = {one.name: folder.run_of(one) for one in record.trials if one.name in jobs and one.status not in ended}
        jobs = {name: own.replace({"output": (folder.location / name).uri}) for name, own in jobs.items()}

        listings, configs, errors = sharing.Listings(folder), dict[str, WorkerConfig](), dict[str, JobError]()
        for name, run in runs.items():
            try:
                with muted():  # each trial says it again
                    configs[name] = listings.prepare(jobs[name], run)
                    if origin:
                        branching.check(jobs[name], origin, run)
            except JobError as error:
                errors[name] = error
                configs.pop(name, None)
        if len(errors) == len(jobs):
            raise next(iter(errors.values()))
        _note_other_data(record, listings)
        for config in {(one.job.train.loss, one.job.model.path): one for one in configs.values()}.values():
            for warning in dict.fromkeys(records.changed_files(folder, record, config)):
                _warn(record, warning)
        if has_claim is None:
            has_claim = stack.enter_context(claim)
            if folder.is_sweep():
                raise JobError(f"Another sweep has just begun in {folder}. Let it go on, or choose another output.")
        folder.write(record)
        if origin and not origin.copied_from:
            folder.origin.location.remove()  # of another step, from which no trial began
            origin = keep(origin, folder.origin)
        log.info(f"Sweep of {count(len(jobs), 'trial')}, {len(runs):,} of them to run. Output: {folder}")
        _remark_on_metric(record, list(jobs.values()))

        signals, server = stack.enter_context(counting_signals()), stack.enter_context(ControlServer(folder.location))
        server.refusals = dict.fromkeys(("checkpoint", "validate"), "A sweep takes only stop. Give a trial's folder.")

        def stop_level() -> int:
            return max(signals(), bool(server.stop)) if has_claim() else 2

        follower = Follower(folder, record, jobs, stopping, stop_level)
        try:
            for name, failure in errors.items():
                follower.fail(name, failure)
            if configs:
                with LogCapture().capturing() as capture, connected():
                    capture.keep_in(folder.location / "logs/ray.log")
                    _run(configs, jobs, listings, origin, at_once, follower, console, stop_level)
        finally:
            statuses = {one.status for one in record.trials if one.name in jobs}
            is_over = statuses <= {"finished", "stopped_early", "failed"}
            record.status = "failed" if statuses == {"failed"} else "finished" if is_over else "interrupted"
            ranking.choose_best(record)
            if has_claim():
                folder.write(record)
        stack.close()
        if record.status == "failed" and follower.first_error:
            raise type(follower.first_error)(f"Every trial has failed. {follower.first_error}")
        _conclude(result := Sweep(folder.location.uri), record, fresh)
        return result


def _run(
    configs: Mapping[str, WorkerConfig],
    jobs: Mapping[str, Job],
    listings: sharing.Listings,
    origin: Origin | None,
    at_once: int | None,
    follower: Follower,
    console: Console,
    stop_level: Callable[[], int],
) -> None:
    for config in configs.values():
        _await_earlier_process(config.folder, stop_level)
    capacity, fitting = ClusterSnapshot.first().capacity(), {}
    for name, config in configs.items():
        try:
            judge(config.job.resources, config.job.train.micro_batches, capacity, config.stream.stages)
            fitting[name] = config
        except JobError as error:
            follower.fail(name, error)
    if not fitting:
        return
    shares = sharing.divide(list(fitting.values()), [jobs[name] for name in fitting], capacity, at_once)
    keys = {name: sharing.digest(jobs[name]) for name in fitting}
    shared = {key: listings.shared(key, fitting[name]) for key, name in {key: n for n, key in keys.items()}.items()}
    log.info(f"Running {count(shares.at_once, 'trial')} at a time.")
    if shares.at_once > 1:
        pinned = [replace(c, stream=replace(c.stream, refused=shared[keys[n]].refused)) for n, c in fitting.items()]
        sharing.fill_cache(pinned, console, lambda: not stop_level())
    options = {key: options_for(origin=origin, shared=one) for key, one in shared.items()}
    requests = {
        name: (request_for(job, config.folder), options[keys[name]])
        for (name, config), job in zip(fitting.items(), shares.jobs, strict=True)
    }
    if not stop_level():
        tuner.run_trials(requests, shares.at_once, follower.on_news, follower.stop_levels)


def _remark_on_metric(record: SweepRecord, jobs: Sequence[Job]) -> None:
    if not any(ranking.has_metric(job, record.metric) for job in jobs):
        log.info("Nothing is held out, so no trial will be named best. For that, set validation.holdout.")
    elif keys := ranking.unfair_keys(record):
        _warn(record, f"{keys[0]} changes what the held-out loss measures, so the lowest need not be the best model.")


def _note_other_data(record: SweepRecord, listings: sharing.Listings) -> None:
    for key, listing in listings.found.items():
        if record.listings.setdefault(key, listing.fingerprint) != listing.fingerprint:
            _warn(record, "The data has changed since the first trials, so the later ones have other samples.")


def _warn(record: SweepRecord, warning: str) -> None:
    if warning not in record.warnings:
        record.warnings.append(warning)
    log.warning(warning)


def _await_earlier_process(run: RunFolder, stop_level: Callable[[], int]) -> None:
    """The trials of a sweep that was killed may still be saving. One that goes on for longer fails as taken."""
    for second in range(_SECONDS_FOR_A_STOP if run.is_run() else 0):
        try:
            with RunFolder(run.location).claimed():
                return
        except Taken:
            if stop_level():
                return
            if not second:
                log.info(f"Waiting for the process that has {run} to end.")
            time.sleep(1)


def _conclude(result: Sweep, record: SweepRecord, fresh: bool) -> None:
    from orchestrator.api.comparison import compare

    for line in repr(result).splitlines():
        log.info(line)
    try:
        log.info(f"The trials side by side: {compare(result.path).report()}")
    except (JobError, RunError, OSError) as error:  # the models are saved
        log.info(f"The comparison could not be written ({error}). Try 'orchestrator compare {result.path}'.")
    if best := next((one for one in record.trials if one.run == record.best), None):
        so_far = "" if record.status == "finished" else " so far"
        log.info(f"Best{so_far}, by {record.metric}: {best.run}, with {' '.join(best.overrides)}")
    elif not record.metric.startswith("validation_loss") and record.status == "finished":
        known = sorted({name for one in record.trials for name in one.metrics})
        log.warning(f"No trial has measured {record.metric}. Run it again with --metric and one of {', '.join(known)}.")
    for trial in (one for one in record.trials if one.status == "failed"):
        log.warning(f"{trial.name} has failed, and the same command tries it again. {trial.error}")
    for warning in record.warnings:
        log.warning(warning)
    if record.status == "interrupted":
        other = f", with output={result.path} in place of --fresh" if fresh else ""
        log.info(f"Stopped. Run the same command to carry on{other}.")
