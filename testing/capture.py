"""Finds, without a GPU, what would break the capture of a step as a CUDA graph, or make its replay wrong.

The real loop runs two steps on the `meta` device. As on a GPU, the first batch is rehearsed, and nothing that happens
there counts, so libraries may fill their caches. Then both steps' passes are traced, with the update between them, and
`torch.cuda.is_current_stream_capturing()` true. A graph repeats the first trace, so the second must equal it.

Limits:

- Meta tensors have no values. Whatever reads one gets ones, so only the first finding is certain to be real.
- Kernels are not run. An op that synchronises inside is found only if torch tags it so, or the tracer lists it.
- Meta has no autocast, so the pass runs in fp32. Compiled blocks, the choice of attention kernel, streams, memory and
  the exchange between ranks are not audited.
- Code that asks for a tensor's `is_cuda` or `is_meta`, or takes its device and names "cuda" or "meta", may do something
  else on a GPU, and is a finding. Missed are such branches in torch itself (`prod`'s gradient has one), in a function
  that is handed the device, and on `torch.cuda.is_available()`.
- A Python number that first changes after the second step is missed.
"""

import gc
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from orchestrator.planning.meta import META
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.loop import train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.speedups.capture_tracer import (
    CPU,
    INDEX_PUTS,
    SYNCHRONISATION,
    Tracer,
    aten,
    differences,
)
from orchestrator.training.speedups.graphs import shapes_of
from orchestrator.training.step import TrainStep

GENERATOR_STATE = "read of the generator's state"


class _WithoutAutocast(Precision):
    def autocast(self):
        return nullcontext()


def meta_train_step(model, train):
    """With `train.precision=fp16` it has fp16's loss scale, though it computes in fp32."""
    precision = _WithoutAutocast(Precision.choose(train.precision, CPU).name, META)
    # bitsandbytes quantises on a real device only, and `Module.to` cannot take its parameters from there to meta.
    for module in model.to(CPU).modules():
        if type(module).__module__.startswith("bitsandbytes"):
            module.weight = module.weight.to(META)
    return TrainStep(model, train, precision, DistributedContext(META))


def audit(train_step, train, steps):
    """The findings, in order. `steps` are two micro-steps of one bucket that each make a step, with their inputs."""
    micro_steps, batches = zip(*steps, strict=True)
    assert [micro_step.closes for micro_step in micro_steps] == [True, True] and shapes_of(batches[0]) == shapes_of(
        batches[1]
    )
    batches = iter([{name: one.to(META) for name, one in batch.items()} for batch in batches])
    tracer, add_gradients, traces = _Tracer(), train_step.add_gradients, []

    def traced(inputs, only=None):
        if not traces:
            add_gradients(inputs)
        with tracer.capturing(inputs) as trace:
            add_gradients(inputs)
        traces.append(trace)

    with (
        mock.patch.object(train_step, "add_gradients", traced),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),  # it lists the real devices
        mock.patch("torch.cuda.is_current_stream_capturing", tracer.is_capturing),
        tracer.reporting(SYNCHRONISATION, "torch.cuda.synchronize", lambda device=None: None),
        tracer.reporting(GENERATOR_STATE, "torch.get_rng_state", torch.get_rng_state),
        _without_garbage_collection(),
        tracer,
    ):
        try:
            list(
                train_steps(
                    iter(micro_steps), lambda _: next(batches), train_step, lambda share: share, train, StepTimer(False)
                )
            )
        except Exception:
            if not tracer.findings:  # otherwise a made-up value or a host tensor may well be the cause
                raise
            return list(tracer.findings)
        findings = [*tracer.findings, *differences(*traces)]
        traces.clear()
    return findings


@contextmanager
def _without_garbage_collection():
    """A trace's many tuples would set off full collections, which are slow with the libraries loaded."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class _Tracer(Tracer):
    """It goes on after a synchronisation, and patches torch for the whole process, which a worker cannot."""

    skipped_files = (*Tracer.skipped_files, __file__)

    def without_values(self, op, args, kwargs):
        """The result of an op that needs values, so that the pass can go on."""
        if op.overloadpacket in INDEX_PUTS:
            return args[0]
        on_host, options = tree_map_only(
            Tensor, lambda one: torch.ones_like(one, device=CPU) if one.is_meta else one, (args, kwargs)
        )
        result = op(*on_host, **options)
        if op.overloadpacket in (aten._to_copy, aten.copy_):
            return result
        return args[0] if op._schema.is_mutable else tree_map_only(Tensor, lambda one: one.to(META), result)

    def reporting(self, kind, name, function):
        """A patch for a function that is no op."""

        def reported(*args, **kwargs):
            self.report(kind, name)
            return function(*args, **kwargs)

        return mock.patch(name, reported)

    @contextmanager
    def capturing(self, inputs):
        with (
            # A function mode is off inside a call that it handles, so it would miss the whole backward pass.
            mock.patch("torch._tensor.has_torch_function_unary", lambda _: False),
            mock.patch("torch.autograd.has_torch_function", lambda _: False),
            super().capturing(inputs) as trace,
        ):
            yield trace
