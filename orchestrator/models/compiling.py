"""torch.compile for a model's blocks. It applies to a shape of input once it has matched the plain model there.

Blocks of one kind share their compiled code, and the sizes that differ between buckets are symbols in it. So each
kind compiles once, which is far quicker than compiling the whole model, or each bucket.
"""

import functools
import inspect
import os
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.first_use import COMPILE, FirstUse
from orchestrator.logs import log
from orchestrator.models import memory
from orchestrator.models.blocks import blocks_in
from orchestrator.text import first_line

Outcome = Mapping[str, Tensor]
Forward = Callable[..., Any]
_VARIANTS = 4096  # of one class's code, which has one for each width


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


def cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch keeps its work in a temporary folder, which a reboot empties.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(home, "orchestrator", "compiled")
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])


@functools.cache
def _keep_convolutions_dynamic() -> None:
    """Inductor 2.13 fixes a convolution's height and width as it lowers the backward pass, and then calls torch's own
    kernel all the same. Earlier versions call that straight away, as this does."""
    from torch._inductor import lowering

    backward = torch.ops.aten.convolution_backward.default
    lowering.register_lowering(backward, type_promotion_kind=None)(lowering.fallback_handler(backward))


def _compiled(function: Forward) -> Forward:
    from torch._dynamo import config

    cache_folder()
    _keep_convolutions_dynamic()
    config.recompile_limit = config.accumulated_recompile_limit = _VARIANTS
    options: dict[str, Any] = {
        "fallback_random": True,  # so that dropout draws alike
        "triton.mix_order_reduction": False,  # it would compile again on each side of 4,096 tokens
        "layout_optimization": torch.cuda.is_available(),  # on CPU it fixes the sizes of a convolution
    }
    # Only marked sizes are symbols. With `dynamic=True` all would be, and two that happen to be equal would be one.
    return torch.compile(function, dynamic=False, options=options)


def _varying_axes(name: str, tensor: Tensor, tokens_first: bool = False) -> tuple[int, ...]:
    """Those of a block's argument that count tokens or pixels, by diffusers' conventions."""
    last = tensor.ndim - 1
    if name.endswith(("mask", "index")):
        return (last,)
    if tokens_first:
        return (int("rotary" in name),)
    if tensor.ndim > 3:
        return (last - 1, last)
    return (last - 1,) if tensor.ndim == 3 or "rotary" in name else ()


def _varying_in_wan(name: str, tensor: Tensor) -> tuple[int, ...]:
    """Tokens come second. Rows vary too, since the micro-batches of short clips share a pass."""
    if name == "rotary_emb":
        return (1,)
    has_tokens = name == "hidden_states" or tensor.ndim == 4  # the 5B has a timestep for each
    return (0, 1) if has_tokens else (0,)


def with_varying_sizes(forward: Forward, images: bool, captions: bool) -> Forward:
    """Compiled, for any size of image or any length of caption."""
    compiled, names = _compiled(forward), list(inspect.signature(forward).parameters)
    if not (images or captions):
        return compiled
    config: Any = torch.compiler.config
    tokens_first = "rotary_pos_emb" in names  # ERNIE-Image's blocks
    is_wan = names == ["hidden_states", "encoder_hidden_states", "temb", "rotary_emb"]
    numbers = ",".join(f"L['{name}']" for name in ("height", "width") if name in names)

    def call(*given: Any, **named: Any) -> Any:
        for name, value in (*zip(names, given, strict=False), *named.items()):
            for tensor in value if isinstance(value, tuple | list) else [value]:
                if isinstance(tensor, Tensor) and is_wan:
                    torch._dynamo.maybe_mark_dynamic(tensor, _varying_in_wan(name, tensor))
                elif isinstance(tensor, Tensor) and (captions or not name.startswith("encoder_")):
                    torch._dynamo.maybe_mark_dynamic(tensor, _varying_axes(name, tensor, tokens_first))
        with config.patch(dynamic_sources=numbers) if numbers else nullcontext():
            return compiled(*given, **named)

    return call


