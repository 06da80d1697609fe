"""Reading a run's JSON files, any of which may be damaged. Each shape has the keys that this package reads back."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import pydantic

from orchestrator.errors import JobError
from orchestrator.storage import Location

T = TypeVar("T")
JsonObject = dict[str, Any]
_Number = Annotated[float, pydantic.Strict(), pydantic.AllowInfNan(False)]
_Count = Annotated[int, pydantic.Strict(), pydantic.Field(ge=0, lt=1 << 63)]


class Damaged(JobError):
    """A file of a run that is not as it was written. Whoever catches it adds the remedy."""


class _Shape(pydantic.BaseModel, defer_build=True):
    """A key with a default may be absent."""


class _Rank(_Shape):
    rank: _Count
    images: _Count
    seconds: dict[str, _Number]
    gpu_utilisation: _Number | None
    gpu_memory_peak: _Number | None
    gpu_memory_total: _Number | None


class _Stage(_Shape):
    seconds: _Number
    ms_per_image: _Number


class _Diagnosis(_Shape):
    cause: str


class Summary(_Shape):
    status: str
    steps: _Count
    skipped: _Count
    filtered: _Count
    restarts: _Count
    workers: _Count
    actors: _Count
    samples_per_second: _Number
    wall_seconds: _Number
    advice: str
    diagnosis: _Diagnosis
    ranks: list[_Rank]
    stages: dict[str, _Stage]
    buckets: dict[Annotated[str, pydantic.Field(pattern=r"^[0-9]+(x[1-9][0-9]*){1,2}$")], _Count]
    time: _Number = 0
    mfu: _Number | None = None
    gradient_checkpointing: _Number = 0
    offloaded_blocks: _Count = 0
    warnings: list[str] = pydantic.Field(default_factory=list)
    metrics: dict[str, _Number | None] = pydantic.Field(default_factory=dict)


class MetricsLine(_Shape):
    step: _Count
    epoch: _Count = 0
    learning_rate: _Number = 0
    loss: _Number | None = None
    validation_loss: _Number | None = None
    validation_loss_noise_0_25: _Number | None = None
    validation_loss_noise_25_50: _Number | None = None
    validation_loss_noise_50_75: _Number | None = None
    validation_loss_noise_75_100: _Number | None = None
    continued: bool = False
    seconds: _Number = 0
    data_wait_seconds: _Number = 0
    images: _Count = 0
    workers: _Count = 0
    actors: _Count = 0
    encoder_actors: _Count = 0


class SkippedLine(_Shape):
    id: str
    reason: str
    step: _Count = 0
    samples: _Count = 1


class RecodedLine(_Shape):
    file: str


class Versioned(_Shape):
    format_version: _Count


class _Cursor(_Shape):
    step: _Count
    epoch: _Count
    window: _Count
    batch: _Count


class _Model(_Shape):
    path: str
    revision: str | None


class _Settings(_Shape):
    model: _Model
    data: JsonObject
    train: JsonObject


class Manifest(_Shape):
    """The keys of a checkpoint's whose loss a default would hide."""

    cursor: _Cursor
    settings: _Settings
    files: dict[str, str]


_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = functools.cache(pydantic.TypeAdapter)


def shaped(content: object, shape: type[T]) -> T:
    """Raises `ValueError`, with a few words on the first thing that is wrong."""
    try:
        return _adapter(shape).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "its content"
        raise ValueError(f"{key} is {'missing' if 'missing' in first['type'] else 'not valid'}") from None


def parsed(content: bytes, shape: type = dict) -> JsonObject:
    """With all its keys, also those that the shape lacks. Raises `ValueError`."""
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError("it is cut off, or is not JSON" if content else "it is empty") from None
    shaped(stored, shape)
    return stored


def read(file: Location) -> bytes | None:
    """None if it is missing. One that cannot be read may be sound, so it is not taken for damaged."""
    try:
        return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(file, error) from None


def unreadable(file: Location, error: OSError) -> JobError:
    return JobError(f"Cannot read {file}: {error.strerror or error}. Check its permissions, or restore it from a copy.")


def read_json(file: Location, shape: type = dict) -> JsonObject | None:
    """None if it is missing."""
    try:
        return None if (content := read(file)) is None else parsed(content, shape)
    except ValueError as error:
        raise Damaged(f"{file} is damaged ({error}).") from None


def sha256(file: Location) -> str | None:
    """None if it is missing."""
    try:
        with file.open() as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()  # type: ignore[call-overload]
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(file, error) from None


def mismatch(folder: Location, digests: Mapping[str, str]) -> str | None:
    """What is wrong with the first of the files that lacks its SHA-256."""
    for name, digest in digests.items():
        if (found := sha256(folder / name)) != digest:
            return f"{name} {'does not match its checksum' if found else 'is missing'}"
    return None
