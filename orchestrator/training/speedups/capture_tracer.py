"""Tracing a pass on the `meta` device, for what would break its capture as a CUDA graph or make its replay wrong.

Kernels are not run. An op that synchronises inside is found only if torch tags it so, or `_may_synchronise` lists it.
"""

import functools
import os
import pickle
import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.models.types import Inputs
from orchestrator.planning.meta import META, on_meta

SYNCHRONISATION = "host synchronisation"
HOST_TENSOR = "host tensor"
HOST_RANDOM = "random draw on the host"
CHANGED_NUMBER = "number that differs between steps"
CHANGED_TENSOR = "tensor that is replaced between steps"
CHANGED_OPS = "op or shape that differs between steps"
DEVICE_BRANCH = "branch on the device's type"

CPU, aten = torch.device("cpu"), torch.ops.aten
_SKIPPED_FILES = (os.path.dirname(torch.__file__) + os.sep, __file__)
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
INDEX_PUTS = (aten.index_put, aten.index_put_, aten._index_put_impl_)
_FILLS = (aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_)


class Finding(NamedTuple):
    kind: str
    op: str
    line: str
    """The innermost one outside torch, as `file:number`. For autograd's own ops, it is the call of `backward`."""

    def __repr__(self) -> str:
        return f"{self.kind}: {self.op} at {self.line}"


class NeedsValues(BaseException):
    """With the `Finding`. It passes through the traced code's own `except Exception`."""


class Call(NamedTuple):
    op: torch._ops.OpOverload
    layouts: tuple
    numbers: tuple
    """All arguments but device tensors, and the values of 0-dim host tensors, which a kernel gets as numbers."""
    storages: tuple
    line: str


def differences(first: Sequence[Call], second: Sequence[Call]) -> list[Finding]:
    """A graph repeats the first trace, so the second must equal it."""
    found: dict[Finding, None] = {}
    for one, other in zip_longest(first, second):
        if not (one and other) or (one.op, one.layouts) != (other.op, other.layouts):
            call = one or other
            return [*found, Finding(CHANGED_OPS, str(call.op), call.line)]  # the rest is no longer aligned
        if one.numbers != other.numbers:
            found[Finding(CHANGED_NUMBER, str(one.op), one.line)] = None
        if one.storages != other.storages:
            found[Finding(CHANGED_TENSOR, str(one.op), one.line)] = None
    return list(found)


