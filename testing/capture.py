"""Finds, without a GPU, what would break the capture of a step as a CUDA graph, or make its replay wrong.

The real loop runs two steps on the `meta` device. As on a GPU, the first batch is rehearsed, and nothing that happens
there counts, so libraries may fill their caches. Then both steps' passes are traced, with the update between them, and
`torch.cuda.is_current_stream_capturing()` true. A graph repeats the first trace, so the second must equal it.

Limits:

- Meta tensors have no values. Whatever reads one gets ones, so only the first finding is certain to be real.
- Kernels are not run. An op that synchronises inside is found only if torch tags it so, or `_may_synchronise` lists it.
- Meta has no autocast, so the pass runs in fp32. Compiled blocks, the choice of attention kernel, streams, memory and
  the exchange between ranks are not audited.
- Code that asks for a tensor's `is_cuda` or `is_meta`, or takes its device and names "cuda" or "meta", may do something
  else on a GPU, and is a finding. Missed are such branches in torch itself (`prod`'s gradient has one), in a function
  that is handed the device, and on `torch.cuda.is_available()`.
- A Python number that first changes after the second step is missed.
"""

import functools
import gc
import os
import pickle
import random
import sys
from contextlib import contextmanager, nullcontext
from itertools import zip_longest
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from orchestrator.planning.meta import on_meta
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.loop import train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.speedups.graphs import shapes_of
from orchestrator.training.step import TrainStep

SYNCHRONISATION = "host synchronisation"
HOST_TENSOR = "host tensor"
HOST_RANDOM = "random draw on the host"
GENERATOR_STATE = "read of the generator's state"
CHANGED_NUMBER = "number that differs between steps"
CHANGED_TENSOR = "tensor that is replaced between steps"
CHANGED_OPS = "op or shape that differs between steps"
DEVICE_BRANCH = "branch on the device's type"

CPU, META, aten = torch.device("cpu"), torch.device("meta"), torch.ops.aten
_SKIPPED_FILES = (os.path.dirname(torch.__file__) + os.sep, __file__)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEX_PUTS = (aten.index_put, aten.index_put_, aten._index_put_impl_)
_FILLS = (aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_)


class Finding(NamedTuple):
    kind: str
    op: str
    line: str
    """The innermost one outside torch, as `file:number`. For autograd's own ops, it is the call of `backward`."""

    def __repr__(self):
        return f"{self.kind}: {self.op} at {self.line}"


class _Call(NamedTuple):
    op: torch._ops.OpOverload
    layouts: tuple
    numbers: tuple
    """All arguments but device tensors, and the values of 0-dim host tensors, which a kernel gets as numbers."""
    storages: tuple
    line: str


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
        findings = [*tracer.findings, *_differences(*traces)]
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


def _differences(first, second):
    found = {}
    for one, other in zip_longest(first, second):
        if not (one and other) or (one.op, one.layouts) != (other.op, other.layouts):
            call = one or other
            return [*found, Finding(CHANGED_OPS, str(call.op), call.line)]  # the rest is no longer aligned
        if one.numbers != other.numbers:
            found[Finding(CHANGED_NUMBER, str(one.op), one.line)] = None
        if one.storages != other.storages:
            found[Finding(CHANGED_TENSOR, str(one.op), one.line)] = None
    return list(found)


def _caller():
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_SKIPPED_FILES):
        frame = frame.f_back
    return frame


def _line():
    frame = _caller()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _leaves(values):
    for value in values:
        if isinstance(value, list | tuple):
            yield len(value)
            yield from _leaves(value)
        else:
            yield value


def _is_mask(index):
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_masked_fill(op, args):
    """`tensor[mask] = number`, which torch makes into `masked_fill_`."""
    if op.overloadpacket not in _INDEX_PUTS:
        return False
    indices, value = [one for one in args[1] if one is not None], args[2]
    return len(indices) == 1 and _is_mask(indices[0]) and value.is_cpu and value.numel() == 1 and not any(args[3:4])


@functools.cache
def _may_synchronise(op):
    tagged = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return tagged or op.overloadpacket in (aten._to_copy, aten.copy_, aten._linalg_check_errors, *_INDEX_PUTS, *_FILLS)


def _synchronises(op, args, kwargs):
    """Whether this op on device tensors makes the host wait for a value, in its CUDA kernel."""
    if not _may_synchronise(op):
        return False
    packet = op.overloadpacket
    if packet is aten._to_copy:
        return kwargs.get("device") == CPU
    if packet is aten.copy_:
        return args[0].is_cpu
    if packet is aten.index or packet in _INDEX_PUTS:
        return any(map(_is_mask, args[1])) and not _is_masked_fill(op, args)
    if packet is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if packet in _FILLS:
        return torch.is_tensor(args[-1]) and args[-1].is_meta  # the kernel takes it as a number
    return True


def _takes_as_number(op, args):
    """Whether the CUDA kernel gets a 0-dim host tensor as an argument. Other ops, `where` among them, copy it."""
    packet = op.overloadpacket
    pointwise = torch.Tag.pointwise in op.tags and packet is not aten.where
    return pointwise or packet in (aten.fill_, *_FILLS) or _is_masked_fill(op, args)


