"""Sampling images from a pipeline, and laying them out as a grid."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from PIL import Image

from orchestrator.lazy import torch
from orchestrator.logs import log
from orchestrator.models.family import Family
from orchestrator.models.types import ModelMixin, Pipeline

_GAP, _TILE = 2, 512
_TILING = ("use_tiling", "use_slicing", "tile_sample_min_size", "tile_latent_min_size")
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
        with _tiling_if_needed(getattr(pipeline, "vae", None)):
            images += family.generate(pipeline, prompts, side, guidance, **options)
    return images


@contextmanager
def _tiling_if_needed(vae: ModelMixin | None) -> Iterator[None]:
    """Decoding a large image can take more memory than a training step."""
    from orchestrator.models import memory  # which imports torch

    if vae is None or not hasattr(vae, "use_tiling"):
        yield
        return
    decode, before = vae.decode, {name: vars(vae).get(name) for name in ("decode", *_TILING)}

    def tile() -> bool:
        if vae.use_tiling:
            return False
        vae.use_tiling = vae.use_slicing = True
        if (excess := getattr(vae, "tile_sample_min_size", 0) // _TILE) > 1:  # it is the model's whole size
            vae.tile_sample_min_size //= excess
            vae.tile_latent_min_size //= excess
        log.info("The GPU ran out of memory. Decoding the image in tiles.")
        return True

    vae.decode = lambda *given, **options: memory.retrying(partial(decode, *given, **options), tile)
    try:
        yield
    finally:  # tiles would change what it encodes
        for name in before:
            vars(vae).pop(name, None)
        vars(vae).update({name: value for name, value in before.items() if value is not None})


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
