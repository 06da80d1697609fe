"""A kept step of a run, as `--from` names it, and copying it with what led up to it."""

from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.runfolder import pictures, recovery
from orchestrator.runfolder.branch import Branch
from orchestrator.runfolder.checkpoints import Checkpoint, Checkpoints, Streamed
from orchestrator.runfolder.folder import RunFolder
from orchestrator.runfolder.journal import Journal, read_lines
from orchestrator.runfolder.stored import Damaged
from orchestrator.runfolder.sweep import SweepFolder
from orchestrator.storage import Location

_PIECE_BYTES = 32 << 20


class Origin(NamedTuple):
    folder: RunFolder
    step: int | None
    """None for its newest."""
    copied_from: str | None = None
    """The run, where `folder` has only a copy of its step."""

    @property
    def run(self) -> str:
        return self.copied_from or str(self.folder)

    @staticmethod
    def readings(written: str) -> "list[Origin]":
        """Of `RUN` or `RUN@STEP`, whether they exist or not. A folder's own name comes first."""
        path, _, step = written.rpartition("@")
        has_step = bool(path) and step.isascii() and step.isdecimal() and len(step) < 19
        named = [(Location.parse(written), None), *([(Location.parse(path), int(step))] if has_step else [])]
        return [Origin(RunFolder(one), number) for given, number in named for one in (given, given.lasting)]

    @staticmethod
    def parse(written: str) -> "Origin":
        readings = Origin.readings(written)
        given = readings[-2].folder.location
        try:
            if found := next((one for one in readings if one.folder.is_run()), None):
                return found
            is_sweep = SweepFolder(given).is_sweep()
        except OSError as error:
            raise JobError(f"Cannot read the run {given}: {error}. Check the permissions or credentials.") from None
        if is_sweep:
            raise JobError(f"{given} is a sweep. Give one of its trials, such as {given / 'trial-1'}.")
        raise JobError(f"{given} is not a run folder. Give RUN or RUN@STEP, such as runs/fox@1500.")

    def is_start_of(self, record: Branch | None) -> bool:
        return record is not None and record.run == self.run and self.step in (None, record.step)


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


def keep(origin: Origin, folder: RunFolder) -> Origin:
    """In a folder of its own, since its run may delete the step. A whole copy is not made again."""
    if not recovery.saved_steps(folder):
        source, (saved, checkpoint) = origin.folder, kept_step(origin)
        step = checkpoint.cursor.step
        with folder.claimed():
            copy(source.base, folder.base)
            copy_data(source, folder, step)
            copy_history(source, folder, step, with_pictures=True)
            files = {name: reading(saved, step, name) for name in checkpoint.files}
            folder.checkpoints.write(checkpoint, files, keep=None)
    return Origin(folder, origin.step, origin.run)


def copy_data(source: RunFolder, folder: RunFolder, step: int) -> None:
    """What a checkpoint's place in the data depends on."""
    for name in ("listing.json.gz", "listings", "refused.json", "not_utf8.jsonl"):
        copy(source.location / name, folder.location / name)
    _copy_lines(source.skipped, folder.skipped, step)


def copy_history(source: RunFolder, folder: RunFolder, step: int, with_pictures: bool) -> None:
    copy(source.stages, folder.stages)
    _copy_lines(source.metrics, folder.metrics, step)
    if with_pictures:
        copy(pictures.references(source), pictures.references(folder))
    for drawn in source.grid_steps() if with_pictures else ():
        if drawn <= step:
            copy(source.grid(drawn), folder.grid(drawn))
            copy(pictures.location(source, drawn), pictures.location(folder, drawn))


def _copy_lines(source: Location, target: Location, step: int) -> None:
    Journal(target, lambda _: False, [line for line in read_lines(source) if line.get("step", 0) <= step]).close()


def copy(source: Location, target: Location) -> None:
    """A file or a folder of small ones, if it exists."""
    if source.exists():
        names = [""] if source.stat() else [entry.path for entry in source.walk()]
        for name in names:
            (target / name if name else target).write((source / name if name else source).read())


def reading(saved: Checkpoints, step: int, name: str) -> Streamed:
    """One of a checkpoint's files, to be written into another."""

    def pieces() -> Iterator[memoryview]:
        try:
            with (saved.location(step) / name).open() as file:
                while piece := file.read(_PIECE_BYTES):
                    yield memoryview(piece)
        except FileNotFoundError:
            raise JobError(f"{saved.location(step)} was deleted while it was copied. Choose another step.") from None

    return Streamed(pieces)
