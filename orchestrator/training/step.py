"""One optimiser step: add up the micro-batches' gradients, exchange them once, and update the weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from orchestrator.errors import JobError
from orchestrator.first_use import COMPILE, GRAPHS, OVERLAP, FirstUse
from orchestrator.job import Train
from orchestrator.job.code import Copies
from orchestrator.job.loss import BUILT_IN
from orchestrator.logs import log
from orchestrator.models import experts, memory
from orchestrator.models.compiling import is_finite, mismatch, to_channels_last
from orchestrator.models.objectives import Predict, objective_of
from orchestrator.models.objectives.losses import mse
from orchestrator.models.objectives.user_loss import UserLoss
from orchestrator.models.offload import side_stream_for
from orchestrator.models.trainable import TrainableModel, trainable_parameters
from orchestrator.models.types import Inputs
from orchestrator.planning.settings import MemorySettings
from orchestrator.seeding import GLOBAL_GENERATORS, seed_for, seed_host
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.gathering import Gatherer
from orchestrator.training.distributed.gradient_reducer import GradientReducer
from orchestrator.training.optimizers import EMA, by_rate, optimizer_of
from orchestrator.training.out_of_memory import MemoryRecovery
from orchestrator.training.placement import Placement
from orchestrator.training.precision import LossScale, Precision
from orchestrator.training.rates import text_encoder_factors
from orchestrator.training.speedups import graphs, parity
from orchestrator.training.speedups.attention import AttentionTrial
from orchestrator.training.speedups.compiled_pass import CompiledPass
from orchestrator.training.speedups.graphs import GraphedPass
from orchestrator.training.speedups.loss_audit import LossAudit

T = TypeVar("T")
_ALIGNMENT = 64  # floats; vectorised kernels want each gradient to start on a boundary
_MAY_END = (None, graphs.NO_ROOM)  # the eager reasons under which graphs may yet be captured


class TrainStep:
    """Nothing here makes the host wait for the GPU, but a new bucket, `loss_error` and optimisers other than AdamW."""

    gatherer: Gatherer | None = None
    """Where the model is sharded."""
    expert: experts.Expert | None = None
    """That which the step under way trains, in a model that has them."""

    def __init__(
        self,
        model: TrainableModel,
        train: Train,
        precision: Precision,
        world: DistributedContext,
        placement: Placement | None = None,
    ) -> None:
        """Without a `placement`, each `auto` that concerns memory starts from nothing."""
        self.model, self.precision, self.train, self.world = model, precision, train, world
        given = MemorySettings.given(train, model.method.model)
        self.placement = placement or Placement(model, world.device, given, train.pin_memory)
        self.drops, self.recovery = self.placement.drops, MemoryRecovery(self)
        self._objective = objective_of(model.family, train, world.device)
        self.copies = Copies()
        """Of the user's code, as this group of ranks has it."""
        self._user_loss, self._audit = None, None
        if train.loss not in BUILT_IN:
            self._objective.train_loss = self._user_loss = UserLoss.of(train, world.device, self.copies)
            self._audit = LossAudit(self._user_loss, model.family, train)
        self._loss_factor, self._checked_prefetching = 1, False
        self.shapes = {name: tuple(one.shape) for name, one in trainable_parameters(model).items()}
        """Of the whole parameters."""
        self.parameters = self._place()
        self.scale = LossScale(precision)
        self._text_factors = text_encoder_factors(train, set(model))
        self._groups = by_rate(self.parameters, self._text_factors)
        self.optimizer = optimizer_of(train, self._groups.values())
        offload = self.placement.offload_more
        self.ema = memory.retrying(partial(EMA, self.parameters, train.ema_decay), offload) if train.ema_decay else None

        # Every gradient is a view of one buffer, whose last element is the loss, so one collective exchanges all.
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in self.parameters.values()]
        self.flat_grads = memory.retrying(partial(torch.zeros, sum(sizes) + 1, device=world.device), offload)
        self._pieces = dict(zip(self.parameters, self.flat_grads[:-1].split(sizes), strict=True))
        self._attach_gradients()
        compress = train.compress_gradients == "bf16"
        self.reducer = GradientReducer(self.flat_grads, list(self.parameters.values()), sizes, world, compress)

        # In fp8, an input that is rounded a little otherwise lands on another value, a sixteenth away.
        self.tolerance = 0.15 if model.method.model.fp8_matmul else precision.tolerance
        self.compiled, self.attention = CompiledPass(self), AttentionTrial(self)
        self.graphs: GraphedPass | None = None
        self._checked_captures = 0
        self.first_use, self._first_overlap, self._has_overlapped = FirstUse(), ExitStack(), False
        if train.cuda_graphs and (recorder := graphs.recorder_for(world.device)):
            self.graphs = GraphedPass(self.add_gradients, self.flat_grads, recorder, self.tolerance)
            if self._eager_reason:
                self.graphs.release(self._eager_reason)

    @property
    def _eager_reason(self) -> str | None:
        if self.gatherer:
            return "the model is sharded"
        objection = self._audit.objection if self._audit else None
        return self.placement.eager_reason or self.model.family.eager_reason or objection

    @property
    def loss_error(self) -> JobError | None:
        """This rank's. A user's loss that fails gives NaN and lets the pass end, so that all ranks stop together."""
        return self._user_loss.check() if self._user_loss else None

    @property
    def own_loss(self) -> object:
        """The user's function, or the object of their class."""
        return self._user_loss.function if self._user_loss else None

    def pass_has_changed(self) -> None:
        """Graphs hold the former pass and the weights' former addresses, and ones that did not fit may do so now."""
        if self.graphs and self.graphs.eager_reason in _MAY_END:
            had_no_room = self.graphs.eager_reason
            self.graphs.try_again()
            if self._eager_reason:
                self.graphs.release(self._eager_reason)
            elif had_no_room:
                log.info("Trying CUDA graphs again.")

    def _place(self) -> dict[str, nn.Parameter]:
        """Move the model to the device, and return what this rank optimises."""
        if outline := self.model.outline:  # of a sharded job that has one worker for now
            for one in outline.stored:
                one.data = torch.empty(one.shape, dtype=one.dtype, device=self.world.device)
            outline.read({one: one.detach() for one in outline.stored}, self.rows_of)
            self.model.outline = None
        self.placement.move()
        return trainable_parameters(self.model)

    def _attach_gradients(self) -> None:
        self.gradients: list[Tensor] = []
        for name, parameter in self.parameters.items():
            self._attach(name, self._pieces[name][: parameter.numel()].as_strided(parameter.shape, parameter.stride()))

    def _attach(self, name: str, gradient: Tensor) -> None:
        self.parameters[name].grad = gradient = gradient.data  # which counts its own changes, apart from the buffer's
        self.gradients.append(gradient)

    @torch.no_grad()
    def use_channels_last(self) -> None:
        for parameter in set(self.model.parameters()) - self.placement.offload.weights:
            # Only AdamW is known to cope. Its fused kernel needs a weight, its gradient and moments laid out alike.
            if parameter.ndim == 4 and (not parameter.requires_grad or self.train.optimizer == "adamw"):
                parameter.data = to_channels_last(parameter.data)
                if state := self.optimizer.state.get(parameter):
                    state.update({name: to_channels_last(value) for name, value in state.items()})
        self._attach_gradients()
        if self.ema:
            self.ema.follow_layout(self.parameters)

    def rows_of(self, length: int) -> range:
        """Those that this rank holds, of a parameter or of a tensor that is split as it is."""
        return range(length)

    def begin(self, step: int) -> None:
        """On every rank, before the passes and the update of the step with this number."""
        self.expert = experts.of_step(self.model.family, self.train, step)

    def for_each_expert(self, inputs: Inputs) -> list[Inputs]:
        """The passes whose weighted losses add up to the job's."""
        return experts.for_each(self.model.family, self.train, inputs)

    def align(self, inputs: Inputs | None, failed: bool) -> tuple[Inputs | None, bool]:
        """What to pass through the model now, and whether to close the step for another rank's error."""
        return inputs, False

    def loss_sum(self, inputs: Inputs) -> Tensor:
        """The weighted sum of a micro-batch's losses."""

        def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
            with self.precision.autocast():
                return self.model(noisy, timesteps, inputs)

        return (self.losses(predict, inputs) * inputs["weights"]).sum()

    def losses(self, predict: Predict, inputs: Inputs) -> Tensor:
        objective = self._objective
        if self._user_loss and not self.model.training:
            with GLOBAL_GENERATORS:  # a held-out loss is at fixed noise, also that of the user's function
                self._seed(seed_for(self.train.seed, "held-out loss"))
                losses = objective.loss(predict, inputs)
        else:
            losses = objective.loss(predict, inputs)
        if self.train.loss != "mse" and not objective.has_compared:
            name = type(objective).__name__
            raise JobError(f"The objective {name} does not use train.loss. Remove that, or have it call self.compare.")
        return losses

    def _seed(self, seed: int) -> None:
        device = self.world.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)
        if self._user_loss:
            seed_host(seed)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Around passes that only time or compare the model. `mse` stands in for a user's loss that may keep state.

        One that graphs may capture keeps none, and is never stood in for, since a trial's graphs go on to train.
        """
        loss = self._objective.train_loss
        if self._audit and not (self.graphs and self._audit.objection is None):
            self._objective.train_loss = mse
        try:
            yield
        finally:
            self._objective.train_loss = loss

    def add_gradients(self, inputs: Inputs, only: Sequence[Tensor] | None = None) -> None:
        """Of all parameters, or of `only` these."""
        try:
            with self.attention.used_for(inputs), self.compiled.used_for(inputs):
                loss = self.loss_sum(inputs)
                if only is None or only:
                    (loss * (self.scale.factor * self._loss_factor)).backward(inputs=only)
        finally:  # a capture that breaks off must join the second stream too, and its copies have not run
            self.placement.offload.reset()
        self.flat_grads[-1:].add_(loss.detach())

    def is_new(self, inputs: Inputs, last: bool) -> bool:
        """Whether this micro-batch has one-off work to do first."""
        inputs = experts.naming(self.expert, inputs)
        graphed = self.graphs is not None and not (last and self.reducer.overlaps) and self.graphs.is_new(inputs)
        return graphed or self._checks_prefetching or self.attention.is_new(inputs) or self.compiled.is_new(inputs)

    def accumulate(self, inputs: Inputs, seed: int, last: bool = False) -> bool:
        """Add a micro-batch, perhaps the step's `last`. `seed` decides its dropout. Returns whether a graph ran."""
        inputs, reseed = experts.naming(self.expert, inputs), partial(self._seed, seed)
        self.placement.offload.reset()  # after a validation, which may have left a copy under way
        if self.graphs and self._audit and self._audit.objects_to(inputs) and self.graphs.eager_reason in _MAY_END:
            self.graphs.release(self._audit.objection)
        with self.trial():
            if self._checks_prefetching:
                self._check_prefetching(inputs, reseed)
            self.attention.prepare(inputs)
            self.compiled.prepare(inputs, reseed)
        overlaps = last and self.reducer.overlaps  # a graph's replay tells nobody when a gradient is ready
        if self.graphs and not overlaps:
            if self.graphs.will_capture(inputs):
                return self._capture(self.graphs, inputs, reseed)
            if self.graphs(inputs, reseed):
                return True
        elif self.graphs and self.graphs.captures != self._checked_captures:
            self._checked_captures = self.graphs.captures
            if not self._has_room_beside_graphs():
                self.graphs.release("the overlapped pass needs their memory")
        if overlaps:
            self._begin_overlapping()
        with self.reducer.overlapping() if overlaps else nullcontext():
            self.recovery.add_gradients(inputs, reseed)
        return False

    @property
    def _checks_prefetching(self) -> bool:
        return bool(self.placement.offload.count) and not self._checked_prefetching

    def _check_prefetching(self, inputs: Inputs, reseed: Callable[[], object]) -> None:
        """Offloaded blocks are fetched on a second stream only once a pass has matched one without it."""
        offload, self._checked_prefetching = self.placement.offload, True
        if offload.stream or not (offload.pinned and (stream := side_stream_for(self.world.device))):
            return
        outcome = partial(parity.outcome, self.flat_grads, reseed, partial(self.recovery.add_gradients, inputs, reseed))
        with parity.preserve(self.flat_grads):
            expected = outcome()
            if not is_finite(expected):  # an fp16 overflow shows nothing
                self._checked_prefetching = False
                return
            offload.stream = stream
            if reason := mismatch(expected, outcome(), self.tolerance, "the prefetching pass's"):
                offload.stream = None
                log.info(f"Offloaded blocks are fetched only when they are needed, because {reason}.")
        self.pass_has_changed()

    def _capture(self, graphed_pass: GraphedPass, inputs: Inputs, reseed: Callable[[], object]) -> bool:
        """Where compiled blocks cannot be captured, compiling is given up, since graphs gain more."""
        path = COMPILE if self.compiled.covers(inputs) else GRAPHS
        # If the capture fails, this includes the eager pass that shows whether the process has survived it.
        with self.first_use.of(path):
            graphed = graphed_pass(inputs, reseed)
            if not graphed and graphed_pass.failure:
                self.recovery.add_gradients(inputs, reseed)
        if not (graphed or graphed_pass.failure):  # a lack of memory is no fault of the path's
            self.recovery.add_gradients(inputs, reseed)
        if self._audit:
            self._audit.note_capture()
        if graphed_pass.failure:
            self.first_use.failed(path, graphed_pass.failure)
        if graphed_pass.failure and path == COMPILE:
            log.info("Trying CUDA graphs again, without compiling.")
            self.compiled.give_up()
            graphed_pass.try_again()
        return graphed

    def _begin_overlapping(self) -> None:
        """The first use ends with the step's exchange, since the pieces that have left wait for the other ranks'."""
        if not self._has_overlapped:
            self._has_overlapped = True
            self._first_overlap.enter_context(self.first_use.of(OVERLAP))

    def has_room_to_overlap(self) -> bool:
        """On all ranks."""
        return not self.world.totals([not self._has_room_beside_graphs()])[0]

    def _has_room_beside_graphs(self) -> bool:
        """An overlapped pass is eager, so its activations lie beside the graphs' pool."""
        if not (self.graphs and self.graphs.holds_memory and self.world.device.type == "cuda"):
            return True
        torch.cuda.empty_cache()
        pool = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] >= 1.5 * pool + self.reducer.bytes

    def with_room(self, work: Callable[[], T], recurring: bool = False) -> T:
        """Do other work on the device. If it runs out of memory, the step gives some up, and it is tried again."""
        return self.recovery.encode(work) if recurring else self.recovery.evaluate(work)

    def reduce_gradients(self) -> None:
        if self.reducer.overlaps:  # also on a rank that had no micro-batch in this step
            self._begin_overlapping()
        self.reducer.finish()
        self._first_overlap.close()

    def _norm(self) -> Tensor:
        if self.world.device.type == "cuda":  # one kernel; a CPU would sum so many numbers too roughly
            return torch.linalg.vector_norm(self.flat_grads[:-1])
        return torch.nn.utils.get_total_norm(self.gradients)

    def rates(self, rate: float) -> dict[str, float]:
        """The denoiser's rate, and any that the text encoders then have, by their names in the metrics."""
        return {"learning_rate": rate} | {f"{part}_learning_rate": rate * by for part, by in self._text_factors.items()}

    @contextmanager
    def _without_idle_experts(self) -> Iterator[None]:
        """Optimisers pass over a parameter without a gradient. With zeros, momentum and weight decay would move it."""
        idle = {one.part for one in self.model.family.trained_experts if self.expert not in (None, one)}
        hidden = {one: one.grad for name, one in self.parameters.items() if idle and name.partition(".")[0] in idle}
        for parameter in hidden:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in hidden.items():
                parameter.grad = gradient

    @torch.no_grad()
    def update(self, samples: int, rate: float) -> Tensor:
        """Apply the mean gradient of `samples` real samples.

        Returns the loss and the gradient's norm before clipping, in a tensor that the device fills when it gets there.
        """
        if self._audit:
            self._audit.is_new_step = True
        if not samples:
            return torch.full((2,), math.nan)
        divisor = samples * self.scale.factor
        norm = self._norm() / divisor
        result = torch.stack([self.flat_grads[-1] / samples, norm])
        clip = (self.train.max_grad_norm / (norm + 1e-6)).clamp(max=1) if self.train.max_grad_norm else 1
        self.flat_grads.mul_(clip / divisor)
        overflowed = ~norm.isfinite()
        self.optimizer.found_inf = overflowed.float()  # AdamW's fused kernel then does nothing, with no wait
        for group, factor in zip(self.optimizer.param_groups, self._groups, strict=True):
            group["lr"] = rate * factor
        if self.train.optimizer == "adamw" or not overflowed:
            with self._without_idle_experts():
                self.recovery.update()
        self.scale.update(overflowed)
        self.flat_grads.zero_()
        return result.to("cpu", non_blocking=True)
