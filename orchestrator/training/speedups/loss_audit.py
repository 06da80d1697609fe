"""Whether a user's loss may be captured in a CUDA graph.

A capture that breaks ends the worker, and one that works freezes whatever Python did. So a copy of the loss is tried on
the `meta` device first: once as the rehearsal, and then twice as it would be captured. In doubt, the step is eager.
"""

import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from orchestrator.job import Train
from orchestrator.models.family import Family
from orchestrator.models.objectives import objective_of
from orchestrator.models.objectives.user_loss import UserLoss
from orchestrator.models.types import Inputs
from orchestrator.planning import meta
from orchestrator.planning.meta import META
from orchestrator.planning.meta_loss import on_meta_device, state_of
from orchestrator.text import first_line
from orchestrator.training.speedups import capture_tracer as found
from orchestrator.training.speedups.capture_tracer import Finding, NeedsValues, Tracer, differences
from orchestrator.training.speedups.graphs import shapes_of

_OUTSIDE = "call that a replay would leave out"
_WORDS = {
    found.SYNCHRONISATION: "makes the host wait for a value",
    found.HOST_TENSOR: "uses a tensor or a list on the host",
    found.HOST_RANDOM: "draws random numbers on the host",
    found.CHANGED_NUMBER: "uses a Python number that changes between calls",
    found.CHANGED_TENSOR: "replaces a tensor between calls",
    found.CHANGED_OPS: "does not do the same in each call",
    found.DEVICE_BRANCH: "asks which kind of device it is on",
    _OUTSIDE: "makes a call that a replay would leave out",
}
_BUILT_INS = {"time", "time_ns", "monotonic", "perf_counter", "now", "open", "print", "write", "urandom"}


class LossAudit:
    def __init__(self, loss: UserLoss, family: Family, train: Train) -> None:
        self._loss, self._family, self._train = loss, family, train
        self.objection: str | None = None
        """Why the step is eager. Once there is one, it stays."""
        self._passed: set[Hashable] = set()
        self._captured_state: bytes | None = None
        self.is_new_step = False

    def objects_to(self, inputs: Inputs) -> bool:
        """Before each micro-batch. The loss is tried once for each shape."""
        if self.objection is None and (cause := self._cause(inputs)):
            self.objection = f"the loss {os.path.basename(self._loss.name)} {cause}"
        return self.objection is not None

    def note_capture(self) -> None:
        """Callbacks and metrics run between the steps, and could change what the loss reads."""
        self._captured_state = self._state() if self._loss.name.shared else None

    def _state(self) -> bytes:
        try:
            return state_of(self._loss)
        except Exception:  # what cannot be pickled counts as changed
            return os.urandom(8)

    def _cause(self, inputs: Inputs) -> str | None:
        is_due, self.is_new_step = self.is_new_step, False
        if is_due and self._captured_state and self._captured_state != self._state():
            return "reads a value that has changed since its capture"
        if shapes_of(inputs) in self._passed:
            return None
        self._passed.add(shapes_of(inputs))
        try:
            return self._try({name: torch.empty_like(one, device=META) for name, one in inputs.items()})
        except NeedsValues as stop:
            return _described(stop.args[0])
        except Exception as error:
            return f"cannot be checked on the meta device ({type(error).__name__}: {first_line(error)})"

    def _try(self, inputs: Inputs) -> str | None:
        objective, tracer, traces = objective_of(self._family, self._train, META), _Tracer(), []
        objective.train_loss = copy = on_meta_device(self._loss)

        def run() -> None:
            with torch.enable_grad():
                objective.loss(lambda noisy, _: torch.empty_like(noisy).requires_grad_(), inputs).sum().backward()

        with tracer:
            run()
        before = state_of(copy)
        for _ in range(2):
            with tracer, tracer.capturing(inputs) as trace, tracer.watching_calls():
                run()
            traces.append(trace)
        if copy.error:
            return f"cannot be checked on the meta device, where it {copy.cause}"
        if findings := [*tracer.findings, *differences(*traces)]:
            return _described(findings[0])
        return None if state_of(copy) == before else "keeps state that changes between calls"


class _Tracer(Tracer):
    skipped_files = (*Tracer.skipped_files, __file__, meta.__file__)

    @contextmanager
    def watching_calls(self) -> Iterator[None]:
        """Python's profiling hook sees those that are no op of torch's, and only in this thread."""

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and getattr(function, "__name__", "") in _BUILT_INS:
                if not frame.f_code.co_filename.startswith(self.skipped_files):
                    self.report(_OUTSIDE, function.__name__)
            elif event == "call" and frame.f_code.co_name == "synchronize":
                self.report(found.SYNCHRONISATION, "synchronize")

        if sys.getprofile():  # a profiler's own, which could not be put back
            yield
            return
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)


def _described(finding: Finding) -> str:
    file, _, number = finding.line.rpartition(":")
    where = f", in line {number}" if file else ""
    where += f" of {os.path.basename(file)}" if file.endswith(".py") else ""  # cloudpickle may drop the file's name
    return f"{_WORDS[finding.kind]} ({finding.op}{where})"
