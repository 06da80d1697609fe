"""Checkpoint folders. One exists once its manifest, which is written last, does."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.full_disk import explaining_full_disk
from orchestrator.logs import log
from orchestrator.runfolder import stored
from orchestrator.runfolder.moves import made
from orchestrator.runfolder.stored import Damaged, JsonObject
from orchestrator.schedule import Cursor
from orchestrator.storage import Location

FORMAT_VERSION = 1
WEIGHTS, AVERAGE, OPTIMIZER = "weights.safetensors", "average.safetensors", "optimizer.safetensors"
CALLBACKS, CALLBACK_TENSORS = "callbacks.json", "callbacks.safetensors"
_FOLDER = re.compile(r"step-(\d+)/(.*)")
_OWN = re.compile(
    r"(manifest|data|callbacks)\.json|(weights|optimizer|average|callbacks)\.safetensors|\.[^/]*\.partial|\.tmp\w+"
)


@dataclass(frozen=True)
class Streamed:
    """A file that is made piece by piece on its way to storage, so that neither memory nor TMPDIR holds it."""

    pieces: Callable[[], Iterable[memoryview]]
    """Called again for each attempt."""

    def write(self, file: Location) -> str:
        """Returns its SHA-256."""
        digest = hashlib.sha256()

        def hashed() -> Iterator[memoryview]:
            nonlocal digest
            digest = hashlib.sha256()
            for piece in self.pieces():
                digest.update(piece)
                yield piece

        file.write_pieces(hashed)
        return digest.hexdigest()


Writers = Mapping[str, Callable[[Path], None] | Streamed]


@dataclass(frozen=True)
class Checkpoint:
    """A manifest."""

    cursor: Cursor
    settings: JsonObject
    """The resolved job."""
    listing: str
    """The fingerprint of the listing that the run trains from."""
    counts: dict[str, int]
    loss_scale: tuple[float, int]
    """fp16's factor, and the steps since it last overflowed."""
    files: dict[str, str] = field(default_factory=dict)
    """Each file's SHA-256."""


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def location(self, step: int) -> Location:
        return self._folder / f"step-{step:08d}"

    def steps(self, complete: bool = True) -> list[int]:
        matches = [match for entry in self._folder.walk() if (match := _FOLDER.fullmatch(entry.path))]
        return sorted({int(match[1]) for match in matches if match[2] == "manifest.json" or not complete})

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. If there are some and none is, the run is not silently begun again."""
        steps, damaged = self.steps(), list[Damaged]()
        for step in reversed(self.steps(complete=False)):
            if step not in steps:  # as a kill leaves it
                log.info(f"The checkpoint {self.location(step)} has no manifest.json, so it is passed over.")
                continue
            try:
                checkpoint = self.verify(step)
            except Damaged as error:
                damaged.append(error)
                continue
            for damage in damaged:
                log.warning(f"{damage} The run goes back to step {step}.")
            return checkpoint
        if damaged:
            raise Damaged(f"{damaged[0]} No other checkpoint is whole. Restore one from a copy.")
        return None

    def settings(self) -> JsonObject | None:
        """Of the newest whose manifest is whole."""
        for step in reversed(self.steps()):
            with suppress(Damaged):
                return self.manifest(step).settings
        return None

    def write(self, checkpoint: Checkpoint, writers: Writers, keep: int | None) -> None:
        """With `keep`, only that many stay."""
        step = checkpoint.cursor.step
        self.remove(step)
        try:
            self._write(checkpoint, writers)
        except Exception:
            if self._folder.is_local:  # on a full disk, the summary and the next attempt need the room
                with suppress(OSError):
                    self.remove(step)
            raise
        if keep is None:
            return
        # Later ones can only be damaged ones that were passed over.
        kept = [one for one in self.steps() if one <= step][-keep:]
        for other in self.steps(complete=False):
            if other not in kept:
                self.remove(other)

    def _write(self, checkpoint: Checkpoint, writers: Writers) -> None:
        target, digests = self.location(checkpoint.cursor.step), {}
        name = f"the checkpoint {target if target.is_local else f'in {tempfile.gettempdir()} (TMPDIR)'}"
        with (
            explaining_full_disk(name),
            nullcontext("") if target.is_local else tempfile.TemporaryDirectory() as scratch,
        ):
            folder = made(target) if target.is_local else Path(scratch)
            for name, write in writers.items():
                if isinstance(write, Streamed):
                    digests[name] = write.write(target / name)
                    continue
                write(folder / name)
                with (folder / name).open("rb") as file:
                    digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
                    os.fsync(file.fileno())
                if not target.is_local:
                    (target / name).upload(folder / name)
        manifest: JsonObject = {"format_version": FORMAT_VERSION} | asdict(replace(checkpoint, files=digests))
        manifest["cursor"] = checkpoint.cursor._asdict()
        (target / "manifest.json").write(json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())

    @contextmanager
    def file(self, checkpoint: Checkpoint, name: str) -> Iterator[Path]:
        location = self.location(checkpoint.cursor.step) / name
        if location.is_local:
            yield Path(location.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            with explaining_full_disk(f"{name} in {tempfile.gettempdir()} (TMPDIR)"):
                location.download(Path(scratch, name))
            yield Path(scratch, name)

    def remove(self, step: int) -> None:
        """Whatever the user has put in the folder stays."""
        folder = self.location(step)
        names = sorted((entry.path for entry in folder.walk()), key=lambda name: name != "manifest.json")
        for name in filter(_OWN.fullmatch, names):
            (folder / name).remove()
        if names and all(map(_OWN.fullmatch, names)):
            folder.remove()

    def verify(self, step: int, *names: str) -> Checkpoint:
        """These of its files, by default all. Raises `Damaged`."""
        checkpoint = self.manifest(step)
        digests = {name: digest for name, digest in checkpoint.files.items() if name in names or not names}
        if reason := stored.mismatch(self.location(step), digests):
            raise Damaged(f"{self.location(step)} is damaged ({reason}).")
        return checkpoint

    def manifest(self, step: int) -> Checkpoint:
        """Raises `Damaged`."""
        file = self.location(step) / "manifest.json"
        if (content := stored.read(file)) is None:
            raise Damaged(f"{self.location(step)} is damaged (manifest.json is missing).")
        try:
            manifest = stored.parsed(content, stored.Versioned)
            if manifest["format_version"] > FORMAT_VERSION:
                raise JobError(f"{file} was written by a newer orchestrator. Upgrade to carry the run on.")
            if "checksum" not in manifest:  # earlier versions wrote none
                stored.shaped(manifest, stored.Manifest)
                for name in {WEIGHTS, AVERAGE, OPTIMIZER} - set(manifest["files"]):
                    if name == WEIGHTS or (self.location(step) / name).exists():
                        raise ValueError(f"it does not list {name}")
            elif manifest.pop("checksum") != _checksum(manifest):
                raise ValueError("it does not match its checksum")
            checkpoint = stored.shaped(manifest, Checkpoint)
            if checkpoint.cursor.step != step:
                raise ValueError(f"it is of step {checkpoint.cursor.step}")
        except ValueError as error:
            raise Damaged(f"{self.location(step)} is damaged (manifest.json: {error}).") from None
        return checkpoint


def _checksum(manifest: JsonObject) -> str:
    """One changed digit of the cursor or the settings would otherwise go unseen."""
    return hashlib.sha256(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode()).hexdigest()
