"""The trainable state, to and from a checkpoint. Tensors are whole, and keyed by parameter name."""

import functools
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from orchestrator.errors import RunError
from orchestrator.models.export import assign
from orchestrator.runfolder import Checkpoint, Checkpoints, RunFolder
from orchestrator.training.step import TrainStep

WEIGHTS, AVERAGE, OPTIMIZER = "weights.safetensors", "average.safetensors", "optimizer.safetensors"
_SETTINGS = ("params", "lr", "betas", "eps", "weight_decay")  # of an optimiser's group; they come from the job


def read(checkpoints: Checkpoints, checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    with checkpoints.file(checkpoint, name) as path:
        return load_file(path)


def restore(train_step: TrainStep, checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
    def own(file: str) -> dict[str, Tensor]:
        return {name: train_step.share_of(one) for name, one in read(checkpoints, checkpoint, file).items()}

    assign(train_step.parameters, own(WEIGHTS))
    if train_step.ema:
        assign(train_step.ema.weights, own(AVERAGE if AVERAGE in checkpoint.files else WEIGHTS))
    with checkpoints.file(checkpoint, OPTIMIZER) as path, safe_open(path, "pt") as file:
        numbers = json.loads(file.metadata()["numbers"])
        train_step.optimizer.param_groups[0].update(numbers.pop(""))
        for key in [*file.keys(), *numbers]:
            name, _, part = key.rpartition("/")
            parameter = train_step.parameters[name]
            value = numbers[key] if key in numbers else train_step.share_of(file.get_tensor(key))
            train_step.optimizer.state[parameter][part] = (
                value if key in numbers else value.to(parameter.device, copy=True)
            )
    train_step.scale.restore(checkpoint.loss_scale)


def on_host(train_step: TrainStep, tensors: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Copies, whole. Where the model is sharded every rank must ask, though only one may `keep` them."""
    whole = ((key, train_step.whole(key.partition("/")[0], one)) for key, one in tensors.items())
    return {key: one.detach().to("cpu", copy=True).contiguous() for key, one in whole if keep}


class Checkpointer:
    """Training pauses only for a copy to the host's memory. One checkpoint at a time is written behind it."""

    def __init__(self, train_step: TrainStep, folder: RunFolder, keep: int, writes: bool) -> None:
        self._train_step, self._folder, self._keep, self._writes = train_step, folder, keep, writes
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def save(self, checkpoint: Checkpoint, first: Callable[[], None], snapshot: bool = False) -> None:
        """`first` runs before the checkpoint is written, to make the metrics that lead up to it durable."""
        self.wait()
        train_step, optimizer = self._train_step, self._train_step.optimizer
        state = {
            f"{name}/{part}": value
            for name, parameter in train_step.parameters.items()
            for part, value in optimizer.state[parameter].items()
        }
        group = optimizer.param_groups[0].items()
        numbers: dict[str, Any] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
        numbers[""] = {key: value for key, value in group if key not in _SETTINGS and type(value) in (int, float)}
        tensors = {WEIGHTS: train_step.parameters, OPTIMIZER: {key: state[key] for key in state if key not in numbers}}
        tensors |= {AVERAGE: train_step.ema.weights} if train_step.ema else {}
        notes = {OPTIMIZER: {"numbers": json.dumps(numbers)}}
        writers = {
            file: functools.partial(save_file, on_host(train_step, own, self._writes), metadata=notes.get(file))
            for file, own in tensors.items()
        }

        def write() -> None:
            first()
            if snapshot:  # before the checkpoint, or a kill between the two would leave a gap among the snapshots
                weights = {file: writer for file, writer in writers.items() if file != OPTIMIZER}
                self._folder.snapshots.write(checkpoint, weights, keep=None)
            self._folder.checkpoints.write(checkpoint, writers, self._keep)

        if self._writes:
            self._writing = self._thread.submit(write)

    @property
    def failed(self) -> bool:
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except (OSError, SafetensorError) as error:
            raise RunError(
                f"A checkpoint could not be written ({error}). Make room, and run the same command again to carry on "
                "from the one before."
            ) from None
