"""Filling the compile cache in a child process, while training goes on. The worker then only traces and loads.

A thread cannot do it: while torch traces, it patches `nn.Module` and switches modes for the whole process. The child
gets no weights or samples, only their layouts. Whatever becomes of it, the worker compiles and compares as without it.
"""

import fcntl
import io
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from orchestrator.models.compiling import cache_folder, replacing, with_varying_sizes
from orchestrator.training.precision import Precision
from orchestrator.training.speedups import int8
from orchestrator.training.speedups.attention import preferring
from orchestrator.training.speedups.block_kinds import Arguments
from orchestrator.training.speedups.layouts import Layout

COMMAND = (sys.executable, "-m", __name__)
_LEAST_FREE, _CONTEXT = 6e9, 1e9  # bytes. CUDA's own lie outside torch's limit


class Order(NamedTuple):
    precision: Precision
    attention: Sequence[str]
    varying: tuple[bool, bool]
    """Images, and captions."""
    memory: float
    """The bytes that the child may allocate on a GPU."""


def spare_memory(device: torch.device) -> float:
    """What a child may take, or 0. As much stays free, and a quarter of the worker's own, for buckets still to come."""
    if device.type != "cuda":
        return 0
    free = torch.cuda.mem_get_info(device)[0]
    return free / 2 - _CONTEXT if free >= max(_LEAST_FREE, torch.cuda.memory_reserved(device) / 2) else 0


class _Writer(pickle.Pickler):
    """Leaves out tensors' values, and modules' hooks."""

    def __init__(self, file: IO[bytes], block: nn.Module) -> None:
        super().__init__(file)
        attributes = (item for one in block.modules() for item in vars(one).items())
        self._hooks = {id(own) for name, own in attributes if "_hooks" in name and isinstance(own, dict)}
        self._tensors: list[Tensor] = []  # so that no two have one id

    def persistent_id(self, value: Any) -> object:
        if type(value) is Tensor:
            self._tensors.append(value)
            # An argument's offset enters the cache's key. A weight's does not, and is large if it is offloaded.
            layout = Layout.of(value) if value.is_meta else Layout.of(value)._replace(offset=0)
            return id(value), layout, value.requires_grad
        return "hooks" if id(value) in self._hooks else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter):  # torch would make plain ones of bitsandbytes'
            return _parameter, (type(value), value.data, value.requires_grad), vars(value), None, None, _fill
        return NotImplemented


def _parameter(kind: type[nn.Parameter], data: Tensor, trains: bool) -> Tensor:
    return Tensor._make_subclass(kind, data, trains)


def _fill(parameter: nn.Parameter, attributes: dict[str, Any]) -> None:
    vars(parameter).update(attributes)


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._device, self._tensors = device, dict[int, Tensor]()

    def persistent_load(self, name: Any) -> object:
        if name == "hooks":
            return OrderedDict()
        key, layout, trains = name
        if key not in self._tensors:
            self._tensors[key] = layout.filled(partial(torch.zeros, device=self._device)).requires_grad_(trains)
        return self._tensors[key]


def described(block: nn.Module, arguments: Arguments) -> bytes:
    _Writer(file := io.BytesIO(), block).dump((block, arguments))
    return file.getvalue()


def compile_described(order: Order, description: bytes) -> None:
    """As the step would call the block, since all of that enters the cache's key."""
    block, (given, named) = _Reader(description, order.precision.device).load()
    with torch.no_grad(), order.precision.autocast():
        block(*given, **named)  # torch sets its order of attention kernels at their first use, over any other
    forwards = {block: with_varying_sizes(block.forward, *order.varying)} | int8.forwards_in(block)
    with preferring(order.attention), replacing(forwards), torch.autograd.set_multithreading_enabled(False):
        with order.precision.autocast():
            outputs = [one for one in tree_leaves(block(*given, **named)) if one is not None and one.requires_grad]
        torch.autograd.backward(outputs, [torch.zeros_like(one) for one in outputs])


class Precompiler:
    def __init__(self, order: Order, descriptions: Sequence[bytes]) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile() as file:
            pickle.dump((order, descriptions, torch.get_num_threads()), file)
            file.seek(0)
            self._child = subprocess.Popen(
                [*COMMAND, str(file.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # the worker meets any error of the compiler's again, and tells of it
                pass_fds=[file.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._child.poll()

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()


def _end_with_parent() -> None:
    os.read(0, 1)  # which returns when the pipe's other end closes
    os._exit(1)


def _main(file: IO[bytes]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    order, descriptions, threads = pickle.load(file)
    torch.set_num_threads(threads)
    device = order.precision.device
    with open(cache_folder() / f"precompiling-{device.index}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # workers that share a GPU have all counted on the same free memory
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_per_process_memory_fraction(order.memory / torch.cuda.mem_get_info()[1])
        for description in descriptions:
            compile_described(order, description)


if __name__ == "__main__":
    _main(os.fdopen(int(sys.argv[1]), "rb"))
