"""The commands that help to write a job file."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.arguments import AsJson, Overrides
from orchestrator.errors import JobError
from orchestrator.logs import shown_by
from orchestrator.text import printable


def import_(
    config: Annotated[Path, typer.Argument(help="The other trainer's config file.")],
    to: Annotated[Path, typer.Option(help="The job file to write. It must not exist.")],
    overrides: Overrides = None,
    trainer: Annotated[
        str | None, typer.Option(help="kohya, ai-toolkit, simpletuner or onetrainer. Default: as the keys tell.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, help="The GPUs that it ran on. Default: as the config says, or 1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn a config of kohya, ai-toolkit, SimpleTuner or OneTrainer into a job."""
    from orchestrator.importing import imported

    with shown_by(lambda _: None):  # what listing the data says, `inspect` and `train` say again
        job = imported(config, trainer, gpus, overrides or ())
    _write_new(to, job.text)
    if as_json:
        print(json.dumps({"trainer": job.trainer, "job": str(to)} | job.notes.to_dict()))
        return
    lines = [f"Wrote {to} from a config of {job.trainer}. These notes are in it too.", *job.notes.lines()]
    lines += [*job.notes.unneeded_lines(), "", f"Check the data with: orchestrator inspect {shlex.quote(str(to))}"]
    encoding = sys.stdout.encoding or "utf-8"  # a console may lack a prompt's letters
    print("\n".join(map(printable, lines)).encode(encoding, "backslashreplace").decode(encoding))


def schema(to: Annotated[Path | None, typer.Option(help="A file to write. Default: print it.")] = None) -> None:
    """Give the JSON Schema of job files, with which editors complete and check them."""
    from orchestrator.job.json_schema import TITLE, json_schema

    if to is None:
        print(json_schema(), end="")
        return
    _write_new(to, json_schema(), replaces=f'"title": "{TITLE}"')
    print(printable(f"Wrote {to}. Start a job file with: # yaml-language-server: $schema={to.expanduser().absolute()}"))


def _write_new(path: Path, content: str, replaces: str | None = None) -> None:
    """Only a file that has `replaces` near its start is overwritten."""
    if "://" in str(path) or ":/" in str(path)[2:]:
        raise JobError(f"--to takes a path on this machine, and {path} is an address. Give a file's name.")
    path, mode = path.expanduser(), "x"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if replaces and path.is_file():
            with path.open("rb") as old:
                mode = "w" if replaces.encode() in old.read(512) else mode
        with path.open(mode, encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        if isinstance(error, FileExistsError) and path.exists():
            raise JobError(f"{path} exists, and is not overwritten. Choose another file with --to.") from None
        raise JobError(f"Cannot write {path}: {error.strerror}. Choose another file with --to.") from None


COMMANDS = [import_, schema]
