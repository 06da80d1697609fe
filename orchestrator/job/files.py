"""Job files and `key=value` overrides, read into plain dictionaries."""

import json
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.job.bounded import MAX_DEPTH, MAX_VALUES, TOO_DEEP, BoundedLoader, TooLarge, check_size
from orchestrator.storage import uploads

MAX_JOB_BYTES = 1 << 20
MAX_WRITTEN_VALUES = 50_000
_NOT_UPLOADED = "Put it in the submitted folder. Ray leaves out what .gitignore, .rayignore and `excludes` name."
_QUOTING = (
    "Text with a backslash, a colon or a leading bracket goes in 'single quotes', and a filter in \"double\" ones."
)
_PASTED_SPACES = re.compile(r"^[ \xa0]*(?:[\w.]+:\xa0+)?", re.MULTILINE)  # no-break ones, from a web page
_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
# Their keys may hold dots and brackets, and their order counts, so a mapping replaces them as a whole.
_BY_PATTERN = ("model.lora.rank_pattern", "model.lora.alpha_pattern")
_EXCLUSIVE = {"train.steps": "epochs", "train.epochs": "steps"}


class _Bare(str):
    """A scalar that was written without quotes."""


class _Loader(BoundedLoader):
    """Leaves scalars as text for the schema to convert, so `007` and `no` can be captions and `1e-4` a number."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if getattr(event := self.peek_event(), "tag", None) == "!":  # YAML would drop it, and turn a filter round
            raise yaml.MarkedYAMLError(problem="a value starts with !", problem_mark=event.start_mark)
        return super().compose_node(parent, index)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        written = super().construct_scalar(node)
        return _Bare(written) if getattr(node, "style", "") is None and _LITERAL.fullmatch(written) else written

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        remedy = _NOT_UPLOADED if uploads.may_be_left_out(os.path.expanduser(path)) else "Give the path of a YAML file."
        raise JobError(f"Cannot read the job file {path}: {error.strerror}. {remedy}") from None
    if len(data) > MAX_JOB_BYTES:
        raise JobError(f"{path} is over 1 MB, which is too large for a job file. Give the path of a YAML file.")
    try:
        return parse(text.decode(data), str(path), MAX_WRITTEN_VALUES)
    except UnicodeError:
        raise JobError(f"{path} is not a YAML file in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.") from None


def parse(content: str, name: str, most_values: int = MAX_VALUES) -> dict[str, object]:
    try:
        settings = _load(_PASTED_SPACES.sub(lambda match: match[0].replace("\xa0", " "), content), name, most_values)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else _QUOTING
        raise JobError(f"{name}, line {line}, is not valid YAML: {error.problem}. {hint}") from None
    except yaml.YAMLError:
        raise JobError(f"{name} is not a YAML file. Give the path of a job file, saved as UTF-8.") from None
    if settings is not None and not isinstance(settings, dict):
        raise JobError(f"{name} must hold keys and values, such as 'model: {{path: ...}}'.")
    plain = {key: value for key, value in (settings or {}).items() if "." not in key}
    return changed(plain, {key: value for key, value in (settings or {}).items() if "." in key})  # train.steps: 5


def overridden(settings: Mapping[str, object], overrides: Sequence[str]) -> dict[str, Any]:
    check_size(settings)
    result = _copy_sections(settings)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise JobError(f"'{override}' is not an override. Write key=value, such as train.steps=200.")
        _assign(result, key.strip(), value_of(value, key.strip()))
    return result


def changed(settings: Mapping[str, object], changes: Mapping[str, object]) -> dict[str, Any]:
    check_size(settings)
    check_size(changes)
    result = _copy_sections(settings)
    for key, value in changes.items():
        _assign(result, key, value)
    return result


def typed(value: object) -> object:
    """For values that no schema converts: bare numbers, `true` and `false` become what they spell."""
    if isinstance(value, Mapping):
        return {key: typed(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [typed(one) for one in value]
    return json.loads(value) if isinstance(value, _Bare) else value


def flatten(settings: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, object] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _load(content: str, name: str, most_values: int) -> object:
    try:
        return _Loader(content, most_values).get_single_data()
    except TooLarge as error:
        raise JobError(f"{name} {error}") from None
    except (ValueError, LookupError, AttributeError, TypeError):  # what PyYAML raises for `!!int many` and its like
        raise JobError(f"{name} has a value that does not fit its !!tag or escape. Write it plainly.") from None


def _copy_sections(settings: Mapping[str, object]) -> dict[str, Any]:
    return {key: _copy_sections(one) if isinstance(one, Mapping) else one for key, one in settings.items()}


def value_of(written: str, key: str) -> object:
    """Lists, mappings and quoted strings are YAML. Anything else is itself, colons and `#` included."""
    stripped = written.strip()
    if stripped in ("", "null"):
        return None
    if stripped[0] + stripped[-1] in ("[]", "{}", '""', "''"):
        try:
            return _load(stripped, f"The value of {key}", MAX_WRITTEN_VALUES)
        except yaml.YAMLError:
            pass
    return _Bare(stripped) if ".args." in key and _LITERAL.fullmatch(stripped) else written  # no schema converts those


def _stage(settings: dict[str, Any], number: str, key: str) -> dict[str, Any]:
    """A copy, in the place of the stage."""
    stages = settings["data"].get("stages") if isinstance(settings.get("data"), dict) else None
    if not (isinstance(stages, list) and len(number) < 5 and int(number) < len(stages)):
        raise JobError(f"Cannot set {key}: data.stages has no such stage. They count from 0.")
    if not isinstance(stage := stages[int(number)], Mapping | BaseModel):
        raise JobError(f"Cannot set {key}: that stage has no keys. Write it as {{filter: mine.py:function}}.")
    stages = settings["data"]["stages"] = list(stages)
    stages[int(number)] = copy = _copy_sections(dict(stage))
    return copy


def _prompt(settings: dict[str, Any], number: str, key: str) -> dict[str, Any]:
    """A copy as a mapping, in the place of the prompt."""
    prompts = settings["validation"].get("prompts") if isinstance(settings.get("validation"), dict) else None
    prompts = list(prompts) if isinstance(prompts, list | tuple) else [prompts] if prompts else []
    if not (len(number) < 7 and int(number) < len(prompts)):
        raise JobError(f"Cannot set {key}: validation.prompts has no such prompt. They count from 0.")
    prompt = prompts[int(number)]
    prompts[int(number)] = copy = dict(prompt) if isinstance(prompt, Mapping | BaseModel) else {"prompt": prompt}
    settings["validation"]["prompts"] = prompts
    return copy


def _assign(settings: dict[str, Any], key: str, value: object) -> None:
    *parents, leaf = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    if within := next((one for one in _BY_PATTERN if key.startswith(f"{one}.")), None):
        parents, leaf = within.split("."), key.removeprefix(f"{within}.")
    if len(parents) > MAX_DEPTH:
        raise JobError(f"The key {key[:40]}... is {TOO_DEEP}")
    section = settings
    if parents[:2] == ["data", "stages"] and len(parents) > 2 and parents[2].isdecimal():
        section, parents = _stage(settings, parents[2], key), parents[3:]
    elif parents[:2] == ["validation", "prompts"] and len(parents) > 2 and parents[2].isdecimal():
        section, parents = _prompt(settings, parents[2], key), parents[3:]
    for depth, parent in enumerate(parents, start=1):
        if section.get(parent) is None or (parent, section[parent]) == ("encoders", "trainer"):
            section[parent] = {}
        section = section[parent]
        if not isinstance(section, dict):
            raise JobError(f"Cannot set {key}: {'.'.join(parents[:depth])} is a value, so set it as a whole.")
    if isinstance(value, dict) and isinstance(section.get(leaf), dict) and key not in _BY_PATTERN:
        for inner, inner_value in value.items():
            _assign(settings, f"{key}.{inner}", inner_value)
        return
    section[leaf] = value
    if key in _EXCLUSIVE and value is not None:
        section.pop(_EXCLUSIVE[key], None)
