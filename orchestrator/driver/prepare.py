"""From a job to a worker's config. Every error that can be found without Ray or weights is found here."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from orchestrator.cache import policy
from orchestrator.driver.resolve import on_earlier_run, resolve
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.files import flatten
from orchestrator.loading.config import StreamConfig
from orchestrator.logs import log
from orchestrator.models import catalog
from orchestrator.models.family import Family
from orchestrator.models.io.files import is_pinned, is_stamp
from orchestrator.models.method import method_of
from orchestrator.runfolder import Checkpoint, JsonObject, RunFolder
from orchestrator.runfolder.folder import stored_settings
from orchestrator.schedule import Settings
from orchestrator.sources.listing import Listing, list_data, uncaptioned
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.text import count
from orchestrator.training.config import WorkerConfig

# A checkpoint's cursor and tensors mean something else under another value of these.
_FIXED = ("model.", "data.", "validation.holdout")
_FIXED_IN_TRAIN = ("train.batch_size", "train.micro_batch_size", "train.seed", "train.optimizer")
_FREE = ("data.max_skipped", "data.outage_seconds", "data.skip_unreachable", "model.encoder_precision")


def output_of(job: Job, fresh: bool, taken: Collection[str] = ()) -> RunFolder:
    """`taken` has folders that runs are about to begin in."""
    location = Location.parse(job.output, job.data.outage_seconds).lasting
    if location.is_web or location.scheme == "hf":
        raise JobError(f"The output {location} is read-only. Give a folder, or an s3:// or gs:// path.")
    folder = RunFolder(location)
    try:
        if fresh:
            return folder.free_sibling(taken)
        if not folder.is_run() and not folder.is_free():
            raise JobError(f"The output {folder} exists and is not a run. Choose another output, or use --fresh.")
    except OSError as error:
        raise JobError(f"Cannot read the output {folder}: {error}. Check the permissions or credentials.") from None
    return folder


def prepare(job: Job, folder: RunFolder, resume: bool = True) -> WorkerConfig:
    checkpoint = folder.checkpoints.newest() if resume and folder.is_run() else None
    job = on_earlier_run(job)
    if checkpoint and job.model.path == checkpoint.settings["model"]["path"] and not is_pinned(job.model.revision):
        job = job.replace({"model.revision": checkpoint.settings["model"]["revision"]})  # a branch may have moved on
    if resume and not checkpoint and folder.model.exists():
        raise JobError(f"{folder} has a model, but no checkpoint to carry on from. Use --fresh to start another run.")
    family = catalog.identify(job.model)
    job = resolve(job, family, folder, checkpoint)
    if checkpoint:
        _check_continuation(job, checkpoint, folder)
    stages = Stages.of(job.data.stages)
    listing = _stored_listing(folder, checkpoint) if checkpoint else list_data(job.data)
    check_data(job, family, listing)

    cache = Location.parse(job.cache.path, retry_seconds=5) if job.cache.enabled and job.cache.path else None
    # Without a cache the index lives with the run, because a resumed run must see the windows that it began with.
    index_folder = (cache or folder.location) / "index"
    needs_captions = family.captioned and not checkpoint and not stages.rewrites_captions
    stream = StreamConfig(job.data, listing, Settings.of(job, family.multiple), index_folder, needs_captions, family)
    stream = replace(stream, credentials=Credentials.of_this_process(), stages=stages)
    restarts = checkpoint.counts.get("restarts", 0) + 1 if checkpoint else 0
    fallbacks = folder.read_fallbacks() if resume and folder.is_run() else {}
    return WorkerConfig(job, family, stream, listing.fingerprint, folder, checkpoint, restarts, fallbacks=fallbacks)


def prepare_trial(job: Job) -> WorkerConfig:
    """As for a new run, for commands that use the stream and leave the output alone."""
    config = prepare(job, RunFolder(Location.parse(job.output).lasting), resume=False)
    describe(config)
    return config


def identify(job: Job) -> tuple[Job, Family]:
    """The resolved job and its family, for commands that do not train."""
    family = catalog.identify((job := on_earlier_run(job)).model)
    return resolve(job, family, RunFolder(Location.parse(job.output).lasting)), family


def with_encoding(config: WorkerConfig, on_gpu: bool) -> WorkerConfig:
    """The encoders' precision and the use of the cache, which depend on whether the cluster has GPUs."""
    job, stream = config.job, config.stream
    precisions = policy.precisions(job, on_gpu)
    cache = policy.choose(job, config.family, stream.listing, precisions)
    return replace(config, stream=replace(stream, precisions=precisions, cache=cache))


