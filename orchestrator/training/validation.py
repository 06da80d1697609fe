"""The held-out loss and the sample grids. The ranks share the work, and none of it touches the training's state."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image

from orchestrator.job import Job
from orchestrator.models import sampling
from orchestrator.models.family import Family
from orchestrator.models.sampling import SampleRequest
from orchestrator.seeding import seed_for
from orchestrator.sources.images import conditioning
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.encoders import Encoders
from orchestrator.training.step import TrainStep

_GOLDEN = (5**0.5 - 1) / 2

HeldOut = Sequence[tuple[int, dict[str, torch.Tensor]]]
"""This rank's held-out micro-batches: each one's position, and the denoiser's inputs."""


class Validator:
    def __init__(
        self,
        job: Job,
        family: Family,
        held_out: HeldOut,
        encoders: Encoders,
        train_step: TrainStep,
        world: DistributedContext,
    ) -> None:
        self._job, self._family, self._encoders, self._train_step, self._world = (
            job,
            family,
            encoders,
            train_step,
            world,
        )
        self._held_out = held_out
        settings = job.validation
        prompts = settings.prompts if family.captioned else [""]
        side, kind = job.data.resolutions[0], job.data.sets[0].conditioning
        controls = [conditioning.for_sampling(path, side, kind) for path in settings.controls]
        pairs = [pair for pair in itertools.zip_longest(prompts, controls) for _ in range(int(settings.images))]
        self._wanted = [
            SampleRequest(prompt, seed_for(job.train.seed, "grid", number), control)
            for number, (prompt, control) in enumerate(pairs)
        ]

    def loss(self) -> float | None:
        """The mean loss of the held-out samples, each at its own fixed noise and timestep."""
        if not self._job.validation.holdout:
            return None
        total = weight = 0.0
        with self._evaluating():
            for own in itertools.chain(itertools.starmap(self._on_device, self._held_out), itertools.repeat(None)):
                inputs, _ = self._train_step.together(own, False)
                if inputs is None:
                    break
                total += self._train_step.with_room(partial(self._train_step.loss_sum, inputs)).item()
                weight += inputs["weights"].sum().item()
        total, weight = self._world.totals([total, weight])
        return total / weight if weight else None

    def _on_device(self, position: int, on_host: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        # Steps of the golden ratio cover the timesteps evenly, however few samples there are.
        slots = torch.arange(len(on_host["weights"]), dtype=torch.float64) + position * len(on_host["weights"])
        inputs = on_host | {"quantiles": ((slots + 1) * _GOLDEN % 1).float()}
        return {name: tensor.to(self._world.device) for name, tensor in inputs.items()}

    def grid(self, say: Callable[[str], None]) -> Image.Image | None:
        if not self._wanted:
            return None
        world, settings = self._world, self._job.validation
        wanted = self._wanted[world.rank :: world.size]
        if self._job.train.shard:  # each pass is a collective, so a rank with fewer pictures draws a spare one
            wanted += self._wanted[: len(self._wanted[:: world.size]) - len(wanted)]
        try:
            drawn = self._train_step.with_room(partial(self._draw, wanted)) if wanted else []
        except torch.OutOfMemoryError:
            if self._job.train.shard:  # the other ranks are inside a collective
                raise
            drawn = []
        everyone = world.gather(drawn)
        if not all(everyone[: len(self._wanted)]):
            if world.rank == 0:
                say("The sample grid does not fit in the GPU's memory. Draw it later with 'orchestrator sample'.")
            return None
        ordered = [everyone[number % world.size][number // world.size] for number in range(len(self._wanted))]
        return sampling.grid(ordered, int(settings.images) if self._family.captioned and settings.images != 1 else 8)

    def _draw(self, wanted: Sequence[SampleRequest]) -> list[Image.Image]:
        settings, side, precision = self._job.validation, self._job.data.resolutions[0], self._train_step.precision
        if precision.name == "fp32":  # the pipeline's latents take the encoders' precision, which may be lower
            precision = replace(precision, name=self._encoders.encoder.precision if self._family.encoders else "fp32")
        with self._evaluating(), self._encoders.borrowed() as encoders, precision.autocast(), ExitStack() as stack:
            if precision.name == "fp16":
                _keep_precision(encoders, stack)
            pipeline = self._train_step.model.pipeline(encoders)
            return sampling.generate(
                self._family, pipeline, wanted, side, settings.inference_steps, float(settings.guidance_scale)
            )

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        ema = self._train_step.ema
        self._train_step.model.eval()
        try:
            with torch.no_grad(), ema.in_place_of_the_weights() if ema else nullcontext():
                yield
        finally:
            self._train_step.model.train()


def _keep_precision(encoders: Mapping[str, Any], stack: ExitStack) -> None:
    """Until the stack closes, the encoders run outside autocast, since VAEs and T5 overflow in fp16."""

    def guard(module: Any, name: str) -> None:
        method = getattr(module, name)

        def call(*given: Any, **options: Any) -> Any:
            cast = [one.to(module.dtype) if torch.is_tensor(one) and one.is_floating_point() else one for one in given]
            with torch.autocast(module.device.type, enabled=False):
                return method(*cast, **options)

        setattr(module, name, call)
        stack.callback(delattr, module, name)

    for name in ("encode", "decode") if "vae" in encoders else ():
        guard(encoders["vae"], name)
    for module in encoders.get("text_encoder", {}).values():
        guard(module, "forward")
