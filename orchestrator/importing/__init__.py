"""Other trainers' configs, as jobs. A trainer is one file, with `TITLE`, `NEUTRAL`, `recognises` and `convert`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.errors import JobError
from orchestrator.importing import ai_toolkit, kohya, onetrainer, simpletuner
from orchestrator.importing.config import read
from orchestrator.importing.draft import Draft
from orchestrator.importing.notes import Kind, Notes
from orchestrator.job import Job, files, messages
from orchestrator.text import printable, redact

TRAINERS: dict[str, Any] = {one.TITLE.lower(): one for one in (kohya, ai_toolkit, simpletuner, onetrainer)}


@dataclass(frozen=True)
class ImportedJob:
    trainer: str
    notes: Notes
    text: str
    """The job file."""


def imported(
    file: Path, trainer: str | None = None, gpus: int | None = None, overrides: Sequence[str] = ()
) -> ImportedJob:
    if trainer is not None and trainer.lower() not in TRAINERS:
        raise JobError(f"--trainer cannot be {trainer!r}. Choose one of {', '.join(TRAINERS)}.")
    values = read(file := file.expanduser())
    if not (isinstance(values, dict) and values):
        lists = "For a list of data sets, concepts or samples, import the config that names it"
        raise JobError(f"{file} holds no keys and values, so it is no trainer's config. {lists}.")
    converter = TRAINERS[trainer.lower() if trainer else _trainer_of(values, file)]
    draft = Draft(gpus, files.flatten(files.overridden({}, overrides)))
    draft.notes.account_for(converter.convert(values, file, draft), converter.NEUTRAL)

    order = [key for key, _ in messages.fields(Job)]
    order.sort(key=lambda key: (list(Job.model_fields).index(key.partition(".")[0]), not key.endswith(".path")))
    flat = {key: _plain(draft, draft.settings[key]) for key in sorted(draft.settings, key=order.index)}
    settings = files.overridden(files.changed({}, flat), overrides)
    if draft.given_path and isinstance(listed := flat["data.path"], list):  # with options that are only its own
        settings["data"]["path"] = [listed[0] | {"path": draft.given_path}]
    try:
        settings = _typed(_plain(None, settings), Job.from_dict(settings).model_dump(mode="json"))
    except JobError as error:
        remedy = "Correct the config, or add KEY=VALUE to the command"
        raise JobError(f"{file} gives a job that is not valid, so none was written. {error} {remedy}.") from None
    title = printable(" ".join(f"Imported from {file.name}, a config of {converter.TITLE}.".split()))
    text = _comments([title, *draft.notes.lines()]) + "\n"
    text += yaml.dump(settings, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=1 << 30)
    text += _comments(draft.notes.unneeded_lines())
    files.parse(text, f"The job made from {file}", files.MAX_WRITTEN_VALUES)
    if len(text.encode()) > files.MAX_JOB_BYTES:
        raise JobError(f"The job made from {file} would be over 1 MB. Import fewer data sets or prompts.")
    return ImportedJob(converter.TITLE, draft.notes, text)


def _trainer_of(values: dict[str, Any], file: Path) -> str:
    found = [name for name, one in TRAINERS.items() if one.recognises(values)]
    if len(found) == 1:
        return found[0]
    if not found and all(isinstance(values.get(key), dict) and "path" in values[key] for key in ("model", "data")):
        raise JobError(f"{file} is a job already. Run it with 'orchestrator train'.")
    if not found and "video_directory" in str(values.get("datasets")):
        raise JobError(f"{file} is musubi-tuner's, whose configs are not read. docs/migrating.md has its keys' names.")
    cause = f"has keys of {' and of '.join(found)}" if found else "is not recognised as any trainer's config"
    raise JobError(f"{file} {cause}. Name its trainer with --trainer: {', '.join(found or TRAINERS)}.")


def _plain(draft: Draft | None, value: Any) -> Any:
    """As a person would write it. What comes from a draft also loses any credential."""
    if isinstance(value, dict):
        return {str(key): _plain(draft, one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(draft, one) for one in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(f"{value:.10g}")
    if not isinstance(value, str):
        return value
    if draft and redact(value) != value:
        draft.note(Kind.TO_DO, [], "A credential in the config was not copied. See what belongs in place of ***.")
    return redact(value) if draft else str(value)


def _typed(written: Any, valid: Any) -> Any:
    """An override is text. Its numbers and switches become what they are in the validated job."""
    if isinstance(valid, list):
        if isinstance(written, list) and len(written) == len(valid):
            return list(map(_typed, written, valid))
        return _typed(written, valid[0]) if len(valid) == 1 else written  # one stands for a list of it
    if isinstance(written, dict) and isinstance(valid, dict):
        return {key: _typed(one, valid.get(key)) for key, one in written.items()}
    is_number = isinstance(written, str) and isinstance(valid, int | float)
    is_size = isinstance(written, list) and isinstance(valid, str)
    return valid if is_number or is_size else written


def _comments(lines: Iterable[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


class _Dumper(yaml.SafeDumper):
    """Short lists take one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        is_short = len(str(sequence)) < 100 and not any(isinstance(one, dict) for one in sequence)
        return super().represent_sequence(tag, sequence, is_short)
