"""The state of runs, as their folders show it to any process on any machine. It only reads, and takes no lock."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Literal

import pydantic
import yaml

from orchestrator.errors import JobError
from orchestrator.runfolder import JsonObject, RunFolder, stored
from orchestrator.runfolder.control import ControlClient
from orchestrator.runfolder.folder import MARKER
from orchestrator.runfolder.stored import Damaged
from orchestrator.runfolder.sweep import FILE, SweepFolder, Trial
from orchestrator.storage import Location

LIVE = ("starting", "running")
_RETRY_SECONDS = 5
AT_ONCE = 64  # a run on another machine takes some seconds of watching
_TAIL_BYTES = 1 << 16
_LOSSES_AVERAGED = 20
_OLD_LIVE_SECONDS = 12, 120  # for how long live.json is watched, and at what age at most


class _State(pydantic.BaseModel, defer_build=True):
    """What a run's process shows of itself."""

    status: Literal["starting", "running"] = "starting"
    step: int = 0
    steps: int | None = None
    epochs: int | None = None
    loss: float | None = None
    validation_loss: float | None = None
    samples_per_second: float | None = None
    seconds_left: float | None = None
    seconds_since_step: float | None = None
    activity: str | None = None
    stopping: bool = False
    warnings: list[str] = pydantic.Field(default_factory=list)


def status(run: str | os.PathLike[str] | None = None) -> JsonObject:
    """A run's `status`, `step` and so on. For a sweep or a folder of runs, by default runs/, `runs` has each one's.

    The status is `starting`, `running`, `finished`, `interrupted`, `failed` or `killed`.
    """
    location = Location.parse("runs" if run is None else run, _RETRY_SECONDS)
    with explaining(location):
        if (found := find(location)) is not None:
            return status_of(found)
        if not location.exists():
            if run is None:
                return {"runs": []}
            raise JobError(f"{location} does not exist. Give a job's output, which a new run makes as it starts.")
        names = [] if location.stat() else _children(location)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            runs = [one for one in threads.map(_listed, (location / name for name in names)) if one]
        if not runs and run is not None and (names or location.stat()):
            raise JobError(f"{location} is not a run folder, and has none. Give the folder that a job's output names.")
        return {"runs": runs}