@contextmanager
def replacing(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """The blocks' hooks run as before, outside these."""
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


def _plain(outcome: Callable[[], Outcome], first_use: FirstUse) -> Outcome:
    """A lack of memory is raised once the use has closed, since the caller may find room and go on."""
    with first_use.of(COMPILE):
        try:
            return outcome()
        except RuntimeError as error:
            if not memory.ran_out(error):
                raise
            lack = error.with_traceback(None)
    raise lack


class Compiled:
    def __init__(self, title: str, tolerance: float, captions_vary: bool = False, has_references: bool = False) -> None:
        self.title, self._tolerance, self.captions_vary = title, tolerance, captions_vary
        self._has_references = has_references
        self._forwards: dict[nn.Module, Forward] = {}
        self._only: Collection[nn.Module] | None = None
        self.wanted: set[Hashable] = set()
        """The sizes of image to compile for."""
        self.verified: set[Hashable] = set()
        self.failed = False
        self.seconds = 0.0
        """Spent on compiling and comparing."""
        self.trial: Callable[[Hashable, Sequence[nn.Module], Callable[[], Outcome], FirstUse], None] | None = None
        """Takes the place of the next `verify`, to choose the blocks."""

    def images_vary(self, sizes: int) -> bool:
        """Among this many sizes of image. References have sizes of their own."""
        return sizes > 1 or self._has_references

    def want(self, sizes: Collection[Hashable]) -> None:
        if len(self.wanted) == 1 and not self.wanted.issuperset(sizes):
            self.verified = set()  # the code so far is for one size
        self.wanted.update(sizes)

    def choose(self, blocks: Collection[nn.Module] | None) -> None:
        """Compile only these from now on, or with None all. Every shape is compared again."""
        self._only, self.verified = blocks, set()

    def give_up(self) -> None:
        self.failed, self.verified = True, set()

    def is_new(self, size: Hashable, shapes: Hashable) -> bool:
        return size in self.wanted and shapes not in self.verified and not self.failed

    def verify(
        self, shapes: Hashable, modules: Sequence[nn.Module], outcome: Callable[[], Outcome], first_use: FirstUse
    ) -> None:
        """Compile, unless the code for other shapes serves, and compare. Any failure ends compiling."""
        if trial := self.trial:
            self.trial = None
            trial(shapes, modules, outcome, first_use)
            return
        began = time.perf_counter()
        # The first pass in channels-last layout, which has kernels of its own.
        if not is_finite(expected := _plain(outcome, first_use)):
            return  # an fp16 overflow shows nothing
        with first_use.of(COMPILE):
            lasting = True
            try:
                if not self.verified:
                    self._forwards = self._compile(modules)
                self.verified.add(shapes)
                with self.used_for(shapes):
                    reason = mismatch(expected, outcome(), self._tolerance, "compiled")
            except Exception as error:  # a missing C compiler, an operation that Triton lacks, too little memory
                reason = f"compiler failed ({first_line(error) or type(error).__name__})"
                lasting = not memory.ran_out(error)
            self.seconds += time.perf_counter() - began
            if reason:
                first_use.synchronize()  # raises after an error that the process cannot survive
                self.verified.discard(shapes)
                self.failed = True
                log.info(f"Going on without compiling {self.title} further, because the {reason}.")
                if lasting:
                    first_use.failed(COMPILE, f"the {reason}")

    def _compile(self, modules: Sequence[nn.Module]) -> dict[nn.Module, Forward]:
        blocks = [block for module in modules for block in blocks_in(module)] if self._only is None else self._only
        images_vary = self.images_vary(len(self.wanted))
        return {one: with_varying_sizes(one.forward, images_vary, self.captions_vary) for one in blocks}

    def used_for(self, shapes: Hashable) -> AbstractContextManager[None]:
        """Outside, the model is as it was, so that validation and sampling compile nothing."""
        return replacing(self._forwards if shapes in self.verified else {})
