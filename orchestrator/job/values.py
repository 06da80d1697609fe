"""The kinds of value that settings take, and the base class of a job's sections."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Literal

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from orchestrator.job.code import Code

MAX_CAPTION_CHARACTERS = 65_536
MIN_SIDE, MAX_SIDE = 8, 8192
_CodeName = Annotated[str, WithJsonSchema({"type": "string", "pattern": ".:."})]


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else [] if value is None else value


def ordered(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("a range is written [low, high]")
    return pair


def at_most(limit: int, what: str) -> AfterValidator:
    def check(value: Sequence[object]) -> Sequence[object]:
        if len(value) > limit:
            raise ValueError(f"{len(value):,} {what} are over the limit of {limit:,}. Give fewer")
        return value

    return AfterValidator(check)


def _usable_share(gpus: float) -> float:
    if 0 < gpus < 0.0001:
        raise ValueError("Ray's least share of a GPU is 0.0001. Raise it, or set 0 for CPU")
    return gpus


def no_switch(value: object) -> object:
    if value is True:  # it would count as 1
        raise ValueError("give auto or a number of blocks, in place of true")
    return value


def _function(value: object) -> str:
    if callable(value):
        return Code.of(value)
    if not isinstance(value, str) or not all(value.rpartition(":")):
        raise ValueError("name a function as file.py:function or module:function")
    return value


def function_or(*names: str) -> PlainValidator:
    """A function, or the name of one that the package has."""

    def check(value: object) -> str:
        if isinstance(value, str) and value in names:
            return value
        try:
            return _function(value)
        except ValueError as error:
            raise ValueError(f"give {' or '.join(names)}, or {error}") from None

    return PlainValidator(check, json_schema_input_type=Literal[names] | _CodeName)


def _object(value: object) -> str:
    return _function(value) if isinstance(value, str | int | float | Mapping | list | None) else Code.of(value)


def one_or_more(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is no known encoding. Name one such as shift_jis, gbk or cp1251") from None
    return name


Auto = Literal["auto"]
Function = Annotated[str, PlainValidator(_function, json_schema_input_type=_CodeName), PlainSerializer(str)]
ClassOrObject = Annotated[str, PlainValidator(_object, json_schema_input_type=_CodeName), PlainSerializer(str)]
Count = Annotated[int, Field(ge=1)]
CountRange = Annotated[tuple[Count, Count], AfterValidator(ordered)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
GpuShare = Annotated[Share, AfterValidator(_usable_share)]
Length = Annotated[int, Field(ge=1, le=10**18)]
Samples = Annotated[int, Field(ge=1, le=2**20)]
Cpus = Annotated[float, Field(gt=0, le=10**12)]
CaptionText = Annotated[str, at_most(MAX_CAPTION_CHARACTERS, "characters")]
Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    keeps_null: ClassVar[frozenset[str]] = frozenset()
    """The keys for which null is a value of its own."""

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        unset = {key for key, value in given.items() if value is None and key in cls.model_fields} - cls.keeps_null
        return {key: value for key, value in given.items() if key not in unset}
