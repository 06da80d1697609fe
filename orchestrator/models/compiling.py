"""torch.compile for a model's blocks. It applies to chosen sizes of input, once it has matched the plain model there.

Blocks of one class and shape share their compiled code, so this is far quicker than compiling the whole model.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from orchestrator.first_use import COMPILE, FirstUse
from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.text import first_line

Outcome = Mapping[str, Tensor]
_VARIANTS = 4096  # of one block's code: each width at each bucket


def mismatch(expected: Outcome, got: Outcome, tolerance: float, whose: str) -> str | None:
    for name, tensor in expected.items():
        wanted, own = (one if one.dtype == torch.float64 else one.float() for one in (tensor, got[name]))
        if not (difference := (own - wanted).norm()) <= tolerance * wanted.norm():
            return f"{whose} {name} differed from the eager one by {difference / wanted.norm():.1%}"
    return None


def is_finite(outcome: Outcome) -> bool:
    return all(part.isfinite().all() for part in outcome.values())


def to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """A transformer's blocks, or the residual and attention blocks inside a UNet's or a VAE's."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from _blocks(child)
        elif not name.endswith("samplers"):
            for member in child:
                if hasattr(member, "resnets"):
                    yield from _blocks(member)
                elif member is not None and any(member.children()):
                    yield member


def _compiled(function: Callable[..., object]) -> Callable[..., object]:
    from torch._dynamo import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch keeps its work in a temporary folder, which a reboot empties.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(home, "orchestrator", "compiled")
    config.recompile_limit = config.accumulated_recompile_limit = _VARIANTS
    return torch.compile(function, dynamic=False, options={"fallback_random": True})  # so that dropout draws alike


class Compiled:
    def __init__(self, title: str, tolerance: float) -> None:
        self._title, self._tolerance = title, tolerance
        self._forwards: dict[nn.Module, Callable[..., object]] = {}
        self.wanted: set[Hashable] = set()
        """The sizes of input to compile for."""
        self.verified: set[Hashable] = set()
        self.failed = False

    def is_new(self, size: Hashable, shapes: Hashable) -> bool:
        return size in self.wanted and shapes not in self.verified and not self.failed

    def verify(
        self, shapes: Hashable, modules: Sequence[nn.Module], outcome: Callable[[], Outcome], first_use: FirstUse
    ) -> None:
        """Compile for these shapes, and compare. Any failure ends compiling."""
        with first_use.of(COMPILE):
            expected = outcome()  # the first pass in channels-last layout, which has kernels of its own
            if not is_finite(expected):
                return  # an fp16 overflow shows nothing
            lasting = True
            try:
                blocks = [block for module in modules for block in _blocks(module)]
                self._forwards = self._forwards or {block: _compiled(block.forward) for block in blocks}
                self.verified.add(shapes)
                with self.used_for(shapes):
                    reason = mismatch(expected, outcome(), self._tolerance, "compiled")
            except Exception as error:  # a missing C compiler, an operation that Triton lacks, too little memory
                reason = f"compiler failed ({first_line(error) or type(error).__name__})"
                lasting = not memory.ran_out(error)
            if reason:
                first_use.synchronize()  # raises after an error that the process cannot survive
                self.verified.discard(shapes)
                self.failed = True
                log.info(f"Going on without compiling {self._title} further, because the {reason}.")
                if lasting:
                    first_use.failed(COMPILE, f"the {reason}")

    @contextmanager
    def used_for(self, shapes: Hashable) -> Iterator[None]:
        """Outside, the model is as it was, so that validation and sampling compile nothing."""
        forwards = self._forwards if shapes in self.verified else {}
        before = {block: vars(block).get("forward") for block in forwards}
        for block, forward in forwards.items():
            block.forward = forward
        try:
            yield
        finally:
            for block, own in before.items():
                if own:
                    block.forward = own
                else:
                    del block.forward
