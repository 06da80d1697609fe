"""The commands that train."""

import gc
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import JobFile, Overrides


def train(
    job: JobFile,
    overrides: Overrides = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start at step 0, in a numbered sibling of the output.")
    ] = False,
) -> None:
    """Run a job, or carry it on from its last checkpoint."""
    gc.set_threshold(50_000)  # at Python's 700, collecting takes a fifth of the imports before the first step
    settings = orchestrator.Job.load(job, overrides or ())
    if orchestrator.train(settings, fresh=fresh).summary["status"] != "finished":
        raise typer.Exit(1)


COMMANDS = [train]
