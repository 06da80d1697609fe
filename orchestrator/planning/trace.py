"""One forward and backward pass without checkpointing, from which the memory under any checkpointing follows."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.job import Train
from orchestrator.models import blocks
from orchestrator.models.objectives import objective_of
from orchestrator.models.objectives.user_loss import UserLoss
from orchestrator.models.trainable import TrainableModel, trainable_parameters
from orchestrator.models.types import Inputs
from orchestrator.planning.meta import META, Allocation, AsOnCuda, Tally


@dataclass
class Segment:
    """A call that diffusers could checkpoint, or what lies between two."""

    block: nn.Module | None
    inputs: set[Allocation] = field(default_factory=set)
    """Its arguments that are tensors, which a checkpoint saves."""
    saved: set[Allocation] = field(default_factory=set)
    peaks: list[int] = field(default_factory=lambda: [0, 0])
    """Of all the pass's tensors, while this runs forwards and while it runs backwards."""
    starts: list[int] = field(default_factory=lambda: [0, 0])
    """The same as each of the two begins."""
    forward_flops: int = 0
    forward_kernels: int = 0


class Activations(NamedTuple):
    saved: float
    """Bytes, at the end of the forward pass."""
    peak: float


@dataclass(frozen=True)
class Trace:
    segments: list[Segment]
    rows: int
    flops: int
    kernels: int
    offloadable: bool
    """Whether each of the denoiser's blocks has its weights read only inside its own call."""
    loss_bytes: int = 0
    """Of the tensors that a user's loss holds."""

    def activations(self, recomputes: Callable[[nn.Module], bool], rows: int, casts: bool = True) -> Activations:
        """Without `casts`, no copies of the weights are saved: FSDP2 gathers them in the pass's own precision."""
        scale, plain, kept = rows / self.rows, set[Allocation](), set[Allocation]()
        before_plain, before, peak = 0, 0.0, 0.0

        def size(allocations: Collection[Allocation]) -> float:
            return sum(one.size * (scale if one.per_sample else casts) for one in allocations)

        for segment in self.segments:
            recomputed = segment.saved and segment.block is not None and recomputes(segment.block)
            own = segment.saved - plain
            fixed = sum(one.size for one in own if not one.per_sample)
            saved, (forward, backward) = sum(one.size for one in own), segment.peaks
            if recomputed:  # first it saves nothing, and then it runs again beside the gradients
                inputs = sum(one.size for one in segment.inputs - plain - kept)
                forward = forward - saved + max(0, segment.starts[1] + inputs - segment.starts[0])
            most = max(forward, backward)
            peak = max(peak, before + casts * fixed + scale * (most - before_plain - fixed))
            before_plain += saved
            before += size(new := (segment.inputs if recomputed else segment.saved) - kept)
            plain |= own
            kept |= new
        return Activations(before, max(before, peak))


def trace(
    model: TrainableModel, train: Train, inputs: Inputs, dtype: torch.dtype, own_loss: UserLoss | None = None
) -> Trace:
    """The model, the inputs and any loss of the user's are on the meta device."""
    segments, objective = [Segment(None)], objective_of(model.family, train, META)
    objective.train_loss = own_loss or objective.train_loss
    repeated = blocks.blocks_in_all(model.denoisers)
    owners = {id(one.untyped_storage()): block for block in repeated for one in block.parameters() if one.ndim > 1}
    weights = {
        id(one.untyped_storage())
        for one in (*model.parameters(), *model.buffers(), *(own_loss.tensors if own_loss else ()))
    }
    running, read_outside, current = list[nn.Module](), list[Tensor](), segments[0]

    backward = False

    def watch(tensor: Tensor) -> None:
        if (owner := owners.get(id(tensor.untyped_storage()))) is not None and owner not in running:
            read_outside.append(tensor)

    def allocations(*tensors: Any) -> set[Allocation]:
        for tensor in (one for one in tensors if id(one.untyped_storage()) not in weights):
            tally.given(tensor, per_sample=False)  # if it is not known yet, it is a table that the model keeps
        return set(filter(None, map(tally.allocation_of, tensors)))

    def switch(segment: Segment) -> None:
        nonlocal current
        current.peaks[backward] = max(current.peaks[backward], tally.peak)
        segment.starts[backward] = segment.starts[backward] or tally.live
        tally.peak, current = tally.live, segment

    def call(block: nn.Module, *arguments: object, **options: object) -> object:
        segments.append(segment := Segment(block, allocations(*filter(torch.is_tensor, arguments))))
        switch(segment)
        flops, kernels = tally.flops, tally.kernels
        result = block(*arguments, **options)
        segment.forward_flops, segment.forward_kernels = tally.flops - flops, tally.kernels - kernels
        segments.append(Segment(None))
        switch(segments[-1])
        return result

    def pack(tensor: Tensor) -> tuple[Tensor, Segment]:
        current.saved |= allocations(tensor)
        return tensor.detach(), current

    def unpack(packed: Any) -> Tensor:
        switch(packed[1])
        return packed[0]

    def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
        with AsOnCuda(dtype):
            return model(noisy, timesteps, inputs)

    for parameter in trainable_parameters(model).values():
        parameter.grad = torch.empty_like(parameter)
    blocks.set_checkpointing(model, call)
    with ExitStack() as stack, Tally(watch) as tally, torch.enable_grad():
        for block in repeated:
            stack.enter_context(block.register_forward_pre_hook(partial(_note, running.append)))
            stack.enter_context(block.register_forward_hook(partial(_note, running.remove)))
        for tensor in inputs.values():
            tally.given(tensor)
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            loss = (objective.loss(predict, inputs) * inputs["weights"]).sum()
        switch(current)
        owners.clear()
        backward = True
        loss.backward()
        switch(current)
    return Trace(segments, len(inputs["weights"]), tally.flops, tally.kernels, not read_outside)


def _note(record: Callable[[nn.Module], None], block: nn.Module, *_: object) -> None:
    record(block)
