"""The held-out loss, the sample grids and their scores. None of it touches the training's state."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image

from orchestrator.errors import ExplainedError, JobError, Outage
from orchestrator.logs import log
from orchestrator.models import sampling
from orchestrator.models.mp4 import Video
from orchestrator.models.sampling import Drawn, SampleRequest
from orchestrator.models.types import Inputs, ModelMixin, Tensor, Tensors
from orchestrator.runfolder import pictures
from orchestrator.runfolder.metric_names import NOISE_BANDS
from orchestrator.runfolder.stored import Damaged
from orchestrator.seeding import seed_for
from orchestrator.training import sample_requests
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.callbacks.users import UserCallbacks
from orchestrator.training.loop import StepResult
from orchestrator.training.own_code.scores import Scorer

_GOLDEN = (5**0.5 - 1) / 2


class Validator(Callback):
    def __init__(
        self, state: TrainState, metrics: MetricsLogger, users: UserCallbacks, held_out: list[tuple[int, Tensors]]
    ) -> None:
        """`held_out` has this rank's micro-batches, on the host: each one's position, and the denoiser's inputs."""
        super().__init__(state)
        job, family, settings = self.job, state.config.family, self.job.validation
        self._metrics, self._family, self._inputs, self._train_step = metrics, family, state.inputs, state.train_step
        self._users, self._held_out = users, held_out
        self._scorer, self._failed = Scorer(job, self.folder, self.world.device, state.train_step.copies), set[str]()
        self.latest: int | None = None
        """The last step whose validation was begun."""
        each = int(settings.images) if settings.prompts or not family.captioned else 0

        def usual_seed(prompt: int, within: int) -> int:
            return seed_for(job.train.seed, "grid", prompt * each + within)

        self._requests = sample_requests.build(job, family, settings.pictures, settings.controls, each, usual_seed)

    def on_train_begin(self) -> None:
        step = self.state.cursor.step
        if step == 0 or self._metrics.validation_owed:
            self.validate()
        if self._metrics.validation_owed:
            self._metrics.journals.join_last(step)

    def on_step_end(self, result: StepResult) -> None:
        every = self.job.validation.every
        if result.step.last or (every and result.step.number % every == 0):
            self.validate()

    def on_train_end(self, finished: bool) -> None:
        if error := self._train_step.loss_error:  # no step follows that would raise it
            log.warning(f"The last held-out loss could not be computed. {error}")

    def validate(self) -> None:
        """The latest step, unless that has been done."""
        step = self.state.cursor.step
        self._metrics.open_line()  # first, so that a step which is not finite is not validated
        if self.latest == step:
            return
        if self.job.validation.has_held_out or self._requests:
            self.latest = step
        try:
            with self.state.timer.during("validation"):
                values, images = self.loss(), self.images()
                if self.state.sharded:
                    self.world.receipt().confirm()
                if self.world.rank == 0 and images:
                    self._show(images, step)
                values |= self._scores(images, step)
            self._metrics.add(values)
            if self.world.rank == 0 and (shown := [name for name in values if name not in NOISE_BANDS]):
                titles = {"validation_loss": "validation loss"}
                log.info("  ".join([f"step {step}", *(f"{titles.get(one, one)} {values[one]:.5f}" for one in shown)]))
            if self.latest == step:
                self._users.on_validation_end(images)
        finally:  # the step is whole without it
            self._metrics.flush()

    def _scores(self, images: Sequence[Drawn], step: int) -> dict[str, float]:
        """A metric that fails before the first step is an error. Later, none is worth stopping the run."""
        if not (images and self.job.validation.metrics):
            return {}
        prompts = [request.prompt for request in self._requests]
        scores, failures = self.world.broadcast(lambda: self._scorer(images, prompts, step))
        self._metrics.scored |= scores.keys()
        if failures and not step:
            self.state.shared_error = JobError(f"{failures[0]} Mend it, or take it out of validation.metrics.")
            raise self.state.shared_error
        for failure in failures if self.world.rank == 0 else ():
            if (title := failure.partition(" failed ")[0]) not in self._failed:
                self._failed.add(title)
                log.warning(f"{failure} The run goes on, without that score wherever it fails.")
        return scores

    def _show(self, images: Sequence[Drawn], step: int) -> None:
        each = int(self.job.validation.images)
        grid = sampling.grid(images, each if self._family.captioned and each != 1 else 8)
        try:
            self._save(grid, images, step)
        except (OSError, Outage) as error:  # no grid is worth the steps since the last checkpoint
            log.warning(f"A sample grid could not be saved ({getattr(error, 'strerror', None) or error}).")
        except Damaged as error:
            log.warning(f"{error} before-after.png is not drawn. Delete the damaged file, or restore it.")

    def _save(self, grid: Image.Image, images: Sequence[Drawn], step: int) -> None:
        videos = {at: one.content for at, one in enumerate(images) if isinstance(one, Video)}
        if self._metrics.trackers:
            self._metrics.trackers.show(grid, step, {at: (self._requests[at].prompt, videos[at]) for at in videos})
        self.folder.grid(step).write(sampling.png(grid))
        settings = [request.settings for request in self._requests]
        try:
            pictures.write(
                self.folder,
                step,
                settings,
                lambda at: sampling.png(sampling.poster(images[at]), settings[at] | {"step": step}),
                [request.reference_images for request in self._requests],
                videos,
            )
        except (OSError, ExplainedError) as error:
            log.warning(f"The single sample pictures could not be saved ({getattr(error, 'strerror', None) or error}).")
        if step and self.folder.grid(0).exists():
            both = sampling.grid([self.folder.read_grid(0), grid], columns=1)
            sides = (max(sampling.poster(one).size) for one in images)
            zoom = max(1, 128 // max(self.job.data.resolutions[0], *sides))
            both = both.resize((both.width * zoom, both.height * zoom), Image.Resampling.NEAREST)
            (self.folder.samples / "before-after.png").write(sampling.png(both))

    def loss(self) -> dict[str, float]:
        """The mean loss of the held-out samples, each at its own fixed noise and timestep, and that of each band."""
        if not self.job.validation.has_held_out:
            return {}
        sums = np.zeros((1 + len(NOISE_BANDS), 2))  # of the weighted losses and of the weights: all, then each band
        with self._evaluating():
            for own in itertools.chain(itertools.starmap(self._on_device, self._held_out), itertools.repeat(None)):
                inputs, _ = self._train_step.align(own, False)
                if inputs is None:
                    break
                for passed in self._train_step.for_each_expert(inputs):
                    losses, levels = self._train_step.with_room(partial(self._losses, passed))
                    weighted, weights = losses * passed["weights"], passed["weights"]
                    sums[0] += weighted.sum().item(), weights.sum().item()
                    bands = (levels * len(NOISE_BANDS)).long().clamp(0, len(NOISE_BANDS) - 1)
                    np.add.at(sums[1:], bands.tolist(), torch.stack([weighted, weights], 1).tolist())
        everyone = np.reshape(self.world.totals(sums.ravel().tolist()), sums.shape).tolist()
        named = zip(["validation_loss", *NOISE_BANDS], everyone, strict=True)
        return {name: total / weight for name, (total, weight) in named if weight}

    def _losses(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each sample's loss, as `TrainStep.loss_sum` adds them up, and its noise level from 0 to 1."""
        step, seen = self._train_step, []

        def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
            seen.append(timesteps)
            with step.precision.autocast():
                return step.model(noisy, timesteps, inputs)

        losses = step.losses(predict, inputs)
        count = 1 if self._family.flow else self._family.scheduler_config.get("num_train_timesteps", 1000)
        return losses, seen[0] / count

    def _on_device(self, position: int, on_host: Tensors) -> Tensors:
        # Steps of the golden ratio cover the timesteps evenly, however few samples there are.
        rows = torch.arange(len(on_host["weights"]), dtype=torch.float64) + position * len(on_host["weights"])
        inputs = on_host | {"quantiles": ((rows + 1) * _GOLDEN % 1).float()}
        return {name: tensor.to(self.world.device) for name, tensor in inputs.items()}

    def images(self) -> list[Drawn]:
        """The sample pictures and videos, on every rank."""
        if not self._requests:
            return []
        world = self.world
        shares = sampling.shares(self._requests, world.size, self.job.train.shard)
        requests = [self._requests[number] for number in shares[world.rank]]
        try:
            drawn = self._train_step.with_room(partial(self._draw, requests)) if requests else []
        except torch.OutOfMemoryError:
            if self.job.train.shard:  # the other ranks are inside a collective
                raise
            drawn = []
        everyone = zip(shares, world.gather(drawn), strict=True)
        found = {
            number: one for share, own in reversed(list(everyone)) for number, one in zip(share, own, strict=False)
        }
        if len(found) < len(self._requests):
            if world.rank == 0:
                log.info("The sample grid does not fit in the GPU's memory. Draw it later with 'orchestrator sample'.")
            if world.rank == 0 and self.job.validation.metrics:
                log.warning("Where the sample grid did not fit in the GPU's memory, validation.metrics has no scores.")
            return []
        return [found[number] for number in range(len(self._requests))]

    def _draw(self, requests: Sequence[SampleRequest]) -> list[Drawn]:
        precision = self._train_step.precision
        if precision.name == "fp32":  # the pipeline's latents take the encoders' precision, which may be lower
            precision = replace(precision, name=self._inputs.encoder.precision if self._family.encoders else "fp32")
        with self._evaluating(), self._inputs.all_on_device() as encoders, precision.autocast(), ExitStack() as stack:
            if precision.name == "fp16":
                _keep_precision(encoders, stack)
            pipeline = stack.enter_context(
                self._train_step.placement.pipeline(encoders, self._train_step.precision.dtype)
            )
            return sampling.generate(self._family, pipeline, requests, self.state.cursor.step)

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
    if "image_encoder" in encoders:
        guard(encoders["image_encoder"], "forward")
