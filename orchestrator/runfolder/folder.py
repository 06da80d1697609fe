"""The run folder's layout, and the files that are written whole."""

import fcntl
import io
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from orchestrator import text
from orchestrator.errors import JobError, RunError
from orchestrator.first_use import FAST_PATHS, FastPath
from orchestrator.full_disk import explaining_full_disk, lack_of_room
from orchestrator.job import Job
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.logs import log
from orchestrator.runfolder import job_file, stored
from orchestrator.runfolder.checkpoints import Checkpoints
from orchestrator.runfolder.lease import Lease
from orchestrator.runfolder.moves import InRun, OpenFolder
from orchestrator.runfolder.stored import Damaged, JsonObject
from orchestrator.storage import Location

FORMAT_VERSION = 1
_OF_DATA = ("path", *PAIRED_FIELDS, "references", "mask")
_ADDRESSES = (*_OF_DATA, "controls", "output", "config", "vae", "merge", "init", "controlnet_init")
MARKER = ".orchestrator-run"


class Taken(JobError):
    """Another process has claimed the folder."""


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
        remedy = "Make room, or choose another" if lack_of_room(error) else "Choose another"
        raise JobError(f"Cannot make the folder {folder}: {error.strerror}. {remedy}.") from None
    return folder


def follow_umask(folder: Path) -> None:
    """For the files in a new folder. safetensors makes its own private, whatever the umask."""
    for file in filter(Path.is_file, folder.rglob("*")):
        file.chmod(folder.stat().st_mode & 0o666)


def write_json(location: Location, content: JsonObject) -> None:
    location.write(json.dumps(content, indent=2).encode() + b"\n")


