"""The `orchestrator` command. Exit status 0 is success, 2 an error in the job or its data, and 1 the rest."""

import sys
from typing import Annotated

import typer

from orchestrator.cli import job_files, preparing, reports, training, watching, weights
from orchestrator.errors import JobError, RunError
from orchestrator.full_disk import explaining_full_disk
from orchestrator.text import printable

app = typer.Typer(
    help="Fine-tune diffusion models, with CPU actors that keep the GPUs fed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (training, watching, reports, weights, preparing, job_files):
    for _command in _module.COMMANDS:
        app.command(_command.__name__.removesuffix("_"))(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from orchestrator.doctor.machine import installed

        print(f"orchestrator {installed('orchestrator') or '(not installed, run from its folder)'}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        with explaining_full_disk():
            app(prog_name="orchestrator")
    except (JobError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else 1)
