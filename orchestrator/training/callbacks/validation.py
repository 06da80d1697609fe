"""The held-out loss and the sample grids. The ranks share the work, and none of it touches the training's state."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from PIL import Image

from orchestrator.errors import Outage
from orchestrator.logs import log
from orchestrator.models import sampling
from orchestrator.models.sampling import SampleRequest
from orchestrator.models.types import ModelMixin, Tensors
from orchestrator.runfolder.stored import Damaged
from orchestrator.seeding import seed_for
from orchestrator.sources.images import conditioning
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.loop import StepResult

_GOLDEN = (5**0.5 - 1) / 2


class Validator(Callback):
    def __init__(self, state: TrainState, metrics: MetricsLogger, held_out: list[tuple[int, Tensors]]) -> None:
        """`held_out` has this rank's micro-batches, on the host: each one's position, and the denoiser's inputs."""
        super().__init__(state)
        job, family, settings = self.job, state.config.family, self.job.validation
        self._metrics, self._family, self._inputs, self._train_step = metrics, family, state.inputs, state.train_step
        self._held_out = held_out
        self.latest: int | None = None
        """The last step whose validation was begun."""
        prompts = settings.prompts if family.captioned else [""]
        side, kind = job.data.resolutions[0], job.data.sets[0].conditioning
        controls = [conditioning.for_sampling(path, side, kind) for path in settings.controls]
        pairs = [pair for pair in itertools.zip_longest(prompts, controls) for _ in range(int(settings.images))]
        self._requests = [
            SampleRequest(prompt, seed_for(job.train.seed, "grid", number), control)
            for number, (prompt, control) in enumerate(pairs)
        ]

    def on_train_begin(self) -> None:
        step = self.state.cursor.step
        if step == 0 and (loss := self._validate()) is not None:
            self._metrics.write({"step": 0, "epoch": 0, "workers": self.world.size, "validation_loss": loss})
        elif self._metrics.validation_owed and (loss := self._validate()) is not None:
            self._metrics.journals.amend(step, {"validation_loss": loss})
            if self._metrics.trackers:
                self._metrics.trackers.log({"step": step, "validation_loss": loss})

    def on_step_end(self, result: StepResult) -> None:
        every = self.job.validation.every
        if result.step.last or (every and result.step.number % every == 0):
            line = self._metrics.take_line()  # first, so that a step which is not finite is not validated
            loss = None
            try:
                loss = self._validate()
            finally:  # the step is whole without it
                self._metrics.write(line if loss is None else line | {"validation_loss": loss})

    def _validate(self) -> float | None:
        if self.job.validation.holdout or self._requests:
            self.latest = self.state.cursor.step
        with self.state.timer.during("validation"):
            loss, grid = self.loss(), self.grid()
            if self.state.sharded:
                self.world.receipt().confirm()
            if self.world.rank == 0 and loss is not None:
                log.info(f"step {self.state.cursor.step}  validation loss {loss:.5f}")
            try:
                if self.world.rank == 0 and grid is not None:
                    self._save(grid, self.state.cursor.step)
            except (OSError, Outage) as error:  # no grid is worth the steps since the last checkpoint
                log.warning(f"A sample grid could not be saved ({getattr(error, 'strerror', None) or error}).")
            except Damaged as error:
                log.warning(f"{error} before-after.png is not drawn. Delete the damaged file, or restore it.")
        return loss

    def _save(self, grid: Image.Image, step: int) -> None:
        if self._metrics.trackers:
            self._metrics.trackers.show(grid, step)
        self.folder.grid(step).write(sampling.png(grid))
        if step and self.folder.grid(0).exists():
            both = sampling.grid([self.folder.read_grid(0), grid], columns=1)
            zoom = max(1, 128 // self.job.data.resolutions[0])
            both = both.resize((both.width * zoom, both.height * zoom), Image.Resampling.NEAREST)
            (self.folder.samples / "before-after.png").write(sampling.png(both))

    def loss(self) -> float | None:
        """The mean loss of the held-out samples, each at its own fixed noise and timestep."""
        if not self.job.validation.holdout:
            return None
        total = weight = 0.0
        with self._evaluating():
            for own in itertools.chain(itertools.starmap(self._on_device, self._held_out), itertools.repeat(None)):
                inputs, _ = self._train_step.align(own, False)
                if inputs is None:
                    break
                total += self._train_step.with_room(partial(self._train_step.loss_sum, inputs)).item()
                weight += inputs["weights"].sum().item()
        total, weight = self.world.totals([total, weight])
        return total / weight if weight else None

    def _on_device(self, position: int, on_host: Tensors) -> Tensors:
        # Steps of the golden ratio cover the timesteps evenly, however few samples there are.
        rows = torch.arange(len(on_host["weights"]), dtype=torch.float64) + position * len(on_host["weights"])
        inputs = on_host | {"quantiles": ((rows + 1) * _GOLDEN % 1).float()}
        return {name: tensor.to(self.world.device) for name, tensor in inputs.items()}

    def grid(self) -> Image.Image | None:
        if not self._requests:
            return None
        world, settings = self.world, self.job.validation
        requests = self._requests[world.rank :: world.size]
        if self.job.train.shard:  # each pass is a collective, so a rank with fewer images draws a spare one
            requests += self._requests[: len(self._requests[:: world.size]) - len(requests)]
        try:
            drawn = self._train_step.with_room(partial(self._draw, requests)) if requests else []
        except torch.OutOfMemoryError:
            if self.job.train.shard:  # the other ranks are inside a collective
                raise
            drawn = []
        everyone = world.gather(drawn)
        if not all(everyone[: len(self._requests)]):
            if world.rank == 0:
                log.info("The sample grid does not fit in the GPU's memory. Draw it later with 'orchestrator sample'.")
            return None
        ordered = [everyone[number % world.size][number // world.size] for number in range(len(self._requests))]
        return sampling.grid(ordered, int(settings.images) if self._family.captioned and settings.images != 1 else 8)

    def _draw(self, requests: Sequence[SampleRequest]) -> list[Image.Image]:
        settings, side, precision = self.job.validation, self.job.data.resolutions[0], self._train_step.precision
        if precision.name == "fp32":  # the pipeline's latents take the encoders' precision, which may be lower
            precision = replace(precision, name=self._inputs.encoder.precision if self._family.encoders else "fp32")
        with self._evaluating(), self._inputs.all_on_device() as encoders, precision.autocast(), ExitStack() as stack:
            if precision.name == "fp16":
                _keep_precision(encoders, stack)
            pipeline = self._train_step.model.pipeline(encoders)
            steps, guidance = settings.inference_steps, float(settings.guidance_scale)
            return sampling.generate(self._family, pipeline, requests, side, steps, guidance)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        ema = self._train_step.ema
        self._train_step.model.eval()
        try:
            with torch.no_grad(), ema.swapped_in() if ema else nullcontext():
                yield
        finally:
            self._train_step.model.train()


def _keep_precision(encoders: Mapping[str, torch.nn.Module], stack: ExitStack) -> None:
    """Until the stack closes, the encoders run outside autocast, since VAEs and T5 overflow in fp16."""

    def guard(module: ModelMixin, name: str) -> None:
        method = getattr(module, name)

        def call(*given: object, **options: object) -> object:
            cast = [one.to(module.dtype) if torch.is_tensor(one) and one.is_floating_point() else one for one in given]
            with torch.autocast(module.device.type, enabled=False):
                return method(*cast, **options)

        setattr(module, name, call)
        stack.callback(delattr, module, name)

    for name in ("encode", "decode") if "vae" in encoders else ():
        guard(encoders["vae"], name)
    for module in encoders["text_encoder"].children() if "text_encoder" in encoders else ():
        guard(module, "forward")
