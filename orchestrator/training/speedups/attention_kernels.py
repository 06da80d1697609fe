"""Recording a pass's calls of scaled dot-product attention, and trying torch's kernels on calls like them."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from orchestrator.models import memory
from orchestrator.models.compiling import Outcome
from orchestrator.training.speedups.graphs import CudaRecorder
from orchestrator.training.speedups.layouts import Layout

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_MOST_VALUES = 1 << 24  # of a copy's query, unless one sample has more
_ROUNDS, _REPEATS = 3, 5


@dataclass(frozen=True)
class Call:
    layouts: tuple[Layout, ...]
    """Of the query, the key, the value and any mask."""
    options: tuple[tuple[str, Any], ...]
    mask: Tensor | None = field(compare=False)

    @property
    def drops(self) -> bool:
        return bool(dict(self.options).get("dropout_p"))


class Recording(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = Counter[Call]()

    def __torch_function__(self, function: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        if function is scaled_dot_product_attention:
            options = dict(zip(_ARGUMENTS, given, strict=False)) | (named or {})
            *tensors, mask = (options.pop(name, None) for name in _ARGUMENTS[:4])
            layouts = (Layout.of(one) for one in (*tensors, mask) if one is not None)
            self.calls[Call(tuple(layouts), tuple(options.items()), None if mask is None else mask.detach())] += 1
        return function(*given, **named or {})


class Copy:
    """A call with random values, and with fewer samples if it is large. It draws from no shared generator."""

    def __init__(self, call: Call, device: torch.device, autocast: Callable[[], torch.autocast]) -> None:
        self._options, self._autocast, self._device = dict(call.options), autocast, device
        query, key, value = call.layouts[:3]
        rows = max(1, _MOST_VALUES // torch.Size(query.shape[1:]).numel())
        random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
        fewer = (one._replace(shape=(min(rows, one.shape[0]), *one.shape[1:])) for one in (query, key, value))
        self._inputs = [one.filled(random) for one in fewer]
        self._mask = call.mask[:rows] if call.mask is not None and call.mask.ndim == len(query.shape) else call.mask
        shape = (*self._inputs[0].shape[:-1], value.shape[-1])
        self._gradient = random(shape, dtype=value.dtype)
        self.share = shape[0] / query.shape[0]
        """Of the call's samples."""

    def _run(self) -> Sequence[Tensor]:
        with torch.enable_grad():
            query, key, value = inputs = [one.detach().requires_grad_() for one in self._inputs]
            with self._autocast():
                output = scaled_dot_product_attention(query, key, value, self._mask, **self._options)
            return output.detach(), *torch.autograd.grad(output, inputs, self._gradient.to(output.dtype))

    def outcome(self, backend: SDPBackend | None) -> Outcome | None:
        """Of that kernel, or of torch's choice. None if the kernel cannot take the call."""
        try:
            with warnings.catch_warnings(action="ignore"), _only(backend):  # torch warns of each reason
                parts = self._run()
        except RuntimeError as error:
            if backend is None or memory.ran_out(error) or not _is_refusal(error):
                raise
            return None
        return dict(zip(("output", "query's gradient", "key's gradient", "value's gradient"), parts, strict=True))

    def seconds(self, backend: SDPBackend | None, recorder: CudaRecorder | None) -> float:
        """Forward and backward. With a recorder it is timed as a graph, where the cost of a launch does not count."""
        with _only(backend):
            run: Callable[[], object] = self._run
            if recorder:
                recorder.rehearse(cast(Callable[[], None], run))
                run = recorder.capture(self._run)
            seconds = min(self._timed(run) for _ in range(_ROUNDS))
        if recorder:
            del run
            recorder.reset()
        return seconds

    def _timed(self, run: Callable[[], object]) -> float:
        wait = torch.cuda.current_stream(self._device).synchronize if self._device.type == "cuda" else lambda: None
        wait()
        began = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        wait()
        return (time.perf_counter() - began) / _REPEATS


def _only(backend: SDPBackend | None) -> Any:
    return nullcontext() if backend is None else sdpa_kernel(backend)


def _is_refusal(error: RuntimeError) -> bool:
    """As opposed to a kernel that accepts a call and then fails, which torch would not pass over."""
    return "No available kernel" in str(error) or "No viable backend" in str(error)
