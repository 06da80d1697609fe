"""Switching a step's pass to compiled blocks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from pickle import PickleError
from typing import TYPE_CHECKING

import torch
from torch import nn

from orchestrator.first_use import COMPILE
from orchestrator.models.blocks import blocks_in
from orchestrator.models.compiling import Compiled, Outcome, replacing
from orchestrator.models.types import Inputs
from orchestrator.schedule import BucketKey
from orchestrator.seeding import GLOBAL_GENERATORS
from orchestrator.training.inputs import latent_shape
from orchestrator.training.speedups import int8, parity
from orchestrator.training.speedups.block_kinds import kinds_of
from orchestrator.training.speedups.graphs import shapes_of
from orchestrator.training.speedups.precompiling import Order, Precompiler, described

if TYPE_CHECKING:
    from orchestrator.training.step import TrainStep

_PRECOMPILED_SHARE = 0.9


class CompiledPass:
    def __init__(self, step: "TrainStep") -> None:
        self._step, family = step, step.model.family
        self.blocks = Compiled("the model", step.tolerance, len(family.caption_lengths) > 1, bool(family.references))
        self.example: Inputs | None = None
        """The latest micro-batch. Of clips, the latest of the largest, which take most of the time."""
        self._int8, self._has_new_layout = int8.forwards_in(step.model), False

    @property
    def shapes(self) -> int:
        """How many shapes of input run compiled."""
        return len(self.blocks.verified)

    @property
    def modules(self) -> list[nn.Module]:
        return [module for name, module in self._step.model.items() if not name.startswith("text_encoder")]

    def compile_for(self, buckets: Collection[BucketKey]) -> None:
        """Between two steps, on all ranks: these buckets get compiled blocks, in channels-last layout."""
        step, blocks = self._step, self.blocks
        sizes = {latent_shape(step.model.family, bucket) for bucket in buckets} - blocks.wanted
        if blocks.failed or not sizes:
            return
        self.change_layout()
        blocks.want(sizes)
        if step.graphs:  # they hold the plain blocks
            step.graphs.forget()

    def change_layout(self) -> None:
        """Between two steps, on all ranks. A model with dropout keeps its own, in whose order the masks are drawn."""
        step = self._step
        if not (self._has_new_layout or step.drops) and any(one.ndim == 4 for one in step.model.parameters()):
            self._has_new_layout = True
            if step.graphs:  # they hold the weights' addresses
                step.graphs.forget()
            step.use_channels_last()

    def is_new(self, inputs: Inputs) -> bool:
        return self.blocks.is_new(tuple(inputs["clean"].shape[1:]), shapes_of(inputs))

    def prepare(self, inputs: Inputs, reseed: Callable[[], object]) -> None:
        """Before each micro-batch."""
        step, before = self._step, self.example
        if not (before and step.model.family.frame_multiple and before["clean"].numel() > inputs["clean"].numel()):
            self.example = inputs
        if not self.is_new(inputs):
            return
        if step.graphs and not self.blocks.verified:
            step.graphs.forget()  # backward passes move to this thread, where the libraries have not been rehearsed

        def outcome() -> Outcome:
            run = partial(parity.outcome, step.flat_grads, reseed)
            if self.covers(inputs):
                return parity.beside(step.graphs, lambda: run(lambda: step.add_gradients(inputs)))
            return run(lambda: step.recovery.add_gradients(inputs, reseed))

        with parity.preserve(step.flat_grads):
            self.blocks.verify(shapes_of(inputs), self.modules, outcome, step.first_use)

    @contextmanager
    def used_for(self, inputs: Inputs) -> Iterator[None]:
        """Around a forward and backward pass."""
        # A block that is recomputed may compile again, and autograd's own threads lack the compiler's settings.
        threads = torch.autograd.set_multithreading_enabled(False) if self.blocks.verified else nullcontext()
        with threads, self.blocks.used_for(shapes_of(inputs)), replacing(self._int8 if self.covers(inputs) else {}):
            yield

    def covers(self, inputs: Inputs) -> bool:
        return shapes_of(inputs) in self.blocks.verified

    def give_up(self) -> None:
        self.blocks.give_up()


class StepSubject:
    """The step between two others, for a `CompileTrial`. Its passes leave no gradient."""

    def __init__(self, step: "TrainStep", buckets: Collection[BucketKey]) -> None:
        self._step, self.buckets, self._example = step, buckets, step.compiled.example
        self.blocks, self.modules = step.compiled.blocks, step.compiled.modules
        self.has_example = self._example is not None

    def _with_example(self, work: Callable[[Inputs], object]) -> None:
        if self._example is not None:
            with GLOBAL_GENERATORS, self._step.trial():
                work(self._example)
            self._step.flat_grads.zero_()

    def precompile(self, memory: float) -> Precompiler | None:
        """On all ranks. The child takes the kinds of block that make up most of the time."""
        step, blocks = self._step, [block for module in self.modules for block in blocks_in(module)]
        with step.first_use.of(COMPILE):  # the layout has kernels of its own
            step.compiled.change_layout()
            found = kinds_of(blocks, self.run_plain, step.world.synchronize)
        if not (kinds := sorted(found.values(), key=lambda one: -one.seconds)):
            return None
        varying = self.blocks.images_vary(len(self.buckets)), self.blocks.captions_vary
        order = Order(step.precision, step.attention.order, varying, memory)
        before = accumulate((one.seconds for one in kinds), initial=0.0)
        most = _PRECOMPILED_SHARE * sum(one.seconds for one in kinds)
        chosen = [one for one, seconds in zip(kinds, before, strict=False) if seconds < most]
        try:
            return Precompiler(order, [described(blocks[one.members[0]], one.arguments) for one in chosen])
        except (OSError, PickleError, TypeError, AttributeError):  # the last three are for what cannot be pickled
            return None

    def run_plain(self) -> None:
        def each_expert(inputs: Inputs) -> None:
            for own in self._step.for_each_expert(inputs):
                self._step.recovery.add_gradients(own, lambda: None)

        self._with_example(each_expert)

    def run(self) -> None:
        self._with_example(lambda inputs: self._step.accumulate(inputs, 0))

    def choose(self, blocks: Collection[nn.Module]) -> None:
        self.blocks.choose(blocks)
        self._step.compiled.compile_for(self.buckets)
        if self._step.graphs:
            self._step.graphs.forget()
        self.run()

    def give_up(self) -> None:
        self.blocks.give_up()
        self._step.pass_has_changed()
