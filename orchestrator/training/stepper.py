"""One optimiser step: add up the micro-batches' gradients, exchange them once, and update the weights."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from orchestrator.job import Train
from orchestrator.models.denoisers import trainable
from orchestrator.models.family import Family
from orchestrator.schedule import Step
from orchestrator.training.graphs import CudaRecorder, GraphedPass
from orchestrator.training.precision import LossScale, Precision
from orchestrator.training.team import Team

T = TypeVar("T")
_ALIGNMENT = 64  # floats; vectorised kernels want each gradient to start on a boundary


def learning_rate(train: Train, step: Step) -> float:
    """A function of the run's progress alone, so the number of workers and restarts cannot change it."""
    decay = {"constant": 1, "linear": 1 - step.progress, "cosine": (1 + math.cos(math.pi * step.progress)) / 2}
    return train.learning_rate * min(1, step.number / max(1, train.warmup_steps)) * decay[train.lr_schedule]


class Stepper:
    """Nothing here makes the host wait for the GPU, except the capture of a new bucket."""

    def __init__(
        self,
        family: Family,
        denoiser: nn.Module,
        train: Train,
        precision: Precision,
        team: Team,
        say: Callable[[str], None],
    ) -> None:
        self.denoiser, self.precision = denoiser.to(team.device), precision
        self._family, self._train, self._team = family, train, team
        self._objective = family.objective().to(team.device)
        self.parameters = trainable(denoiser)
        self.scale = LossScale(precision)
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), train.learning_rate, train.betas, train.epsilon, train.weight_decay, fused=True
        )

        # Every gradient is a view of one buffer, whose last element is the loss, so one collective exchanges all.
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in self.parameters.values()]
        self.sums = torch.zeros(sum(sizes) + 1, device=team.device)
        self._gradients = []
        for parameter, piece in zip(self.parameters.values(), self.sums[:-1].split(sizes), strict=True):
            parameter.grad = piece[: parameter.numel()].as_strided(parameter.shape, parameter.stride())
            self._gradients.append(parameter.grad)

        # A recomputed block must repeat its dropout, which needs the generator's state, which a graph cannot read.
        replays_dropout = train.gradient_checkpointing and any(
            isinstance(module, nn.Dropout) and module.p > 0 for module in denoiser.modules()
        )
        if train.gradient_checkpointing:
            denoiser.enable_gradient_checkpointing(  # type: ignore[operator]
                lambda block, *inputs: torch.utils.checkpoint.checkpoint(
                    block, *inputs, use_reentrant=False, preserve_rng_state=replays_dropout
                )
            )
        self.graphs: GraphedPass | None = None
        if team.device.type == "cuda" and train.cuda_graphs:
            tolerance = 5e-3 if precision.name == "fp32" else 5e-2  # attention's backward pass sums in no fixed order
            self.graphs = GraphedPass(self.add_gradients, self.sums, CudaRecorder(team.device), tolerance, say)
            if replays_dropout:
                self.graphs.release("gradient checkpointing cannot be captured together with dropout")

    def loss_sum(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The weighted sum of a micro-batch's losses."""

        def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
            with self.precision.autocast():
                return self._family.predict(self.denoiser, noisy, timesteps, inputs)

        timesteps = self._objective.timesteps(inputs["quantiles"])
        return (self._objective.losses(predict, inputs["clean"], inputs["noise"], timesteps) * inputs["weights"]).sum()

    def add_gradients(self, inputs: Mapping[str, Tensor]) -> None:
        loss = self.loss_sum(inputs)
        (loss * self.scale.factor).backward()
        self.sums[-1:].add_(loss.detach())

    def accumulate(self, inputs: Mapping[str, Tensor], seed: int) -> bool:
        """Add a micro-batch to the step; `seed` decides its dropout. Returns whether it ran as a graph."""
        device = self._team.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator

        def reseed() -> None:
            generator.manual_seed(seed)

        if self.graphs:
            return self.graphs(inputs, reseed)
        reseed()
        self.add_gradients(inputs)
        return False

    def with_room(self, work: Callable[[], T], recurring: bool = False) -> T:
        """Do other work on the device. If it runs out of memory, the graphs give theirs up, and it is tried again."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if not (self.graphs and self.graphs.holds_memory):
                raise
        self.graphs.release("the encoders need their memory" if recurring else None)
        return work()

    def exchange(self) -> None:
        self._team.add_up(self.sums)

    @torch.no_grad()
    def update(self, samples: int, rate: float) -> Tensor:
        """Apply the mean gradient of `samples` real samples.

        Returns the loss and the gradient's norm before clipping, in a tensor that the device fills when it gets there.
        """
        if not samples:
            return torch.full((2,), math.nan)
        divisor = samples * self.scale.factor
        norm = torch.nn.utils.get_total_norm(self._gradients) / divisor
        result = torch.stack([self.sums[-1] / samples, norm])
        clip = (self._train.max_grad_norm / (norm + 1e-6)).clamp(max=1) if self._train.max_grad_norm else 1
        self.sums.mul_(clip / divisor)
        overflowed = ~norm.isfinite()
        self.optimizer.found_inf = overflowed.float()  # type: ignore[attr-defined]  # the fused kernel then does nothing
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.scale.update(overflowed)
        self.sums.zero_()
        return result.to("cpu", non_blocking=True)
