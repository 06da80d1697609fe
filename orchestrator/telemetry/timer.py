"""A worker's time, cut into phases that leave no gaps.

On CUDA the cuts are events in the device's stream, so a phase is charged what the GPU spent or idled in it and the
host never waits to find out. A wait for data that queued work hides costs nothing, and counts as nothing.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestrator.lazy import torch

Mark = tuple[str, Any, float]
"""A phase, and its start as a CUDA event or None, and on the host's clock."""


class StepTimes:
    """The marks of one step. Reading them waits for the device to reach the last."""

    def __init__(self, marks: list[Mark], notes: dict[str, float]) -> None:
        self._marks, self._notes = marks, notes

    def seconds(self) -> dict[str, float]:
        """By phase, beside what was noted. `launch`, which is no phase, is the host's time in `compute`."""
        seconds = defaultdict(float, self._notes)
        if (last := self._marks[-1][1]) is not None:
            last.synchronize()
        for (phase, event, began), (_, following, ended) in itertools.pairwise(self._marks):
            seconds[phase] += ended - began if event is None else event.elapsed_time(following) / 1000
            if phase == "compute":
                seconds["launch"] += ended - began
        # The stream is to blame only for as long as the thread that copies its batches waited too.
        seconds["copy"] = max(0.0, seconds["data_wait"] - seconds["awaited"])
        seconds["data_wait"] -= seconds["copy"]
        return seconds


class StepTimer:
    def __init__(self, cuda: bool, phase: str = "other") -> None:
        self._cuda = cuda
        self._marks: list[Mark] = []
        self._notes: dict[str, float] = defaultdict(float)
        self.switch(phase)

    def note(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            self._notes[name] += amount

    def switch(self, phase: str) -> None:
        event = None
        if self._cuda:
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

    def end_step(self) -> StepTimes:
        self.switch(self.phase)
        marks, self._marks = self._marks, self._marks[-1:]
        notes, self._notes = self._notes, defaultdict(float)
        return StepTimes(marks, notes)
