"""The held-out loss and the sample grids. The ranks share the work, and none of it touches the training's state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from PIL import Image

from orchestrator.job import Job
from orchestrator.models import pictures
from orchestrator.models.family import Family
from orchestrator.schedule.chance import seed_for
from orchestrator.training.encoders import Encoders
from orchestrator.training.stepper import Stepper
from orchestrator.training.team import Team

_GOLDEN = (5**0.5 - 1) / 2

HeldOut = Sequence[tuple[int, dict[str, torch.Tensor]]]
"""This rank's held-out micro-batches: each one's position, and the denoiser's inputs."""


class Validator:
    def __init__(
        self, job: Job, family: Family, held_out: HeldOut, encoders: Encoders, stepper: Stepper, team: Team
    ) -> None:
        self._job, self._family, self._encoders, self._stepper, self._team = job, family, encoders, stepper, team
        self._held_out = held_out
        settings = job.validation
        prompts = settings.prompts if family.captioned else [""]
        prompts = [prompt for prompt in prompts for _ in range(int(settings.images))]
        self._wanted = [(prompt, seed_for(job.train.seed, "grid", number)) for number, prompt in enumerate(prompts)]

    def loss(self) -> float | None:
        """The mean loss of the held-out samples, each at its own fixed noise and timestep."""
        if not self._job.validation.holdout:
            return None
        total = weight = 0.0
        with self._evaluating():
            for position, on_host in self._held_out:
                inputs = {name: tensor.to(self._team.device) for name, tensor in on_host.items()}
                # Steps of the golden ratio cover the timesteps evenly, however few samples there are.
                slots = torch.arange(len(inputs["weights"]), dtype=torch.float64) + position * len(inputs["weights"])
                inputs["quantiles"] = ((slots + 1) * _GOLDEN % 1).float().to(self._team.device)
                total += self._stepper.with_room(partial(self._stepper.loss_sum, inputs)).item()
                weight += inputs["weights"].sum().item()
        total, weight = self._team.totals([total, weight])
        return total / weight if weight else None

    def grid(self) -> Image.Image | None:
        if not self._wanted:
            return None
        team, settings = self._team, self._job.validation
        wanted = self._wanted[team.rank :: team.size]
        everyone = team.gather(self._stepper.with_room(partial(self._draw, wanted)) if wanted else [])
        ordered = [everyone[number % team.size][number // team.size] for number in range(len(self._wanted))]
        return pictures.grid(ordered, int(settings.images) if self._family.captioned and settings.images != 1 else 8)

    def _draw(self, wanted: Sequence[tuple[str, int]]) -> list[Image.Image]:
        settings, side, precision = self._job.validation, self._job.data.resolutions[0], self._stepper.precision
        if precision.name == "fp32":  # the pipeline's latents take the encoders' precision, which may be lower
            precision = replace(precision, name=self._encoders.encoder.precision if self._family.encoders else "fp32")
        with self._evaluating(), self._encoders.borrowed() as encoders, precision.autocast():
            pipeline = self._family.pipeline(self._stepper.denoiser, encoders)
            return pictures.generate(
                self._family, pipeline, wanted, side, settings.inference_steps, settings.guidance_scale
            )

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._stepper.denoiser.eval()
        with torch.no_grad():
            yield
        self._stepper.denoiser.train()
