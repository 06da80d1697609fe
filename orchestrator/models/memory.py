"""Telling that a GPU's memory has run out, and trying again with more of it."""

import gc
import re
import sys
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
Remedy = Callable[[], bool]
"""Frees some memory, and returns False once it has no more to free."""

# CUDA's libraries allocate for themselves, and each says so in its own words.
_NO_MEMORY = re.compile(
    "cuda.*out of memory|Failed to CUDA [cm]alloc|STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED", re.IGNORECASE
)


def ran_out(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)) is not None


def may_have_run_out(error: Exception) -> bool:
    """A convolution hides that its workspace did not fit, behind the words for a card that it does not support."""
    return ran_out(error) or "unable to find an engine" in str(error)


def retrying(work: Callable[[], T], *remedies: Remedy) -> T:
    """Each time that `work` runs out of memory, apply the first remedy that has any left to free, and call it again."""
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not (remedies and may_have_run_out(error)):
                raise
            print(f"Out of memory: {error}", file=sys.stderr)  # to the log
            failure = error.with_traceback(None)  # whose frames hold the attempt's tensors
            failure.__context__ = failure.__cause__ = None
        gc.collect(1)  # the whole heap would take half a second
        torch.cuda.empty_cache()
        if not any(remedy() for remedy in remedies):
            raise failure
