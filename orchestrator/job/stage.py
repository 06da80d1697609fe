"""One item of `data.stages`. docs/stages.md explains its keys."""

from typing import Annotated, Self

import pydantic
from pydantic import BeforeValidator, Field, model_validator

from orchestrator.job import files
from orchestrator.job.code import Code
from orchestrator.job.values import Auto, Count, CountRange, Function, GpuShare, Section

KINDS = ("filter", "caption", "image", "control", "mask", "weight")
OF_THE_POOL = ("batch_size", "gpus", "accelerator_type", "actors", "timeout_seconds")
"""The keys that say how a stage is run, and not what it returns."""


class Stage(Section):
    """One of the user's functions or classes, under the key that says what it does."""

    filter: Function | None = None
    caption: Function | None = None
    image: Function | None = None
    control: Function | None = None
    mask: Function | None = None
    weight: Function | None = None
    args: dict[str, Annotated[pydantic.JsonValue, BeforeValidator(files.typed)]] = {}
    variants: Annotated[int, Field(ge=1, le=1024)] | None = None
    version: str = "auto"
    min_score: float | None = None
    max_similarity: Annotated[float, Field(gt=0, le=1)] | None = None
    max_side: Annotated[int, Field(ge=8, le=16_384)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    gpus: GpuShare | None = None
    accelerator_type: str | None = None
    actors: Auto | Count | CountRange | None = None
    timeout_seconds: Annotated[float, Field(gt=0, le=86_400)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"each stage has one of the keys {', '.join(KINDS[:-1])} and {KINDS[-1]}")
        if self.filter and self.variants:
            raise ValueError("a filter has no variants")
        thresholds = sum(one is not None for one in (self.min_score, self.max_similarity))
        if thresholds > bool(self.filter):
            raise ValueError("min_score and max_similarity are for filters, and a filter has at most one of them")
        if self.accelerator_type and self.gpus == 0:
            raise ValueError("a stage with an accelerator_type needs a GPU. Remove it, or gpus: 0")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind))

    @property
    def function(self) -> str:
        found: str = getattr(self, self.kind)
        return found

    @property
    def has_model(self) -> bool:
        """Whether its keys alone make it a model stage."""
        return any(one is not None for one in (self.batch_size, self.gpus, self.accelerator_type, self.actors))

    @property
    def gpu_share(self) -> float:
        """Of each of its actors."""
        return self.gpus or float(bool(self.accelerator_type))

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of a table that it takes. They are known once it is loaded."""
        return self.function.columns if isinstance(self.function, Code) else ()

    @property
    def is_pinned(self) -> bool:
        """Whether the user's `version` stands for the code, in place of a digest of it."""
        return self.version.partition(":")[0] != "auto"
