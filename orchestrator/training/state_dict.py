"""The trainable state, to and from a checkpoint. Tensors are whole, and keyed by parameter name."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from orchestrator.models.export import assign
from orchestrator.runfolder import Checkpoint, Checkpoints
from orchestrator.runfolder.checkpoints import AVERAGE, OPTIMIZER, WEIGHTS
from orchestrator.training.step import TrainStep

_SETTINGS = ("params", "lr", "betas", "eps", "weight_decay")  # of an optimiser's group; they come from the job


def read(checkpoints: Checkpoints, checkpoint: Checkpoint, name: str) -> dict[str, Tensor]:
    with checkpoints.file(checkpoint, name) as path:
        return load_file(path)


def restore(train_step: TrainStep, checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
    def own(file: str) -> dict[str, Tensor]:
        return {name: train_step.shard_of(one) for name, one in read(checkpoints, checkpoint, file).items()}

    assign(train_step.parameters, own(WEIGHTS))
    if train_step.ema:
        assign(train_step.ema.weights, own(AVERAGE if AVERAGE in checkpoint.files else WEIGHTS))
    with checkpoints.file(checkpoint, OPTIMIZER) as path, safe_open(path, "pt") as file:
        numbers = json.loads(file.metadata()["numbers"])
        train_step.optimizer.param_groups[0].update(numbers.pop(""))
        for key in [*file.keys(), *numbers]:
            name, _, part = key.rpartition("/")
            parameter = train_step.parameters[name]
            value = numbers[key] if key in numbers else train_step.shard_of(file.get_tensor(key))
            value = value if key in numbers else value.to(parameter.device, copy=True)
            train_step.optimizer.state[parameter][part] = value
    train_step.scale.restore(checkpoint.loss_scale)


def on_host(train_step: TrainStep, tensors: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Copies, whole. Where the model is sharded every rank must ask, though only one may `keep` them."""
    whole = ((key, train_step.gather_whole(key.partition("/")[0], one)) for key, one in tensors.items())
    return {key: one.detach().to("cpu", copy=True).contiguous() for key, one in whole if keep}


def writers(train_step: TrainStep, keep: bool) -> dict[str, Callable[[Path], None]]:
    """For each file of a checkpoint, a function that writes it from a copy in the host's memory."""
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
    return {
        file: functools.partial(save_file, on_host(train_step, own, keep), metadata=notes.get(file))
        for file, own in tensors.items()
    }
