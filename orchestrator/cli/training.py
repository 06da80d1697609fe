"""The commands that train."""

import gc
import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator.cli.arguments import AsJson, JobFile, Overrides

Fresh = Annotated[bool, typer.Option("--fresh", help="Start anew, in a numbered sibling of the output.")]
FromRun = Annotated[
    str | None,
    typer.Option("--from", metavar="RUN[@STEP]", help="Begin with a kept step of another run. Default: its newest."),
]
_VARY = "May be repeated. With --draws also a range: 'KEY=loguniform(1e-5,1e-3)', uniform or randint."


def train(job: JobFile, overrides: Overrides = None, fresh: Fresh = False, from_run: FromRun = None) -> None:
    """Run a job, or carry it on from its last checkpoint."""
    gc.set_threshold(50_000)  # at Python's 700, collecting takes a fifth of the imports before the first step
    settings = orchestrator.Job.load(job, overrides or ())
    if orchestrator.train(settings, fresh=fresh, from_run=from_run).summary["status"] != "finished":
        raise typer.Exit(1)


def sweep(
    job: JobFile,
    overrides: Overrides = None,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help=_VARY)] = None,
    draws: Annotated[int | None, typer.Option(help="This many random trials. Default: every combination.")] = None,
    metric: Annotated[str, typer.Option(help="What ranks the trials.")] = "validation_loss",
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Which is better, of your own metric.")] = None,
    stop_early: Annotated[bool, typer.Option("--stop-early", help="End the trials that fall behind.")] = False,
    grace_steps: Annotated[int | None, typer.Option(help="Before any is ended. Default: a quarter of the run.")] = None,
    at_once: Annotated[int | None, typer.Option(min=1, help="Trials at a time. Default: one for each GPU.")] = None,
    from_run: FromRun = None,
    fresh: Fresh = False,
    as_json: AsJson = False,
) -> None:
    """Train a job with several values of some settings, or carry such a sweep on."""
    gc.set_threshold(50_000)
    settings = orchestrator.Job.load(job, overrides or ())
    options: dict[str, Any] = {"draws": draws, "metric": metric, "mode": mode, "at_once": at_once, "fresh": fresh}
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        result = orchestrator.sweep(
            settings, vary or (), stop_early=stop_early, grace_steps=grace_steps, from_run=from_run, **options
        )
    if as_json:
        print(json.dumps(result.to_dict()))
    if result.status != "finished":
        raise typer.Exit(1)


COMMANDS = [train, sweep]
