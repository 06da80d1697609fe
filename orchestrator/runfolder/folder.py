"""The run folder's layout, and the files that are written whole."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.first_use import FAST_PATHS, FastPath
from orchestrator.job import Job, files
from orchestrator.job.schema import PAIRED_FIELDS
from orchestrator.runfolder.checkpoints import Checkpoints
from orchestrator.runfolder.journal import JsonObject
from orchestrator.runfolder.lease import Lease
from orchestrator.storage import Location

FORMAT_VERSION = 1
_ADDRESSES = ("path", *PAIRED_FIELDS, "controls", "output", "config", "vae", "merge", "init", "controlnet_init")
MARKER = ".orchestrator-run"


class Fallback(NamedTuple):
    """Why a run goes without a fast path."""

    reason: str
    step: int
    """The last one that was trained before the path failed."""


def stored_fallbacks(fallbacks: Mapping[FastPath, Fallback]) -> JsonObject:
    return {f"train.{path.key}": one._asdict() for path, one in fallbacks.items()}


def stored_settings(job: Job) -> JsonObject:
    """The job as a run folder holds it: with no credential in any address."""

    def clean(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: clean(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [clean(inner, key) for inner in value]
        return text.redact(value) if isinstance(value, str) and key in _ADDRESSES else value

    return clean(job.to_dict(), "")


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"Cannot make the folder {folder}: {error.strerror}. Choose another.") from None
    return folder


def follow_umask(folder: Path) -> None:
    """For the files in a new folder. safetensors makes its own private, whatever the umask."""
    for file in filter(Path.is_file, folder.rglob("*")):
        file.chmod(folder.stat().st_mode & 0o666)


def _read_json(location: Location) -> JsonObject | None:
    try:
        return json.loads(location.read())
    except (FileNotFoundError, ValueError):
        return None


def write_json(location: Location, content: JsonObject) -> None:
    location.write(json.dumps(content, indent=2).encode() + b"\n")


class RunFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.checkpoints = Checkpoints(location / "checkpoints")
        self.snapshots = Checkpoints(location / "snapshots")
        self.launch = location / ".launch"
        """Names the latest launch, so that a worker can tell this folder from an old copy on its own disk."""
        self.job = location / "job.yaml"
        self.summary = location / "summary.json"
        self.metrics = location / "metrics.jsonl"
        self.skipped = location / "skipped.jsonl"
        self.not_utf8 = location / "not_utf8.jsonl"
        self.listing = location / "listing.json.gz"
        self.fallbacks = location / "fallbacks.json"
        self.samples = location / "samples"
        self.model = location / "model"
        self.tensorboard = location / "tensorboard"
        self.live = replace(location / "live.json", retry_seconds=0)
        self.report = location / "report.html"
        self.log = location / "logs/ray.log"

    def __str__(self) -> str:
        return str(self.location)

    def grid(self, step: int) -> Location:
        return self.samples / f"step-{step:08d}.png"

    def grid_steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d{8})\.png", entry.path) for entry in self.samples.walk())
        return sorted(int(match[1]) for match in found if match)

    def is_run(self) -> bool:
        # Copying tools often leave hidden files behind, so the listing also marks a run.
        if not (self.location / MARKER).exists():
            return self.listing.exists() and self.job.exists()
        if json.loads((self.location / MARKER).read())["format_version"] > FORMAT_VERSION:
            raise JobError(f"{self} was written by a newer orchestrator. Upgrade to open it.")
        return True

    def is_free(self) -> bool:
        """Whether a new run can be written here without touching anything of the user's."""
        try:
            if self.location.stat() is not None:
                return False
        except FileNotFoundError:
            return True
        return all(entry.path == ".DS_Store" for entry in self.location.walk())

    def free_sibling(self, taken: Collection[str] = ()) -> "RunFolder":
        """This folder if it is free, and otherwise the first free one of NAME-2, NAME-3 and so on."""
        folder, number = self, 1
        while str(folder) in taken or not folder.is_free():
            number += 1
            folder = RunFolder(replace(self.location, path=f"{self.location.path}-{number}"))
        return folder

    @contextmanager
    def claimed(self) -> Iterator[Callable[[], bool]]:
        """Mark the folder as a run's, and keep other runs out while inside. Yields whether the claim still holds."""
        from filelock import FileLock, Timeout

        def taken(where: str = "") -> JobError:
            return JobError(f"Another run{where} is writing to {self}. Stop it, choose another output, or use --fresh.")

        with ExitStack() as stack:
            lease = Lease(self.location / ".leases")
            try:
                if not (self.location / MARKER).exists():
                    (self.location / MARKER).write(json.dumps({"format_version": FORMAT_VERSION}).encode())
                if self.location.is_local:
                    stack.enter_context(FileLock(os.path.join(self.location.path, ".lock")).acquire(blocking=False))
                else:
                    stack.callback(lease.release)
                    if host := lease.acquire():
                        raise taken(f", on {host},")
            except Timeout:
                raise taken() from None
            except OSError as error:
                reason = error.strerror or error
                raise JobError(f"Cannot write to the output {self}: {reason}. Choose another.") from None
            yield lambda: not lease.lost

    def write_job(self, job: Job) -> None:
        content = yaml.safe_dump(stored_settings(job), sort_keys=False, allow_unicode=True)
        self.job.write(content.encode())

    def read_job(self) -> Job:
        return Job.from_dict(files.parse(text.decode(self.job.read()), str(self.job)))

    def read_summary(self) -> JsonObject | None:
        return _read_json(self.summary)

    def write_fallbacks(self, fallbacks: Mapping[FastPath, Fallback]) -> None:
        if fallbacks:
            write_json(self.fallbacks, stored_fallbacks(fallbacks))
        else:
            self.fallbacks.remove()

    def read_fallbacks(self) -> dict[FastPath, Fallback]:
        try:
            stored = json.loads(self.fallbacks.read())
            found = {path: stored[key] for path in FAST_PATHS if (key := f"train.{path.key}") in stored}
            return {path: Fallback(str(one["reason"]), int(one["step"])) for path, one in found.items()}
        except FileNotFoundError:
            return {}
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise JobError(f"{self.fallbacks} is damaged ({error}). Delete it, to try every fast path again.") from None

    def read_live(self) -> JsonObject | None:
        return _read_json(self.location / self.live.name)

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """A local folder to export into. It replaces `model/` only when the context ends well."""
        if not self.location.is_local:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch)
                for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
                    (self.model / file.relative_to(scratch).as_posix()).upload(file)
            return
        new = Path(self.location.path, ".model.partial")
        shutil.rmtree(new, ignore_errors=True)
        new.mkdir()
        yield new
        follow_umask(new)
        # File by file, so that whatever the user has added to the folder stays.
        for file in [file for file in new.rglob("*") if file.is_file()]:
            target = Path(self.model.path, file.relative_to(new))
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
        shutil.rmtree(new)

    @contextmanager
    def model_on_disk(self) -> Iterator[Path]:
        if self.location.is_local:
            yield Path(self.model.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            for entry in self.model.walk():
                if ".." not in entry.path.split("/"):
                    (self.model / entry.path).download(Path(scratch, entry.path))
            yield Path(scratch)
