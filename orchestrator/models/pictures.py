"""Sampling pictures from a pipeline, and laying them out as a grid."""

import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from orchestrator.models.family import Family

_GAP = 2
_PIXELS_AT_ONCE = 512 * 512


def generate(
    family: Family, pipeline: Any, wanted: Sequence[tuple[str, int]], side: int, steps: int, guidance: float
) -> list[Image.Image]:
    """A picture for each (prompt, seed). Small ones are drawn several at a time."""
    import torch

    at_once = max(1, min(16, _PIXELS_AT_ONCE // side**2))
    pictures = []
    for start in range(0, len(wanted), at_once):
        prompts, seeds = zip(*wanted[start : start + at_once], strict=True)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        pictures += family.generate(pipeline, prompts, generators, side, steps, guidance)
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
