"""The loop with the callbacks between its steps, and what is saved when it ends."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from orchestrator.errors import JobError, RunError
from orchestrator.events import TrainingStarted
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models import memory
from orchestrator.models.types import Tensors
from orchestrator.telemetry.summary import RunStats
from orchestrator.training.callbacks import TrainState
from orchestrator.training.callbacks.checkpoints import Checkpointer, Exporter
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.callbacks.speedups import Speedups
from orchestrator.training.callbacks.validation import Validator
from orchestrator.training.distributed.step_stats import StepStats, all_reduce
from orchestrator.training.loop import StepResult, train_steps

_ACTIVITIES = {
    "startup": "waiting for the first window's index and images, or preparing a new bucket's step",
    "data_wait": "waiting for data from the CPU actors",
    "sync": "waiting for the other workers",
    "checkpoint": "writing a checkpoint or the model",
    "validation": "validating",
}


class Trainer:
    def __init__(self, state: TrainState, metrics: MetricsLogger) -> None:
        self.state, self.world, self.encoder = state, state.world, state.inputs.encoder
        self.metrics = metrics
        self.checkpointer = Checkpointer(state, self.metrics)
        self.speedups = Speedups(state, self.checkpointer)
        if self.world.rank == 0:
            state.events.activity = lambda: _ACTIVITIES.get(state.timer.phase, "computing a step")
            state.events.emit(TrainingStarted())

    def run(self, micro_steps: Iterator[MicroStep]) -> None:
        state, metrics, stats = self.state, self.metrics, RunStats()
        with ExitStack() as ending:  # which runs these from the last to the first, whatever they raise
            ending.callback(self.checkpointer.wait)
            if self.encoder.cache:
                ending.callback(self.encoder.cache.writer.flush)
            ending.callback(metrics.report, stats)
            finished = self._train(micro_steps)
            metrics.time(state.timer.end_step())
            metrics.gather_timings(last=True)
            stats.encoders_in_workers = self.world.totals([self.encoder.has_encoded])[0] > 0
            stats.status = "finished" if finished else "interrupted"

    def _train(self, micro_steps: Iterator[MicroStep]) -> bool:
        """Returns whether the schedule was trained to its end."""
        state, metrics, finished = self.state, self.metrics, True
        validator = Validator(state, metrics, self._encode_holdout(micro_steps))
        callbacks = (metrics, validator, self.checkpointer, self.speedups, Exporter(state))
        for callback in callbacks:
            callback.on_train_begin()
        for result in self._steps(micro_steps):
            metrics.flush()
            state.cursor = result.step.after
            for callback in callbacks:
                callback.on_step_end(result)
            if result.final:
                finished = result.step.last
                break
        with state.timer.during("checkpoint"):
            for callback in callbacks:
                callback.on_train_end(finished)
            self.encoder.flush()
        return finished

    def _steps(self, micro_steps: Iterator[MicroStep]) -> Iterator[StepResult]:
        state = self.state

        def encode(micro_step: MicroStep) -> Tensors:
            return state.train_step.with_room(lambda: state.inputs(micro_step), recurring=True)

        try:
            yield from train_steps(micro_steps, encode, state.train_step, self._reduce, state.config.train, state.timer)
        except (JobError, RunError) as error:
            if error is state.shared_error or self.world.size == 1:  # all ranks are here, between two steps
                self.checkpointer.save()
            raise
        except RuntimeError as error:
            # An update may be half applied, and the controller judges a fast path by the checkpoints after its use.
            is_whole = state.timer.phase != "update" and not state.train_step.first_use.open
            if memory.ran_out(error) and is_whole and self.world.size == 1:
                with suppress(RuntimeError):  # the first error is the one to report
                    self.checkpointer.save()
            raise

    def _encode_holdout(self, micro_steps: Iterator[MicroStep]) -> list[tuple[int, Tensors]]:
        batches, own = [], StepStats()
        for micro_step in micro_steps:
            own.note(micro_step)
            if micro_step.has_samples:
                on_device = {name: one.to(self.world.device) for name, one in micro_step.inputs.items()}
                inputs = self.state.inputs(replace(micro_step, inputs=on_device))
                batches.append((micro_step.position, {name: one.cpu() for name, one in inputs.items()}))
            if micro_step.closes:
                break
        everyone = self._reduce(own)
        if everyone.error:
            raise everyone.error
        self.metrics.count(everyone)
        return batches

    def _reduce(self, own: StepStats) -> StepStats:
        own.stop = self.state.events.stop_requested
        own.note_encoded(self.encoder.encoded)
        self.encoder.encoded.clear()
        own.error = own.error or self.encoder.error  # under fp16 it would pass for an overflow, step after step
        if self.metrics.ledger:  # on rank 0
            own.checkpoint = self.checkpointer.timed_out
            own.error = own.error or self.checkpointer.reason_to_stop() or self.metrics.ledger.too_many_skips()
        with_ids = self.state.config.job.train.log_samples
        everyone, timings = all_reduce(self.world, own, self.metrics.take_timings(), with_ids)
        self.metrics.emit_timings(timings)
        self.speedups.fast_paths.note(timings)
        self.state.shared_error = everyone.error
        return everyone
