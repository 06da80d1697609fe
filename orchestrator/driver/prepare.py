"""From a job to a worker's config. Every error that can be found without Ray or weights is found here."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.cache import policy
from orchestrator.driver import base_model, defaults, held_out, limits, stage_outputs, unused
from orchestrator.driver.continuation import check_continuation
from orchestrator.driver.relisting import Resumption, is_listed_again
from orchestrator.driver.resolve import as_new_or_begun, on_earlier_run, resolve
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.dealing import Dealer
from orchestrator.loading.model_stages.keys import Refusals
from orchestrator.logs import log
from orchestrator.models import catalog
from orchestrator.models.family import Family
from orchestrator.models.io.files import is_pinned
from orchestrator.models.method import method_of
from orchestrator.runfolder import Checkpoint, RunFolder, branch, recovery
from orchestrator.runfolder.listings import Listings
from orchestrator.schedule import Settings
from orchestrator.schedule.held_out import training_of
from orchestrator.schedule.state import DataState
from orchestrator.sources import hub
from orchestrator.sources.listing import Listing, list_data, uncaptioned
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.text import count
from orchestrator.training.config import WorkerConfig


class SharedData(NamedTuple):
    """What new runs take from whoever starts them, so that they have the same batches."""

    listing: Listing
    refused: Refusals | None = None


def writable_output(job: Job) -> RunFolder:
    location = Location.parse(job.output, job.data.outage_seconds).lasting
    if location.is_web or location.scheme == "hf":
        raise JobError(f"The output {location} is read-only. Give a folder, or an s3:// or gs:// path.")
    return RunFolder(location)


def output_of(job: Job, fresh: bool, taken: Collection[str] = ()) -> RunFolder:
    """`taken` has folders that runs are about to begin in."""
    folder = writable_output(job)
    try:
        if fresh:
            return folder.free_sibling(taken)
        if not folder.is_run() and not folder.is_free():
            raise JobError(f"The output {folder} exists and is not a run. Choose another output.")
    except OSError as error:
        raise JobError(f"Cannot read the output {folder}: {error}. Check the permissions or credentials.") from None
    return folder


def prepare(
    job: Job, folder: RunFolder, resume: bool = True, begun: Checkpoint | None = None, shared: SharedData | None = None
) -> WorkerConfig:
    """Without `resume`, `begun` gives the settings of a run whose defaults hold."""
    checkpoint = recovery.resume_point(folder) if resume and folder.is_run() else None
    if resume and not checkpoint and folder.is_run() and (record := branch.read(folder)):
        raise JobError(f"{folder} is a branch that has no checkpoint. Run the command with '--from {record.origin}'.")
    job = pinned(on_earlier_run(job), checkpoint)
    family = catalog.identify(job.model)
    job = held_out.resolved(resolve(job, family, folder, begun := checkpoint or begun), family)
    same_files = base_model.check(job, family, folder, checkpoint)
    warnings = check_continuation(job, checkpoint, folder, same_files) if checkpoint else []
    stages = Stages.of(job.data.stages)
    resumed = checkpoint and Resumption(job, family.multiple, folder, checkpoint, relist=True)
    listing = resumed.listing if resumed else shared.listing if shared else list_data(job.data)
    check_data(job, family, listing, is_new=not resumed)
    if not begun:
        limits.check_repeats(job.data, listing)
    unused.check_formats(job, listing, resumed=bool(begun))
    defaults.check_weights(job, family, begun)

    cache = Location.parse(job.cache.path, retry_seconds=5) if job.cache.enabled and job.cache.path else None
    index_folder = cache / "index" if cache else folder.index  # which still spares later epochs the headers
    needs_captions = family.captioned and not checkpoint and not any(stage.caption for stage in job.data.stages)
    stream = StreamConfig(job.data, listing, Settings.of(job, family.multiple), index_folder, needs_captions, family)
    state = DataState(listing.key, epoch_listing=listing.key)
    stream = replace(stream, credentials=Credentials.of_this_process(), stages=stages, state=state)
    stream = replace(stream, dealer=Dealer.of(job, family))
    stream = stage_outputs.opened(stream, job, folder, resume)
    if shared and shared.refused and not checkpoint:
        stream = replace(stream, refused=shared.refused)
    restarts = checkpoint.counts.get("restarts", -1) + 1 if checkpoint else 0  # a branch's first one has no count
    fallbacks = folder.read_fallbacks() if resume and folder.is_run() else {}
    config = WorkerConfig(job, family, stream, folder, None, restarts, fallbacks=fallbacks)
    return _with_held_out(_resumed(config, resumed, warnings) if resumed else config, keep_index=resume)


def pinned(job: Job, checkpoint: Checkpoint | None) -> Job:
    """With the commit that the checkpoint's run began on, since the hub's branch may have moved on."""
    if checkpoint and job.model.path == checkpoint.settings["model"]["path"] and not is_pinned(job.model.revision):
        return job.replace({"model.revision": checkpoint.settings["model"]["revision"]})
    return job


def _with_held_out(config: WorkerConfig, keep_index: bool) -> WorkerConfig:
    """As it is now. A checkpoint knows only whether it was another."""
    stream, index = config.stream, config.stream.index_folder
    is_outside = not str(index).startswith(f"{config.folder.location}/")  # the folder may not be claimed yet
    found = held_out.listed(config.job, config.family, stream.listing, index if keep_index and is_outside else None)
    if found is None:
        return config
    counts, step = config.checkpoint.counts if config.checkpoint else {}, config.cursor.step
    is_said = any("validation.data" in one for one in config.changed_settings)
    if any(counts.get(key, own) != own for key, own in found.digest.items()) and not is_said:
        warning = f"After step {step}, validation.data has other samples, so the held-out losses cannot be compared."
        stream = replace(stream, state=replace(stream.state, warnings=[*stream.state.warnings, warning]))
        config = replace(config, changed_settings=[*config.changed_settings, warning])
    return replace(config, stream=stream.with_held_out(found))


def restarted(config: WorkerConfig, relist: bool = False) -> WorkerConfig:
    """For the next group of workers in one launch. With `relist`, on the data as it is now."""
    job, folder, kept = config.job, config.folder, config.stream.held_out
    config = replace(config, restarts=config.restarts + 1, stream=config.stream.with_held_out(None))
    checkpoint = folder.checkpoints.newest()
    if checkpoint is None:
        listing = list_data(job.data) if relist else config.stream.listing
        state = DataState(listing.key, epoch_listing=listing.key)
        config = replace(config, checkpoint=None, stream=replace(config.stream, listing=listing, state=state))
    elif relist or checkpoint.cursor.step != config.cursor.step:
        # Without a newer checkpoint, what this launch has said of its settings is stored nowhere yet.
        unsaved = config.changed_settings if checkpoint.cursor.step == config.cursor.step else ()
        config = _resumed(config, Resumption(job, config.family.multiple, folder, checkpoint, relist), unsaved)
    if not relist:
        return replace(config, stream=config.stream.with_held_out(kept))
    _announce_changes(config)
    _store_listing(config)
    return _with_held_out(config, keep_index=True)


def _resumed(config: WorkerConfig, resumed: Resumption, changed_settings: Sequence[str]) -> WorkerConfig:
    state = replace(resumed.state, warnings=[*resumed.state.warnings, *changed_settings, *resumed.warnings])
    stream = replace(config.stream, listing=resumed.listing, state=state, earlier=resumed.earlier, needs_captions=False)
    return replace(
        config, stream=stream, checkpoint=resumed.checkpoint, changes=resumed.changes, changed_settings=changed_settings
    )


def prepare_trial(job: Job) -> WorkerConfig:
    """As for a new run, for commands that use the stream and leave the output alone."""
    folder = RunFolder(Location.parse(job.output).lasting)
    config = as_new_or_begun(job, lambda begun: prepare(job, folder, resume=False, begun=begun))
    describe(config)
    return config


def identify(job: Job, configs_only: bool = False) -> tuple[Job, Family]:
    """The resolved job and its family, for commands that do not train."""
    family = catalog.identify((job := on_earlier_run(job)).model)
    folder = RunFolder(Location.parse(job.output).lasting)
    return as_new_or_begun(job, lambda begun: resolve(job, family, folder, begun, configs_only)), family


def with_encoding(config: WorkerConfig, on_gpu: bool) -> WorkerConfig:
    """The encoders' precision and the use of the cache, which depend on whether the cluster has GPUs."""
    job, stream = config.job, config.stream
    precisions = policy.precisions(job, on_gpu)
    cache = policy.choose(job, config.family, stream.listing, precisions)
    return replace(config, stream=replace(stream, precisions=precisions, cache=cache))


