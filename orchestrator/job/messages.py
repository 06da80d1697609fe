"""pydantic's validation errors, said plainly."""

import reprlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from orchestrator.job import unknown_keys
from orchestrator.job.stage import Stage

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_EXPECTED = {
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "true or false"),
    **dict.fromkeys(("tuple_type", "too_long", "missing"), "a pair such as [1, 2]"),
    **dict.fromkeys(("model_type", "dict_type"), "a section with keys under it"),
    "string_type": "text",
    "list_type": "a list",
    "string_pattern_mismatch": "up to 128 letters, digits, spaces, dots and dashes",
}


def fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    keys = [key for key, _ in fields(schema)]
    keys += [f"resources.encoders.{name}" for name in ("actors", "gpus", "accelerator_type")]
    keys += [f"data.stages.{name}" for name in Stage.model_fields]
    options = [key.removeprefix("data.") for key in keys if key.startswith("data.")]
    keys += [f"validation.data.{name}" for name in options[: options.index("path") + 1]]  # those of one data set
    problems = error.errors()
    # A misspelt key also leaves a required one missing; the misspelling is the cause.
    if unknown := [problem for problem in problems if problem["type"] == "extra_forbidden"]:
        return " ".join(_unknown(problem, keys) for problem in unknown[:3])
    names = {part for key in keys for part in key.split(".")}
    by_key: dict[str, list[ErrorDetails]] = {}
    for problem in problems:
        # The location also names the branches of unions, which users never wrote.
        by_key.setdefault(".".join(str(part) for part in problem["loc"] if part in names), []).append(problem)
    deepest = [key for key in by_key if not any(other.startswith(f"{key}.") for other in by_key)]
    return " ".join(_invalid(key, by_key[key], keys) for key in deepest[:3])


def _unknown(problem: "ErrorDetails", keys: list[str]) -> str:
    *parents, leaf = map(str, problem["loc"])
    in_list = parents[:2] == ["data", "path"]
    # Without the branches of unions, and positions in lists.
    parents = ["data"] if in_list else [part for part in parents if part.islower() and "[" not in part]
    written = ".".join([*parents, unknown_keys.shortened(leaf)])
    if in_list and written in keys:
        return f"{written} applies to all data sets, so move it out of the list in data.path."
    sections = sorted({key.rpartition(".")[0] for key in keys} - {"", *keys})
    return f"Unknown key {written}. {unknown_keys.hint(parents, leaf, problem['input'], keys + sections)}"


def _invalid(key: str, problems: list["ErrorDetails"], keys: list[str]) -> str:
    for problem in problems:
        if problem["type"] == "value_error":
            reason = str(problem["ctx"]["error"])
            return f"{key}: {reason}." if key in keys or key.startswith("data.") else f"{reason}."
    if problems[0]["type"] == "missing" and not isinstance(problems[0]["loc"][-1], int):
        required = key if key in keys else f"{key}.path"
        return f"{required} is required. Add it to the job file, or pass {required}=VALUE."
    wanted = [
        _EXPECTED.get(problem["type"]) or problem["msg"].removeprefix("Input should be ").replace("Input ", "")
        for problem in problems
    ]
    return f"{key} is {reprlib.repr(problems[0]['input'])}, but must be {' or '.join(dict.fromkeys(wanted))}."
