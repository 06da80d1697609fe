"""One rank's run, from loading the model to the export."""

from collections.abc import Iterable
from contextlib import closing

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError
from orchestrator.events import EventSink, Failed
from orchestrator.first_use import COMPILE, OVERLAP, FirstUse
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models import memory, trainable
from orchestrator.models.method import method_of
from orchestrator.seeding import seed_for
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training import state_dict
from orchestrator.training.callbacks import TrainState
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.config import WorkerConfig
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.trainer import Trainer
from orchestrator.training.transfer import Transfer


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
                    Trainer(state, metrics).run(prefetcher)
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
