"""A pipeline on a device that may be too small for it."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.models.blocks import blocks_in_all
from orchestrator.models.family import Family
from orchestrator.models.offload import EncoderOffload, Offload
from orchestrator.models.types import Pipeline

T = TypeVar("T")
_RAISES = 4  # from none of the denoiser's blocks to all


def run_on(
    device: torch.device, family: Family, pipeline: Pipeline, work: Callable[[], T], can_offload: Callable[[], bool]
) -> T:
    """Each time that memory runs out, more is offloaded: the text encoders, and then the denoiser's blocks."""
    parts = {name: one.requires_grad_(False) for name, one in pipeline.components.items() if isinstance(one, nn.Module)}
    denoisers = [one.part for one in family.experts] or [family.denoiser_folder]
    denoiser, count = Offload(blocks_in_all(parts[name] for name in denoisers), device), 0
    encoders: dict[nn.Module, EncoderOffload] = {}

    def attempt() -> T:
        denoiser.keep(count)
        for encoder in encoders.values():
            encoder.move()
        for part in parts.values():
            nn.Module.to(part, device)
        return work()

    def offload_encoders() -> bool:
        texts = [parts[name] for name in family.text_parts if EncoderOffload.suits(parts[name])]
        if encoders or not texts:
            return False
        encoders.update({part: EncoderOffload(part.to("cpu"), device) for part in texts})
        log.info("The GPU ran out of memory. Going on with the text encoders offloaded.")
        return True

    def offload_blocks() -> bool:
        nonlocal count
        if not ((more := denoiser.raised(count, _RAISES)) and can_offload()):
            return False
        count = more
        log.info(f"The GPU ran out of memory. Going on with {count} of {len(denoiser)} blocks offloaded.")
        return True

    try:
        return memory.retrying(attempt, offload_encoders, offload_blocks)
    except RuntimeError as error:
        if not memory.ran_out(error):
            raise
    raise JobError("The GPU ran out of memory. End other programs on it, or set CUDA_VISIBLE_DEVICES= to draw on CPU.")
