"""Before-and-after pairs and masks, as folders."""

import numpy as np
from PIL import Image

from testing.helpers import picture, write

INSTRUCTION = "swap red and blue"


def swapped(image):
    return Image.merge("RGB", image.split()[::-1])


def one_colour(seed, size):
    """One of eight."""
    return Image.new("RGB", size, tuple((255 * np.random.default_rng(seed).integers(0, 2, 3)).tolist()))


def write_pairs(folder, sizes, shifted_by=0, first=0, draw=picture):
    """`after/N.png` is `before/N.png` with red and blue swapped, unless the references are `shifted_by` some places."""
    for number, size in enumerate(sizes):
        write(folder / f"after/{number:03d}.png", swapped(draw(first + number, size)))
        write(folder / f"after/{number:03d}.txt", INSTRUCTION)
        write(folder / f"before/{number:03d}.png", draw(first + (number + shifted_by) % len(sizes), size))
    return folder


def left_half(size):
    """A mask under which only that trains."""
    mask = np.zeros(size[::-1], np.uint8)
    mask[:, : size[0] // 2] = 255
    return Image.fromarray(mask)
