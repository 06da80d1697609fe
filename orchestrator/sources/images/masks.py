"""A mask file, or a picture's alpha channel, as a grey picture with the crop and the flip of its sample."""

import math

import numpy as np
from PIL import Image, ImageChops

from orchestrator.errors import Unusable
from orchestrator.sources.images import decoding

RENDERING = 1
"""Part of every cached mask's key. Raise it with any change to the pixels that this file gives."""
_SAME_SHAPE_WITHIN = 0.02


def render(data: bytes, size: tuple[int, int], position: float, flip: bool, like: tuple[int, int] | None) -> np.ndarray:
    """The red channel, and black where it is transparent. A mask of another shape is stretched over its picture."""
    width, height = decoding.upright_size(data)
    if like and _is_alike((height, width), like) and not _is_alike((width, height), like):
        raise Unusable(
            f"it is {width} x {height} and its picture {like[0]} x {like[1]}. Turn it as viewers show the picture",
            heading="it is turned against its picture",
        )
    return decoding.render(data, size, position, flip, like, flatten=_red)


def render_alpha(data: bytes, size: tuple[int, int], position: float, flip: bool, or_white: bool) -> np.ndarray:
    def flatten(image: Image.Image, _: bytes) -> Image.Image:
        if image.has_transparency_data:
            return _alpha(image)
        if not or_white:
            raise Unusable("it has no alpha channel for its mask (to train on it whole, set data.missing_masks=white)")
        return Image.new("L", image.size, 255)

    return decoding.render(data, size, position, flip, flatten=flatten)


def _is_alike(size: tuple[int, int], other: tuple[int, int]) -> bool:
    return math.isclose(size[0] / size[1], other[0] / other[1], rel_tol=_SAME_SHAPE_WITHIN)


def _alpha(image: Image.Image) -> Image.Image:
    return decoding.by_strips(image, lambda strip: strip.convert("RGBA").getchannel("A"))


def _red(image: Image.Image, data: bytes) -> Image.Image:
    def on_black(strip: Image.Image) -> Image.Image:
        layer = strip.convert("RGBA")
        return ImageChops.multiply(layer.getchannel("R"), layer.getchannel("A"))

    if not image.has_transparency_data or image.mode.startswith("I"):
        flat = decoding.opaque(image, data, None)
        return flat if flat.mode == "L" else decoding.by_strips(flat, lambda one: one.convert("RGB").getchannel("R"))
    red = decoding.by_strips(image, on_black)
    if not red.getbbox() and _alpha(image).getextrema() == (0, 255):
        raise Unusable("it is black on transparent, and either could be what trains. Paint what trains white")
    return red
