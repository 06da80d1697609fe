"""Decoded micro-batches to tensors on the device, prepared in a thread while the step before computes."""

import queue
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from orchestrator.job import Train
from orchestrator.loading.encode import keep_to_one_core, missing
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.loading.prefetcher import Prefetcher
from orchestrator.models.encoders import specs_of
from orchestrator.models.family import Family
from orchestrator.models.objectives import objective_of
from orchestrator.seeding import seed_for
from orchestrator.training.inputs import known_inputs, latent_shape
from orchestrator.training.transfer import Transfer, on_host

_PREFETCHED, _PREFETCHED_BYTES = 3, 256 << 20


class DevicePrefetcher(Iterator[MicroStep]):
    def __init__(
        self,
        micro_steps: Iterable[MicroStep],
        family: Family,
        train: Train,
        transfer: Transfer,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """`check` is called while it waits for data, and may end the wait by raising."""
        self._check = check
        self._family, self._seed, self._transfer, self._specs = family, train.seed, transfer, specs_of(family)
        self._objective = objective_of(family, train, torch.device("cpu"))
        family.tokenize([""])  # loads here, since two threads must not import the lazy libraries at once
        family.count_truncated([""])
        torch.get_num_threads()  # settles this thread's number, before the helper sets its own
        self._ready = Prefetcher(
            self._prepare_all(micro_steps),
            _PREFETCHED,
            lambda ready: sum(one.nbytes for one in ready[0].inputs.values()),
            _PREFETCHED_BYTES,
        )

    def __next__(self) -> MicroStep:
        while True:
            self._check()
            with suppress(queue.Empty):
                micro_step, copied = self._ready.take(0.1)
                break
        if copied is not None:
            self._transfer.receive(micro_step.inputs, copied)
        return micro_step

    def close(self) -> None:
        self._ready.close()

    def _prepare_all(self, micro_steps: Iterable[MicroStep]) -> Iterator[tuple[MicroStep, "torch.cuda.Event | None"]]:
        keep_to_one_core()
        asked = time.perf_counter()
        for micro_step in micro_steps:
            micro_step.spent.add(awaited=time.perf_counter() - asked)
            with micro_step.spent.on("prepare"):
                ready = self._prepare(micro_step)
            yield ready
            asked = time.perf_counter()

    def _prepare(self, micro_step: MicroStep) -> tuple[MicroStep, "torch.cuda.Event | None"]:
        step, batch, family = micro_step.step, micro_step.batch, self._family
        if batch is None:
            return micro_step, None
        generator = torch.Generator().manual_seed(seed_for(self._seed, *micro_step.place))
        drawn = self._objective.draw((len(batch.ids), *latent_shape(family, batch.bucket)), generator)
        assert not drawn.keys() & {*batch.fields, *batch.entries}, "the objective draws under a name that is taken"
        inputs: dict[str, Tensor | np.ndarray] = {**batch.arrays, **drawn}
        inputs |= known_inputs(family, self._specs, batch)
        if family.trains_clips and not missing(batch.entries.get("text", ())):
            inputs |= family.tokenize(batch.captions)
        first_epoch = step is not None and micro_step.position < step.in_first_epoch
        truncated = family.count_truncated([one for one in batch.captions if one and first_epoch])
        # Without its arrays, which frees the object store. The held-out samples wait on the host.
        batch = replace(batch, fields={"caption": batch.captions}, truncated=truncated)
        tensors, copied = self._transfer.send(inputs) if step else (on_host(inputs), None)
        return replace(micro_step, batch=batch, inputs=tensors), copied
