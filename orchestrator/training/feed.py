"""Decoded turns to tensors on the device, prepared in a thread while the step before computes."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orchestrator.chance import seed_for
from orchestrator.models.family import Family
from orchestrator.stream.ahead import Ahead
from orchestrator.stream.encode import keep_to_one_core, missing, unpacked
from orchestrator.stream.turns import Batch, Turn
from orchestrator.training.encoders import stacked
from orchestrator.training.transfer import Transfer, on_host

_TURNS_AHEAD = 3


class Feed(Iterator[Turn]):
    def __init__(
        self,
        turns: Iterable[Turn],
        family: Family,
        seed: int,
        device: torch.device,
        noise_offset: float = 0,
        transfer: Transfer | None = None,
    ) -> None:
        self._noise_offset = noise_offset
        self._family, self._seed, self._transfer = family, seed, transfer or Transfer(device)
        family.tokenize([""])  # loads here, since two threads must not import the lazy libraries at once
        family.count_truncated([""])
        torch.get_num_threads()  # settles this thread's number, before the helper sets its own
        self._ready = Ahead(self._all_prepared(turns), _TURNS_AHEAD)

    def __next__(self) -> Turn:
        turn, copied = next(self._ready)
        if copied is not None:
            self._transfer.receive(turn.inputs, copied)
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
        inputs: dict[str, Tensor | np.ndarray] = {**turn.batch.arrays, **self._drawn(turn, turn.batch)}
        for kind, entries in turn.batch.entries.items():
            if rows := {slot: unpacked(one.data) for slot, one in enumerate(entries) if one and one.data}:
                inputs |= {f"{kind}.{name}": tensor for name, tensor in stacked(rows, len(entries)).items()}
        if self._family.trains_clips or missing(turn.batch.entries.get("text", ())):
            inputs |= self._family.tokenize(turn.batch.captions)
        first_epoch = turn.step is not None and turn.position < turn.step.in_first_epoch
        truncated = self._family.count_truncated([one for one in turn.batch.captions if one and first_epoch])
        turn = replace(turn, batch=replace(turn.batch, arrays={}, truncated=truncated))  # frees the object store
        # The held-out samples wait on the host.
        tensors, copied = self._transfer.send(inputs) if turn.step else (on_host(inputs), None)
        return replace(turn, inputs=tensors), copied

    def _drawn(self, turn: Turn, batch: Batch) -> dict[str, Tensor]:
        """The micro-batch's randomness. It is drawn on the CPU, because GPUs of different sizes draw differently."""
        generator = torch.Generator().manual_seed(
            seed_for(self._seed, turn.step.number if turn.step else 0, turn.position)
        )
        shape = (len(batch.ids), *self._family.latent_shape(batch.size[1], batch.size[0]))
        # The type is named because the libraries change the whole process's default while they load a model.
        uniform, normal = (partial(one, generator=generator, dtype=torch.float32) for one in (torch.rand, torch.randn))
        drawn = {"quantiles": uniform(shape[0]), "noise": normal(shape)}
        if self._family.draws_latents:
            drawn["latent_noise"] = normal(shape)
        if self._noise_offset:
            drawn["noise"] += self._noise_offset * normal((*shape[:2], 1, 1))
        return drawn
