"""One of the user's stages: what it takes, how it is called, and the messages that name it."""

import copy
import functools
import inspect
import json
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from orchestrator.errors import JobError, Unusable
from orchestrator.job import Stage, code
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.job.signatures import called_method, is_callable_class, method_signature
from orchestrator.seeding import GLOBAL_GENERATORS, seed_for, seed_host
from orchestrator.sources.base import Sample
from orchestrator.sources.images import isolation

PICTURES = {"image": "image", "control": "control", "mask": "loss_mask"}
"""The kinds of stage that return a picture, and the field that it becomes."""
_FACTS = ("id", "width", "height")
_OF_THE_SAMPLE = ("image", "caption", *_FACTS)
_TRAINS_ON = "Mend it, or have it raise orchestrator.Unusable to skip such a sample."
_GIVEN_CAPTION = f"{_TRAINS_ON} It is given the image only if it has a parameter named image."


@contextmanager
def blamed(title: str, sample: object, seed: int, remedy: str = _TRAINS_ON) -> Iterator[None]:
    """Around a user's function. The global generators that augmentations draw from are set first."""
    try:
        with GLOBAL_GENERATORS:
            seed_host(seed)
            yield
    except (Unusable, JobError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # after this function and its caller
        what = f"raised {type(error).__name__}: {error}"
        what += f" (line {frames[0].lineno}, in {frames[0].name})" if frames else ""
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "t allocate memory" in what:
            what, remedy = "ran out of memory", "Lower its batch_size or max_side, or raise its gpus."
        raise JobError(f"{title} {what} on {sample}. {remedy}") from None


def load_stage(stage: Stage) -> dict[str, object]:
    """With its code, the version of that, the columns that it takes, and the defaults that its class gives."""
    found = copy.copy(code.Code.named(stage.function))
    settings = dict(stage) | {
        stage.kind: found,
        "version": stage.version if stage.is_pinned else f"auto:{found.digest}",
    }
    if is_callable_class(target := code.unpack(found.packed)):
        for key in [key for key in code.CLASS_DEFAULTS if hasattr(target, key)]:
            if type(default := getattr(target, key)) in (int, float) and (stage.filter or key == "batch_size"):
                settings[key] = default if settings[key] is None else settings[key]
            elif not stage.is_pinned:  # it is the class's own, and the digest has left it out
                settings["version"] += f"-{code.Code.of([default]).digest}"
    parameters = Parameters.of(stage.model_copy(update=settings))
    found.columns, found.defaults = parameters.columns, parameters.defaults
    return settings


class Parameters(NamedTuple):
    leading: str | None
    """What is passed first, whatever that parameter is called."""
    named: Mapping[str, str]
    """The parameter for each of the things on offer that it takes, in their order."""
    columns: tuple[str, ...]
    defaults: tuple[str, ...] = ()
    """The parameters that keep their own."""
    has_default_mask: bool = False
    """Whether its `mask` does too, and so is not given the sample's."""

    @staticmethod
    def of(stage: Stage) -> "Parameters":
        found = stage.function
        assert isinstance(found, code.Code), "the job is not resolved"
        target, leading = code.unpack(found.packed), _LEADING.get(stage.kind)
        is_class, offered = is_callable_class(target), _offered(stage)
        try:
            signature = _signature(target)
            made_with = inspect.signature(target) if is_class else None
        except (TypeError, ValueError):  # a built-in that does not tell
            return Parameters(leading, {}, ())
        args = {} if is_class else stage.args
        spelt = {name: name for name in offered} | {f"{name}s": name for name in offered if stage.batch_size}
        parameters = [one for one in signature.parameters.values() if one.name not in args]
        first = spelt.get(parameters[0].name) if parameters else None
        if is_class and not stage.batch_size and (lists := {"images", "captions"} & {one.name for one in parameters}):
            raise JobError(f"The stage {found} takes {min(lists)}, and has no batch_size. Give it one.")
        # A plain function has always been given its leading argument, under any name.
        if first and first != leading and (first == "image" or is_class or stage.has_model or stage.kind in _NEW_KINDS):
            leading = None
        rest = [one for one in parameters[bool(leading) :] if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        named = {spelt[one.name]: one.name for one in rest if spelt.get(one.name, leading) != leading}
        # So has it had its own default for a mask.
        if has_default_mask := "mask" in named and not _is_required(signature.parameters[named["mask"]]):
            del named["mask"]
        columns = tuple(one.name for one in rest if one.name not in spelt and _is_required(one))
        try:
            if made_with:
                made_with.bind(**stage.args)
        except TypeError as error:
            raise JobError(f"The stage {found} cannot be made ({error}). Let its args be those of __init__.") from None
        try:
            signature.bind(*[None] * bool(leading), **dict.fromkeys([*named.values(), *columns]), **args)
        except TypeError as error:
            raise JobError(f"The stage {found} cannot be called ({error}). {what_to_take(stage)}") from None
        defaults = tuple(one.name for one in rest if one.name not in spelt and not _is_required(one))
        return Parameters(leading, named, columns, defaults, has_default_mask)


_LEADING = {"caption": "caption", "image": "image", "control": "image", "mask": "image"}
_NEW_KINDS = ("control", "mask")


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty


def _offered(stage: Stage) -> tuple[str, ...]:
    if stage.filter:
        return _OF_THE_SAMPLE
    moved_along = (*PAIRED_FIELDS, "mask") if stage.image and not stage.has_model else ()
    return (*_OF_THE_SAMPLE, *moved_along, "rng")


def what_to_take(stage: Stage) -> str:
    leading = _LEADING.get(stage.kind)
    first, others = f"the {leading} first, then " if leading else "", [one for one in _offered(stage) if one != leading]
    return f"Let it take {first}any of {', '.join(others)} by name, a table's columns, and the keys of its args."


def no_column(stage: Stage, name: str, where: object, columns: Sequence[str] = ()) -> JobError:
    """For data at `where`, which has only these `columns`."""
    others = f" (it has {', '.join(columns[:30])})" if columns else ""
    cause = f"The stage {stage.function} cannot be called, since {where} has no column {name}{others}"
    return JobError(f"{cause}. Add that column, as in a metadata.csv. {what_to_take(stage)}")


def _signature(target: Any) -> inspect.Signature:
    if not is_callable_class(target):  # other classes, such as `str`, are called as functions are
        return inspect.signature(getattr(target, "forward", target))
    return method_signature(target, called_method(target))


@functools.lru_cache(64)
def _made(packed: bytes, args: str) -> Any:
    return code.unpack(packed)(**json.loads(args))


@dataclass(frozen=True)
class Call:
    """One stage, ready to be called in any process."""

    stage: Stage
    place: int
    """In `data.stages`."""
    parameters: Parameters
    is_class: bool
    runs_again: bool = False
    """Of a caption function: it runs among the model stages only for their sake, and again at each draw."""

    @staticmethod
    def of(stage: Stage, place: int) -> "Call":
        parameters = Parameters.of(stage)
        assert isinstance(stage.function, code.Code)
        return Call(stage, place, parameters, is_callable_class(code.unpack(stage.function.packed)))

    @property
    def kind(self) -> str:
        return self.stage.kind

    @property
    def name(self) -> str:
        return str(self.stage.function)

    @property
    def title(self) -> str:
        return f"The stage {self.name}"

    @property
    def takes(self) -> tuple[str, ...]:
        """Which of the things on offer it is given."""
        return (*filter(None, [self.parameters.leading]), *self.parameters.named)

    @property
    def on_pixels(self) -> bool:
        return "image" in self.takes

    @property
    def moved_fields(self) -> dict[str, str]:
        """By parameter, the other pictures that an `image` stage takes and returns."""
        fields = {"mask": PICTURES["mask"]} | {name: name for name in PAIRED_FIELDS}
        return {name: fields[name] for name in self.takes if name in fields}

    def variant(self, stage_seed: int) -> int:
        own = seed_for(stage_seed, self.place) if stage_seed else 0
        return own % self.stage.variants if self.stage.variants else own

    def columns_of(self, sample: Sample) -> dict[str, object]:
        if absent := [name for name in self.parameters.columns if name not in (sample.columns or ())]:
            raise no_column(self.stage, absent[0], sample.id)
        return {name: (sample.columns or {})[name] for name in self.parameters.columns}

    def values(self, sample: Sample, seed: int, more: Mapping[str, object]) -> dict[str, object]:
        """What it takes of one sample."""
        ref = sample.fields["image"]
        offered = {"id": sample.id, "width": ref.width, "height": ref.height, **more}
        offered |= {"rng": np.random.default_rng(seed)} if "rng" in self.takes else {}
        return {name: offered[name] for name in self.takes} | self.columns_of(sample)

    def function(self) -> Callable[..., object]:
        """A class is made at its first use in each process."""
        found = self.stage.function
        assert isinstance(found, code.Code)
        if not self.is_class:
            return functools.partial(code.unpack(found.packed), **self.stage.args)
        with blamed(self.title, "being made", seed_for("made", self.place), "Mend it, or its args."):
            made: Callable[..., object] = _made(found.packed, json.dumps(self.stage.args))
        return made

    def apply(self, values: Mapping[str, object], samples: str, seed: int) -> object:
        """`values` are those of one sample, or lists of them. `samples` names whose they are."""
        leading, named, *_ = self.parameters
        keywords = {named.get(name, name): one for name, one in values.items() if name != leading}
        with isolation.running(self.title, samples):
            function = self.function()
            with blamed(self.title, samples, seed, _GIVEN_CAPTION if self._may_want_image else _TRAINS_ON):
                return function(*([values[leading]] if leading else []), **keywords)

    @property
    def _may_want_image(self) -> bool:
        return self.kind == "caption" and not self.on_pixels and (self.is_class or self.stage.has_model)

    def __call__(self, sample: Sample, seed: int, **more: object) -> object:
        return self.apply(self.values(sample, seed, more), sample.id, seed)

    def verdict(self, result: object, sample: Sample) -> bool:
        if not isinstance(result, bool | np.bool_) and getattr(result, "shape", None) != ():
            raise self.complaint(result, sample, "True or False")
        return bool(result)

    def complaint(self, value: object, sample: Sample, wanted: str) -> JobError:
        shape = value.shape if hasattr(value, "shape") else value.size if isinstance(value, Image.Image) else ""
        found = f"{type(value).__name__} {shape}".strip()
        return JobError(f"{self.title} returned {found} for {sample.id}. Have it return {wanted}.")
