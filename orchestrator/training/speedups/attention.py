"""Choosing the back end of scaled dot-product attention, by trial.

The choice is an order of torch's kernels, of which each call takes the first that can. It is timed for the first shape
of input, and compared with torch's own choice for every shape.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from orchestrator.first_use import ATTENTION
from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.models.compiling import mismatch
from orchestrator.models.types import Inputs
from orchestrator.text import first_line
from orchestrator.training.speedups import graphs, parity
from orchestrator.training.speedups.attention_kernels import Call, Copy, Recording

if TYPE_CHECKING:
    from orchestrator.training.step import TrainStep

FUSED = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
FUSED |= {"efficient": SDPBackend.EFFICIENT_ATTENTION}
"""The math kernel is none of them, since it keeps a number for each pair of tokens."""
DEFAULT = "default"
DEVICES = ("cuda",)
_CLEAR_WIN = 0.97


def fastest(timings: Sequence[Mapping[str, float]], kernels: Sequence[str]) -> tuple[str, ...]:
    """The best order of `kernels`, or none if it is not clearly faster than torch's choice.

    `timings` has, for each kind of call, the seconds of torch's choice and of the kernels that can take it.
    """

    def total(order: Sequence[str]) -> float:
        return sum(next(own[name] for name in (*order, DEFAULT) if name in own) for own in timings)

    used = [name for name in kernels if any(name in own for own in timings)]
    best = min(itertools.permutations(used), key=total)
    return (*best, *(name for name in kernels if name not in used)) if total(best) < _CLEAR_WIN * total(()) else ()


@contextmanager
def preferring(order: Sequence[str]) -> Iterator[None]:
    """torch keeps the order for the whole process, and so for autograd's threads too."""
    if not order:
        yield
        return
    # Compiled code has its kernel built in, and the compile cache's key lacks it.
    config: Any = torch.compiler.config
    backends = [*(FUSED[name] for name in order), SDPBackend.MATH]
    with sdpa_kernel(backends, set_priority=True), config.patch(cache_key_tag=config.cache_key_tag + ",".join(order)):
        yield


class AttentionTrial:
    def __init__(self, step: "TrainStep") -> None:
        self._step = step
        self.chosen: str | None = None
        """The kernel that comes first, or `default`. None if there has been no trial."""
        self._is_open = step.train.attention_backend == "auto" and step.world.device.type in DEVICES
        self.order: tuple[str, ...] = ()
        self._compared: set[Hashable] = set()
        self._recorded: dict[Hashable, Counter[Call]] = {}

    def is_new(self, inputs: Inputs) -> bool:
        return self._is_open and graphs.shapes_of(inputs) not in self._compared

    def prepare(self, inputs: Inputs) -> None:
        """Before each micro-batch."""
        step, shapes = self._step, graphs.shapes_of(inputs)
        if not self.is_new(inputs):
            return
        # A sharded model's passes are collectives, so there the shape's first real pass is the one that is recorded.
        if shapes not in self._recorded and not step.gatherer:
            with torch.no_grad():
                step.with_room(lambda: self._record_forward(inputs))
        if (calls := self._recorded.pop(shapes, None)) is not None:
            with step.first_use.of(ATTENTION):
                self._try(calls)
            self._compared.add(shapes)

    @contextmanager
    def used_for(self, inputs: Inputs) -> Iterator[None]:
        """Around a forward and backward pass."""
        if self.is_new(inputs):
            with Recording() as recording:
                yield
            self._recorded[graphs.shapes_of(inputs)] = recording.calls
        else:
            with preferring(self.order):
                yield

    def _record_forward(self, inputs: Inputs) -> None:
        with self.used_for(inputs):
            self._step.loss_sum(inputs)

    def _try(self, calls: Counter[Call]) -> None:
        step, was_in_use = self._step, bool(self.order)
        try:
            if any(call.drops for call in calls):  # each kernel would draw other masks
                self.order = ()
            elif not was_in_use:
                self.order = parity.beside(step.graphs, lambda: self._choose(calls))
            elif reason := parity.beside(step.graphs, lambda: self._objection(calls)):
                self._give_up(reason, lasting=True)
        except RuntimeError as error:
            step.first_use.synchronize()  # raises after an error that the process cannot survive
            self._give_up(f"its trial failed ({first_line(error)})", lasting=not memory.ran_out(error))
        self._is_open, self.chosen = bool(self.order), next(iter(self.order), DEFAULT)
        if was_in_use and not self.order:  # graphs and compiled blocks have the kernel built in
            if step.compiled.shapes:
                step.compiled.give_up()
                log.info("Going on without compiling the model, whose code has that kernel built in.")
            if step.graphs:
                step.graphs.forget()

    def _give_up(self, reason: str, lasting: bool) -> None:
        self.order = ()
        log.info(f"Going on with torch's choice of attention kernel, because {reason}.")
        if lasting:
            self._step.first_use.failed(ATTENTION, reason)

    def _copies(self, calls: Counter[Call]) -> Iterator[tuple[Copy, int]]:
        for call, times in calls.items():
            yield Copy(call, self._step.world.device, self._step.precision.autocast), times

    def _choose(self, calls: Counter[Call]) -> tuple[str, ...]:
        step, sound, timings = self._step, list(FUSED), list[dict[str, float]]()
        recorder = graphs.recorder_for(step.world.device) if step.graphs and not step.graphs.eager_reason else None
        for copy, times in self._copies(calls):
            expected, own = copy.outcome(None), {DEFAULT: copy.seconds(None, recorder)}
            assert expected is not None
            for name in list(sound):
                try:
                    got = copy.outcome(FUSED[name])
                    is_sound = not (got and mismatch(expected, got, step.precision.tolerance, name))
                except RuntimeError as error:  # as when cuDNN finds no plan
                    step.first_use.synchronize()
                    if memory.ran_out(error):
                        raise
                    is_sound = False
                if not is_sound:
                    sound.remove(name)
                elif got:
                    own[name] = copy.seconds(FUSED[name], recorder)
            timings.append({name: seconds * times / copy.share for name, seconds in own.items()})
        # A call that only a rejected kernel could take would fall to the math kernel.
        stranded = any(len(own) > 1 and not own.keys() & set(sound) for own in timings)
        return () if stranded else fastest(timings, sound)

    def _objection(self, calls: Counter[Call]) -> str | None:
        for copy, _ in self._copies(calls):
            expected = copy.outcome(None)
            assert expected is not None
            name, got = next(((one, got) for one in self.order if (got := copy.outcome(FUSED[one]))), ("", expected))
            if reason := mismatch(expected, got, self._step.precision.tolerance, f"the {name} kernel's"):
                return reason
        return None
