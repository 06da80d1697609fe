"""Comparing a fast pass with the plain one, in the middle of a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from torch import OutOfMemoryError, Tensor

if TYPE_CHECKING:
    from orchestrator.training.speedups.graphs import GraphedPass

T = TypeVar("T")
_COMPARED_VALUES = 1 << 22


@contextmanager
def preserve(flat_grads: Tensor) -> Iterator[None]:
    """Earlier micro-batches of this step may have left gradients. They wait on the host, where there is room."""
    earlier = flat_grads.to("cpu", copy=True) if flat_grads.any() else None
    yield
    if earlier is None:
        flat_grads.zero_()
    else:
        flat_grads.copy_(earlier)


def outcome(flat_grads: Tensor, reseed: Callable[[], object], run: Callable[[], None]) -> dict[str, Tensor]:
    """The gradient and the loss that `run` adds to `flat_grads`."""
    flat_grads.zero_()
    reseed()
    run()
    sampled = flat_grads[: -1 : len(flat_grads) // _COMPARED_VALUES | 1]
    return {"gradient": sampled.double(), "loss": flat_grads[-1:].double()}


def beside(graphs: "GraphedPass | None", work: Callable[[], T]) -> T:
    """The graphs keep their memory unless `work` needs it. Nothing dearer is given up for a mere trial."""
    try:
        return work()
    except OutOfMemoryError:
        if not (graphs and graphs.holds_memory):
            raise
    graphs.release()
    return work()
