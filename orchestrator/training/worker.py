"""One rank's run, from loading the model to the export."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, PeerLost, RunError, ShardedOutOfMemory
from orchestrator.events import EventSink, Failed
from orchestrator.first_use import COMPILE, OVERLAP, FirstUse
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.logs import log
from orchestrator.models import memory, trainable
from orchestrator.models.method import method_of
from orchestrator.models.trainable import TrainableModel
from orchestrator.planning.flops import FlopCounter
from orchestrator.seeding import seed_for
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training import fitting, state_dict
from orchestrator.training.callbacks import TrainState
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.config import WorkerConfig
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.placement import Placement
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.trainer import Trainer
from orchestrator.training.transfer import Transfer


class Loaded:
    """What a worker keeps from one group of ranks to the next: the model, on its device, and the encoders."""

    def __init__(self) -> None:
        self._placement: Placement | None = None
        self._encoder: Encoder | None = None
        self._has_trained = self._encoders_offloaded = False
        self.remark = ""
        """On the memory settings, until it has been shown."""

    def prepare(self, config: WorkerConfig, device: torch.device, encoding: bool) -> None:
        """Before joining workers that train meanwhile. With `encoding`, the first miss does not hold them up either."""
        try:
            saved = config.folder.checkpoints
            if config.checkpoint and config.job.model.lora.init and (steps := saved.steps()):
                config = replace(config, checkpoint=saved.manifest(steps[-1]))  # they may have deleted the group's
            restored = _restored(config)
        except JobError:  # and this one just now, so the model loads when it joins
            return
        with _explaining_memory(config, 1, FirstUse()):
            self._placement = self._load(config, device, restored, 1)  # a sharded one is planned again as it joins
            if _is_reusable(config):
                self._placement.move()
            encoder = self.encoder(config, device, None)
            for spec in encoder.specs.values() if encoding else ():
                memory.retrying(partial(encoder.module, spec.module), encoder.offload_for_lack_of_memory)

    def placement(self, config: WorkerConfig, device: torch.device, workers: int) -> Placement:
        """The model as it is loaded, but for the weights that train. Those may be any, if there is a checkpoint."""
        if self._has_trained:
            if not (config.checkpoint and _is_reusable(config)):
                self._placement = None
            for parameter in self._placement.model.parameters() if self._placement else ():
                # Compiling changes the layout, and ranks add up their gradients as they lie in memory.
                parameter.data, parameter.grad = parameter.data.contiguous(), None
            gc.collect()  # the last group's optimiser, gradients and graphs
            torch.cuda.empty_cache()
        if not self._placement or config.job.train.shard:
            model = self._placement.model if self._placement else None
            # A run that has begun has fitted before, and finds what it needs by trying.
            is_new = not (model or config.checkpoint or config.restarts)
            self._placement = self._load(config, device, _restored(config), workers, model, may_refuse=is_new)
        self._has_trained = True
        self._placement.model.train()
        return self._placement

    def _load(
        self,
        config: WorkerConfig,
        device: torch.device,
        restored: set[str],
        workers: int,
        model: TrainableModel | None = None,
        may_refuse: bool = False,
    ) -> Placement:
        job, family = config.job, config.family
        dtype = Precision.choose(job.train.precision, device, family.survives_fp16).dtype
        settings, self.remark = fitting.fit(config, device, dtype, workers, may_refuse)
        self._encoders_offloaded = settings.encoders_offloaded
        model = model or _load_model(config, dtype, restored)
        return fitting.placement_of(model, config, device, dtype, settings)

    def encoder(self, config: WorkerConfig, device: torch.device, cache: Cache | None) -> Encoder:
        self._encoder = encoder = self._encoder or Encoder(config.family, config.stream.precisions, device, cache)
        encoder.cache, encoder.offloaded = cache, encoder.offloaded or self._encoders_offloaded
        encoder.pins = config.train.pin_memory
        encoder.encoded.clear()
        # Each group decides anew what to compile, and announces it. The run may go without compiling by now.
        encoder.compiled.wanted, encoder.compiled.verified = set(), set()
        return encoder


def _is_reusable(config: WorkerConfig) -> bool:
    """FSDP changes a model for good, and bitsandbytes' layers change as they move and run."""
    return not config.job.train.shard and config.job.model.quantize in ("none", "fp8")


