"""For an isolated process, which starts sooner without a test file's imports."""

import os
import time

from orchestrator.sources.images import isolation
from orchestrator.sources.videos import decoding


def slowly(file):
    """Longer than the time for a hang, in steps that are shorter."""
    from orchestrator.sources.videos.pictures import Painter

    paint, Painter.paint = Painter.paint, lambda *arguments: (time.sleep(0.15), paint(*arguments))
    return decoding.render(file, (16, 16), fps=16, frames=9)


def hanging(file, *_):
    assert isolation._replies, "it is not isolated"
    while True:
        file.read(0, 10)


def crashing(*_):
    assert isolation._replies, "it is not isolated"
    os._exit(1)
