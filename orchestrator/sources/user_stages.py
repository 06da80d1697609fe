"""A job's stages, sorted by when they run, and the calls to those that run in the schedule or at each draw."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from orchestrator.errors import JobError, Unusable
from orchestrator.job import Stage
from orchestrator.job.values import MAX_CAPTION_CHARACTERS
from orchestrator.seeding import seed_for
from orchestrator.sources.base import FILTERED, Sample
from orchestrator.sources.images import isolation
from orchestrator.sources.stage_calls import Call

MAX_POOLS = 8

Arrays = dict[str, np.ndarray]


def checked_caption(call: Call, result: object, sample: Sample) -> str:
    if not isinstance(result, str) or len(result) > MAX_CAPTION_CHARACTERS:
        raise call.complaint(result, sample, f"text of up to {MAX_CAPTION_CHARACTERS:,} characters")
    return result


class Pool(NamedTuple):
    """One operator of the model stages' graph."""

    owner: Call | None
    """The stage whose keys size it. None for one that only reads the images."""
    stages: list[int]
    """By position among the model stages."""


def _draws(call: Call) -> bool:
    return "rng" in call.takes or call.stage.variants is not None


def needs_no_key(call: Call) -> bool:
    """Whether it is a model stage without any of the pool's keys."""
    stage = call.stage
    if call.kind == "caption":
        return call.on_pixels or (call.is_class and not _draws(call))
    if call.kind == "filter":
        return call.is_class or (stage.min_score, stage.max_similarity) != (None, None)
    return call.kind != "image"


def _model_stages(calls: Sequence[Call]) -> list[Call]:
    """With the functions that must run among them, for the order of the list to hold."""
    given = [call for call in calls if call.stage.has_model or needs_no_key(call)]
    models: list[Call] = []
    for call in calls:
        later = [one for one in given if one.place > call.place]
        is_rewritten = any(one.kind == "caption" and not one.runs_again for one in models)
        if any(one.place == call.place for one in given):
            models.append(call)
        elif call.kind == "filter":
            models += [call] if (is_rewritten and "caption" in call.takes) or (later and call.on_pixels) else []
        elif call.kind == "caption" and not _draws(call):
            if any(one.kind == "caption" for one in later):
                models.append(call)
            elif any("caption" in one.takes for one in later):
                models.append(replace(call, runs_again=not is_rewritten))
    return models


