"""The trainable state, to and from a checkpoint. Tensors are keyed by parameter name."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from orchestrator.errors import JobError, RunError
from orchestrator.runfolder import Checkpoint, Checkpoints, RunFolder
from orchestrator.training.stepper import Stepper

WEIGHTS, OPTIMIZER = "weights.safetensors", "optimizer.safetensors"


def restore_weights(parameters: Mapping[str, nn.Parameter], checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
    with checkpoints.file(checkpoint, WEIGHTS) as path, torch.no_grad():
        weights = load_file(path)
        if {name: one.shape for name, one in weights.items()} != {name: one.shape for name, one in parameters.items()}:
            raise JobError(
                "The model is not the one that this run's checkpoint was trained from. Restore it, or use --fresh."
            )
        for name, parameter in parameters.items():
            parameter.copy_(weights[name])


def restore(stepper: Stepper, checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
    restore_weights(stepper.parameters, checkpoints, checkpoint)
    with checkpoints.file(checkpoint, OPTIMIZER) as path:
        for key, tensor in load_file(path).items():
            name, _, part = key.rpartition("/")
            parameter = stepper.parameters[name]
            stepper.optimizer.state[parameter][part] = tensor.to(parameter.device, copy=True)
    stepper.scale.restore(checkpoint.loss_scale)


class Saver:
    """Training pauses only for a copy to the host's memory. One checkpoint at a time is written behind it."""

    def __init__(self, stepper: Stepper, folder: RunFolder, keep: int) -> None:
        self._stepper, self._folder, self._keep = stepper, folder, keep
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def save(self, checkpoint: Checkpoint, first: Callable[[], None], snapshot: bool = False) -> None:
        """`first` runs before the checkpoint is written, to make the metrics that lead up to it durable."""
        self.wait()
        parameters, state = self._stepper.parameters, self._stepper.optimizer.state
        tensors = {
            WEIGHTS: {name: _on_host(parameter) for name, parameter in parameters.items()},
            OPTIMIZER: {
                f"{name}/{part}": _on_host(tensor)
                for name, parameter in parameters.items()
                for part, tensor in state[parameter].items()
            },
        }

        def write() -> None:
            first()
            writers = {name: functools.partial(save_file, own) for name, own in tensors.items()}
            if snapshot:  # before the checkpoint, or a kill between the two would leave a gap among the snapshots
                self._folder.snapshots.write(checkpoint, {WEIGHTS: writers[WEIGHTS]}, keep=None)
            self._folder.checkpoints.write(checkpoint, writers, self._keep)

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


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()
