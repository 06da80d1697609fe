"""Calling users' functions: the stages of `data.stages`, and the decoders of their own records."""

import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.errors import JobError, Unusable
from orchestrator.job import Stage, code
from orchestrator.job.schema import PAIRED_FIELDS
from orchestrator.seeding import GLOBAL_GENERATORS, seed_for
from orchestrator.sources.base import FILTERED, Sample
from orchestrator.sources.captions import MAX_CAPTION_CHARACTERS
from orchestrator.sources.images import isolation

_FACTS = ("id", "width", "height", "rng")
_OFFERED = {
    "filter": ("image", "caption", "id", "width", "height"),
    "caption": _FACTS,
    "image": ("caption", *PAIRED_FIELDS, *_FACTS),
}


@contextmanager
def blamed(title: str, sample: object, seed: int) -> Iterator[None]:
    """Around a user's function. The global generators that augmentations draw from are set first."""
    try:
        with GLOBAL_GENERATORS:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seed)
            yield
    except (Unusable, JobError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # after this function and its caller
        where = f" (line {frames[0].lineno}, in {frames[0].name})" if frames else ""
        raise JobError(
            f"{title} raised {type(error).__name__}: {error}{where} on {sample}. "
            "Mend it, or have it raise orchestrator.Unusable to skip such a sample."
        ) from None


@dataclass(frozen=True)
class Call:
    """One stage, ready to be called in any process."""

    kind: str
    name: str
    packed: bytes
    version: str
    args: Mapping[str, object]
    takes: tuple[str, ...]
    """Which of the things on offer it has parameters for, in their order."""
    variants: int | None

    @staticmethod
    def of(stage: Stage) -> "Call":
        found = stage.function
        assert isinstance(found, code.Code), "the job is not resolved"
        function, offered = code.unpack(found.packed), _OFFERED[stage.kind]
        leading = [] if stage.kind == "filter" else [None]
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # a built-in that does not tell
            takes: tuple[str, ...] = ()
        else:
            names = list(signature.parameters)[len(leading) :]
            takes = tuple(name for name in names if name in offered and name not in stage.args)
            try:
                signature.bind(*leading, **dict.fromkeys(takes), **stage.args)
            except TypeError as error:
                first = f"the {stage.kind} first, then " if leading else ""
                raise JobError(
                    f"The stage {found} cannot be called ({error}). Let it take {first}any of {', '.join(offered)} "
                    "by name, and the keys of its args."
                ) from None
        return Call(stage.kind, str(found), found.packed, stage.version, stage.args, takes, stage.variants)

    @property
    def on_pixels(self) -> bool:
        return self.kind == "image" or "image" in self.takes

    def variant(self, stage_seed: int, place: int) -> int:
        own = seed_for(stage_seed, place) if stage_seed else 0
        return own % self.variants if self.variants else own

    def __call__(self, sample: Sample, seed: int, *leading: object, **more: object) -> object:
        ref = sample.fields["image"]
        offered = {"id": sample.id, "width": ref.width, "height": ref.height, **more}
        offered |= {"rng": np.random.default_rng(seed)} if "rng" in self.takes else {}
        title = f"The stage {self.name}"
        with isolation.running(title, sample.id):
            function = code.unpack(self.packed)
            with blamed(title, sample.id, seed):
                return function(*leading, **{name: offered[name] for name in self.takes}, **self.args)

    def keeps(self, sample: Sample, seed: int, **more: object) -> bool:
        verdict = self(sample, seed, **more)
        if not isinstance(verdict, bool | np.bool_) and getattr(verdict, "shape", None) != ():
            raise self.complaint(verdict, sample, "True or False")
        return bool(verdict)

    def complaint(self, value: object, sample: Sample, wanted: str) -> JobError:
        shape = value.shape if hasattr(value, "shape") else value.size if isinstance(value, Image.Image) else ""
        found = f"{type(value).__name__} {shape}".strip()
        return JobError(f"The stage {self.name} returned {found} for {sample.id}. Have it return {wanted}.")


@dataclass(frozen=True)
class Stages:
    """A draw's `stage_seed` picks each stage's variant. A variant's randomness depends on the sample, and not on the
    run's seed, so that all runs share their cache entries."""

    calls: Sequence[Call] = ()

    @staticmethod
    def of(stages: Sequence[Stage]) -> "Stages":
        return Stages([Call.of(stage) for stage in stages])

    @property
    def rewrites_captions(self) -> bool:
        return any(call.kind == "caption" for call in self.calls)

    def key(self, sample: Sample, caption: str, stage_seed: int) -> list[tuple[object, ...]]:
        """All that the stages add to what a latent depends on."""
        return [
            (
                (call.kind, os.path.basename(call.name), call.version, sorted(call.args.items()), place, sample.id),
                caption if "caption" in call.takes else None,
                call.variant(stage_seed, place) if call.kind == "image" else None,
            )
            for place, call in enumerate(self.calls)
            if call.on_pixels
        ]

    def sift(self, samples: Sequence[Sample], call: Callable[..., Any] = isolation.directly) -> list[Sample]:
        """With the verdicts of the filters that need no pixels. `call` runs them, perhaps in another process."""
        return [call(self.sifted, sample) for sample in samples]

    def sifted(self, sample: Sample) -> Sample:
        caption = sample.captions[0] if sample.captions else ""
        for place, call in enumerate(self.calls):
            try:
                early = call.kind == "filter" and not call.on_pixels and not sample.skipped
                if early and not call.keeps(sample, self._seed(call, place, sample, 0), caption=caption):
                    return sample._replace(skipped=FILTERED)
            except Unusable as error:
                return sample._replace(skipped=str(error), heading=error.heading)
        return sample

    def caption(self, sample: Sample, caption: str, stage_seed: int) -> str:
        for place, call in enumerate(self.calls):
            if call.kind == "caption":
                result = call(sample, self._seed(call, place, sample, stage_seed), caption)
                if not isinstance(result, str) or len(result) > MAX_CAPTION_CHARACTERS:
                    raise call.complaint(result, sample, f"text of up to {MAX_CAPTION_CHARACTERS:,} characters")
                caption = result
        return caption

    def pixels(
        self, sample: Sample, caption: str, stage_seed: int, arrays: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        for place, call in enumerate(self.calls):
            if not call.on_pixels:
                continue
            image, seed = Image.fromarray(arrays["image"]), self._seed(call, place, sample, stage_seed)
            if call.kind == "filter":
                if not call.keeps(sample, seed, image=image, caption=caption):
                    raise Unusable(FILTERED)
                continue
            names = [name for name in call.takes if name in PAIRED_FIELDS]
            paired = {name: Image.fromarray(arrays[name]) if name in arrays else None for name in names}
            result = call(sample, seed, image, caption=caption, **paired)
            results = result if names and isinstance(result, tuple) else (result,)
            if len(results) != 1 + len(names):
                raise call.complaint(result, sample, " and ".join(["the image", *map("the {} image".format, names)]))
            for name, one in zip(["image", *names], results, strict=True):
                if name not in arrays:
                    continue
                array = np.asarray(one.convert("RGB")) if isinstance(one, Image.Image) else one
                if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (arrays[name].shape, np.uint8):
                    raise call.complaint(one, sample, f"a PIL image or uint8 array of the same size, {image.size}")
                arrays = arrays | {name: array}
        return arrays

    def _seed(self, call: Call, place: int, sample: Sample, stage_seed: int) -> int:
        return seed_for(sample.id, place, 0 if call.kind == "filter" else call.variant(stage_seed, place))
