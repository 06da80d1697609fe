"""Sampling pictures from a pipeline, and laying them out as a grid."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from orchestrator.models.family import Family

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

_GAP = 2
_PIXELS_AT_ONCE = 512 * 512


class SampleRequest(NamedTuple):
    prompt: str
    seed: int
    control: Image.Image | None = None


def generate(
    family: Family,
    pipeline: "DiffusionPipeline",
    requests: Sequence[SampleRequest],
    side: int,
    steps: int,
    guidance: float,
) -> list[Image.Image]:
    """Small pictures are drawn several at a time."""
    import torch

    at_once = max(1, min(16, _PIXELS_AT_ONCE // side**2))
    pictures = []
    for start in range(0, len(requests), at_once):
        prompts, seeds, controls = zip(*requests[start : start + at_once], strict=True)
        options = {"generator": [torch.Generator().manual_seed(seed) for seed in seeds], "num_inference_steps": steps}
        options |= {"image": list(controls)} if controls[0] else {}
        pictures += family.generate(pipeline, prompts, side, guidance, **options)
    return pictures


def grid(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = (max(picture.size[axis] for picture in pictures) + _GAP for axis in (0, 1))
    columns = min(columns, len(pictures))
    sheet = Image.new("RGB", (columns * width - _GAP, -(-len(pictures) // columns) * height - _GAP), "white")
    for number, picture in enumerate(pictures):
        sheet.paste(picture, (number % columns * width, number // columns * height))
    return sheet


def png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