class _File:
    """A path in the folder, wherever that is now."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", owner: type) -> Location:
        return folder.location / self._name


class RunFolder:
    launch = _File(".launch")
    """Names the latest launch, so that a worker can tell this folder from an old copy on its own disk."""
    job = _File("job.yaml")
    summary = _File("summary.json")
    metrics = _File("metrics.jsonl")
    skipped = _File("skipped.jsonl")
    not_utf8 = _File("not_utf8.jsonl")
    listing = _File("listing.json.gz")
    base = _File("base.json")
    refused = _File("refused.json")
    stages = _File("stages")
    fallbacks = _File("fallbacks.json")
    branch = _File("branch.json")
    stopped = _File("stopped.json")
    training_images = _File("training-images.zip")
    samples = _File("samples")
    model = _File("model")
    model_manifest = _File("model.sha256.json")
    tensorboard = _File("tensorboard")
    report = _File("report.html")
    log = _File("logs/ray.log")

    def __init__(self, location: Location) -> None:
        self.given = self._location = location
        """Where the job has it."""
        self._open: OpenFolder | None = None

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_location": self.location, "_open": None}

    @property
    def location(self) -> Location:
        """Where it is now. This follows a local folder that is renamed, from `hold` on."""
        if self._open is None:
            return self._location
        path = self._open.path()
        return InRun("", path or self.given.path, "", self.given.retry_seconds, root=path or "")

    def hold(self) -> None:
        if self.given.is_local and self._open is None:
            self._open = OpenFolder(self._location.path)

    @property
    def is_deleted(self) -> bool:
        return self._open is not None and self._open.path() is None

    @property
    def has_moved(self) -> bool:
        """Or was deleted."""
        return self.location.path != self.given.path or self.is_deleted

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.location / "checkpoints")

    @property
    def snapshots(self) -> Checkpoints:
        return Checkpoints(self.location / "snapshots")

    @property
    def live(self) -> Location:
        return replace(self.location / "live.json", retry_seconds=0)

    @property
    def index(self) -> Location:
        """For a run without a cache. Nothing is stored there while the run's folder does not exist."""
        index = self.given / "index"
        return InRun("", index.path, "", index.retry_seconds, root=self.given.path) if index.is_local else index

    def __str__(self) -> str:
        return str(self.location)

    def grid(self, step: int) -> Location:
        return self.samples / f"step-{step:08d}.png"

    def grid_steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d{8})\.png", entry.path) for entry in self.samples.walk())
        return sorted(int(match[1]) for match in found if match)

    def read_grid(self, step: int) -> Image.Image:
        content = stored.read(self.grid(step))
        try:
            (image := Image.open(io.BytesIO(content or b""))).load()
        except Exception:  # Pillow raises whatever the damaged bytes lead it to
            raise Damaged(f"{self.grid(step)} is damaged.") from None
        return image

    def is_run(self) -> bool:
        if not (marker := self.location / MARKER).exists():
            # Copying tools often leave hidden files behind, so the listing or a checkpoint also marks a run.
            if self.listing.exists() and self.job.exists():
                return True
            saved = self.location / "checkpoints"
            return not saved.is_web and saved.exists() and not saved.stat() and bool(self.checkpoints.settings())
        if (self._format_version() or 0) > FORMAT_VERSION:
            raise JobError(f"{self} was written by a newer orchestrator, by its {marker.name}. Upgrade to open it.")
        return True

    def _format_version(self) -> int | None:
        with suppress(Damaged):
            return (stored.read_json(self.location / MARKER, stored.Versioned) or {}).get("format_version")
        return None

    def is_free(self, beside: tuple[str, ...] = ()) -> bool:
        """Whether a new run can be written here without touching the user's files. Those `beside` it are not."""
        try:
            if self.location.stat() is not None:
                return False
        except FileNotFoundError:
            return True
        names = (entry.path for entry in self.location.walk())
        return all(name == ".DS_Store" or name.startswith((".doctor-", *beside)) for name in names)

    def free_sibling(self, taken: Collection[str] = ()) -> "RunFolder":
        """This folder if it is free, and otherwise the first free one of NAME-2, NAME-3 and so on."""
        folder, number = self, 1
        while str(folder) in taken or not folder.is_free():
            number += 1
            folder = RunFolder(replace(self.given, path=f"{self.given.path}-{number}"))
        return folder

    @contextmanager
    def claimed(self, as_run: bool = True) -> Iterator[Callable[[], bool]]:
        """Mark the folder as a run's, and keep other runs out while inside. Yields whether the claim still holds."""
        from filelock import FileLock, Timeout

        def taken(where: str = "") -> JobError:
            return Taken(
                f"Another run{where} is writing to {self}. Let it go on; or stop it with Ctrl-C or SIGTERM, which "
                "keeps its steps in a checkpoint, and run this command again to carry on from there. "
                "For a second run, from step 0, choose another output."
            )

        with ExitStack() as stack:
            lease = Lease(self.location / ".leases")
            try:
                with explaining_full_disk(f"to the output {self}"):
                    if as_run and self._format_version() is None:
                        (self.location / MARKER).write(json.dumps({"format_version": FORMAT_VERSION}).encode())
                    if self.location.is_local:
                        stack.enter_context(FileLock(os.path.join(self.location.path, ".lock")).acquire(blocking=False))
                        self.hold()
                        self._lock_folder(stack)
                    else:
                        stack.callback(lease.release)
                        if host := lease.acquire():
                            raise taken(f", on {host},")
            except (Timeout, BlockingIOError):
                raise taken() from None
            except RunError:
                raise
            except OSError as error:
                reason = error.strerror or error
                raise JobError(f"Cannot write to the output {self}: {reason}. Choose another.") from None
            yield lambda: not lease.lost

    def _lock_folder(self, stack: ExitStack) -> None:
        """Since `.lock` can be deleted under a live run. NFS locks no folders, and has only that file."""
        assert self._open is not None
        try:
            fcntl.flock(self._open.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, self._open.descriptor, fcntl.LOCK_UN)
        except OSError as error:
            if isinstance(error, BlockingIOError):
                raise

    def write_job(self, job: Job) -> None:
        job_file.write(self.job, stored_settings(job))

    def read_job(self) -> Job:
        """job.yaml, or where that is damaged, the settings of the newest checkpoint."""
        saved = self.checkpoints.settings() or self.snapshots.settings()
        try:
            return job_file.read(self.job, saved)
        except Damaged as error:
            remedy = "The run's train command writes it again."
            if saved is None:
                raise JobError(f"{error} No checkpoint has the settings either. {remedy}") from None
            log.warning(f"{error} The checkpoint's settings are used. {remedy}")
            return Job.from_dict(saved)

    def mend_job(self) -> None:
        if saved := self.checkpoints.settings():
            try:
                job_file.read(self.job, saved)
            except Damaged as error:
                log.info(f"{error} It is written again from the checkpoint.")
                job_file.write(self.job, saved)

    def read_summary(self, quiet: bool = False) -> JsonObject | None:
        """None also if it is damaged."""
        try:
            return stored.read_json(self.summary, stored.Summary)
        except Damaged as error:
            if not quiet:
                log.warning(f"{error} It is passed over. The run's train command writes it again.")
            return None

    def write_fallbacks(self, fallbacks: Mapping[FastPath, Fallback]) -> None:
        if fallbacks:
            write_json(self.fallbacks, stored_fallbacks(fallbacks))
        else:
            self.fallbacks.remove()

    def read_fallbacks(self) -> dict[FastPath, Fallback]:
        try:
            record = stored.parsed(b"{}" if (content := stored.read(self.fallbacks)) is None else content)
            found = {path: record[key] for path in FAST_PATHS if (key := f"train.{path.key}") in record}
            return {path: Fallback(str(one["reason"]), int(one["step"])) for path, one in found.items()}
        except (ValueError, KeyError, TypeError, OverflowError) as error:
            raise JobError(f"{self.fallbacks} is damaged ({error}). Delete it, to try every fast path again.") from None

    def read_live(self, shape: type = dict) -> JsonObject | None:
        """None also if it is damaged. A live run replaces it within seconds."""
        with suppress(Damaged):
            return stored.read_json(self.location / self.live.name, shape)
        return None
