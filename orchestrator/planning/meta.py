"""Running a model on the `meta` device as CUDA would run it, and counting the bytes and FLOPs of that.

Fake CUDA tensors would bring CUDA's own autocast, but in a CPU build of torch autograd ends the process on them.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

META = torch.device("meta")
# Of the lists in torch's documentation of CUDA autocast, what diffusion models call.
_LOWERED = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "einsum", "scaled_dot_product_attention"}
_LOWERED |= {"matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"}
_RAISED = {"layer_norm", "group_norm", "rms_norm", "softmax", "interpolate", "pow", "__pow__", "rsqrt", "exp", "sum"}
_LAYOUTS: dict[Hashable, list[tuple[torch.Size, tuple[int, ...], torch.dtype] | None]] = {}


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from tensors_in(value.values() if isinstance(value, dict) else value)


class AsOnCuda(TorchFunctionMode):
    """Autocast to `dtype`, and attention by a kernel that never holds the scores."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._casts = dict.fromkeys(_LOWERED, dtype) | dict.fromkeys(_RAISED, torch.float32)
        if dtype == torch.float32:
            self._casts = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if dtype := self._casts.get(name):

            def cast(value: object) -> object:
                return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

            args, kwargs = [cast(one) for one in args], {key: cast(one) for key, one in kwargs.items()}
        return (_attention if name == "scaled_dot_product_attention" else func)(*args, **kwargs)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any
) -> Tensor:
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True)[0]


@dataclass(eq=False)
class Allocation:
    size: int
    per_sample: bool
    """Whether it comes of the inputs, and so grows with the micro-batch. A weight's cast does not."""


class Tally(TorchDispatchMode):
    """Counts what runs inside it, on any device. Tensors from outside count only once they are `given`."""

    def __init__(self, watch: Callable[[Tensor], None] = lambda _: None) -> None:
        """`watch` is shown each tensor that an operator reads."""
        super().__init__()
        self.flops = self.kernels = self.live = self.peak = 0
        self._watch, self._allocations = watch, dict[int, Allocation]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and torch's guard against it slows each operator

    def allocation_of(self, tensor: Tensor) -> Allocation | None:
        return self._allocations.get(id(tensor.untyped_storage()))

    def given(self, tensor: Tensor, per_sample: bool = True) -> None:
        if (address := id(storage := tensor.untyped_storage())) not in self._allocations:
            self._allocations[address] = Allocation(storage.nbytes(), per_sample)
            weakref.finalize(storage, self._freed, address)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)

    def _freed(self, address: int) -> None:
        self.live -= self._allocations.pop(address).size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            read = list(tensors_in((args, kwargs := kwargs or {})))
            for tensor in read:
                self._watch(tensor)
            result = on_meta(op, args, kwargs) if any(one.is_meta for one in read) else op(*args, **kwargs)
            if formula := flop_registry.get(op.overloadpacket):
                self.flops += formula(*args, **kwargs, out_val=result)
            if _allocates(op):
                self.kernels += 1
                per_sample = any(one and one.per_sample for one in map(self.allocation_of, read))
                for tensor in tensors_in([result]):
                    self.given(tensor, per_sample)
            return result


@functools.cache
def _allocates(op: Any) -> bool:
    returns = op._schema.returns
    new = all(one.alias_info is None and str(one.type) == "Tensor" for one in returns)
    return bool(returns) and new and not op._schema.is_mutable and op is not torch.ops.aten._unsafe_view.default


@functools.cache
def _only_writes_values(op: Any) -> bool:
    fills = torch.Tag.pointwise in op.tags or torch.Tag.nondeterministic_seeded in op.tags
    return fills and op.overloadpacket.__name__.endswith("_")


def _described(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Most meta kernels are written in Python, and each block would run the same ones again."""
    if _only_writes_values(op):
        return args[0]
    if not _allocates(op):
        return op(*args, **kwargs)
    if (layouts := _LAYOUTS.get(key := (op, _described(args), _described(list(kwargs.items()))))) is None:
        result = op(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        if all(one is None or one.is_meta for one in outputs):
            _LAYOUTS[key] = [None if one is None else (one.shape, one.stride(), one.dtype) for one in outputs]
        return result
    outputs = tuple(one and torch.empty_strided(one[0], one[1], dtype=one[2], device=META) for one in layouts)
    return outputs if len(outputs) > 1 else outputs[0]
