"""Telling that a GPU's memory has run out."""

import re

import torch

# CUDA's libraries allocate for themselves, and each says so in its own words.
_NO_MEMORY = re.compile(
    "cuda.*out of memory|Failed to CUDA [cm]alloc|STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED", re.IGNORECASE
)


def ran_out(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)) is not None