def _leaves(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        if isinstance(value, list | tuple):
            yield len(value)
            yield from _leaves(value)
        else:
            yield value


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _is_masked_fill(op: Any, args: Any) -> bool:
    """`tensor[mask] = number`, which torch makes into `masked_fill_`."""
    if op.overloadpacket not in INDEX_PUTS:
        return False
    indices, value = [one for one in args[1] if one is not None], args[2]
    return len(indices) == 1 and _is_mask(indices[0]) and value.is_cpu and value.numel() == 1 and not any(args[3:4])


@functools.cache
def _may_synchronise(op: Any) -> bool:
    tagged = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
    return tagged or op.overloadpacket in (aten._to_copy, aten.copy_, aten._linalg_check_errors, *INDEX_PUTS, *_FILLS)


def _synchronises(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this op on device tensors makes the host wait for a value, in its CUDA kernel."""
    if not _may_synchronise(op):
        return False
    packet = op.overloadpacket
    if packet is aten._to_copy:
        return kwargs.get("device") == CPU
    if packet is aten.copy_:
        return args[0].is_cpu
    if packet is aten.index or packet in INDEX_PUTS:
        return any(map(_is_mask, args[1])) and not _is_masked_fill(op, args)
    if packet is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    if packet in _FILLS:
        return torch.is_tensor(args[-1]) and args[-1].is_meta  # the kernel takes it as a number
    return True


def _takes_as_number(op: Any, args: Any) -> bool:
    """Whether the CUDA kernel gets a 0-dim host tensor as an argument. Other ops, `where` among them, copy it."""
    packet = op.overloadpacket
    pointwise = torch.Tag.pointwise in op.tags and packet is not aten.where
    return pointwise or packet in (aten.fill_, *_FILLS) or _is_masked_fill(op, args)


class Tracer(TorchDispatchMode):
    """Outside `capturing` it finds nothing, so that libraries may fill their caches as they do in a rehearsal."""

    skipped_files: tuple[str, ...] = _SKIPPED_FILES

    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[Finding, None] = {}
        self._trace: list[Call] | None = None
        self._names: dict[int, Hashable] = {}  # of the storages that this pass was given or has made, by address
        self._alive: list[object] = []  # so that no address is used twice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against it slows each op

    def line(self) -> str:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(self.skipped_files):
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def without_values(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """In place of an op that needs them."""
        raise NeedsValues(Finding(SYNCHRONISATION, str(op), self.line()))

    def report(self, kind: str, op: object) -> None:
        if self.is_capturing():
            self.findings[Finding(kind, str(op), self.line())] = None

    def is_capturing(self) -> bool:
        return self._trace is not None

    @contextmanager
    def capturing(self, inputs: Inputs) -> Iterator[list[Call]]:
        self._names = {self._address(tensor): name for name, tensor in inputs.items()}
        generators: dict[str, Callable[[], object]] = {"random": random.getstate}
        generators["numpy.random"] = lambda: pickle.dumps(np.random.get_state())
        before = {name: state() for name, state in generators.items()}
        self._trace = []
        try:
            with _BeforeDispatch(self.report):
                yield self._trace
        finally:
            self._trace = None
        for name, state in generators.items():
            if state() != before[name]:
                self.findings[Finding(HOST_RANDOM, name, "an unknown line")] = None

    def _address(self, tensor: Tensor) -> int:
        self._alive.append(storage := tensor.untyped_storage())
        return storage._cdata

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device, host, numbers = list[Tensor](), list[Tensor](), list[object](kwargs)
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
        layouts = tuple((one.shape, one.stride(), one.dtype) for one in device)

        if device and _synchronises(op, args, kwargs):
            self.report(SYNCHRONISATION, op)
            return self.without_values(op, args, kwargs)
        if not on_device:
            if torch.Tag.nondeterministic_seeded in op.tags:
                self.report(HOST_RANDOM, op)
            elif op._schema.is_mutable or any(one.ndim for one in host):  # a replay would leave it out
                self.report(HOST_TENSOR, op)
            return op(*args, **kwargs)
        if host and (any(one.ndim for one in host) or not _takes_as_number(op, args)):
            self.report(HOST_TENSOR, op)

        result = None if op is aten._fused_adamw_.default else on_meta(op, args, kwargs)
        if self._trace is not None:
            # What the pass did not make, a graph finds by its address.
            addresses = [self._address(one) for one in device]
            storages = tuple(
                (self._names.get(at, at), one.storage_offset()) for at, one in zip(addresses, device, strict=True)
            )
            self._trace.append(Call(op, layouts, tuple(numbers), storages, self.line()))
            for number, output in enumerate(_leaves([result])):
                if isinstance(output, Tensor) and (address := self._address(output)) not in addresses:
                    self._names[address] = (len(self._trace), number)
        return result


@functools.cache
def _names_a_device(code: CodeType) -> bool:
    constants = [
        one for value in code.co_consts for one in (value if isinstance(value, tuple | frozenset) else [value])
    ]
    return "cuda" in constants or "meta" in constants


class _BeforeDispatch(TorchFunctionMode):
    """Sees what never reaches the dispatcher on meta: Python data that becomes a tensor, and reads of the device."""

    def __init__(self, report: Callable[[str, object], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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

    def _check_branch(self, attribute: str) -> None:
        code = sys._getframe(2).f_code
        if not code.co_filename.startswith(_SKIPPED_FILES) and (attribute != "device" or _names_a_device(code)):
            self._report(DEVICE_BRANCH, attribute)
