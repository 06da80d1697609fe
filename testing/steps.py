"""A tiny model's `TrainStep` with a micro-batch for it, and what a pass of it adds and holds."""

import functools
import tempfile
from pathlib import Path

import torch

from orchestrator import Job
from orchestrator.models import trainable
from orchestrator.planning.meta import Tally
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from testing.helpers import picture, write
from testing.inputs import CPU, inputs_of
from testing.pipelines import job_of


@functools.cache
def prepared(model, *overrides):
    """A resolved job, its family, and two square pictures with captions of the full length."""
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(2):
            write(Path(scratch, f"data/{number}.png"), picture(number))
            write(Path(scratch, f"data/{number}.txt"), "a fox " * 100)
        sizes = ("model.method=lora", "train.batch_size=2", "train.precision=fp32", "data.resolution=32")
        config, _, inputs = inputs_of(job_of(model, Path(scratch, "data"), Path(scratch, "run"), *sizes, *overrides))
    return config.job, config.family, inputs


def step_of(job, family, *overrides, device=CPU):
    """What trains does not start from zeros, under which most gradients would be zero too."""
    job = Job.from_dict(job.to_dict(), overrides)
    model, generator = trainable.load(family, job.model, torch.float32, 0), torch.Generator().manual_seed(0)
    for parameter in trainable.trainable_parameters(model).values():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return TrainStep(model, job.train, Precision("fp32", CPU), DistributedContext(device))


def gradient(step, inputs):
    """With the loss at its end."""
    step.flat_grads.zero_()
    step.accumulate(inputs, 0)
    return step.flat_grads.clone()


def peak_bytes(step, inputs):
    """Of a pass's tensors."""
    with Tally() as tally:
        for tensor in inputs.values():
            tally.given(tensor)
        step.add_gradients(inputs)
    return tally.peak


def saved_bytes(step, inputs):
    """For the backward pass, other than weights."""
    weights = {one.untyped_storage().data_ptr() for one in (*step.model.parameters(), *step.model.buffers())}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        step.loss_sum(inputs)
    return sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