def begin(config: WorkerConfig) -> None:
    """The first writes to the claimed folder."""
    folder = config.folder
    folder.write_job(config.job)
    folder.launch.write(config.launch.encode())
    for stale in (folder.summary, folder.location / folder.live.name, folder.report):
        stale.remove()
    if config.checkpoint is None:
        folder.not_utf8.remove()
        folder.listing.write(config.stream.listing.to_bytes())


def describe(config: WorkerConfig) -> None:
    job, family = config.job, config.family
    method = "from scratch" if job.model.from_scratch else method_of(family, job.model).title
    log.info(f"Model: {family.parts} ({family.title}, {method})")
    for info in config.stream.listing.datasets:
        samples = ("" if info.counted else "about ") + count(info.samples, "sample")
        log.info(f"Data: {samples} in {info.root} ({info.format})")
        for note in info.notes if config.checkpoint is None else ():
            log.info(f"  {note}")
        if family.captioned and (bare := info.uncaptioned):
            log.info(f"  {count(bare, 'sample')} without a caption get data.default_caption, or an empty one")


def check_data(job: Job, family: Family, listing: Listing) -> None:
    needs_captions = family.captioned and not any(stage.caption for stage in job.data.stages)
    for options, info in zip(job.data.sets, listing.datasets, strict=True):
        provided = options.default_caption is not None or options.caption_prefix or options.trigger_word
        if needs_captions and info.captioned is False and not provided:
            raise uncaptioned(info)
    samples = sum(info.samples for info in listing.datasets)
    if all(info.counted for info in listing.datasets) and job.validation.holdout >= samples:
        raise JobError(
            f"validation.holdout is {job.validation.holdout}, but the data has {count(samples, 'sample')}, "
            "which leaves none to train on. Lower it."
        )


def _stored_listing(folder: RunFolder, checkpoint: Checkpoint) -> Listing:
    with suppress(OSError, EOFError, ValueError):
        listing = Listing.from_bytes(folder.listing.read())
        if listing.fingerprint == checkpoint.listing:
            return listing
    raise JobError(f"{folder.listing} is missing or not this run's. Restore it, or start anew with --fresh.")


def _check_continuation(job: Job, checkpoint: Checkpoint, folder: RunFolder) -> None:
    before, now = _comparable(Job.from_dict(checkpoint.settings)), _comparable(job)
    changed = [key for key in now | before if now.get(key) != before.get(key)]
    changes = {key: f"{key} was {before.get(key)}, and is now {now.get(key)}" for key in changed}
    if is_stamp(job.model.revision):  # the user has vouched for a model that was uploaded again
        changes.pop("model.revision", None)
    # A function may be mended. A filter also shapes the schedule, so there the user must vouch for the change.
    for number, stage in enumerate(job.data.stages):
        if (key := f"data.stages[{number}].version") in changes and key in before:
            if stage.filter and not stage.is_pinned:
                remedy = "if it keeps the same samples, set its version"
                changes[key] = f"the code of {stage.function} has changed ({remedy})"
            elif not stage.filter or before[key].startswith("auto:"):
                del changes[key]
                log.info(f"Changed since the checkpoint: the code of {stage.function}.")
    if fixed := [
        text for key, text in changes.items() if key.startswith(_FIXED + _FIXED_IN_TRAIN) and key not in _FREE
    ]:
        raise JobError(
            f"{folder} holds a run with other settings: {'; '.join(fixed)}. "
            "Restore them to carry it on, or use --fresh to start another."
        )
    for key, text in changes.items():
        if key.startswith("train.") and key not in ("train.steps", "train.epochs"):
            log.info(f"Changed since the checkpoint: {text}.")


def _comparable(job: Job) -> JsonObject:
    flat = flatten(stored_settings(job))
    if isinstance(sets := flat["data.path"], list):
        del flat["data.path"]
        for number, options in enumerate(sets):
            flat |= {f"data.path[{number}].{key}": one for key, one in options.items() if f"data.{key}" not in _FREE}
    for number, stage in enumerate(flat.pop("data.stages")):
        # Each `ray job submit` unpacks the stage's file into another folder.
        named = {kind: os.path.basename(stage[kind]) for kind in ("filter", "caption", "image") if stage[kind]}
        flat |= {f"data.stages[{number}].{key}": one for key, one in (stage | named).items()}
    return flat
