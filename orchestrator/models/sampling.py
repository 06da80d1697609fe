"""Sampling images from a pipeline, and laying them out as a grid."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from orchestrator.lazy import torch
from orchestrator.models.family import Family
from orchestrator.models.types import Pipeline

_GAP = 2
_PIXELS_AT_ONCE = 512 * 512


class SampleRequest(NamedTuple):
    prompt: str
    seed: int
    control: Image.Image | None = None


def generate(
    family: Family, pipeline: Pipeline, requests: Sequence[SampleRequest], side: int, steps: int, guidance: float
) -> list[Image.Image]:
    """Small images are drawn several at a time."""
    at_once = max(1, min(16, _PIXELS_AT_ONCE // side**2))
    images = []
    for start in range(0, len(requests), at_once):
        prompts, seeds, controls = zip(*requests[start : start + at_once], strict=True)
        options = {"generator": [torch.Generator().manual_seed(seed) for seed in seeds], "num_inference_steps": steps}
        options |= {"image": list(controls)} if controls[0] else {}
        images += family.generate(pipeline, prompts, side, guidance, **options)
    return images


def grid(images: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(image.size[axis] for image in images) + _GAP for axis in (0, 1))
    columns = min(columns, len(images))
    sheet = Image.new("RGB", (columns * width - _GAP, -(-len(images) // columns) * height - _GAP), "white")
    for number, image in enumerate(images):
        sheet.paste(image, (number % columns * width, number // columns * height))
    return sheet


def png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
