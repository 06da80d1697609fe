"""The trainable state, to and from a checkpoint. In its files tensors are whole, and keyed by parameter name."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from orchestrator.errors import JobError
from orchestrator.models.export import require_shapes
from orchestrator.models.io import tensor_files
from orchestrator.models.io.tensor_files import LazyTensors, StoredTensor
from orchestrator.models.types import Inputs
from orchestrator.runfolder import Checkpoint, Checkpoints
from orchestrator.runfolder.checkpoints import AVERAGE, OPTIMIZER, WEIGHTS, Streamed
from orchestrator.training.step import TrainStep

_SETTINGS = ("params", "lr", "betas", "eps", "weight_decay")  # of an optimiser's group; they come from the job


def read(checkpoints: Checkpoints, checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    with checkpoints.file(checkpoint, name) as path:
        return load_file(path)


@contextmanager
def opened(checkpoints: Checkpoints, checkpoint: Checkpoint, name: str) -> Iterator[LazyTensors]:
    """From a file on this node, which stays readable if a run that is still training deletes the checkpoint."""
    with checkpoints.file(checkpoint, name) as path, tensor_files.opened(path) as (tensors, _):
        yield tensors


def read_lazily(checkpoints: Checkpoints, checkpoint: Checkpoint, name: str) -> LazyTensors:
    """At first only the file's header."""
    with _reading(checkpoints, checkpoint):
        stored, _ = tensor_files.header(checkpoints.location(checkpoint.cursor.step) / name)

    def fetch(key: str) -> Tensor:
        with _reading(checkpoints, checkpoint):
            tensor_files.read_into([(stored[key], tensor := _empty(stored[key], "cpu"))])
        return tensor

    return LazyTensors({key: _empty(one, "meta") for key, one in stored.items()}, fetch)


def restore(train_step: TrainStep, checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
    """A rank reads only the rows that it holds. The driver has compared the files with their checksums."""
    folder, parameters = checkpoints.location(checkpoint.cursor.step), train_step.parameters

    def own(whole: StoredTensor) -> StoredTensor:
        return whole.rows(train_step.rows_of(whole.shape[0])) if whole.shape else whole

    def fill(tensors: Inputs, file: str) -> None:
        stored, _ = tensor_files.header(folder / file)
        require_shapes(train_step.shapes, {name: one.shape for name, one in stored.items()})
        tensor_files.read_into((own(stored[name]), one) for name, one in tensors.items())

    with _reading(checkpoints, checkpoint):
        fill(parameters, WEIGHTS)
        if train_step.ema:
            fill(train_step.ema.weights, AVERAGE if AVERAGE in checkpoint.files else WEIGHTS)
        stored, notes = tensor_files.header(folder / OPTIMIZER)
        state = {key: _empty(own(one), parameters[key.rpartition("/")[0]].device) for key, one in stored.items()}
        tensor_files.read_into((own(stored[key]), one) for key, one in state.items())
    numbers = json.loads(notes["numbers"])
    of_groups = numbers.pop("")  # they differ only in their rates, so a run may carry on with other groups
    for group in train_step.optimizer.param_groups:
        group.update(of_groups)
    for key, value in (state | numbers).items():
        name, _, part = key.rpartition("/")
        train_step.optimizer.state[parameters[name]][part] = value
    train_step.scale.restore(checkpoint.loss_scale)


def _empty(like: StoredTensor, device: torch.device | str) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=device)


@contextmanager
def _reading(checkpoints: Checkpoints, checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = f"Cannot read the checkpoint {checkpoints.location(checkpoint.cursor.step)} ({error})"
        raise JobError(f"{cause}. Check that every node can read it, and run the same command again.") from None


def writers(train_step: TrainStep) -> dict[str, Callable[[Path], None] | Streamed]:
    """What writes each file of a checkpoint, inside `submit`. Where the model is sharded, every rank calls both."""
    optimizer = train_step.optimizer
    state = {
        f"{name}/{part}": value
        for name, parameter in train_step.parameters.items()
        for part, value in optimizer.state[parameter].items()
    }
    group = optimizer.param_groups[0].items()
    numbers: dict[str, object] = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
    numbers[""] = {key: value for key, value in group if key not in _SETTINGS and type(value) in (int, float)}
    tensors = {WEIGHTS: train_step.parameters, OPTIMIZER: {key: state[key] for key in state if key not in numbers}}
    tensors |= {AVERAGE: train_step.ema.weights} if train_step.ema else {}
    notes = {OPTIMIZER: {"numbers": json.dumps(numbers)}}
    if not (gatherer := train_step.gatherer):
        return {
            file: functools.partial(save_file, _on_host(own), metadata=notes.get(file)) for file, own in tensors.items()
        }
    copy = gatherer.has_room(sum(one.nbytes for own in tensors.values() for one in own.values()))
    offered = {file: gatherer.offer(own, _lengths(train_step, own), copy) for file, own in tensors.items()}
    return {
        file: Streamed(functools.partial(tensor_files.pieces, whole, notes.get(file)))
        for file, whole in offered.items()
    }


def submit(train_step: TrainStep, thread: Executor, write: Callable[[], None]) -> Future[None]:
    """Start `write`, which uses the `writers`, and return once training may go on. Sharded, only rank 0's is called."""
    if not (gatherer := train_step.gatherer):
        return thread.submit(write)
    writing = thread.submit(gatherer.serve, write)
    if not gatherer.holds_copies:
        gatherer.world.watch.wait_for_thread(writing)
    return writing


def export(train_step: TrainStep, write: Callable[[Inputs], None]) -> None:
    """Give `write` the average, or else the weights. Sharded, every rank calls this, and only rank 0's is called."""
    own = train_step.ema.weights if train_step.ema else train_step.parameters
    if gatherer := train_step.gatherer:
        gatherer.serve(functools.partial(write, gatherer.offer(own, _lengths(train_step, own), copy=False)))
    else:
        weights = LazyTensors(LazyTensors.of(own).outlines, lambda name: _on_host({name: own[name]})[name])
        write(train_step.model.method.for_export(weights))


def _lengths(train_step: TrainStep, tensors: Inputs) -> dict[str, int]:
    return {key: train_step.shapes[key.partition("/")[0]][0] for key in tensors}


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: one.detach().to("cpu", copy=True).contiguous() for key, one in tensors.items()}
