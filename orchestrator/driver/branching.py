"""A branch: a new run whose first checkpoint is made from a kept step of another. From there on it is any run."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from orchestrator.driver import base_model, branch_checkpoint, prepare, stage_outputs
from orchestrator.driver.continuation import (
    LENGTH,
    REMEDIES,
    comparable,
    differences,
    is_extension,
    is_operational,
    plain,
)
from orchestrator.driver.resolve import on_earlier_run
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.schema import RECIPE_KEYS
from orchestrator.logs import log
from orchestrator.runfolder import Checkpoint, JsonObject, RunFolder, branch, pictures, recovery
from orchestrator.runfolder.branch import Branch
from orchestrator.runfolder.listings import Listings
from orchestrator.runfolder.origin import Origin, copy, copy_data, copy_history, kept_step
from orchestrator.training.config import WorkerConfig

_OF_THE_ORDER = ("data.", "validation.holdout", "train.seed")
_OF_THE_HOLDOUT = ("validation.holdout", "train.seed", "data.stages", "data.filter")
_OF_THE_BASE = ("model.path", "model.config", "model.vae", "model.merge", "model.revision", "model.prediction")
_OF_THE_PICTURES = (
    *("validation.", "data.resolution", "data.reference_resolution", "train.seed", *_OF_THE_BASE),
    *(f"model.{key}" for key in RECIPE_KEYS),
)
_NOT_OF_THE_PICTURES = ("validation.every", "validation.holdout", "validation.data", "validation.metrics")


def output_of(job: Job, origin: Origin, fresh: bool, taken: Collection[str] = ()) -> RunFolder:
    """The job's output. Where that is the origin itself, a numbered sibling: the same for the same command."""
    folder = prepare.output_of(job, fresh, taken)
    if not folder.is_run() or origin.is_start_of(branch.read(folder)):
        return folder
    if not _is_or_leads_to(folder, origin.folder):
        raise JobError(
            f"The output {folder} holds another run. For the branch, choose another output, or add --fresh for a "
            "numbered sibling."
        )
    for number in itertools.count(2):
        sibling = RunFolder(replace(folder.given, path=f"{folder.given.path}-{number}"))
        if str(sibling) in taken:
            continue
        if sibling.is_free():
            break
        with suppress(JobError):  # it is no branch of this command's, then
            record = branch.read(sibling) if sibling.is_run() else None
            if record and origin.is_start_of(record) and _goes_on_with(job, record, sibling.model.exists()):
                return sibling
    return sibling


def _is_or_leads_to(output: RunFolder, origin: RunFolder) -> bool:
    """Whether the origin is the job's own run, or one of the numbered siblings that the job has made."""
    rest = str(origin).removeprefix(str(output))
    return rest != str(origin) and (not rest or (rest[0] == "-" and rest[1:].isdecimal()))


def _given(job: Job) -> JsonObject:
    return {key: one for key, one in comparable(job).items() if not is_operational(key)}


def _goes_on_with(job: Job, record: Branch, has_finished: bool) -> bool:
    """Whether the job is the branch's own, but for what a message may have asked for."""
    changes = set(differences(record.given, now := _given(job)))
    changes -= set(LENGTH) if is_extension(record.given, now) else set()
    return all(plain(key) in REMEDIES and not has_finished for key in changes)


def make(job: Job, origin: Origin, folder: RunFolder, say: Callable[[str], None]) -> None:
    """Until the branch has trained a step it is made anew for other settings, so that any can still be corrected."""
    if _is_made(job, origin, folder):
        return
    source, (saved, checkpoint) = origin.folder, kept_step(origin)
    config, changes = _judge(job, origin, checkpoint, folder)
    step, state = checkpoint.cursor.step, branch_checkpoint.data_state(saved, checkpoint)
    can_recut = state.window is not None and "train.batch_size" not in changes
    reorders = any(key.startswith(_OF_THE_ORDER) and plain(key) not in REMEDIES for key in changes)
    keeps_order = not reorders and (can_recut or "train.micro_batch_size" not in changes)
    if "model.path" in changes or "model.config" in changes:
        branch_checkpoint.check_shapes(config, saved, checkpoint)
    first = branch_checkpoint.of(config, saved, checkpoint, keeps_order)
    warnings = [*first.warnings, *_changed_model(step, changes)]
    has_other_data = state.relistings or config.stream.listing.fingerprint != checkpoint.listing
    chooses_anew = has_other_data or any(plain(key).startswith(_OF_THE_HOLDOUT) for key in changes)
    if config.job.validation.holdout and chooses_anew and not keeps_order:
        warnings.append(
            f"After step {step} other samples are held out, which the earlier steps may have trained on. The "
            "held-out losses before and after cannot be compared."
        )
    record = Branch(origin.run, step, list(changes.values()), warnings, _given(job))

    say(f"Copying step {step} of {origin.run} to {folder}.")
    with folder.claimed():
        if _is_made(job, origin, folder):
            return
        _clear(folder)
        record.write(folder)
        folder.write_job(config.job)
        if not any(key in changes for key in _OF_THE_BASE):
            copy(source.base, folder.base)
        base_model.record(config)
        if keeps_order:
            copy_data(source, folder, step)
        else:
            Listings(folder.listing).add(config.stream.listing, is_first=True)
            stage_outputs.store_refused(config.stream, folder.refused)
        differing = differences(comparable(Job.from_dict(checkpoint.settings)), comparable(config.job))
        draws_others = any(key.startswith(_OF_THE_PICTURES) and key not in _NOT_OF_THE_PICTURES for key in differing)
        copy_history(source, folder, step, with_pictures=not draws_others)
        folder.checkpoints.write(first.checkpoint, first.writers, keep=None)  # whose manifest makes the branch whole