def work(
    config: WorkerConfig,
    micro_steps: Iterable[MicroStep],
    cache: Cache | None,
    world: DistributedContext,
    events: EventSink,
    loaded: Loaded | None = None,
    is_to_save: Callable[[int | None, str], bool] | None = None,
) -> None:
    """Train to the end, or until asked to stop. Rank 0 emits `RunStats` now and then, and however it ends.

    An error that all ranks know of is emitted as `Failed`. One that only this rank knows of is raised.
    When a peer is lost, `is_to_save` is given the step that this rank could save, and the reason.
    """
    train, first_use = config.train, FirstUse(events.emit, world.rank, world.synchronize)
    with _explaining_memory(config, world.size, first_use):
        transfer = Transfer(world.device, train.pin_memory, first_use)
        with closing(DevicePrefetcher(micro_steps, config.family, train, transfer, world.watch.check)) as prefetcher:
            state = _load(config, cache, world, events, loaded or Loaded())
            state.train_step.first_use = state.inputs.encoder.first_use = first_use
            try:
                with closing(MetricsLogger(state)) as metrics:
                    _run(Trainer(state, metrics), prefetcher, is_to_save)
            except (JobError, RunError) as error:
                if error is not state.shared_error:
                    raise
                events.emit(Failed(error))  # this process is sound, and goes on if the data is listed again
            finally:
                events.activity = None  # it holds the state


def _run(
    trainer: Trainer, micro_steps: Iterator[MicroStep], is_to_save: Callable[[int | None, str], bool] | None
) -> None:
    try:
        trainer.run(micro_steps)
    except PeerLost as error:
        if is_to_save is None:
            raise
        if is_to_save(trainer.state.cursor.step if trainer.can_save_alone else None, str(error)):
            trainer.save_alone()


@contextmanager
def _explaining_memory(config: WorkerConfig, workers: int, first_use: FirstUse) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not memory.ran_out(error) or first_use.open & {COMPILE, OVERLAP}:  # the run may fit without these
            raise
        retries = workers > 1 and config.train.shard and config.train.gradient_checkpointing != 1
        raise (ShardedOutOfMemory if retries else JobError)(_out_of_memory(config, workers)) from None


def _out_of_memory(config: WorkerConfig, workers: int) -> str:
    train, saved = config.train, config.folder.checkpoints.steps()
    remedies = []  # recomputing and offloading have been tried by now
    if smaller := train.largest_micro(train.micro - 1):
        remedies.append(f"lower train.micro_batch_size from {train.micro} to {smaller}")
    remedies += ["set train.overlap=false"] if train.overlap is True else []
    remedies += method_of(config.family, config.job.model).memory_remedies(train, workers)
    advice = ", or ".join([*remedies, f"lower data.resolution{' in a new run' if saved else ''}"])
    return f"The GPU ran out of memory. To fit, {advice}." + (f" Step {saved[-1]} is saved." if saved else "")


def _load(
    config: WorkerConfig, cache: Cache | None, world: DistributedContext, events: EventSink, loaded: Loaded
) -> TrainState:
    job, family = config.job, config.family
    precision = Precision.choose(job.train.precision, world.device, family.survives_fp16)
    sharded, kind = job.train.shard and world.size > 1, TrainStep
    placement = loaded.placement(config, world.device, world.size)
    if loaded.remark and world.rank == 0:
        log.info(loaded.remark)
    loaded.remark = ""
    if sharded:
        from orchestrator.training.distributed.sharding import ShardedTrainStep as kind
    train_step = kind(placement.model, config.train, precision, world, placement)
    if config.checkpoint:
        restore = partial(state_dict.restore, train_step, config.folder.checkpoints, config.checkpoint)
        train_step.with_room(restore, recurring=True)
    inputs = InputEncoder(loaded.encoder(config, world.device, cache), precision.dtype)
    train_step.recovery.encoder = inputs.encoder
    flops = FlopCounter(job, family, precision.dtype, world.device)
    timer = StepTimer(world.device.type == "cuda", "startup")
    return TrainState(config, world, events, train_step, inputs, timer, config.cursor, sharded, flops)


def _load_model(config: WorkerConfig, dtype: torch.dtype, restored: set[str]) -> TrainableModel:
    job, seed = config.job, seed_for(config.job.train.seed, "weights")
    return trainable.load(config.family, job.model, dtype, seed, restored, job.train.shard)


def _restored(config: WorkerConfig) -> set[str]:
    """Only a LoRA's `init` adds weights that the settings do not name, and other checkpoints are large."""
    if not (config.checkpoint and config.job.model.lora.init):
        return set()
    return set(state_dict.read_lazily(config.folder.checkpoints, config.checkpoint, state_dict.WEIGHTS))
