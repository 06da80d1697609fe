"""What happens between the steps. Every rank calls each callback, in the order of the list in `trainer`."""

from contextlib import nullcontext
from dataclasses import dataclass

from orchestrator.errors import JobError, RunError
from orchestrator.events import EventSink
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models.types import Tensors
from orchestrator.planning.flops import FlopCounter
from orchestrator.schedule import Cursor
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training.config import WorkerConfig
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.loop import StepResult
from orchestrator.training.step import TrainStep


@dataclass
class TrainState:
    config: WorkerConfig
    world: DistributedContext
    events: EventSink
    train_step: TrainStep
    inputs: InputEncoder
    timer: StepTimer
    cursor: Cursor
    sharded: bool
    flops: FlopCounter
    shared_error: JobError | RunError | None = None
    """One that all ranks know of."""
    is_whole: bool = True
    """Whether the weights, once the queued work is done, are those of a sound step."""

    def encode(self, micro_step: MicroStep) -> Tensors:
        """A micro-batch's inputs for training, with its arithmetic counted."""
        assert micro_step.batch is not None
        inputs = self.train_step.with_room(lambda: self.inputs(micro_step), recurring=True)
        with self.timer.during("startup") if self.flops.is_new(inputs) else nullcontext():
            flops = self.flops.per_sample(inputs) * sum(one is not None for one in micro_step.batch.ids)
        self.timer.note({"flops": flops, "at_peak": flops / self.flops.peak[0]})
        return inputs

    @property
    def has_survivors(self) -> bool:
        """Whether another rank holds all that this one does."""
        return self.world.size > 1 and not self.sharded


class Callback:
    def __init__(self, state: TrainState) -> None:
        self.state, self.job, self.folder, self.world = state, state.config.job, state.config.folder, state.world

    def on_train_begin(self) -> None:
        pass

    def on_step_end(self, result: StepResult) -> None:
        pass

    def on_train_end(self, finished: bool) -> None:
        pass
