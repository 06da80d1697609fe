"""`validation.metrics`: what each takes, and its numbers for a validation's sample pictures."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from PIL import Image

from orchestrator.errors import JobError
from orchestrator.job import Job, signatures
from orchestrator.job.code import Copies
from orchestrator.lazy import torch
from orchestrator.models import sampling
from orchestrator.models.clip import Clip
from orchestrator.models.sampling import Drawn
from orchestrator.runfolder import RunFolder, training_images
from orchestrator.seeding import seed_for
from orchestrator.training.own_code import calls

CLIP_METRICS = {"clip_text": ("images", "prompts"), "clip_image": ("images", "training_images")}
_OFFERED = ("images", "prompts", "videos", "training_images", "step", "device")


def parameters(metric: str) -> Sequence[str]:
    """Which of the things on offer it takes. One that could not be called is refused."""
    if metric in CLIP_METRICS:
        return CLIP_METRICS[metric]
    target, title = calls.copy_of(metric), f"The metric {metric}"
    calls.require_no_arguments(target, title)
    if isinstance(target, type) and not signatures.is_callable_class(target):
        raise JobError(f"{title} is a class without __call__. Give it that method.")
    try:
        if isinstance(target, type) or hasattr(target, "forward"):
            kind = target if isinstance(target, type) else type(target)
            signature = signatures.method_signature(target, signatures.called_method(kind))
        else:
            signature = inspect.signature(target)
        takes = [name for name in _OFFERED if name in signature.parameters]
        if any(one.kind == one.VAR_KEYWORD for one in signature.parameters.values()):
            takes = list(_OFFERED)
        signature.bind(**dict.fromkeys(takes))
    except (TypeError, ValueError) as error:
        remedy = f"Let it take any of {', '.join(_OFFERED)} by name"
        raise JobError(f"{title} cannot be called ({error}). {remedy}.") from None
    return takes


class Scorer:
    """Rank 0's. Classes are made, and the CLIP model is loaded, at their first use."""

    def __init__(self, job: Job, folder: RunFolder, device: torch.device, copies: Copies | None = None) -> None:
        self._copies = copies or Copies()
        self._job, self._folder, self._device = job, folder, device
        self._functions: dict[int, Any] = {}
        self._parameters = [parameters(metric) for metric in job.validation.metrics]

    def __call__(
        self, images: Sequence[Drawn], prompts: Sequence[str], step: int
    ) -> tuple[dict[str, float], list[str]]:
        """The scores, and a message for each metric that failed."""
        scores, failures = dict[str, float](), []
        for number, metric in enumerate(self._job.validation.metrics):
            name = calls.short_name(metric)
            try:
                # The same draws at each validation, so that a score changes only with the pictures.
                with calls.calling(f"The metric {metric}", f"at step {step}", seed_for(self._job.train.seed, name)):
                    own = _numbers(name, self._call(number, metric, images, prompts, step), len(images))
                    if taken := next((key for key in own if key in scores), None):
                        raise JobError(f"another metric has the name {taken} too, so rename one")
                scores |= own
            except calls.OwnCodeFailed as error:
                failures.append(str(error))
        return scores, failures

    def _call(self, number: int, metric: str, drawn: Sequence[Drawn], prompts: Sequence[str], step: int) -> Any:
        if metric in CLIP_METRICS:
            return self._clip_text(drawn, prompts) if metric == "clip_text" else self._clip_image(drawn)
        if number not in self._functions:
            target = self._copies.of(metric)
            self._functions[number] = target() if isinstance(target, type) else target
        takes, images = self._parameters[number], list(map(sampling.poster, drawn))
        pictures = {"images": images, "training_images": self._training_images if "training_images" in takes else ()}
        offered: dict[str, object] = {"prompts": list(prompts), "step": step, "device": self._device}
        offered["videos"] = sampling.Frames(drawn)
        offered |= {name: [one.copy() for one in own] for name, own in pictures.items()}  # it may change them
        return self._functions[number](**{name: offered[name] for name in takes})

    @cached_property
    def _training_images(self) -> list[Image.Image]:
        return training_images.read(self._folder)

    @cached_property
    def _clip(self) -> Clip:
        return Clip(self._job.validation.clip_model)

    def _clip_text(self, drawn: Sequence[Drawn], prompts: Sequence[str]) -> torch.Tensor:
        return self._with_clip(lambda clip: (_embedded(clip, drawn) * clip.texts(prompts)).sum(1))

    def _clip_image(self, drawn: Sequence[Drawn]) -> torch.Tensor:
        return self._with_clip(lambda clip: (_embedded(clip, drawn) @ clip.images(self._training_images).T).mean(1))

    def _with_clip(self, score: Callable[[Clip], torch.Tensor]) -> torch.Tensor:
        """On the GPU only for this call, and on the host if there is no room."""
        from orchestrator.models import memory

        clip = self._clip
        try:
            return score(clip.to(self._device))
        except RuntimeError as error:
            if not memory.may_have_run_out(error):
                raise
        finally:
            clip.to("cpu")
            torch.cuda.empty_cache()
        return score(clip)


def _embedded(clip: Clip, drawn: Sequence[Drawn]) -> torch.Tensor:
    """A row for each. A video's is the mean of its stills', so that its similarity is the mean of theirs."""
    each = list(map(sampling.stills, drawn))
    rows = clip.images([one for own in each for one in own])
    return torch.stack([own.mean(0) for own in rows.split(list(map(len, each)))])


def _numbers(name: str, result: Any, pictures: int) -> dict[str, float]:
    """A number for each picture becomes their mean."""
    scores = {}
    for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
        is_many = isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
        each = [calls.as_number(one) for one in (value if is_many else [value])]
        numbers = [one for one in each if one is not None]
        if len(numbers) != len(each) or len(each) not in (1, pictures):
            found = type(value).__name__ + (f" of {len(each)}" if is_many else "")
            wanted = f"a number, one for each of the {pictures} pictures, or a dictionary of those"
            raise JobError(f"it returned {found}, and must return {wanted}")
        scores[calls.checked_name(key)] = sum(numbers) / len(numbers)
    return scores
