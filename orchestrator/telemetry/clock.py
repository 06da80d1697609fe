"""A worker's time, cut into phases that leave no gaps.

On CUDA the cuts are events in the device's stream, so a phase is charged what the GPU spent or idled in it and the
host never waits to find out. A wait for data that queued work hides costs nothing, and counts as nothing.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PHASES = ("startup", "data_wait", "encode", "compute", "sync", "checkpoint", "validation", "other")


class Lap:
    """The marks of one step. Reading them waits for the device to reach the last."""

    def __init__(self, marks: list[tuple[str, Any, float]]) -> None:
        self._marks = marks

    def seconds(self) -> dict[str, float]:
        """By phase. `launch`, which is no phase, is the host's time in `compute`."""
        seconds = dict.fromkeys((*PHASES, "launch"), 0.0)
        if (last := self._marks[-1][1]) is not None:
            last.synchronize()
        for (phase, event, began), (_, following, ended) in itertools.pairwise(self._marks):
            seconds[phase] += ended - began if event is None else event.elapsed_time(following) / 1000
            if phase == "compute":
                seconds["launch"] += ended - began
        return seconds


class Clock:
    def __init__(self, cuda: bool, phase: str = "other") -> None:
        self._cuda = cuda
        self._marks: list[tuple[str, Any, float]] = []
        self.phase = phase
        self.switch(phase)

    def switch(self, phase: str) -> None:
        event = None
        if self._cuda:
            import torch

            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self.phase = phase
        self._marks.append((phase, event, time.perf_counter()))

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        previous = self.phase
        self.switch(phase)
        yield
        self.switch(previous)

    def lap(self) -> Lap:
        self.switch(self.phase)
        marks, self._marks = self._marks, self._marks[-1:]
        return Lap(marks)
