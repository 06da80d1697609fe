"""Switching a step's pass to compiled blocks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

import torch

from orchestrator.models.compiling import Compiled
from orchestrator.models.types import Inputs
from orchestrator.schedule import BucketKey
from orchestrator.training.inputs import latent_shape
from orchestrator.training.speedups import parity
from orchestrator.training.speedups.graphs import shapes_of

if TYPE_CHECKING:
    from orchestrator.training.step import TrainStep


class CompiledPass:
    def __init__(self, step: "TrainStep") -> None:
        self._step = step
        self.blocks = Compiled("the model", step.tolerance)

    @property
    def shapes(self) -> int:
        """How many shapes of input run compiled."""
        return len(self.blocks.verified)

    def compile_for(self, buckets: Collection[BucketKey]) -> int:
        """Between two steps: these buckets get compiled blocks, in channels-last layout. Returns how many are new."""
        step, blocks = self._step, self.blocks
        sizes = {latent_shape(step.model.family, bucket) for bucket in buckets} - blocks.wanted
        if blocks.failed or not sizes:
            return 0
        if step.graphs:  # they hold the weights' addresses, and the memory that the comparison needs
            step.graphs.forget()
        if not blocks.wanted and not step.drops:  # a dropout mask is drawn in the order of memory
            step.use_channels_last()
        blocks.wanted.update(sizes)
        return len(sizes)

    def is_new(self, inputs: Inputs) -> bool:
        return self.blocks.is_new(tuple(inputs["clean"].shape[1:]), shapes_of(inputs))

    def prepare(self, inputs: Inputs, reseed: Callable[[], object]) -> None:
        """Before each micro-batch."""
        step = self._step
        if not self.is_new(inputs):
            return
        if step.graphs and self.blocks.verified:
            step.graphs.release()
        elif step.graphs:  # backward passes move to this thread, where the libraries have not been rehearsed
            step.graphs.forget()
        trained = [module for name, module in step.model.items() if not name.startswith("text_encoder")]
        outcome = partial(parity.outcome, step.flat_grads, reseed, partial(step.add_gradients, inputs))
        with parity.preserve(step.flat_grads):
            self.blocks.verify(shapes_of(inputs), trained, outcome, step.first_use)

    @contextmanager
    def used_for(self, inputs: Inputs) -> Iterator[None]:
        """Around a forward and backward pass."""
        # A block that is recomputed may compile again, and autograd's own threads lack the compiler's settings.
        threads = torch.autograd.set_multithreading_enabled(False) if self.blocks.verified else nullcontext()
        with threads, self.blocks.used_for(shapes_of(inputs)):
            yield

    def covers(self, inputs: Inputs) -> bool:
        return shapes_of(inputs) in self.blocks.verified

    def give_up(self) -> None:
        self.blocks.failed, self.blocks.verified = True, set()