@contextmanager
def explaining(location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise JobError(f"Cannot read {location}: {reason}. Check the permissions or credentials.") from None


def find(location: Location) -> RunFolder | SweepFolder | None:
    for place in dict.fromkeys([location, location.lasting]):
        if SweepFolder(place).is_sweep():
            return SweepFolder(place)
        if RunFolder(place).is_run():
            return RunFolder(place)
    return None


def status_of(folder: RunFolder | SweepFolder) -> JsonObject:
    return _of_sweep(folder) if isinstance(folder, SweepFolder) else _of_run(folder)


def _children(folder: Location) -> list[str]:
    if folder.is_local:
        return sorted(name for name in os.listdir(folder.path) if not name.startswith("."))
    paths = (entry.path.partition("/") for entry in folder.walk())
    return sorted({name for name, _, rest in paths if rest in (MARKER, FILE, "job.yaml")})


def _empty(folder: object, status: str) -> JsonObject:
    rest = dict.fromkeys(("step", "checkpoint", "checkpoint_step", "host", "pid", "error"))
    return {"run": str(folder)} | _State().model_dump() | rest | {"status": status}


def _listed(location: Location) -> JsonObject | None:
    """One folder that cannot be read does not hide the others."""
    try:
        with explaining(location):
            return status_of(found) if (found := find(location)) else None
    except JobError as error:
        return _empty(location, "unknown") | {"error": str(error)}


def _of_sweep(folder: SweepFolder) -> JsonObject:
    process = ControlClient(folder.location).live()
    try:
        record = folder.read()
    except Damaged as error:
        runs = [one for name in _children(folder.location) if (one := _listed(folder.location / name))]
        return _empty(folder, "running" if process else "unknown") | {"error": str(error), "best": None, "runs": runs}

    def of_trial(trial: Trial) -> JsonObject:
        location = folder.run_of(trial).location
        found = _listed(location) or _empty(location, "pending" if trial.status == "running" else trial.status)
        if trial.status in ("stopped_early", "failed") and found["status"] not in LIVE:
            found |= {"status": trial.status, "error": found["error"] or trial.error}
        return found | {"overrides": trial.overrides}

    with ThreadPoolExecutor(AT_ONCE) as threads:
        runs = list(threads.map(of_trial, record.trials))
    found = _empty(folder, "running" if process else "killed" if record.status == "running" else record.status)
    found |= {"host": process.host, "pid": process.pid} if process else {}
    return found | {"warnings": record.warnings, "best": record.best, "runs": runs}


def _of_run(folder: RunFolder) -> JsonObject:
    client = ControlClient(folder.location)
    process = client.live()  # first, since a run writes its summary before it ends
    last, settings = process or client.read(), _settings(folder)
    found = _empty(folder, "killed")
    found |= {name: _number(settings, "train", name) for name in ("steps", "epochs")}
    if saved := folder.checkpoints.steps():
        found |= {"checkpoint": str(folder.checkpoints.location(saved[-1])), "checkpoint_step": saved[-1]}
    if process:
        found |= {"step": found["checkpoint_step"] or 0, "status": "starting"} | _state(process.state)
        found |= {"host": process.host, "pid": process.pid}
    else:
        found |= _ended(folder, _state(last.state) if last else {}, found)
        found |= (
            {"status": "failed", "error": last.error} if last and last.error and not folder.summary.exists() else {}
        )
    has_held_out = isinstance(own := settings.get("validation"), dict) and (own.get("holdout") or own.get("data"))
    if found["validation_loss"] is None and has_held_out:
        found["validation_loss"] = _held_out_loss(folder, found["step"])
    return found


def _state(told: JsonObject) -> JsonObject:
    try:
        return stored.shaped(told, _State).model_dump(exclude_unset=True)
    except ValueError:
        return {}


def _ended(folder: RunFolder, last: JsonObject, found: JsonObject) -> JsonObject:
    """`last` is what its process showed last, if that was killed."""
    lines = _last_lines(folder, _TAIL_BYTES)
    losses = [line["loss"] for line in lines if line.get("loss") is not None][-_LOSSES_AVERAGED:]
    known: JsonObject = {"loss": sum(losses) / len(losses) if losses else None}
    try:
        summary, damage = stored.read_json(folder.summary, stored.Summary), None
    except Damaged as error:
        summary, damage = None, f"{error} The run's train command writes it again."
    if summary:
        known |= {"status": summary["status"], "step": summary["steps"], "warnings": summary.get("warnings", [])}
        known |= {"samples_per_second": summary["samples_per_second"], "error": summary.get("error")}
        return known | {"validation_loss": summary.get("metrics", {}).get("validation_loss")}

    live = folder.read_live(stored.Summary) or {}
    kept = ("loss", "samples_per_second", "validation_loss", "warnings")
    known |= {"samples_per_second": live.get("samples_per_second")} | {one: last[one] for one in kept if last.get(one)}
    reached = (last.get("step"), live.get("steps"), lines and lines[-1]["step"], found["checkpoint_step"])
    known["step"] = max(one or 0 for one in reached)
    if damage:
        is_whole = folder.model.exists() and found["checkpoint_step"] == (found["steps"] or known["step"])
        return known | {"status": "finished" if is_whole else "unknown", "warnings": [damage]}
    return known | ({"status": "running"} if live and not last and _is_rewritten(folder, live) else {})


def _is_rewritten(folder: RunFolder, live: JsonObject) -> bool:
    """An earlier release shows that it trains only by live.json."""
    seconds, oldest = _OLD_LIVE_SECONDS
    deadline = time.monotonic() + (seconds if abs(time.time() - live.get("time", 0)) < oldest else 0)
    while time.monotonic() < deadline:
        time.sleep(1)
        if (now := folder.read_live(stored.Summary)) != live:
            return now is not None
    return False


def _settings(folder: RunFolder) -> JsonObject:
    """As they are written, since a `Job` would import the user's code."""
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        if isinstance(settings := yaml.safe_load(stored.read(folder.job) or b""), dict) and "train" in settings:
            return settings
    return folder.checkpoints.settings() or {}


def _number(settings: JsonObject, section: str, name: str) -> int | None:
    value = own.get(name) if isinstance(own := settings.get(section), dict) else None
    return value if isinstance(value, int) else None


def _last_lines(folder: RunFolder, size: int | None, having: bytes = b"") -> list[JsonObject]:
    """The whole lines among so many bytes at the end of metrics.jsonl, or among all."""
    lines = []
    with suppress(FileNotFoundError):
        entry = folder.metrics.stat()
        start = max(0, entry.size - size) if entry and size else 0
        for line in folder.metrics.read(start).split(b"\n") if entry else ():
            if having in line:
                with suppress(ValueError):
                    lines.append(stored.parsed(line, stored.MetricsLine))
    return lines


def _held_out_loss(folder: RunFolder, step: int) -> float | None:
    for size in (_TAIL_BYTES, None):
        if lines := [one for one in _last_lines(folder, size, b'"validation_loss"') if one["step"] <= step]:
            return lines[-1].get("validation_loss")
    return None
