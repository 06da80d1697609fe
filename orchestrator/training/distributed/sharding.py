"""FSDP2: each rank holds a part of the denoiser's weights, gradients and optimiser state.

The optimiser and the average work on each rank's own rows as on whole tensors, and a checkpoint holds whole tensors, so
a run carries on with any number of workers, sharded or not.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from orchestrator.logs import log
from orchestrator.models.method import Method
from orchestrator.models.trainable import blocks_of, trainable_parameters
from orchestrator.models.types import Inputs
from orchestrator.training.distributed.gathering import Gatherer, rows_of
from orchestrator.training.step import TrainStep


class ShardedTrainStep(TrainStep):
    """Every forward and backward pass is a collective, so all ranks make equally many."""

    _filler: Inputs | None = None

    def _place(self) -> dict[str, nn.Parameter]:
        self._loss_factor = self.world.size  # FSDP averages over the ranks, and the step wants the sum
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.world.device.type)  # type: ignore[arg-type]
        reduced = torch.bfloat16 if self.train.compress_gradients == "bf16" else torch.float32
        policy = MixedPrecisionPolicy(self.precision.dtype, reduced, cast_forward_inputs=False)
        model, outline = self.model, self.model.outline
        self.gatherer, self.model.outline = Gatherer(self.world), None
        unread = {name: one for name, one in model.named_parameters() if outline and one in outline.stored}
        if not outline and self.world.rank == 0:
            log.info(f"Each worker loads the whole denoiser first: {_why_whole(self.model.method)}.")
        for module in [one for denoiser in model.denoisers for one in (*blocks_of(denoiser), denoiser)]:
            # One block at a time has room on the device, as in a forward pass, and FSDP keeps this rank's rows of it.
            blank = [one for one in module.parameters() if outline and one in outline.stored]
            for one in blank:
                one.data = torch.empty(one.shape, dtype=one.dtype, device=self.world.device)
            sharded = fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
            sharded.set_force_sum_reduction_for_comms(True)  # gloo cannot average
            for one in blank:
                one.data = one.new_zeros(()).expand(one.shape)
        if outline:
            placed = dict[str, Any](model.named_parameters())
            outline.read({one: placed[name].detach().to_local() for name, one in unread.items()}, self.rows_of)
        self._sharded = dict[str, Any](trainable_parameters(self.model))
        return {name: nn.Parameter(one.detach().to_local()) for name, one in self._sharded.items()}

    def _attach(self, name: str, gradient: Tensor) -> None:
        super()._attach(name, gradient)
        self._sharded[name].grad = self._as_sharded(name, gradient)

    def _as_sharded(self, name: str, rows: Tensor) -> DTensor:
        like = self._sharded[name]
        return DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def rows_of(self, length: int) -> range:
        return rows_of(length, self.world.rank, self.world.size)

    def align(self, inputs: Inputs | None, failed: bool) -> tuple[Inputs | None, bool]:
        working, failures = self.world.totals([inputs is not None, failed])
        if failures or not working:
            return None, bool(failures)
        if self._filler is None:
            on_host = inputs and {name: one.cpu() for name, one in inputs.items()}
            self._filler = self._weightless(next(filter(None, self.world.gather(on_host))))
        if inputs and 2 * inputs["clean"].numel() <= self._filler["clean"].numel():  # a long clip is a dear filler
            self._filler = self._weightless(inputs)
        return inputs or self._filler, False

    def _weightless(self, example: Inputs) -> Inputs:
        weightless = {**example, "weights": torch.zeros_like(example["weights"])}
        return {name: one.to(self.world.device, copy=True) for name, one in weightless.items()}

    def reduce_gradients(self) -> None:
        self.world.all_reduce(self.flat_grads[-1:])

    def _norm(self) -> Tensor:
        squares = super()._norm().square()
        self.world.all_reduce(squares)
        return squares.sqrt()


def _why_whole(method: Method) -> str:
    if method.model.from_scratch:
        return "its weights are drawn, and not read"
    if not method.builds_on_outline:
        return f"a new {method.title} begins from its weights"
    return "only safetensors in diffusers' layout are read by rows"
