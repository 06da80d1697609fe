"""One item of `validation.prompts`, and the settings of a sample picture. docs/validation.md explains the keys."""

import os
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    model_serializer,
    model_validator,
)

from orchestrator import registry
from orchestrator.job.data import FrameCount
from orchestrator.job.values import MAX_SIDE, MIN_SIDE, NonNegative, PathText, Section, Side, as_list, at_most

SEEDS = 2**64
"""torch's generators take that many."""


def sides(size: str) -> tuple[int, int]:
    """The width and the height of `768x512`. One number is a square."""
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?:[xX×]\s*(\d{1,5})\s*)?", size, re.ASCII)
    width, height = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not (min(width, height) >= MIN_SIDE and max(width, height) <= MAX_SIDE):
        remedy = f"Write the width and the height as in 768x512, each from {MIN_SIDE} to {MAX_SIDE}"
        raise ValueError(f"{reprlib.repr(size)} is no size. {remedy}")
    return width, height


def _size_as_text(value: object) -> object:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


Size = Annotated[str, BeforeValidator(_size_as_text), AfterValidator(lambda size: "{}x{}".format(*sides(size)))]
InferenceSteps = Annotated[int, Field(ge=1, le=1000)]
_References = Annotated[
    list[PathText],
    BeforeValidator(lambda value: [value] if isinstance(value, os.PathLike) else as_list(value)),
    at_most(len(registry.REFERENCES), "references"),
]


class PictureSettings(Section):
    """Those that `validation` gives all prompts, and that a prompt may give itself."""

    negative_prompt: str | None = None
    """What guidance steers away from."""
    true_cfg_scale: NonNegative | None = None
    """How far a guidance-distilled model, such as FLUX.1, is steered away from the negative prompt. Unset, it is 4."""
    width: Side | None = None
    """Of the sample pictures. Unset, it is the first `data.resolution`, or with references that of their bucket."""
    height: Side | None = None
    """As `width`."""
    size: Size | None = None
    """In place of `width` and `height`, as in `768x512`."""
    frames: FrameCount | None = None
    """Of a video model's [samples](validation.md#sample-videos); 1 gives a picture. Unset, it is the most in
    `data.frames`."""
    seed: Annotated[int, Field(ge=0, lt=SEEDS)] | None = None
    """A prompt's first picture is drawn with `torch.Generator().manual_seed(seed)`, and the next with `seed + 1`.
    Unset, each picture's seed follows from `train.seed`."""
    lora_strength: Annotated[float, Field(ge=-100, le=100)] | None = None
    """Factor on the LoRA in the sample pictures; 0 is the base. Unset, it is 1."""

    references: _References | None = None
    """For an edit model, the picture to edit, or a list of them: paths or URIs. For image-to-video, the first frame.
    Without a size, the sample takes the first one's shape."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.size and (self.width or self.height):
            raise ValueError("give a picture's size, or its width and height, not both")
        return self

    def given(self) -> dict[str, Any]:
        """Those that are set, with a `size` as its `width` and `height`."""
        own = {name: one for name in Prompt.model_fields if (one := getattr(self, name, None)) is not None}
        if size := own.pop("size", None):
            own["width"], own["height"] = sides(size)
        return own


class Prompt(PictureSettings):
    """A prompt with settings of its own. Those that it leaves out are the section's."""

    prompt: str
    """The text."""
    inference_steps: InferenceSteps | None = None
    """Denoising steps."""
    guidance_scale: NonNegative | None = None
    """Guidance for this prompt."""

    def __str__(self) -> str:
        return self.prompt

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        if given.get("prompt") is None:
            raise ValueError("a mapping needs the key prompt. Text with a colon goes in 'single quotes'")
        if unknown := [key for key in given if key not in cls.model_fields]:
            raise ValueError(f"a prompt has no key {reprlib.repr(unknown[0])}. Its keys are {', '.join(_KEYS)}")
        return given

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        dumped = dump(self)
        return {key: dumped[key] for key in _KEYS if dumped.get(key) is not None}


_KEYS = sorted(Prompt.model_fields, key=lambda key: key != "prompt")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | Mapping | Prompt) else value


Prompts = Annotated[
    list[
        Annotated[
            Annotated[str, Tag("Text")] | Annotated[Prompt, Tag("Prompt")],
            Discriminator(lambda one: "Prompt" if isinstance(one, Mapping | Prompt) else "Text"),
        ]
    ],
    BeforeValidator(_as_list),
]
