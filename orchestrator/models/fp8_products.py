"""Matrix products with a weight in fp8.

Each is an operator of its own, which torch.compile does not look into. Otherwise it would keep the forward pass's
upcast weight for the backward pass, and would ask Triton for a type that it lacks before Ada.
"""

from functools import cache
from math import prod

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.text import first_line

E4M3 = torch.float8_e4m3fn
_MULTIPLE = 16  # of a weight's sides, for cuBLAS
_FIRST_CAPABILITY = (8, 9)
_TRIAL_TOLERANCE = 0.02  # the result's rounding to bf16 makes 0.002


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows in e4m3, each over the type's whole range, and the fp32 column by which to multiply them."""
    # torch.compile would make a global float into an input, as a tensor on the host.
    largest, least = torch.finfo(E4M3).max, torch.finfo(torch.float32).tiny
    scale = (rows.abs().amax(-1, keepdim=True).float() / largest).clamp(min=least)
    return (rows / scale).to(E4M3), scale


def _shape(x: Tensor, weight: Tensor, transposed: bool) -> tuple[int, ...]:
    return (*x.shape[:-1], weight.shape[0 if transposed else 1])


@torch.library.custom_op("orchestrator::upcast_product", mutates_args=())
def _upcast_product(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    upcast, rows = weight.to(x.dtype).mul_(scale[:, None]), x.reshape(-1, x.shape[-1])
    output = torch.nn.functional.linear(rows, upcast if transposed else upcast.T, bias)
    return output.view(_shape(x, weight, transposed))


@_upcast_product.register_fake
def _(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return x.new_empty(_shape(x, weight, transposed))


@torch.library.custom_op("orchestrator::fp8_product", mutates_args=())
def _fp8_product(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """With one scale for each matrix, which is the form that all GPUs with fp8 have. fp16 could not hold the sums."""
    rows, columns = x.reshape(-1, x.shape[-1]), weight if transposed else weight.T
    one = torch.ones((), dtype=torch.float32, device=x.device)
    rows, padded = _laid_out(rows, 0), _laid_out(columns, -len(columns) % _MULTIPLE)
    with torch.autocast(x.device.type, enabled=False):  # on a CPU it may be made of products that autocast would lower
        output = torch._scaled_mm(rows, padded.T, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return output[:, : len(columns)].contiguous().view(_shape(x, weight, transposed))


@_fp8_product.register_fake
def _(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return x.new_empty(_shape(x, weight, transposed), dtype=torch.bfloat16)


def _laid_out(matrix: Tensor, more_rows: int) -> Tensor:
    """Row after row, with zeros up to a multiple's length. As bytes, for which every device has these kernels."""
    raw, padding = matrix.view(torch.uint8), (0, -matrix.shape[1] % _MULTIPLE, 0, more_rows)
    return (torch.nn.functional.pad(raw, padding) if any(padding) else raw).contiguous().view(E4M3)


@register_flop_formula([torch.ops.orchestrator.upcast_product, torch.ops.orchestrator.fp8_product])
def _flops(x: torch.Size, weight: torch.Size, *_: object, **__: object) -> int:
    return 2 * prod(x[:-1]) * prod(weight)


def upcast_product(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`x` times the scaled weight or its transpose, in the type of `x`."""
    output: Tensor = torch.ops.orchestrator.upcast_product(x, weight, scale, bias, transposed)
    return output


def rounded_product(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    """`x` times the unscaled weight or its transpose, in bf16.

    Each token has its own scale, so the batch's others do not affect it. Scaling lies outside the operator, so that
    torch.compile can fuse it.
    """
    tokens, scale = rounded(x)
    output: Tensor = torch.ops.orchestrator.fp8_product(tokens, weight, transposed)
    return output.mul_(scale)


@torch.compiler.assume_constant_result
def can_multiply(device: torch.device) -> bool:
    """The first call for a device tries it, and waits for the result."""
    return _passes_trial(device)


@cache
def _passes_trial(device: torch.device) -> bool:
    if device.type == "meta":
        return True
    if reason := _obstacle(device):
        log.warning(
            f"model.fp8_matmul has no effect, because {reason}. The weights are still held in fp8. "
            "Remove the setting, or use a GPU from the RTX 40 series, the L4 or the H100 on."
        )
    return not reason


def _obstacle(device: torch.device) -> str | None:
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < _FIRST_CAPABILITY:
        return f"a GPU of compute capability {capability[0]}.{capability[1]} cannot multiply in fp8"
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(72, 40, generator=generator).to(E4M3)
    for transposed, matrix in ((True, weight.T), (False, weight)):
        x = torch.randn(19, len(matrix), generator=generator).to(E4M3)
        try:
            got = _fp8_product(x.to(device), weight.to(device), transposed).cpu()
        except RuntimeError as error:
            if memory.ran_out(error):
                raise
            return f"a trial product in fp8 failed ({first_line(error)})"
        expected = x.double() @ matrix.double()
        if not (difference := (got - expected).norm() / expected.norm()) <= _TRIAL_TOLERANCE:
            return f"a trial product in fp8 differed from the plain one by {difference:.0%}"
    return None
