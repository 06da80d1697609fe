"""Calling a user's code between two steps, and checking the numbers that it gives."""

import functools
import inspect
import numbers
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator import text
from orchestrator.errors import JobError, PeerLost
from orchestrator.job import code
from orchestrator.lazy import torch
from orchestrator.runfolder.metric_names import BUILT_IN
from orchestrator.seeding import GLOBAL_GENERATORS, seed_host

_LONGEST_NAME = 100
_NOT_THE_USERS = (f"{Path(__file__).parents[2]}/", functools.__file__)


class OwnCodeFailed(Exception):
    """Its message names the code and the cause. Whoever catches it adds what becomes of the run."""


def short_name(name: str) -> str:
    """`Watcher` for `folder/mine.py:Watcher`, which stays the same when the file moves."""
    return name.rpartition(":")[2].rpartition(".")[2]


def copy_of(found: str) -> Any:
    """As it was when the job was made. `unpack`'s own may have the state that an earlier group of ranks left."""
    assert isinstance(found, code.Code), "the job is not resolved"
    return code.unpack.__wrapped__(found.packed)


def require_no_arguments(target: object, title: str) -> None:
    try:
        if isinstance(target, type):
            inspect.signature(target).bind()
    except TypeError as error:
        remedy = "Give its parameters defaults, or pass an object of it from Python"
        raise JobError(f"{title} cannot be made without arguments ({error}). {remedy}.") from None


@contextmanager
def calling(title: str, place: str, seed: int) -> Iterator[None]:
    """With no gradients, and with the global generators seeded. Training seeds them again before each of its draws."""
    try:
        with GLOBAL_GENERATORS, torch.no_grad():
            seed_host(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
            yield
    except PeerLost:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()  # to the log
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((one for one in frames if not one.filename.startswith(_NOT_THE_USERS)), None)
        cause = text.first_line(error).rstrip(".")
        cause = cause if isinstance(error, JobError) else f"{type(error).__name__}: {cause}".removesuffix(": ")
        line = f" (line {frame.lineno}, in {frame.name})" if frame else ""
        raise OwnCodeFailed(f"{title} failed {place}: {cause}{line}.") from None


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise JobError(f"{name!r:.120} is no name for a number, which has 1 to {_LONGEST_NAME} printable characters")
    if name in BUILT_IN or name.startswith("time/"):
        raise JobError(f"the name {name} is one of the run's own metrics, so choose another")
    return name


def as_number(value: Any) -> float | None:
    """Of a number, or of a tensor or array that holds one."""
    if hasattr(value, "shape") and hasattr(value, "item") and all(size == 1 for size in value.shape):
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None
