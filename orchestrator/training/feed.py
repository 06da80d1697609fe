"""Decoded turns to tensors on the device, prepared in a thread while the step before computes."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from orchestrator.chance import seed_for
from orchestrator.models.family import Family
from orchestrator.stream.ahead import Ahead
from orchestrator.stream.encode import keep_to_one_core, missing, unpacked
from orchestrator.stream.turns import Batch, Turn
from orchestrator.training.encoders import stacked

_TURNS_AHEAD = 3


class Feed(Iterator[Turn]):
    def __init__(
        self, turns: Iterable[Turn], family: Family, seed: int, device: torch.device, noise_offset: float = 0
    ) -> None:
        self._noise_offset = noise_offset
        self._family, self._seed, self._device = family, seed, device
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        family.tokenize([""])  # loads here, since two threads must not import the lazy libraries at once
        family.count_truncated([""])
        torch.get_num_threads()  # settles this thread's number, before the helper sets its own
        self._ready = Ahead(self._all_prepared(turns), _TURNS_AHEAD)

    def __next__(self) -> Turn:
        turn, copied = next(self._ready)
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            for tensor in turn.inputs.values():
                tensor.record_stream(stream)  # or the allocator could hand its memory to the next copy too early
        return turn

    def close(self) -> None:
        self._ready.close()

    def _all_prepared(self, turns: Iterable[Turn]) -> Iterator[tuple[Turn, "torch.cuda.Event | None"]]:
        keep_to_one_core()
        asked = time.perf_counter()
        for turn in turns:
            turn.spent.add(awaited=time.perf_counter() - asked)
            with turn.spent.on("prepare"):
                ready = self._prepared(turn)
            yield ready
            asked = time.perf_counter()

    def _prepared(self, turn: Turn) -> tuple[Turn, "torch.cuda.Event | None"]:
        if turn.batch is None:
            return turn, None
        pinned = self._copies is not None and turn.step is not None  # the held-out samples wait on the host
        inputs = {name: self._tensor(array, pinned) for name, array in turn.batch.arrays.items()}
        inputs |= self._drawn(turn, turn.batch)
        for kind, entries in turn.batch.entries.items():
            if rows := {slot: unpacked(one.data) for slot, one in enumerate(entries) if one and one.data}:
                inputs |= {f"{kind}.{name}": tensor for name, tensor in stacked(rows, len(entries)).items()}
        if self._family.trains_clips or missing(turn.batch.entries.get("text", ())):
            inputs |= self._family.tokenize(turn.batch.captions)
        first_epoch = turn.step is not None and turn.position < turn.step.in_first_epoch
        truncated = self._family.count_truncated([one for one in turn.batch.captions if one and first_epoch])
        turn = replace(turn, batch=replace(turn.batch, arrays={}, truncated=truncated))  # frees the object store
        if self._copies is None or not pinned:
            return replace(turn, inputs=inputs), None
        with torch.cuda.device(self._device), torch.cuda.stream(self._copies):
            moved = {name: tensor.pin_memory().to(self._device, non_blocking=True) for name, tensor in inputs.items()}
            return replace(turn, inputs=moved), self._copies.record_event()

    def _tensor(self, array: np.ndarray, pinned: bool) -> Tensor:
        if not pinned:
            return torch.from_numpy(array.copy())
        with torch.cuda.device(self._device):
            tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
        np.copyto(tensor.numpy(), array)
        return tensor

    def _drawn(self, turn: Turn, batch: Batch) -> dict[str, Tensor]:
        """The micro-batch's randomness. It is drawn on the CPU, because GPUs of different sizes draw differently."""
        generator = torch.Generator().manual_seed(
            seed_for(self._seed, turn.step.number if turn.step else 0, turn.position)
        )
        shape = (len(batch.ids), *self._family.latent_shape(batch.size[1], batch.size[0]))
        drawn = {
            "quantiles": torch.rand(shape[0], generator=generator),
            "noise": torch.randn(shape, generator=generator),
        }
        if self._family.draws_latents:
            drawn["latent_noise"] = torch.randn(shape, generator=generator)
        if self._noise_offset:
            drawn["noise"] += self._noise_offset * torch.randn((*shape[:2], 1, 1), generator=generator)
        return drawn
