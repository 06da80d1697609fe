"""Qwen-Image-Edit: Qwen-Image, whose denoiser and text encoder both see a reference.

An encoded caption is the pictures' tokens and then the caption's own, so its length depends on the references' sizes.
"""

import inspect
import math
import re
import threading
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any
from unittest import mock

from PIL import Image

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.models import tensors
from orchestrator.models.families.qwen_image import NEGATIVE, QwenImage
from orchestrator.models.families.with_processor import WithProcessor
from orchestrator.models.types import Inputs, ModuleDict, Pipeline, Tensor, Tensors

Size = tuple[int, int]

_POSITIONS = 4096  # of the denoiser's rotary table, which the text enters after half the longest side's tokens
_BESIDE_A_PICTURE = 24  # tokens: its markers, its number, and those that scaling up a tiny one adds
_PLACEHOLDERS = re.compile(r"<\|(image|video)_pad\|>")  # in a caption, each would be taken for one more picture
_PATCHING = threading.Lock()


class QwenImageEdit(WithProcessor, QwenImage):
    title = "Qwen-Image-Edit"
    pipelines = ("QwenImageEditPipeline",)
    max_references, needs_references, text_sees_references = 1, True, True
    caption_lengths = tuple(range(128, _POSITIONS + 1, 128))  # a bucket's captions meet five of them at most

    def read_configs(self) -> None:
        super().read_configs()
        vision = self.parts.config("text_encoder").get("vision_config") or {}
        self._token_side = vision.get("patch_size", 14) * vision.get("spatial_merge_size", 2)

    def encoder_identity(self, name: str) -> str:
        """Whether the pipeline tells the text encoder which tokens are a picture's changes their positions."""
        own = super().encoder_identity(name)
        return own if name == "vae" else f"{own}+{version('diffusers')}+{version('transformers')}"

    def seen_size(self, reference: Size) -> Size:
        """The width and height at which the pipeline hands a reference of this size to the processor."""
        return reference

    def templated(self, caption: str) -> str:
        return super().templated(_plain(caption))

    def _prompt(self, caption: str) -> str:
        return self.first_tokens(_plain(caption), self.caption_tokens)

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        pipeline, references = self.pipeline(encoders), [one.cpu().numpy() for one in tensors.references(tokens)]
        prompts, rows = [self._prompt(one) or NEGATIVE for one in captions], list[Tensor]()
        for row, prompt in enumerate(prompts):  # the pipeline of Plus would give all rows the same pictures
            pictures = [Image.fromarray(one[row]) for one in references]
            pictures = [pipeline.image_processor.resize(one, *self.seen_size(one.size)[::-1]) for one in pictures]
            rows.append(pipeline.encode_prompt(prompt, image=pictures)[0][0])
        own = self.processor().tokenizer(self.templated(prompts[-1]), add_special_tokens=False)
        return tensors.masked(rows, len(rows[-1]) - len(own["input_ids"]) + self.caption_tokens)

    def text_values_with(self, references: Sequence[Size]) -> int:
        return self.text_values // self.caption_tokens * self._text_tokens(references)

    def _text_tokens(self, references: Sequence[Size]) -> int:
        """At most, and without loading the processor."""
        grids = ([math.ceil(side / self._token_side) for side in self.seen_size(one)] for one in references)
        return self.caption_tokens + sum(math.prod(grid) + _BESIDE_A_PICTURE for grid in grids)

    def check(self, job: Job) -> Iterator[str]:
        yield from super().check(job)
        largest, own = max(job.data.resolutions), job.data.sets[0].reference_resolution
        cases = [(len(one.references), one.reference_resolution or largest) for one in job.data.sets]
        for picture in job.validation.pictures:
            area = picture.get("width", largest) * picture.get("height", largest)
            cases.append((len(picture.get("references", ())), own or math.isqrt(area)))
        for count, side in cases:
            yield from self._too_large([(side, side)] * count, 2 * max(side, largest))  # the longest bucket's side

    def _too_large(self, references: Sequence[Size], longest_side: int) -> Iterator[str]:
        if self._text_tokens(references) + longest_side // self.multiple // 2 > _POSITIONS:
            cause = f"References of {'x'.join(map(str, references[0]))} would take {self.title}'s text past its limit"
            yield f"{cause} of {_POSITIONS} tokens. Set data.reference_resolution=1024, or choose a smaller size."

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: Any
    ) -> list[Image.Image]:
        """The references keep their sizes. The pipeline has no argument for that, so its function is replaced."""
        module, sizes = inspect.getmodule(self.pipeline_class()), [one.size for one in options["image"]]
        assert module is not None
        for refusal in self._too_large(sizes, max(options.get("width", side), options.get("height", side))):
            raise JobError(refusal)
        by_ratio = {width / height: (width, height) for width, height in sizes}

        def dimensions(area: int, ratio: float) -> tuple[int | None, ...]:
            return self.dimensions(by_ratio[ratio], area)

        if "negative_prompt" in options:
            options["negative_prompt"] = [self._prompt(one) for one in options["negative_prompt"]]
        with _PATCHING, mock.patch.object(module, "calculate_dimensions", dimensions):
            return super().generate(pipeline, list(map(self._prompt, prompts)), side, guidance, **options)

    def dimensions(self, reference: Size, area: int) -> tuple[int | None, ...]:
        """What the pipeline's `calculate_dimensions` is to return, when asked to scale a reference to `area`."""
        return *reference, None


def _plain(caption: str) -> str:
    return _PLACEHOLDERS.sub(" ", caption)
