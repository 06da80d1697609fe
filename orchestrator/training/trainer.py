"""The loop with the callbacks between its steps, and what is saved when it ends."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import torch

from orchestrator.errors import JobError, PeerLost, RunError
from orchestrator.events import Serve, Served, TrainingStarted
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models.types import Tensors
from orchestrator.runfolder.metric_names import latest
from orchestrator.telemetry.summary import RunStats
from orchestrator.training.callbacks import TrainState
from orchestrator.training.callbacks.checkpoints import Checkpointer, Exporter
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.callbacks.speedups import Speedups
from orchestrator.training.callbacks.users import UserCallbacks
from orchestrator.training.callbacks.validation import Validator
from orchestrator.training.distributed.context import TIMEOUT
from orchestrator.training.distributed.step_stats import StepStats, all_reduce
from orchestrator.training.loop import StepResult, train_steps

_ACTIVITIES = {
    "startup": "reading the first samples, preparing the step for a new bucket, or compiling",
    "data_wait": "waiting for data from the CPU actors",
    "sync": "waiting for the other workers",
    "checkpoint": "writing a checkpoint or the model",
    "validation": "validating",
}


class _NoRoom(torch.OutOfMemoryError):
    """On all ranks, between two steps, when one has run out of memory."""


class Trainer:
    def __init__(self, state: TrainState, metrics: MetricsLogger) -> None:
        self.state, self.world, self.encoder = state, state.world, state.inputs.encoder
        self.metrics = metrics
        self.users = UserCallbacks(state, metrics)
        self.checkpointer = Checkpointer(state, metrics, self.users)
        self._validator: Validator | None = None
        self._requests: list[Serve] = []
        self.speedups = Speedups(state, self.checkpointer)
        if self.world.rank == 0:
            state.events.activity = self._activity
            state.events.emit(TrainingStarted())

    def _activity(self) -> str:
        if running := self.users.running:
            return f"running the callback {running}"
        return _ACTIVITIES.get(self.state.timer.phase, "computing a step")

    def run(self, micro_steps: Iterator[MicroStep]) -> None:
        """After `PeerLost`, this rank writes nothing more unless `save_alone` is called, and holds nothing open."""
        state, metrics, stats = self.state, self.metrics, RunStats()
        with ExitStack() as ending:  # which runs these from the last to the first, whatever they raise
            ending.callback(self.checkpointer.close)
            ending.callback(self.speedups.close)
            if self.encoder.cache:
                ending.callback(self.encoder.cache.writer.flush)
            ending.callback(metrics.report, stats)
            try:
                finished = self._train(micro_steps)
                metrics.checkpoint_minutes = self.checkpointer.minutes
                metrics.time(state.timer.end_step())
                metrics.gather_timings(last=True)
                stats.encoders_in_workers = self.world.totals([self.encoder.has_encoded])[0] > 0
            except PeerLost as error:
                self._stand_still(error)
                raise
            stats.status = "finished" if finished else "interrupted"
            stats.early_stop = self.users.stop

    def save_alone(self) -> bool:
        """After `PeerLost`, on one rank, once the others have left `run` or are dead. It needs no collective.

        Returns whether `state.cursor.step`, or a later step, has a whole checkpoint now.
        """
        self.metrics.emit_timings_alone()
        validation_owed = self._validated == self.state.cursor.step or bool(self.users.stop)
        return self.can_save_alone and self.checkpointer.save_alone(validation_owed)

    @property
    def can_save_alone(self) -> bool:
        return self.state.is_whole and not self.state.sharded

    @property
    def _validated(self) -> int | None:
        return self._validator.latest if self._validator else None

    def _stand_still(self, error: PeerLost) -> None:
        """Find the last whole step, and let go of the run's files, which another survivor may be the one to finish."""
        self.world.abort(str(error))  # a GPU's queue stands behind the exchange until then
        with suppress(PeerLost):  # which leaves the cursor at the step before
            self.metrics.settle()
        with suppress(PeerLost, RunError):  # the step is not finite
            self.metrics.flush()
        with suppress(PeerLost, RunError):  # a survivor's attempt tells whether the cause has passed
            self.checkpointer.wait()
        with suppress(OSError, RunError):
            self.metrics.close()

    def _train(self, micro_steps: Iterator[MicroStep]) -> bool:
        """Returns whether the schedule was trained to its end, or to where a callback ended it."""
        state, metrics, users, finished = self.state, self.metrics, self.users, True
        self._limit_waits(patient=True)
        self._validator = validator = Validator(state, metrics, users, self._encode_holdout(micro_steps))
        observing, saving = (metrics, users, validator), (self.checkpointer, self.speedups, Exporter(state))
        for callback in (*observing, *saving):
            callback.on_train_begin()
        metrics.flush()
        users.agree()
        users.raise_failure()
        for result in () if users.stop else self._steps(micro_steps):
            metrics.flush()
            state.cursor = result.step.after
            self._limit_waits(patient=True)
            for callback in observing:
                callback.on_step_end(result)
            if self._agree(validator):
                result = result._replace(stats=replace(result.stats, stop=1))
            self._serve(validator, result.stats)
            for callback in saving:
                callback.on_step_end(result)
            if self.checkpointer.saved_step == state.cursor.step:
                if users.has("on_checkpoint") and self.checkpointer.is_written():
                    users.on_checkpoint()
                self._agree(validator)
            users.raise_failure()
            if result.final or users.stop:
                finished = result.step.last or bool(users.stop)
                break
            # The others wait in the next step for what rank 0 has still to do of a checkpoint or a validation.
            self._limit_waits(patient=state.cursor.step in (self.checkpointer.saved_step, self._validated))
        with state.timer.during("checkpoint"):
            for callback in (metrics, validator, *saving, users):
                callback.on_train_end(finished)
            self.encoder.flush()
        return finished

    def _agree(self, validator: Validator) -> bool:
        """Whether a user's callback ends the run here. The step that it stops at is validated, as any last one is."""
        if (ends := self.users.agree()) and self.users.stop:
            validator.validate()
            self.users.agree()
        return ends

    def _serve(self, validator: Validator, everyone: StepStats) -> None:
        """What `orchestrator control` asked for. A checkpoint follows, as when its timer runs out."""
        step, values = self.state.cursor.step, dict[str, float | None]()
        if everyone.validate:
            self.users.pass_over_validation()
            validator.validate()
            values = {name: one if math.isfinite(one) else None for name, one in latest([self.metrics.line]).items()}
        for order in self._requests:
            self.state.events.emit(Served(order.request, step, values))
        self._requests = []

    def _limit_waits(self, patient: bool) -> None:
        job = self.state.config.job
        seconds = 60 * job.train.timeout_minutes + job.data.outage_seconds
        self.world.wait_at_most(max(seconds, TIMEOUT.total_seconds()) if patient else seconds)

    def _allowing_for_compiling(self, micro_steps: Iterator[MicroStep]) -> Iterator[MicroStep]:
        for micro_step in micro_steps:
            if micro_step.step and not micro_step.turn and self.speedups.compiles_in(micro_step.step):
                self._limit_waits(patient=True)
            yield micro_step

    def _steps(self, micro_steps: Iterator[MicroStep]) -> Iterator[StepResult]:
        state, train = self.state, self.state.config.train

        micro_steps = self._allowing_for_compiling(micro_steps)
        try:
            yield from train_steps(
                micro_steps, state.encode, state.train_step, self._reduce, train, state.timer, state.sharded
            )
        except (JobError, RunError) as error:
            if error is state.shared_error or self.world.size == 1:  # all ranks are here, between two steps
                self.checkpointer.save()
            raise
        except _NoRoom:
            self._limit_waits(patient=True)
            with suppress(RuntimeError):  # the first error is the one to report
                self.checkpointer.save()
            self.checkpointer.wait()
            self.world.totals([0])  # a rank that ended sooner would have rank 0 killed as it writes
            raise

    def _encode_holdout(self, micro_steps: Iterator[MicroStep]) -> list[tuple[int, Tensors]]:
        batches, own = [], StepStats()
        for micro_step in micro_steps:
            own.note(micro_step)
            if micro_step.has_samples:
                inputs = self.state.train_step.with_room(partial(self.state.inputs, micro_step), recurring=True)
                batches.append((micro_step.position, {name: one.cpu() for name, one in inputs.items()}))
            if micro_step.closes:
                break
        everyone = self._reduce(own)
        if everyone.error:
            raise everyone.error
        self.metrics.count(everyone)
        return batches

    def _reduce(self, own: StepStats) -> StepStats:
        self.metrics.settle()  # the step before. This one's passes are queued, so the device has work meanwhile
        own.stop = self.state.events.stop_requested
        own.note_encoded(self.encoder.encoded)
        self.encoder.encoded.clear()
        own.error = own.error or self.encoder.error  # under fp16 it would pass for an overflow, step after step
        if self.world.rank == 0:
            self._requests += self.state.events.take_requests()  # those from before the first step are still owed
            asked = {order.action for order in self._requests}
            own.checkpoint, own.validate = self.checkpointer.timed_out or "checkpoint" in asked, "validate" in asked
            own.durable = self.checkpointer.durable_step
            self.metrics.checkpoint_minutes = self.checkpointer.minutes
            own.error = own.error or self.checkpointer.reason_to_stop() or self.metrics.ledger.too_many_skips()
        with_ids = self.state.config.job.train.log_samples
        everyone, timings = all_reduce(self.world, own, self.metrics.take_timings(), with_ids)
        self.metrics.journals.forget(everyone.durable)
        self.metrics.emit_timings(timings)
        self.speedups.fast_paths.note(timings)
        self.state.shared_error = everyone.error
        if everyone.out_of_memory and not everyone.error:
            raise _NoRoom("A worker's GPU ran out of memory.")
        return everyone
