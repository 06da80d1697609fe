"""The end of a launch: what the user must know of the run, and the last lines on the terminal."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from orchestrator.driver.fallbacks import fallback_remarks
from orchestrator.driver.relisting import is_listed_again
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.logs import log
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.metric_names import latest
from orchestrator.sources.changes import Comparison
from orchestrator.sources.listing import list_data
from orchestrator.telemetry.completeness import count_warnings
from orchestrator.telemetry.progress import duration
from orchestrator.telemetry.summary import RunStats
from orchestrator.text import count
from orchestrator.training.config import WorkerConfig

_FILES_LISTED_AT_THE_END = 100_000


def closing_warnings(config: WorkerConfig, stats: RunStats, finished: bool) -> Iterator[str]:
    counts = Counter(stats.counts)
    if all(one.encoding for one in config.job.data.sets):
        del counts["not_utf8"]  # the advice has been followed
    yield from count_warnings(counts, config.family.caption_tokens)
    if not finished:
        return
    if stats.early_stop:
        yield f"{stats.early_stop}, short of {_length(config.job)}. The model is that of step {stats.early_stop.step}."
    job, state, listing = config.job, config.stream.state, config.stream.listing
    longer = f"Raise train.{'epochs' if job.train.epochs else 'steps'} and run the same command to train on them."
    if config.stream.earlier and stats.epoch <= state.epoch:
        old, new = (
            sum(one.samples for one in shards if listing.datasets[one.dataset].counted)  # a mended tar seems to grow
            for shards in (config.stream.earlier.shards, listing.shards)
        )
        in_epoch = takewhile(lambda one: one.listing != state.epoch_listing, reversed(state.relistings))
        if new > old or any(one.added for one in in_epoch):
            yield f"The samples that were added are left out, as the run ended before epoch {state.epoch + 2}. {longer}"
    if listing.files < _FILES_LISTED_AT_THE_END and is_listed_again(job, listing):
        with suppress(JobError, RunError):  # the model is sound, whatever has become of the data
            now = list_data(job.data)
            differs = now.fingerprint != listing.fingerprint and now.formats == listing.formats
            if differs and (changes := Comparison(job.data, listing, now).changes).is_certain:
                yield f"The data changed while the run trained, and these changes are left out: {changes}. {longer}"


def _length(job: Job) -> str:
    return f"train.epochs={job.train.epochs}" if job.train.epochs else f"train.steps={job.train.steps}"


def latest_metrics(config: WorkerConfig, step: int) -> dict[str, float]:
    """From metrics.jsonl, since the last validation may have been an earlier launch's."""
    job = config.job
    if job.validation.has_held_out or job.validation.metrics or job.train.callbacks:
        with suppress(JobError, RunError):  # the summary matters more
            return latest(line for line in read_lines(config.folder.metrics, quiet=True) if line["step"] <= step)
    return {}


def conclude(summary: JsonObject, config: WorkerConfig) -> None:
    if summary["filtered"]:
        log.info(f"Filters left out {count(summary['filtered'], 'draw')}.")
    for remark in fallback_remarks(config.folder):
        log.info(remark)
    if summary["status"] == "finished":
        log.info(
            f"Finished at step {summary['steps']} in {duration(summary['wall_seconds'])}, "
            f"at {summary['samples_per_second']:.1f} images/s. {summary['advice']}"
        )
        if (
            summary["samples"] + summary["skipped"] + summary["filtered"]
            < summary["listed"] - config.job.validation.holdout
        ):
            log.info(f"It drew {summary['samples']:,} of the {summary['listed']:,} samples that were listed.")
        log.info(f"The model is in {config.folder.model}, and the report in {config.folder.report}")
        if (grid := config.folder.samples / "before-after.png").exists():
            log.info(f"Samples before and after: {grid}")
    else:
        log.info(stop_message(summary["steps"], max(config.folder.checkpoints.steps(), default=0)))
        if summary.get("out_of_time") and summary["steps"] <= config.cursor.step:
            log.warning(
                "train.max_minutes ran out before a step was trained. Raise it: starting and waiting count too."
            )
    repeat_warnings(summary)


def repeat_warnings(summary: JsonObject) -> None:
    for warning in summary.get("warnings", ()):
        log.warning(warning)


def stop_message(reached: int, saved: int) -> str:
    if saved >= reached:
        return f"Stopped at step {saved}. Run the same command to carry on."
    unsaved = f"The {count(reached - saved, 'step')} after it could not be saved"
    if saved:
        return f"Stopped at step {saved}, the last checkpoint. {unsaved}. Run the same command to carry on from there."
    return "Stopped before the first checkpoint, so no step is saved. The same command starts from step 0."