def _on_ones(op, args, kwargs):
    """The result of an op that needs values, so that the pass can go on."""
    if op.overloadpacket in _INDEX_PUTS:
        return args[0]
    on_host, options = tree_map_only(
        Tensor, lambda one: torch.ones_like(one, device=CPU) if one.is_meta else one, (args, kwargs)
    )
    result = op(*on_host, **options)
    if op.overloadpacket in (aten._to_copy, aten.copy_):
        return result
    return args[0] if op._schema.is_mutable else tree_map_only(Tensor, lambda one: one.to(META), result)


class _Tracer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.findings, self._trace = {}, None
        self._names = {}  # of the storages that this pass was given or has made, by address
        self._alive = []  # so that no address is used twice

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and torch's guard against it slows each op

    def report(self, kind, op):
        if self.is_capturing():
            self.findings[Finding(kind, str(op), _line())] = None

    def is_capturing(self):
        return self._trace is not None

    def reporting(self, kind, name, function):
        """A patch for a function that is no op."""

        def reported(*args, **kwargs):
            self.report(kind, name)
            return function(*args, **kwargs)

        return mock.patch(name, reported)

    @contextmanager
    def capturing(self, inputs):
        self._names = {self._address(tensor): name for name, tensor in inputs.items()}
        generators = {"random": random.getstate, "numpy.random": lambda: pickle.dumps(np.random.get_state())}
        before = {name: state() for name, state in generators.items()}
        self._trace = []
        try:
            with (
                # A function mode is off inside a call that it handles, so it would miss the whole backward pass.
                mock.patch("torch._tensor.has_torch_function_unary", lambda _: False),
                mock.patch("torch.autograd.has_torch_function", lambda _: False),
                _BeforeDispatch(self.report),
            ):
                yield self._trace
        finally:
            self._trace = None
        for name, state in generators.items():
            if state() != before[name]:
                self.findings[Finding(HOST_RANDOM, name, "an unknown line")] = None

    def _address(self, tensor):
        self._alive.append(storage := tensor.untyped_storage())
        return storage._cdata

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op, args, kwargs):
        device, host, numbers = [], [], list(kwargs)
        for leaf in _leaves((*args, *kwargs.values())):
            if not isinstance(leaf, Tensor):
                numbers.append(repr(leaf))  # so that NaN equals itself, and 1 does not equal 1.0
            elif leaf.is_meta:
                device.append(leaf)
                numbers.append(None)
            elif leaf.numel():  # checkpointing passes an empty one around
                host.append(leaf)
                numbers.append((leaf.dtype, repr(leaf.item()) if leaf.ndim == 0 else leaf.shape))
        on_device = bool(device) or kwargs.get("device") == META
        layouts, numbers = tuple((one.shape, one.stride(), one.dtype) for one in device), tuple(numbers)

        if device and _synchronises(op, args, kwargs):
            self.report(SYNCHRONISATION, op)
            return _on_ones(op, args, kwargs)
        if not on_device:
            if torch.Tag.nondeterministic_seeded in op.tags:
                self.report(HOST_RANDOM, op)
            elif op._schema.is_mutable or any(one.ndim for one in host):  # a replay would leave it out
                self.report(HOST_TENSOR, op)
            return op(*args, **kwargs)
        if host and (any(one.ndim for one in host) or not _takes_as_number(op, args)):
            self.report(HOST_TENSOR, op)

        result = None if op is aten._fused_adamw_.default else on_meta(op, args, kwargs)
        if self.is_capturing():
            # What the pass did not make, a graph finds by its address.
            addresses = [self._address(one) for one in device]
            storages = tuple(
                (self._names.get(at, at), one.storage_offset()) for at, one in zip(addresses, device, strict=True)
            )
            self._trace.append(_Call(op, layouts, numbers, storages, _line()))
            for number, output in enumerate(_leaves([result])):
                if isinstance(output, Tensor) and (address := self._address(output)) not in addresses:
                    self._names[address] = (len(self._trace), number)
        return result


@functools.cache
def _names_a_device(code):
    constants = [
        one for value in code.co_consts for one in (value if isinstance(value, tuple | frozenset) else [value])
    ]
    return "cuda" in constants or "meta" in constants


class _BeforeDispatch(TorchFunctionMode):
    """Sees what never reaches the dispatcher on meta: Python data that becomes a tensor, and reads of the device."""

    def __init__(self, report):
        super().__init__()
        self._report = report

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("is_cuda", "is_meta", "device"):
                self._check_branch(attribute)
        elif name in ("__getitem__", "__setitem__") and args[0].is_meta:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(index, list | tuple | range | np.ndarray) for index in indices):
                self._report(HOST_TENSOR, name)
            if name == "__setitem__" and isinstance(args[2], int | float):
                args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype))  # as torch does for CUDA, and not meta
        result = function(*args, **kwargs)
        if function in _CONSTRUCTORS and result.is_meta:
            data = (*args, kwargs.get("data", kwargs.get("obj")))[name == "new_tensor"]
            if not torch.is_tensor(data) and result.numel():
                self._report(HOST_TENSOR, name)
        return result

    def _check_branch(self, attribute):
        code = sys._getframe(2).f_code
        if not code.co_filename.startswith(_SKIPPED_FILES) and (attribute != "device" or _names_a_device(code)):
            self._report(DEVICE_BRANCH, attribute)
