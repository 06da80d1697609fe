"""Choosing the back end of scaled dot-product attention."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from orchestrator.models.types import Inputs

if TYPE_CHECKING:
    from orchestrator.training.step import TrainStep


class AttentionTrial:
    def __init__(self, step: "TrainStep") -> None:
        self._step = step
        self.chosen: str | None = None

    def is_new(self, inputs: Inputs) -> bool:
        return False

    def prepare(self, inputs: Inputs, reseed: Callable[[], object]) -> None:
        """Before each micro-batch."""

    def used_for(self, inputs: Inputs) -> AbstractContextManager[object]:
        """Around a forward and backward pass."""
        return nullcontext()
