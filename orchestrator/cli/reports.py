"""The commands that write a page about runs."""

from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import RunPath, messages_shown
from orchestrator.text import printable


def report(
    run: RunPath,
    to: Annotated[str | None, typer.Option(help="Another file. Default: report.html in the run folder.")] = None,
) -> None:
    """Write a run's report, also while it trains."""
    with messages_shown():
        print(printable(orchestrator.Run(run).report(to)))


COMMANDS = [report]
