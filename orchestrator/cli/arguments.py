"""What several commands share."""

import functools
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.logs import shown_by
from orchestrator.text import printable

JobFile = Annotated[Path, typer.Argument(help="A YAML job file.")]
OptionalJobFile = Annotated[
    Path | None, typer.Argument(help="A YAML job file, to check its model, data and output too.")
]
RunPath = Annotated[str, typer.Argument(help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.steps=200.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def messages_shown() -> AbstractContextManager[None]:
    """Each once, and on stderr, since scripts read the paths on stdout."""
    return shown_by(functools.cache(lambda message: print(printable(message), file=sys.stderr)))
