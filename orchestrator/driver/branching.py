"""A branch: a new run whose first checkpoint is made from a kept step of another. From there on it is any run."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from orchestrator.driver import base_model, branch_checkpoint, prepare, stage_outputs
from orchestrator.driver.continuation import LENGTH, REMEDIES, comparable, differences, is_operational, plain
from orchestrator.driver.resolve import on_earlier_run
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.logs import log
from orchestrator.runfolder import Checkpoint, Checkpoints, Journal, JsonObject, RunFolder, branch, pictures, recovery
from orchestrator.runfolder.branch import Branch
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.listings import Listings
from orchestrator.runfolder.stored import Damaged
from orchestrator.runfolder.sweep import SweepFolder
from orchestrator.storage import Location
from orchestrator.training.config import WorkerConfig

_OF_THE_ORDER = ("data.", "validation.holdout", "train.seed")
_OF_THE_HOLDOUT = ("validation.holdout", "train.seed", "data.stages", "data.filter")
_OF_THE_BASE = ("model.path", "model.config", "model.vae", "model.merge", "model.revision", "model.prediction")
_OF_THE_PICTURES = ("validation.", "data.resolution", "train.seed", *_OF_THE_BASE)
_NOT_OF_THE_PICTURES = ("validation.every", "validation.holdout", "validation.data", "validation.metrics")


class Origin(NamedTuple):
    folder: RunFolder
    step: int | None
    """None for its newest."""

    @staticmethod
    def parse(written: str) -> "Origin":
        """Of `RUN` or `RUN@STEP`."""
        path, _, step = written.rpartition("@")
        has_step = bool(path) and step.isascii() and step.isdecimal() and len(step) < 19
        readings = [(written, None), *([(path, int(step))] if has_step else [])]
        try:
            for name, number in readings:
                given = Location.parse(name)
                for folder in RunFolder(given), RunFolder(given.lasting):
                    if folder.is_run():
                        return Origin(folder, number)
            is_sweep = SweepFolder(given).is_sweep()
        except OSError as error:
            raise JobError(f"Cannot read the run {given}: {error}. Check the permissions or credentials.") from None
        if is_sweep:
            raise JobError(f"{given} is a sweep. Give one of its trials, such as {given / 'trial-1'}.")
        raise JobError(f"{given} is not a run folder. Give RUN or RUN@STEP, such as runs/fox@1500.")

    def is_start_of(self, record: Branch | None) -> bool:
        return record is not None and record.run == str(self.folder) and self.step in (None, record.step)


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
            if record and origin.is_start_of(record) and record.given == _given(job):
                return sibling
    return sibling


def _is_or_leads_to(output: RunFolder, origin: RunFolder) -> bool:
    """Whether the origin is the job's own run, or one of the numbered siblings that the job has made."""
    rest = str(origin).removeprefix(str(output))
    return rest != str(origin) and (not rest or (rest[0] == "-" and rest[1:].isdecimal()))


def _given(job: Job) -> JsonObject:
    """Without the settings that a run may be carried on with other values of."""
    settings = comparable(job).items()
    return {key: one for key, one in settings if not is_operational(key) and plain(key) not in (*LENGTH, *REMEDIES)}


def make(job: Job, origin: Origin, folder: RunFolder, say: Callable[[str], None]) -> None:
    """Unless the branch has trained a step. Until then it is made anew, so that any setting can still be corrected."""
    if _has_trained(folder):
        return
    source, (saved, checkpoint) = origin.folder, kept_step(origin)
    config, changes, same_base = _judge(job, source, checkpoint, folder)
    step, state = checkpoint.cursor.step, branch_checkpoint.data_state(saved, checkpoint)
    can_recut = state.window is not None and "train.batch_size" not in changes
    reorders = any(key.startswith(_OF_THE_ORDER) and plain(key) not in REMEDIES for key in changes)
    keeps_order = not reorders and (can_recut or "train.micro_batch_size" not in changes)
    first = branch_checkpoint.of(config, saved, checkpoint, keeps_order)
    warnings = [*first.warnings, *_changed_model(step, changes)]
    has_other_data = state.relistings or config.stream.listing.fingerprint != checkpoint.listing
    chooses_anew = has_other_data or any(plain(key).startswith(_OF_THE_HOLDOUT) for key in changes)
    if config.job.validation.holdout and chooses_anew and not keeps_order:
        warnings.append(
            f"After step {step} other samples are held out, which the earlier steps may have trained on. The "
            "held-out losses before and after cannot be compared."
        )
    record = Branch(str(source), step, list(changes.values()), warnings, _given(job))

    say(f"Copying step {step} of {source} to {folder}.")
    with folder.claimed():
        if _has_trained(folder):
            return
        _clear(folder)
        record.write(folder)
        folder.write_job(config.job)
        if same_base:
            _copy(source.base, folder.base)
        base_model.record(config)
        if keeps_order:
            for name in ("listing.json.gz", "listings", "refused.json", "not_utf8.jsonl"):
                _copy(source.location / name, folder.location / name)
        else:
            Listings(folder.listing).add(config.stream.listing, is_first=True)
            stage_outputs.store_refused(config.stream, folder.refused)
        _copy(source.stages, folder.stages)
        for name in ("metrics", "skipped") if keeps_order else ("metrics",):
            lines = [line for line in read_lines(getattr(source, name)) if line.get("step", 0) <= step]
            Journal(getattr(folder, name), lambda _: False, lines).close()
        earlier, now = comparable(Job.from_dict(checkpoint.settings)), comparable(config.job)
        if not any(k.startswith(_OF_THE_PICTURES) and k not in _NOT_OF_THE_PICTURES for k in differences(earlier, now)):
            for drawn in (one for one in source.grid_steps() if one <= step):
                _copy(source.grid(drawn), folder.grid(drawn))
                _copy(pictures.location(source, drawn), pictures.location(folder, drawn))
        folder.checkpoints.write(first.checkpoint, first.writers, keep=None)  # whose manifest makes the branch whole


