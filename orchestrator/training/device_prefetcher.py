"""Decoded turns to tensors on the device, prepared in a thread while the step before computes."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orchestrator.loading.encode import keep_to_one_core, missing, unpacked
from orchestrator.loading.micro_steps import MicroBatch, MicroStep
from orchestrator.loading.prefetcher import Prefetcher
from orchestrator.models.family import Family
from orchestrator.seeding import seed_for
from orchestrator.training.encoders import stacked
from orchestrator.training.transfer import Transfer, on_host

_PREFETCHED = 3


class DevicePrefetcher(Iterator[MicroStep]):
    def __init__(
        self,
        micro_steps: Iterable[MicroStep],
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
        self._ready = Prefetcher(self._all_prepared(micro_steps), _PREFETCHED)

    def __next__(self) -> MicroStep:
        micro_step, copied = next(self._ready)
        if copied is not None:
            self._transfer.receive(micro_step.inputs, copied)
        return micro_step

    def close(self) -> None:
        self._ready.close()

    def _all_prepared(self, micro_steps: Iterable[MicroStep]) -> Iterator[tuple[MicroStep, "torch.cuda.Event | None"]]:
        keep_to_one_core()
        asked = time.perf_counter()
        for micro_step in micro_steps:
            micro_step.spent.add(awaited=time.perf_counter() - asked)
            with micro_step.spent.on("prepare"):
                ready = self._prepared(micro_step)
            yield ready
            asked = time.perf_counter()

    def _prepared(self, micro_step: MicroStep) -> tuple[MicroStep, "torch.cuda.Event | None"]:
        if micro_step.batch is None:
            return micro_step, None
        inputs: dict[str, Tensor | np.ndarray] = {
            **micro_step.batch.arrays,
            **self._drawn(micro_step, micro_step.batch),
        }
        for kind, entries in micro_step.batch.entries.items():
            if rows := {slot: unpacked(one.data) for slot, one in enumerate(entries) if one and one.data}:
                inputs |= {f"{kind}.{name}": tensor for name, tensor in stacked(rows, len(entries)).items()}
        if self._family.trains_clips or missing(micro_step.batch.entries.get("text", ())):
            inputs |= self._family.tokenize(micro_step.batch.captions)
        first_epoch = micro_step.step is not None and micro_step.position < micro_step.step.in_first_epoch
        truncated = self._family.count_truncated([one for one in micro_step.batch.captions if one and first_epoch])
        micro_step = replace(
            micro_step, batch=replace(micro_step.batch, arrays={}, truncated=truncated)
        )  # frees the object store
        # The held-out samples wait on the host.
        tensors, copied = self._transfer.send(inputs) if micro_step.step else (on_host(inputs), None)
        return replace(micro_step, inputs=tensors), copied

    def _drawn(self, micro_step: MicroStep, batch: MicroBatch) -> dict[str, Tensor]:
        """The micro-batch's randomness. It is drawn on the CPU, because GPUs of different sizes draw differently."""
        generator = torch.Generator().manual_seed(
            seed_for(self._seed, micro_step.step.number if micro_step.step else 0, micro_step.position)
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