def check(job: Job, origin: Origin, folder: RunFolder) -> None:
    """Raises what `make` would for the job's settings, and writes nothing."""
    if not _is_made(job, origin, folder):
        _judge(job, origin, kept_step(origin)[1], folder)


def _is_made(job: Job, origin: Origin, folder: RunFolder) -> bool:
    if not folder.is_run():
        return False
    record, steps = branch.read(folder), recovery.saved_steps(folder)
    if record is None:
        if folder.job.exists() or steps:
            raise JobError(f"Another run has just begun in {folder}. Let it go on, or choose another output.")
        return False
    if folder.model.exists() or any(step > record.step for step in steps):
        return True
    is_last_copy = record.step not in origin.folder.checkpoints.steps()
    return bool(steps) and (record.given == _given(job) or (is_last_copy and _goes_on_with(job, record, False)))


def _clear(folder: RunFolder) -> None:
    """Of what an earlier attempt copied. The manifest goes first."""
    for step in folder.checkpoints.steps(complete=False):
        folder.checkpoints.remove(step)
    for file in (folder.base, folder.refused, folder.skipped, folder.not_utf8, folder.summary):
        file.remove()
    for drawn in folder.grid_steps():
        folder.grid(drawn).remove()
        pictures.location(folder, drawn).remove()


def _judge(job: Job, origin: Origin, checkpoint: Checkpoint, folder: RunFolder) -> tuple[WorkerConfig, dict[str, str]]:
    """The job as a new run's, and the settings that shape the weights and differ."""
    earlier, (step, epoch, *_) = Job.from_dict(checkpoint.settings), checkpoint.cursor
    job = prepare.pinned(on_earlier_run(job), checkpoint)
    if job.model.lora.init is None and earlier.model.lora.init:
        job = job.replace({"model.lora.init": earlier.model.lora.init})  # it may have added layers
    config = prepare.prepare(job, folder, resume=False, begun=checkpoint)
    train = config.job.train
    if step >= train.steps if train.steps else epoch >= (train.epochs or 0):
        key, done = ("steps", step) if train.steps else ("epochs", epoch)
        raise JobError(
            f"No step is left to train: a branch counts on from its start, which has {done} {key} behind it, and "
            f"train.{key} is {getattr(train, key)}. Raise that, or start from an earlier step, as {origin.run}@STEP."
        )
    same = base_model.check(config.job, config.family, origin.folder, checkpoint)
    found = differences(comparable(earlier), comparable(config.job))
    changes = {key: text for key, text in found.items() if key not in same and not is_operational(key)}
    for key in ("model.method", "model.lora.init", "model.controlnet_init", "model.from_scratch", "model.expert"):
        if key in changes:
            raise JobError(
                f"A branch takes its weights from {origin.run}@{step}, but {changes[key]}. Restore that. To train in "
                "another way on top of a finished run, give the run as model.path, without --from."
            )
    return config, changes


def _changed_model(step: int, changes: dict[str, str]) -> Iterator[str]:
    for key, text in changes.items():
        if key in _OF_THE_BASE:
            yield f"The steps up to {step} were trained on another base: {text}."
        elif key.startswith(("model.", "data.")) and plain(key) in REMEDIES:
            yield f"After step {step}, {text}."


def describe(folder: RunFolder) -> None:
    """At each launch, so that every summary has the warnings."""
    if record := branch.read(folder):
        log.info(f"Branch of {record.run} at step {record.step}: {'; '.join(record.changes) or 'no setting differs'}.")
        for warning in record.warnings:
            log.warning(warning)
