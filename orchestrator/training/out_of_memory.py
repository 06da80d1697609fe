"""What a worker gives up when its GPU runs out of memory, the cheapest first. No other rank needs to know."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from orchestrator.loading.encode import Encoder
from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.models.types import Inputs

if TYPE_CHECKING:
    from orchestrator.training.step import TrainStep

T = TypeVar("T")


class MemoryRecovery:
    def __init__(self, step: "TrainStep") -> None:
        self._step, self._placement = step, step.placement
        self.encoder: Encoder | None = None

    def add_gradients(self, inputs: Inputs, reseed: Callable[[], object]) -> None:
        """The eager pass. A backward pass that broke off has added some gradients, and the next adds only the rest."""
        step = self._step
        before = [one._version for one in step.gradients]

        def attempt() -> None:
            pairs = zip(step.parameters.values(), step.gradients, before, strict=True)
            rest = [parameter for parameter, gradient, version in pairs if gradient._version == version]
            reseed()
            step.add_gradients(inputs, None if len(rest) == len(before) else rest)

        recompute = partial(self._changing, self._placement.recompute_more)
        plain = partial(self._changing, partial(self._stop_compiling, inputs))
        remedies = (self._free_graphs, self._offload_loaded_encoders, plain, recompute, self._offload_blocks)
        memory.retrying(attempt, *(() if step.gatherer else remedies))  # a sharded pass is inside a collective

    def update(self) -> None:
        """AdamW allocates its state in its first step, or an expert's, before it changes any weight."""
        optimizer = self._step.optimizer
        trained = [one for one in self._step.parameters.values() if one.grad is not None]
        if any(map(optimizer.state.get, trained)) or self._step.train.optimizer != "adamw":
            optimizer.step()
            return

        def first_step() -> None:
            for parameter in trained:
                optimizer.state.pop(parameter, None)
            optimizer.step()

        memory.retrying(first_step, self._free_graphs, self._offload_loaded_encoders, self._offload_blocks)

    def encode(self, work: Callable[[], T]) -> T:
        return memory.retrying(work, self._pause_graphs, self._offload_encoders, self._offload_blocks)

    def evaluate(self, work: Callable[[], T]) -> T:
        """Blocks that leave the device for it come back afterwards."""
        if self._step.gatherer:
            return work()
        placement, offloaded = self._placement, self._placement.offload.count
        offload = partial(self._changing, partial(placement.offload_more, " for the moment"))
        try:
            return memory.retrying(work, self._free_graphs, self._offload_encoders, offload)
        finally:
            if placement.offload.count != offloaded:
                placement.move(offloaded)
                self._step.pass_has_changed()

    def _free_graphs(self) -> bool:
        if not ((graphs := self._step.graphs) and graphs.holds_memory):
            return False
        graphs.release()
        return True

    def _pause_graphs(self) -> bool:
        if (freed := self._free_graphs()) and self._step.graphs:
            self._step.graphs.pause()
        return freed

    def _offload_encoders(self) -> bool:
        return self.encoder is not None and self.encoder.offload_for_lack_of_memory()

    def _offload_loaded_encoders(self) -> bool:
        return bool(self.encoder and set(self.encoder.on_device) - {"vae"}) and self._offload_encoders()

    def _stop_compiling(self, inputs: Inputs) -> bool:
        """The plain pass has fitted these shapes, when the compiled one was compared with it."""
        if compiled := self._step.compiled.covers(inputs):
            self._step.compiled.give_up()
            log.info("The GPU ran out of memory. Going on without compiling the model.")
        return compiled

    def _offload_blocks(self) -> bool:
        return self._changing(self._placement.offload_more)

    def _changing(self, remedy: memory.Remedy) -> bool:
        if changed := remedy():
            self._step.pass_has_changed()
        return changed