def begin(config: WorkerConfig) -> None:
    """The first writes to the claimed folder."""
    folder = config.folder
    base_model.record(config)
    folder.write_job(config.job)
    folder.launch.write(config.launch.encode())
    for stale in (folder.summary, folder.location / folder.live.name, folder.report):
        stale.remove()
    if config.checkpoint is None:
        folder.not_utf8.remove()
    _store_listing(config)
    stage_outputs.store_refused(config.stream, folder.refused)


def _store_listing(config: WorkerConfig) -> None:
    listings, listing = Listings(config.folder.listing), config.stream.listing
    if config.checkpoint is None or listings.read(listing.key) is None:
        listings.add(listing, is_first=not config.stream.state.relistings)


def describe(config: WorkerConfig) -> None:
    job, family = config.job, config.family
    method = "from scratch" if job.model.from_scratch else method_of(family, job.model).title
    log.info(f"Model: {family.parts} ({family.title}, {method})")
    captioners = [call.name for call in config.stream.stages.models if call.kind == "caption" and call.on_pixels]
    for options, info in zip(job.data.sets, training_of(config.stream.listing).datasets, strict=True):
        samples = ("" if info.counted else "about ") + count(info.samples, "sample")
        log.info(f"Data: {samples} in {info.root} ({info.format})")
        for note in info.notes:
            if note in info.serious:
                log.warning(f"In {info.root}, {note}.")
            elif config.checkpoint is None:
                log.info(f"  {note}")
        if options.regularization:
            log.info("  regularisation images: an epoch draws as many of them as of the others")
        if info.captioned and captioners:
            log.info(f"  what {captioners[-1]} returns takes the place of their captions")
        if family.captioned and (bare := info.uncaptioned):
            if job.data.provides_captions(options):
                log.info(f"  {count(bare, 'sample')} without a caption get data.default_caption, or an empty one")
            else:
                log.warning(f"In {info.root}, {count(bare, 'sample')} without a caption train with an empty one.")
    if config.stream.held_out:
        held_out.describe(config.stream.held_out)
    on_hub = any(hub.is_name(one.path) for one in job.data.sets)
    is_large = job.data.relist == "auto" and not is_listed_again(job, config.stream.listing) and not on_hub
    if config.checkpoint and config.changes is None and is_large:
        log.warning(
            "The data is as it was last listed: files added since are left out. To list it, set data.relist=true."
        )
    _announce_changes(config)


def _announce_changes(config: WorkerConfig) -> None:
    if config.changes and not config.changes.is_certain:
        log.info(f"Since the checkpoint, the data has {config.changes}. They are read as they are now.")
    for warning in config.stream.state.warnings:
        log.warning(warning)


def check_data(job: Job, family: Family, listing: Listing, is_new: bool = True) -> None:
    for options, info in zip(job.data.sets, listing.datasets, strict=True):
        if family.captioned and info.captioned is False and not job.data.provides_captions(options):
            lost = f"{info.root} has lost its captions since the run began. Restore them, and run the same command."
            raise uncaptioned(info) if is_new else JobError(lost)
    samples = sum(info.samples for info in listing.datasets)
    if is_new and all(info.counted for info in listing.datasets) and job.validation.holdout >= samples:
        raise JobError(
            f"validation.holdout is {job.validation.holdout}, but the data has {count(samples, 'sample')}, "
            "which leaves none to train on. Lower it."
        )
