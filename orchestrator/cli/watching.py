"""The commands for a run that another process trains."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from orchestrator.cli.arguments import AsJson, messages_shown
from orchestrator.telemetry.progress import duration
from orchestrator.text import printable

_Found = dict[str, Any]
_COLUMNS = ("RUN", "STATUS", "STEP", "LOSS", "HELD-OUT", "IMAGES/S", "LEFT", "")
_WAYS_ON = {
    "killed": "Its process ended without a summary. The same command carries on from the checkpoint.",
    "interrupted": "The same command carries on from the checkpoint.",
}


def status(
    run: Annotated[str | None, typer.Argument(help="A run, a sweep or a folder of runs. Default: runs/.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how far a run is, and whether it is alive, from any machine that sees its folder."""
    from orchestrator.api.status import status

    with messages_shown():
        found = status(run)
    lines = _table(found, run or "runs/") if "runs" in found else _details(found)
    print(json.dumps(found) if as_json else "\n".join(map(printable, lines)))


def control(
    run: Annotated[str, typer.Argument(help="A live run's folder, or for stop a sweep's.")],
    action: Annotated[str, typer.Argument(metavar="checkpoint|validate|stop", help="What to do after the next step.")],
    wait: Annotated[bool, typer.Option(help="Wait until it is done.")] = True,
    as_json: AsJson = False,
) -> None:
    """Have a live run take a checkpoint, validate or stop, from any machine that can write to its folder."""
    from orchestrator.api.control import control

    with messages_shown():
        result = control(run, action, wait)
    print(json.dumps(result) if as_json else "\n".join(map(printable, _outcome(result))))


def _outcome(result: _Found) -> Iterator[str]:
    step, action = result["step"], result["action"]
    if not result["done"]:
        yield f"Asked {result['run']} to {action}."
    elif action == "checkpoint":
        yield f"The checkpoint of step {step} is in {result['checkpoint']}"
    elif action == "validate":
        yield f"Validated step {step}."
        yield from (f"{name}: {_figure(value, '.5f')}" for name, value in result["metrics"].items())
        yield from [f"The grid is {result['grid']}"] if result["grid"] else []
    else:
        yield f"{result['run']} is {result['status']}" + ("." if step is None else f" at step {step}.")
        yield from [f"Its latest checkpoint is {result['checkpoint']}"] if result["checkpoint"] else []


def _figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _cells(found: _Found) -> list[str]:
    """Those of `_COLUMNS`, from the status to the time left."""
    step = _figure(found["step"], "d") + (f"/{found['steps']}" if found["steps"] else "")
    left = "-" if found["seconds_left"] is None else duration(found["seconds_left"])
    figures = [("loss", ".4f"), ("validation_loss", ".5f"), ("samples_per_second", ".1f")]
    state = found["status"] + ", stopping" * found["stopping"]
    return [state, step, *(_figure(found[name], form) for name, form in figures), left]


def _details(found: _Found) -> Iterator[str]:
    state, *cells = _cells(found)
    yield f"{found['run']}: {state}" + (f" on {found['host']}, as process {found['pid']}" if found["host"] else "")
    since = found["seconds_since_step"]
    doing = found["activity"] if since is None or since < 10 else f"{found['activity']} (no step for {duration(since)})"
    names = ("step", "loss", "held-out loss", "images/s", "time left", "checkpoint", "now")
    for name, value in zip(names, [*cells, found["checkpoint"] or "none", doing], strict=True):
        if value not in (None, "-"):
            yield f"  {name:<15}{value}"
    yield from _remarks(found)
    if way_on := _WAYS_ON.get(found["status"]):
        yield way_on if found["checkpoint"] else way_on.replace("carries on from the checkpoint", "starts from step 0")


def _remarks(found: _Found) -> Iterator[str]:
    yield from (f"Warning: {warning}" for warning in found["warnings"])
    yield from [f"Error: {found['error']}"] if found["error"] else []


def _rows(runs: Sequence[_Found], indent: str = "") -> Iterator[Sequence[str]]:
    for one in runs:
        name = indent + printable(os.path.basename(one["run"]))
        yield [name, *_cells(one), " ".join(one.get("overrides", ()))]
        yield from _rows(one.get("runs", ()), indent + "  ")


def _table(found: _Found, place: str) -> Iterator[str]:
    if "status" in found:
        yield f"{found['run']}: {found['status']}"
    elif not found["runs"]:
        yield f"There are no runs in {place}"
        return
    rows = [_COLUMNS, *_rows(found["runs"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if "status" in found:
        yield from [f"Best: {found['best']}"] if found["best"] else []
        yield from _remarks(found)


COMMANDS = [status, control]
