"""Copying a micro-batch to the device, on a stream of its own, while the step before computes."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress

import numpy as np
import torch
from torch import Tensor

from orchestrator.first_use import PINNED, FirstUse
from orchestrator.logs import log
from orchestrator.text import first_line
from orchestrator.training.speedups.graphs import CAPTURING

Values = Mapping[str, Tensor | np.ndarray]
"""The arrays are read-only views of Ray's object store."""


def on_host(values: Values) -> dict[str, Tensor]:
    return {name: one if isinstance(one, Tensor) else torch.from_numpy(one.copy()) for name, one in values.items()}


def pinned(value: Tensor | np.ndarray) -> Tensor:
    if isinstance(value, Tensor):
        return value.pin_memory()
    tensor = torch.empty(value.shape, dtype=getattr(torch, value.dtype.name), pin_memory=True)
    np.copyto(tensor.numpy(), value)
    return tensor


class Transfer:
    """One thread sends, and the loop's thread receives."""

    def __init__(self, device: torch.device, pin_memory: bool = True, first_use: FirstUse | None = None) -> None:
        self._device, self._pins, self._first_use = device, pin_memory, first_use or FirstUse()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._has_pinned = False

    def send(self, values: Values) -> tuple[dict[str, Tensor], "torch.cuda.Event | None"]:
        """The tensors, and on CUDA the event at which they have arrived."""
        if self._stream is None:
            return on_host(values), None
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):  # a new thread starts on the first GPU
            with self._first_use.of(PINNED) if self._pins and not self._has_pinned else nullcontext():
                staged = self._stage(values)
                try:
                    moved = self._move(staged)
                except torch.OutOfMemoryError:
                    moved = staged  # if there is still no room, the loop makes some and moves them
                    with CAPTURING, suppress(torch.OutOfMemoryError):
                        moved = self._move(staged)
            self._has_pinned = True
            return moved, self._stream.record_event()

    def receive(self, tensors: Mapping[str, Tensor], arrived: "torch.cuda.Event") -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(arrived)
        for tensor in (one for one in tensors.values() if not one.is_cpu):
            tensor.record_stream(stream)  # or the allocator could hand its memory to the next copy too early

    def _move(self, staged: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """torch does not reuse a pinned buffer until the copies that read it have ended."""
        return {name: one.to(self._device, non_blocking=self._pins) for name, one in staged.items()}

    def _stage(self, values: Values) -> dict[str, Tensor]:
        try:
            if self._pins:
                return {name: pinned(one) for name, one in values.items()}
        except RuntimeError as error:  # WSL and some containers can lock only a little memory
            torch.cuda.current_stream().synchronize()  # raises if it was a kernel's error that surfaced here
            self._pins, reason = False, f"pinning memory failed ({first_line(error)})"
            log.info(f"Going on without pinned copies, because {reason}.")
            self._first_use.failed(PINNED, reason)
        return on_host(values)
