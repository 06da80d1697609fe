"""Asking a run that another process trains for a checkpoint, a validation or a stop."""

import os
import threading
import time
from typing import cast, get_args

from orchestrator.api.status import LIVE, explaining, find, status_of
from orchestrator.errors import JobError, RunError
from orchestrator.logs import log
from orchestrator.runfolder import JsonObject, RunFolder
from orchestrator.runfolder.control import Action, ControlClient, ProcessRecord
from orchestrator.storage import Location

_SECONDS_BETWEEN_REMARKS = 20
_RETRY_SECONDS = 30


def control(run: str | os.PathLike[str], action: str, wait: bool = True) -> JsonObject:
    """Have a live run `checkpoint`, `validate` or `stop` after its next step. A sweep takes `stop`.

    With `wait`, it returns once that is `done`, with the `step` and the `checkpoint`, or the `grid` and the `metrics`.
    Raises `JobError` if the request is refused, and `RunError` if the run ends without serving it.
    """
    if action not in get_args(Action):
        raise JobError(f"A run cannot be asked to {action!r}. Choose one of {', '.join(get_args(Action))}.")
    location = Location.parse(run, _RETRY_SECONDS)
    with explaining(location):
        if (folder := find(location)) is None:
            raise JobError(f"{location} is not a run folder. 'orchestrator status' lists the runs under runs/.")
        if action != "stop" and not isinstance(folder, RunFolder):
            raise JobError(f"{folder} is a sweep, which takes only stop. To {action}, give a trial's folder in it.")
        client = ControlClient(folder.location)
        if (process := client.live()) is None:
            raise _not_live(status_of(folder))
        request = client.send(process, cast(Action, action), wants_answer=wait)
        result = {"run": str(folder), "action": action, "done": wait, "step": None}
        if not wait:
            return result
        answer = client.wait(request, _Remarks())
        if answer and isinstance(folder, RunFolder):
            return result | _served(folder, action, answer)
        end = status_of(folder)
    if action != "stop" or end["status"] in ("failed", "killed"):
        how = "was started again" if end["status"] in LIVE else f"ended ({_described(end)})"
        raise RunError(f"{folder} {how} before it could {action}. {end['error'] or ''}".strip())
    return result | {name: end[name] for name in ("status", "step", "checkpoint", "checkpoint_step")}


def control_once_begun(folder: Location, action: Action, wait: bool, ended: threading.Event) -> JsonObject:
    """For a run whose process may not have claimed its folder yet."""
    client = ControlClient(folder)
    while not ended.is_set() and not client.live():
        ended.wait(0.25)
    return control(folder.uri, action, wait)


def _served(folder: RunFolder, action: str, answer: JsonObject) -> JsonObject:
    step = answer["step"]
    if action == "checkpoint":
        return answer | {"checkpoint": str(folder.checkpoints.location(step))}
    return answer | {"grid": str(folder.grid(step)) if folder.grid(step).exists() else None}


def _described(found: JsonObject) -> str:
    return found["status"] + (f" at step {found['step']}" if found["step"] is not None else "")


def _not_live(found: JsonObject) -> JobError:
    if found["status"] in LIVE:
        cause = "takes no requests: it has only just started, or an earlier release trains it"
        return JobError(f"{found['run']} {cause}. Try again, or stop it with Ctrl-C or SIGTERM.")
    remedy = "'orchestrator sample' draws from its saved steps, and its own command carries it on"
    return JobError(f"{found['run']} is not running ({_described(found)}), so nothing was asked. {remedy}.")


class _Remarks:
    """Says now and then what a long wait is for."""

    def __init__(self) -> None:
        self._remarked_at = time.monotonic()

    def __call__(self, process: ProcessRecord) -> None:
        if time.monotonic() - self._remarked_at > _SECONDS_BETWEEN_REMARKS and "activity" in process.state:
            self._remarked_at = time.monotonic()
            log.info(f"Still waiting: the run is {process.state['activity']}.")
