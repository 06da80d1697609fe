"""Videos whose frames show their own numbers."""

import functools

import numpy as np

from testing import videos

STEP = 6
"""Of the brightness, from frame to frame."""


@functools.cache
def clip(frames=9, kind="mp4", size=(32, 32)):
    """At 16 frames a second. Frame n is grey, of brightness 10 + STEP * n."""
    pixels = [np.full((size[1], size[0], 3), 10 + STEP * number, np.uint8) for number in range(frames)]
    return videos.encoded(pixels, kind)


def number_of(frame):
    return round((float(np.asarray(frame).mean()) - 10) / STEP)
