"""Sampling images and videos from a pipeline, and laying them out as a grid."""

import io
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, overload

from PIL import Image, PngImagePlugin

from orchestrator.job import Job
from orchestrator.lazy import torch
from orchestrator.logs import log
from orchestrator.models import mp4
from orchestrator.models.family import Family, Guidance
from orchestrator.models.mp4 import Video
from orchestrator.models.types import ModelMixin, Pipeline

_GAP, _TILE = 2, 512
_TILING = ("use_tiling", "use_slicing", "tile_sample_min_size", "tile_latent_min_size")
_PIXELS_AT_ONCE = 512 * 512

Drawn = Image.Image | Video


class Reference(NamedTuple):
    path: str
    """Without credentials."""
    image: Image.Image
    """At the size at which the pipeline is to take it."""


class SampleRequest(NamedTuple):
    prompt: str
    seed: int
    size: tuple[int, int]
    """The width and the height."""
    guidance: Guidance
    steps: int
    lora_strength: float = 1.0
    control: Image.Image | None = None
    references: tuple[Reference, ...] = ()
    """An edit's, or a video's first frame."""
    frames: int | None = None
    """None for an image model."""
    fps: float = 0

    @property
    def is_video(self) -> bool:
        return (self.frames or 1) > 1

    @property
    def settings(self) -> dict[str, Any]:
        """By the keys of a prompt, with a video's `fps`."""
        of_video = ({"frames": self.frames} if self.frames else {}) | ({"fps": self.fps} if self.is_video else {})
        return {
            "prompt": self.prompt,
            "negative_prompt": self.guidance.negative_prompt,
            "seed": self.seed,
            "width": self.size[0],
            "height": self.size[1],
            **of_video,
            "lora_strength": self.lora_strength,
            "inference_steps": self.steps,
            "guidance_scale": self.guidance.scale,
            "true_cfg_scale": self.guidance.true_cfg_scale,
        } | ({"references": tuple(one.path for one in self.references)} if self.references else {})

    @property
    def reference_images(self) -> list[Image.Image]:
        return [one.image for one in self.references]


def longest_clip(job: Job) -> tuple[int, float]:
    """The frames of a resolved job's longest bucket, and their rate. Its samples have those, unless told otherwise."""
    longest = max(job.data.sets, key=lambda one: max(one.frames or [1]))
    return max(longest.frames or [1]), longest.frame_rate


def _alike(requests: Sequence[SampleRequest]) -> list[list[int]]:
    """The requests' numbers, in groups for which a pipeline makes the same passes."""
    groups: dict[object, list[int]] = {}
    for number, one in enumerate(requests):
        kind = (one.size, one.frames, one.guidance, one.steps, one.lora_strength, bool(one.references))
        groups.setdefault(kind, []).append(number)
    return list(groups.values())


def shares(requests: Sequence[SampleRequest], ranks: int, sharded: bool) -> list[list[int]]:
    """The numbers of the requests that each rank draws."""
    if not sharded:
        return [list(range(rank, len(requests), ranks)) for rank in range(ranks)]
    # Each pass is a collective, so all ranks must make the same calls. One with too few of a kind draws a spare.
    padded = [group + group[:1] * (-len(group) % ranks) for group in _alike(requests)]
    return [[number for group in padded for number in group[rank::ranks]] for rank in range(ranks)]


