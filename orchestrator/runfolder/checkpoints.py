"""Checkpoint folders. One exists once its manifest, which is written last, does."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.runfolder.journal import JsonObject
from orchestrator.schedule import Cursor
from orchestrator.storage import Location

FORMAT_VERSION = 1
_FOLDER = re.compile(r"step-(\d+)/(.*)")
_OWN = re.compile(r"(manifest|data)\.json|(weights|optimizer|average)\.safetensors|\.[^/]*\.partial|\.tmp\w+")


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
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.verify(step)
            except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
                log.info(f"The checkpoint {self.location(step)} is damaged ({error}), so it is passed over.")
        if steps:
            raise JobError(f"Every checkpoint in {self._folder} is damaged. Restore one, or start anew with --fresh.")
        return None

    def write(self, checkpoint: Checkpoint, writers: Mapping[str, Callable[[Path], None]], keep: int | None) -> None:
        """With `keep`, only that many stay."""
        step, target = checkpoint.cursor.step, self.location(checkpoint.cursor.step)
        self._remove(step)
        digests = {}
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(target.path if target.is_local else scratch)
            folder.mkdir(parents=True, exist_ok=True)
            for name, write in writers.items():
                write(folder / name)
                with (folder / name).open("rb") as file:
                    digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
                    os.fsync(file.fileno())
                if not target.is_local:
                    (target / name).upload(folder / name)
        manifest: JsonObject = {"format_version": FORMAT_VERSION} | asdict(replace(checkpoint, files=digests))
        manifest["cursor"] = checkpoint.cursor._asdict()
        (target / "manifest.json").write(json.dumps(manifest, indent=1).encode())
        if keep is None:
            return
        # Later ones can only be damaged ones that were passed over.
        kept = [one for one in self.steps() if one <= step][-keep:]
        for other in self.steps(complete=False):
            if other not in kept:
                self._remove(other)

    @contextmanager
    def file(self, checkpoint: Checkpoint, name: str) -> Iterator[Path]:
        location = self.location(checkpoint.cursor.step) / name
        if location.is_local:
            yield Path(location.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            location.download(Path(scratch, name))
            yield Path(scratch, name)

    def _remove(self, step: int) -> None:
        """Whatever the user has put in the folder stays."""
        folder = self.location(step)
        names = sorted((entry.path for entry in folder.walk()), key=lambda name: name != "manifest.json")
        for name in filter(_OWN.fullmatch, names):
            (folder / name).remove()
        if names and all(map(_OWN.fullmatch, names)):
            folder.remove()

    def verify(self, step: int) -> Checkpoint:
        stored: JsonObject = dict(json.loads((self.location(step) / "manifest.json").read()))
        if stored.pop("format_version") > FORMAT_VERSION:
            raise JobError(f"{self.location(step)} was written by a newer orchestrator. Upgrade to carry the run on.")
        stored |= {"cursor": Cursor(**stored["cursor"]), "loss_scale": tuple(stored["loss_scale"])}
        checkpoint = Checkpoint(**stored)
        for name, digest in checkpoint.files.items():
            with (self.location(step) / name).open() as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:  # type: ignore[call-overload]
                    raise ValueError(f"{name} does not match its checksum")
        return checkpoint