def check(job: Job, origin: Origin, folder: RunFolder) -> WorkerConfig:
    """Raises what `make` would for the job's settings, and writes nothing."""
    return _judge(job, origin.folder, kept_step(origin)[1], folder)[0]


def _has_trained(folder: RunFolder) -> bool:
    record = branch.read(folder) if folder.is_run() else None
    if folder.is_run() and not record and (folder.job.exists() or recovery.saved_steps(folder)):
        raise JobError(f"Another run has just begun in {folder}. Let it go on, or choose another output.")
    return record is not None and (folder.model.exists() or any(n > record.step for n in recovery.saved_steps(folder)))


def _clear(folder: RunFolder) -> None:
    """Of what an earlier attempt copied. The manifest goes first."""
    for step in folder.checkpoints.steps(complete=False):
        folder.checkpoints.remove(step)
    for file in (folder.base, folder.refused, folder.skipped, folder.not_utf8, folder.summary):
        file.remove()
    for drawn in folder.grid_steps():
        folder.grid(drawn).remove()
        pictures.location(folder, drawn).remove()


def kept_step(origin: Origin) -> tuple[Checkpoints, Checkpoint]:
    """A checkpoint before a snapshot, which has no optimiser's state. No other step stands in for a damaged one."""
    source, steps = origin.folder, recovery.saved_steps(origin.folder)
    if not steps:
        raise JobError(f"{source} has no checkpoint or snapshot to start from. Train it first.")
    step = max(source.checkpoints.steps() or steps) if origin.step is None else origin.step
    others = ", ".join(str(one) for one in steps if one != step)
    if step not in steps:
        raise JobError(
            f"{source} has not kept step {step}. Choose one of {others}. To keep more steps, raise "
            "train.keep_checkpoints, or set train.snapshot_every."
        )
    saved = source.checkpoints if step in source.checkpoints.steps() else source.snapshots
    try:
        return saved, saved.verify(step)
    except Damaged as error:
        remedy = f"Restore it from a copy, or choose one of the steps {others}" if others else "Restore it from a copy"
        raise JobError(f"{error} {remedy}.") from None


def _judge(
    job: Job, source: RunFolder, checkpoint: Checkpoint, folder: RunFolder
) -> tuple[WorkerConfig, dict[str, str], bool]:
    """The job as a new run's, the settings that shape the weights and differ, and whether the base is the same."""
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
            f"train.{key} is {getattr(train, key)}. Raise that, or start from an earlier step, as {source}@STEP."
        )
    same = base_model.check(config.job, config.family, source, checkpoint)
    found = differences(comparable(earlier), comparable(config.job))
    changes = {key: text for key, text in found.items() if key not in same and not is_operational(key)}
    for key in ("model.method", "model.lora.init", "model.controlnet_init", "model.from_scratch"):
        if key in changes:
            raise JobError(
                f"A branch takes its weights from {source}@{step}, but {changes[key]}. Restore that. To train in "
                "another way on top of a finished run, give the run as model.path, without --from."
            )
    return config, changes, not any(key in changes for key in _OF_THE_BASE)


def _changed_model(step: int, changes: dict[str, str]) -> Iterator[str]:
    for key, text in changes.items():
        if key in _OF_THE_BASE:
            yield f"The steps up to {step} were trained on another base: {text}."
        elif key.startswith(("model.", "data.")) and plain(key) in REMEDIES:
            yield f"After step {step}, {text}."


def _copy(source: Location, target: Location) -> None:
    """A file or a folder of small ones, if it exists."""
    if source.exists():
        names = [""] if source.stat() else [entry.path for entry in source.walk()]
        for name in names:
            (target / name if name else target).write((source / name if name else source).read())


def describe(folder: RunFolder) -> None:
    """At each launch, so that every summary has the warnings."""
    if record := branch.read(folder):
        log.info(f"Branch of {record.run} at step {record.step}: {'; '.join(record.changes) or 'no setting differs'}.")
        for warning in record.warnings:
            log.warning(warning)
