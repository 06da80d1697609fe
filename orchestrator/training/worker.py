"""One rank's run, from loading the model to the export: the loop, with the callbacks between its steps."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError
from orchestrator.events import EventSink, Failed, TrainingStarted
from orchestrator.first_use import COMPILE, OVERLAP, FirstUse
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models import memory, trainable
from orchestrator.models.method import method_of
from orchestrator.models.types import Tensors
from orchestrator.seeding import seed_for
from orchestrator.telemetry.summary import RunStats
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training import state_dict
from orchestrator.training.callbacks import TrainState
from orchestrator.training.callbacks.checkpoints import Checkpointer, Exporter
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.callbacks.speedups import Speedups
from orchestrator.training.callbacks.validation import Validator
from orchestrator.training.config import WorkerConfig
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.step_stats import StepStats, all_reduce
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.loop import StepResult, train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer

_ACTIVITIES = {
    "startup": "waiting for the first window's index and images, or preparing a new bucket's step",
    "data_wait": "waiting for data from the CPU actors",
    "sync": "waiting for the other workers",
    "checkpoint": "writing a checkpoint or the model",
    "validation": "validating",
}


def work(
    config: WorkerConfig,
    micro_steps: Iterable[MicroStep],
    cache: Cache | None,
    world: DistributedContext,
    events: EventSink,
) -> None:
    """Train to the end, or until asked to stop. Rank 0 emits `RunStats` now and then, and however it ends.

    An error that all ranks know of is emitted as `Failed`. One that only this rank knows of is raised.
    """
    train, first_use = config.train, FirstUse(events.emit, world.rank, world.synchronize)
    try:
        transfer = Transfer(world.device, train.pin_memory, first_use)
        with closing(DevicePrefetcher(micro_steps, config.family, train, transfer)) as prefetcher:
            state = _load(config, cache, world, events)
            state.train_step.first_use = state.inputs.encoder.first_use = first_use
            try:
                with closing(MetricsLogger(state)) as metrics:
                    _Worker(state, metrics).run(prefetcher)
            except (JobError, RunError) as error:
                if error is not state.shared_error:
                    raise
                events.emit(Failed(error))  # if any rank raised, Ray Train would kill rank 0 during its checkpoint
    except RuntimeError as error:
        if not memory.ran_out(error) or first_use.open & {COMPILE, OVERLAP}:  # the run may fit without these
            raise
        raise JobError(_out_of_memory(config, world.size)) from None


def _out_of_memory(config: WorkerConfig, workers: int) -> str:
    train, saved = config.train, config.folder.checkpoints.steps()
    remedies = [] if train.gradient_checkpointing else ["set train.gradient_checkpointing=true"]
    if smaller := train.largest_micro(train.micro - 1):
        remedies.append(f"lower train.micro_batch_size from {train.micro} to {smaller}")
    remedies += ["set train.overlap=false"] if train.overlap is True else []
    remedies += method_of(config.family, config.job.model).memory_remedies(train, workers)
    advice = ", or ".join([*remedies, f"lower data.resolution{' in a new run' if saved else ''}"])
    return f"The GPU ran out of memory. To fit, {advice}." + (f" Step {saved[-1]} is saved." if saved else "")


def _load(config: WorkerConfig, cache: Cache | None, world: DistributedContext, events: EventSink) -> TrainState:
    job, family = config.job, config.family
    precision = Precision.choose(job.train.precision, world.device, family.survives_fp16)
    model = trainable.load(family, job.model, precision.dtype, seed_for(job.train.seed, "weights"), _restored(config))
    sharded, kind = job.train.shard and world.size > 1, TrainStep
    if sharded:
        from orchestrator.training.distributed.sharding import ShardedTrainStep as kind
    train_step = kind(model, config.train, precision, world)
    if config.checkpoint:
        state_dict.restore(train_step, config.folder.checkpoints, config.checkpoint)
    inputs = InputEncoder(Encoder(family, config.stream.precisions, world.device, cache), precision.dtype)
    timer = StepTimer(world.device.type == "cuda", "startup")
    return TrainState(config, world, events, train_step, inputs, timer, config.cursor, sharded)


def _restored(config: WorkerConfig) -> set[str]:
    """Only a LoRA's `init` adds weights that the settings do not name, and other checkpoints are large."""
    if not (config.checkpoint and config.job.model.lora.init):
        return set()
    return set(state_dict.read(config.folder.checkpoints, config.checkpoint, state_dict.WEIGHTS))


class _Worker:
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
            if self.encoder.cache and self.world.rank == 0:
                ending.callback(self.encoder.cache.manager.close)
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
