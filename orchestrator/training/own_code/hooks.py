"""The methods that a user's callback may have, and what each is given."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from orchestrator.errors import JobError
from orchestrator.job import signatures
from orchestrator.models.types import ModuleDict
from orchestrator.training.own_code import calls

HOOKS = ("on_train_begin", "on_step_end", "on_epoch_end", "on_validation_end", "on_checkpoint", "on_train_end")
_STATE = {"state_dict": (), "load_state_dict": ("state",)}
# transformers' and Lightning's names, where the nearest spelling would be the wrong advice.
_ELSEWHERE = {
    **dict.fromkeys(("on_train_start", "on_fit_start", "on_init_end"), "on_train_begin"),
    **dict.fromkeys(("on_train_batch_end", "on_batch_end", "on_optimizer_step", "on_log"), "on_step_end"),
    **dict.fromkeys(("on_evaluate", "on_validation_epoch_end"), "on_validation_end"),
    "on_train_epoch_end": "on_epoch_end",
    "on_save": "on_checkpoint",
    "on_fit_end": "on_train_end",
}


@dataclass(frozen=True)
class CallbackContext:
    """The one argument of a callback's methods."""

    step: int
    """The steps that have been trained."""
    epoch: int
    """The latest step's, from 1."""
    metrics: Mapping[str, float]
    """The step's numbers so far, as in metrics.jsonl, but for the timings."""
    model: ModuleDict = field(repr=False)
    """To read. Its children are named as in the pipeline, such as `unet` or `transformer`."""
    loss: Any = field(repr=False)
    """Your `train.loss` in this worker: the function, or the object of the class. None for a built-in one."""
    folder: Path | str
    """The run's: a path, or an address in object storage."""
    rank: int
    """Every worker has a copy of the callback. Let only rank 0 write files and send messages."""
    workers: int
    _log: Callable[[dict[str, float]], None] = field(repr=False)
    _stop: Callable[[str], None] = field(repr=False)
    images: Sequence[Image.Image] = ()
    """In `on_validation_end`, the sample pictures, with its middle frame for a video."""
    checkpoint: Path | str | None = None
    """In `on_checkpoint`, the folder that has just been written."""
    videos: Sequence[list[Image.Image]] = ()
    """In `on_validation_end`, all frames of each of `images`. Each use of an item decodes it."""

    def log(self, values: Mapping[str, object] | str = {}, value: object = None, /, **named: object) -> None:
        """Add numbers to this step's metrics: `log(norm=1.5)`, `log({"norm": 1.5})` or `log("norm", 1.5)`."""
        checked, given = {}, {values: value} if isinstance(values, str) else values
        for name, one in {**given, **named}.items():
            if (number := calls.as_number(one)) is None:
                raise JobError(f"it logged a {type(one).__name__} as {name}, and only single numbers can be logged")
            checked[calls.checked_name(name)] = number
        self._log(checked)

    def stop(self, reason: str = "") -> None:
        """Make this step the run's last. It is validated and saved, and the model is exported."""
        self._stop(str(reason)[:300].strip().rstrip("."))


def check(found: str) -> None:
    """Refuse a callback that would never be called, or whose first call would fail."""
    target, title = calls.copy_of(found), f"The callback {found}"
    methods = [name for name in dir(target) if name.startswith("on_") and callable(getattr(target, name, None))]
    known = f"A callback is a class or an object with any of {', '.join(HOOKS)}"
    for name in methods:
        if name not in HOOKS:
            near = _ELSEWHERE.get(name) or next(iter(difflib.get_close_matches(name, HOOKS, 1, 0.8)), None)
            remedy = f"Did you mean {near}?" if near else "Rename it."
            raise JobError(f"{title} has a method {name}, which would never be called. {remedy} {known}.")
    if not methods:
        raise JobError(f"{title} has no method that would be called. {known}. Give it one.")
    if len(own := [name for name in _STATE if hasattr(target, name)]) == 1:
        raise JobError(f"{title} has only {own[0]}. Give it both state_dict and load_state_dict, or neither.")
    calls.require_no_arguments(target, title)
    for name, arguments in (dict.fromkeys(HOOKS, ("context",)) | _STATE).items():
        try:
            if hasattr(target, name):
                if inspect.iscoroutinefunction(method := getattr(target, name)) or inspect.isgeneratorfunction(method):
                    raise TypeError("it is async, or yields")
                signatures.method_signature(target, name).bind(*arguments)
        except TypeError as error:
            wanted = f"def {name}({', '.join(['self', *arguments])})"
            raise JobError(f"{title} has a {name} that cannot be called ({error}). Write it as {wanted}.") from None