@dataclass(frozen=True)
class Stages:
    """A draw's `stage_seed` picks each stage's variant. A variant's randomness depends on the sample, and not on the
    run's seed, so that all runs share their cache entries."""

    calls: Sequence[Call] = ()
    """The filters that run as a shard is indexed, and the stages that run at each draw."""
    models: Sequence[Call] = ()
    """The model stages. They run once for each sample, between those two."""
    run_anew: bool = False
    """They run for each draw, so that their cost can be timed on a small data set."""

    @staticmethod
    def of(stages: Sequence[Stage]) -> "Stages":
        calls = [Call.of(stage, place) for place, stage in enumerate(stages)]
        models = _model_stages(calls)
        others = [call for call in calls if all(one.place != call.place or one.runs_again for one in models)]
        if idle := next((call for call in others if call.stage.max_side or call.stage.timeout_seconds), None):
            raise JobError(f"{idle.title} is no model stage, so remove its max_side and timeout_seconds.")
        if len((found := Stages(others, models)).pools) > MAX_POOLS:
            raise JobError(f"data.stages needs over {MAX_POOLS} pools of actors. Join some of its classes in one.")
        return found

    @property
    def pools(self) -> list[Pool]:
        """A plain function runs in the pool before it. The first reads the images, and so is on CPUs."""
        pools: list[Pool] = []
        for at, call in enumerate(self.models):
            if not pools and call.stage.gpu_share and any(one.on_pixels for one in self.models):
                pools.append(Pool(None, []))
            if not pools or call.is_class or call.stage.has_model:
                pools.append(Pool(call, []))
            pools[-1].stages.append(at)
        return pools

    @property
    def refuses_late(self) -> bool:
        """Whether a model stage is a filter."""
        return any(call.kind == "filter" for call in self.models)

    @property
    def rewrites_captions(self) -> bool:
        """At each draw."""
        return any(call.kind == "caption" for call in self.calls)

    def key(self, sample: Sample, caption: str, stage_seed: int) -> list[tuple[object, ...]]:
        """All that the stages of each draw add to what a latent depends on."""
        return [
            (
                (call.kind, os.path.basename(call.name), stage.version, sorted(stage.args.items()), place, sample.id),
                caption if "caption" in call.takes else None,
                call.variant(stage_seed) if call.kind == "image" else None,
                *call.columns_of(sample).items(),
            )
            for call in self.calls
            if call.on_pixels
            for stage, place in [(call.stage, call.place)]
        ]

    def sift(self, samples: Sequence[Sample], call: Callable[..., Any] = isolation.directly) -> list[Sample]:
        """With the verdicts of the filters that need no pixels. `call` runs them, perhaps in another process."""
        return [call(self.sifted, sample) for sample in samples]

    def sifted(self, sample: Sample) -> Sample:
        caption = sample.captions[0] if sample.captions else ""
        for call in self.calls:
            try:
                early = call.kind == "filter" and not call.on_pixels and not sample.skipped
                if early and not call.verdict(call(sample, _seed(call, sample, 0), caption=caption), sample):
                    return sample._replace(skipped=FILTERED)
            except Unusable as error:
                return sample._replace(skipped=str(error), heading=error.heading)
        return sample

    def caption(self, sample: Sample, caption: str, stage_seed: int) -> str:
        for call in self.calls:
            if call.kind == "caption":
                caption = checked_caption(call, call(sample, _seed(call, sample, stage_seed), caption=caption), sample)
        return caption

    def pixels(self, sample: Sample, caption: str, stage_seed: int, arrays: Arrays) -> Arrays:
        for call in self.calls:
            if not call.on_pixels:
                continue
            seed = _seed(call, sample, stage_seed)
            if call.kind == "filter":
                image = Image.fromarray(middle_frame(arrays["image"]))
                if not call.verdict(call(sample, seed, image=image, caption=caption), sample):
                    raise Unusable(FILTERED)
            elif arrays["image"].ndim == 4:
                arrays = _changed_clip(call, sample, seed, caption, arrays)
            else:
                arrays = _changed(call, sample, seed, caption, arrays)
        return arrays


def middle_frame(pixels: np.ndarray) -> np.ndarray:
    """A still is its own."""
    return pixels[len(pixels) // 2] if pixels.ndim == 4 else pixels


def _changed(call: Call, sample: Sample, seed: int, caption: str, arrays: Arrays) -> Arrays:
    """By an `image` stage."""
    image, fields = Image.fromarray(arrays["image"]), call.moved_fields
    paired = {name: Image.fromarray(arrays[one]) if one in arrays else None for name, one in fields.items()}
    result = call(sample, seed, image=image, caption=caption, **paired)
    results = result if fields and isinstance(result, tuple) else (result,)
    if len(results) != 1 + len(fields):
        raise call.complaint(result, sample, " and ".join(["the image", *map("the {} image".format, fields)]))
    for name, one in zip(["image", *fields.values()], results, strict=True):
        if name not in arrays:
            continue
        array = np.asarray(one.convert("RGB")) if isinstance(one, Image.Image) else one
        if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (arrays[name].shape, np.uint8):
            raise call.complaint(one, sample, f"a PIL image or uint8 array of the same size, {image.size}")
        arrays = arrays | {name: array}
    return arrays


def _changed_clip(call: Call, sample: Sample, seed: int, caption: str, arrays: Arrays) -> Arrays:
    """Each frame gets the same seed, so that the clip does not flicker. The mask is that of the middle one."""
    frames, result = np.empty_like(arrays["image"]), arrays
    for at, frame in enumerate(arrays["image"]):
        changed = _changed(call, sample, seed, caption, arrays | {"image": frame})
        frames[at], result = changed["image"], changed if at == len(frames) // 2 else result
    return result | {"image": frames}


def _seed(call: Call, sample: Sample, stage_seed: int) -> int:
    return seed_for(sample.id, call.place, 0 if call.kind == "filter" else call.variant(stage_seed))
