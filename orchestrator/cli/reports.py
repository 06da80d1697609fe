"""The commands that write a page about runs."""

import json
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import AsJson, RunPath, messages_shown
from orchestrator.text import printable


def report(
    run: RunPath,
    to: Annotated[str | None, typer.Option(help="Another file. Default: report.html in the run folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's report, also while it trains."""
    with messages_shown():
        path = orchestrator.Run(run).report(to)
    print(json.dumps({"report": path}) if as_json else printable(path))


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, or a sweep's folder.")],
    to: Annotated[
        str | None, typer.Option(help="Another file. Default: compare.html in the sweep's folder, or else here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write one page for several runs or a sweep: settings, curves and pictures."""
    with messages_shown():
        comparison = orchestrator.compare(*runs)
        path = comparison.report(to)
    if as_json:
        rows = json.loads(json.dumps(comparison.rows), parse_constant=lambda _: None)  # JSON has no NaN
        print(json.dumps({"runs": rows, "warnings": comparison.warnings, "report": path}, indent=2))
    else:
        print(f"{comparison!r}\n{printable(path)}")


COMMANDS = [report, compare]
