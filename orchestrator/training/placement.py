"""Which of a model's blocks are recomputed and which are offloaded. A worker may change both between two passes."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from orchestrator.logs import log
from orchestrator.models import blocks, memory
from orchestrator.models.offload import Offload
from orchestrator.models.trainable import TrainableModel
from orchestrator.models.types import Pipeline
from orchestrator.planning.settings import MemorySettings
from orchestrator.training.distributed import host_memory

_RAISES = 8  # from none of the blocks to all


class Placement:
    def __init__(
        self,
        model: TrainableModel,
        device: torch.device,
        settings: MemorySettings,
        pin: bool = True,
        can_offload: Callable[[], bool] = lambda: True,
    ) -> None:
        """It moves nothing until `move` is called."""
        self.model, self._device, self._can_offload = model, device, can_offload
        self.drops = any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())
        self.offload = Offload(blocks.blocks_in_all(model.denoisers) if model.method.freezes_base else [], device, pin)
        self._blocks, self._offloaded = blocks.checkpointable(model), min(settings.offloaded, len(self.offload))
        self.recompute(settings.checkpointing)
        if settings.offloaded > len(self.offload):
            log.info(f"model.offload is {settings.offloaded}, and the model has {len(self.offload)} blocks to offload.")

    @property
    def eager_reason(self) -> str | None:
        # A recomputed block must repeat its dropout, which needs the generator's state, which a graph cannot read.
        if self.checkpointing and self.drops:
            return "gradient checkpointing cannot be captured together with dropout"
        if self._offloaded and not self.offload.pinned:
            return "the offloaded blocks are not in pinned memory"
        if any(type(module).__name__ == "Linear8bitLt" for module in self.model.modules()):
            return "int8 layers move their bias whenever their input's type changes"
        return None

    def move(self, offloaded: int | None = None) -> None:
        """Put the model on the device, but for that many blocks, or for more if the rest does not fit."""
        self._offloaded = self._offloaded if offloaded is None else offloaded

        def move() -> None:
            self.offload.keep(self._offloaded)
            self.model.to(self._device)

        memory.retrying(move, self._raise_offloaded)

    @contextmanager
    def pipeline(self, encoders: Mapping[str, nn.Module], precision: torch.dtype) -> Iterator[Pipeline]:
        """For sampling. An expert that does not train is loaded for the while, with all its blocks offloaded."""
        parts = self.model.untrained_experts
        pipeline = self.model.pipeline({**encoders, **{part: self._untrained(part, precision) for part in parts}})
        try:
            yield pipeline
        finally:
            for part in parts:
                setattr(pipeline, part, None)
                gc.collect()  # the offloading's hooks are cycles

    def _untrained(self, part: str, precision: torch.dtype) -> nn.Module:
        module = self.model.load_untrained(part, precision)
        offload = Offload(blocks.blocks_in(module), self._device, pin=False)  # torch never gives pinned memory back
        offload.keep(len(offload))
        return nn.Module.to(module, self._device)

    def recompute_more(self) -> bool:
        if self.checkpointing == 1 or not self._blocks:
            return False
        count = len(self._blocks)
        self.recompute(more := min(count, math.ceil(count * (self.checkpointing + 1 / _RAISES) - 1e-9)) / count)
        _announce(f"{round(more * count)} of {count} blocks recomputed")
        return True

    def offload_more(self, purpose: str = "") -> bool:
        if more := self._raise_offloaded(purpose):
            self.move()
        return more

    def _raise_offloaded(self, purpose: str = "") -> bool:
        if not ((more := self.offload.raised(self._offloaded, _RAISES)) and self._can_offload()):
            return False
        if self.offload.bytes_to_store(more) > host_memory.free_bytes():  # the kernel would end the worker, unsaved
            return False
        self._offloaded = more
        _announce(f"{more} of {len(self.offload)} blocks offloaded{purpose}")
        return True

    def recompute(self, share: float) -> None:
        self.checkpointing, recomputes = share, blocks.recomputes(self._blocks, share)
        checkpoint = partial(torch.utils.checkpoint.checkpoint, use_reentrant=False, preserve_rng_state=self.drops)

        def call(block: nn.Module, *arguments: Any, **options: Any) -> object:
            return checkpoint(block, *arguments, **options) if recomputes(block) else block(*arguments, **options)

        blocks.set_checkpointing(self.model, call if share else None)


def _announce(change: str) -> None:
    log.info(f"The GPU ran out of memory. Going on with {change}, which changes no result.")
