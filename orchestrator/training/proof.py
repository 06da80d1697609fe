"""Comparing a fast pass with the plain one, in the middle of a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

PARTS = ("gradient", "loss")
_COMPARED_VALUES = 1 << 22


@contextmanager
def borrowed(sums: Tensor) -> Iterator[None]:
    """Earlier micro-batches of this step may have left gradients. They wait on the host, where there is room."""
    earlier = sums.to("cpu", copy=True) if sums.any() else None
    yield
    if earlier is None:
        sums.zero_()
    else:
        sums.copy_(earlier)


def outcome(sums: Tensor, reseed: Callable[[], None], run: Callable[[], None]) -> tuple[Tensor, Tensor]:
    """The `PARTS` that `run` adds to `sums`."""
    sums.zero_()
    reseed()
    run()
    return sums[: -1 : len(sums) // _COMPARED_VALUES | 1].double(), sums[-1:].double()