def generate(
    family: Family, pipeline: Pipeline, requests: Sequence[SampleRequest], step: int | str | None = None
) -> list[Drawn]:
    """Small images with the same settings are drawn several at a time, unless they have references.

    A video is encoded, with its settings and the `step`, before the next is drawn.
    """
    drawn: dict[int, Drawn] = {}
    for group in _alike(requests):
        first = requests[group[0]]
        width, height = first.size
        at_once = 1 if first.references or first.frames else max(1, min(16, _PIXELS_AT_ONCE // (width * height)))
        for start in range(0, len(group), at_once):
            numbers = group[start : start + at_once]
            drawn |= zip(numbers, _draw(family, pipeline, [requests[one] for one in numbers], step), strict=True)
    return [drawn[number] for number in range(len(requests))]


def _draw(family: Family, pipeline: Pipeline, batch: Sequence[SampleRequest], step: int | str | None) -> list[Drawn]:
    first, (width, height) = batch[0], batch[0].size
    options: dict[str, object] = {"generator": [torch.Generator().manual_seed(one.seed) for one in batch]}
    options |= {"num_inference_steps": first.steps} | ({"width": width, "height": height} if width != height else {})
    options |= {"image": [one.control for one in batch]} if first.control else {}
    options |= {"image": first.reference_images, "width": width, "height": height} if first.references else {}
    options |= {"num_frames": first.frames} if first.frames else {}
    # A first frame is encoded as a whole clip.
    tiled = ("decode", "encode") if first.frames else ("decode",)
    with _lora_scaled(pipeline, first.lora_strength), _tiling_if_needed(getattr(pipeline, "vae", None), tiled):
        if first.guidance.negative_prompt:
            options |= family.negative_options(pipeline, len(batch), first.guidance)
        prompts = [one.prompt for one in batch]
        drawn: list[Any] = family.generate(pipeline, prompts, width, first.guidance.scale, **options)
    if first.is_video:
        return [Video.of(drawn[0], first.fps, first.settings | {"step": step})]
    return drawn[0] if first.frames else drawn


@contextmanager
def _lora_scaled(pipeline: Pipeline, strength: float) -> Iterator[None]:
    """In the denoiser and the text encoders. No weight changes, and each layer gets its very number back."""
    if strength == 1:
        yield
        return
    from orchestrator.models.methods import lora_layers  # which imports peft

    parts = [one for one in pipeline.components.values() if isinstance(one, torch.nn.Module)]
    with lora_layers.scaled(parts, strength):
        yield


@contextmanager
def _tiling_if_needed(vae: ModelMixin | None, methods: Sequence[str] = ("decode",)) -> Iterator[None]:
    """Decoding a large image can take more memory than a training step."""
    from orchestrator.models import memory  # which imports torch

    if vae is None or not hasattr(vae, "use_tiling"):
        yield
        return
    before = {name: vars(vae).get(name) for name in (*methods, *_TILING)}

    def tile() -> bool:
        if vae.use_tiling:
            return False
        vae.use_tiling = vae.use_slicing = True
        if (excess := getattr(vae, "tile_sample_min_size", 0) // _TILE) > 1:  # it is the model's whole size
            vae.tile_sample_min_size //= excess
            vae.tile_latent_min_size //= excess
        log.info("The GPU ran out of memory. Decoding the image in tiles.")
        return True

    def retrying(method: Any, *given: object, **options: object) -> object:
        return memory.retrying(partial(method, *given, **options), tile)

    for name in methods:
        setattr(vae, name, partial(retrying, getattr(vae, name)))
    try:
        yield
    finally:  # tiles would change what it encodes
        for name in before:
            vars(vae).pop(name, None)
        vars(vae).update({name: value for name, value in before.items() if value is not None})


def poster(drawn: Drawn) -> Image.Image:
    """The picture itself, or the frame that stands for a video."""
    return drawn.poster if isinstance(drawn, Video) else drawn


def stills(drawn: Drawn) -> Sequence[Image.Image]:
    return drawn.stills if isinstance(drawn, Video) else [drawn]


class Frames(Sequence[list[Image.Image]]):
    """The frames of each sample, of which a picture has one. A video is decoded whenever it is asked for."""

    def __init__(self, drawn: Sequence[Drawn]) -> None:
        self._drawn = drawn

    def __len__(self) -> int:
        return len(self._drawn)

    @overload
    def __getitem__(self, at: int) -> list[Image.Image]: ...
    @overload
    def __getitem__(self, at: slice) -> "Frames": ...
    def __getitem__(self, at: int | slice) -> "list[Image.Image] | Frames":
        if isinstance(at, slice):
            return Frames(self._drawn[at])
        return list(mp4.decoded(one.content)) if isinstance(one := self._drawn[at], Video) else [one.copy()]


def grid(drawn: Sequence[Drawn], columns: int) -> Image.Image:
    """Each keeps its size, and each row is as high as its highest. A video's stills are a row of their own."""
    rows: list[Sequence[Image.Image]] = []
    for is_video, alike in itertools.groupby(drawn, lambda one: isinstance(one, Video)):
        each = list(map(stills, alike))
        rows += (
            each if is_video else [[one[0] for one in each[at : at + columns]] for at in range(0, len(each), columns)]
        )
    lefts = [[0, *itertools.accumulate(one.width + _GAP for one in row)] for row in rows]
    tops = [0, *itertools.accumulate(max(one.height for one in row) + _GAP for row in rows)]
    sheet = Image.new("RGB", (max(own[-1] for own in lefts) - _GAP, tops[-1] - _GAP), "white")
    for row, own, top in zip(rows, lefts, tops, strict=False):
        for image, left in zip(row, own, strict=False):
            sheet.paste(image, (left, top))
    return sheet


def png(image: Image.Image, notes: Mapping[str, object] | None = None) -> bytes:
    """With a text chunk for each of the notes that is not None. A tuple is written as JSON."""
    file, chunks = io.BytesIO(), PngImagePlugin.PngInfo()
    for key, value in (notes or {}).items():
        if value is not None:
            chunks.add_text(key, json.dumps(value) if isinstance(value, tuple) else str(value))
    image.save(file, "PNG", pnginfo=chunks)
    return file.getvalue()
