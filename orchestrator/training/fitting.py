"""The largest micro-batch that a worker's memory holds."""

import gc
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

import psutil
import torch
from torch import Tensor

from orchestrator.errors import JobError
from orchestrator.models import catalog, memory, trainee
from orchestrator.schedule import Cursor
from orchestrator.stream.encode import Encoder
from orchestrator.stream.local import local_stream
from orchestrator.training.assignment import Assignment
from orchestrator.training.encoders import Encoders
from orchestrator.training.feed import Feed
from orchestrator.training.precision import Precision
from orchestrator.training.stepper import Stepper
from orchestrator.training.team import Team

MOST = 1024
_USABLE = 0.85  # the rest is for other buckets, graphs, NCCL and the batches on their way
_BACKWARD_FACTOR = 2  # of the saved activations, for the gradients and scratch space beside them


def largest(fits: Callable[[int], bool], most: int = MOST) -> int:
    """0 if not even one fits."""
    low, high = 0, most + 1
    while high - low > 1:
        size = min(max(1, 2 * low), most) if high > most else (low + high) // 2
        low, high = (size, high) if fits(size) else (low, size)
    return low


def largest_micro_batch(assignment: Assignment, gpu_share: float) -> int:
    """On a GPU by trial, with the optimiser's state and any encoders in place. On a CPU, from the saved activations."""
    job, family, plan = assignment.job, assignment.family, assignment.plan
    plan.credentials.adopt()
    catalog.quiet_libraries()
    cuda = bool(gpu_share) and torch.cuda.is_available()
    device = torch.device("cuda", 0) if cuda else torch.device("cpu")
    precision = Precision.choose(job.train.precision, device, family.survives_fp16)
    if cuda:
        torch.cuda.set_per_process_memory_fraction(_USABLE * gpu_share)
    try:
        encoders = Encoders(Encoder(family, plan.precisions, device, None), precision.dtype)
        inputs = _one_sample(assignment, encoders, device)
        for name in family.encoders if job.resources.encoders != "trainer" else ():
            encoders.encoder.park(name)
        train = job.train.model_copy(update={"cuda_graphs": False, "compile": False})
        stepper = Stepper(trainee.load(family, job.model, precision.dtype, 0), train, precision, Team(device), print)
        stepper.add_gradients(inputs)
        stepper.update(1, rate=0)
    except RuntimeError as error:
        if not memory.ran_out(error):
            raise
        return 0

    def batch(size: int) -> dict[str, Tensor]:
        return {name: torch.cat([one] * size) for name, one in inputs.items()}

    def fits_gpu(size: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            stepper.add_gradients(batch(size))
        except RuntimeError as error:
            # A convolution hides that its workspace did not fit. One sample has run, so the card is not the cause.
            if not memory.ran_out(error) and "unable to find an engine" not in str(error):
                raise
            return False
        return True

    if cuda:
        return largest(fits_gpu)
    each = _BACKWARD_FACTOR * (_saved_bytes(stepper, batch(2)) - _saved_bytes(stepper, batch(1)))
    room = _USABLE * psutil.virtual_memory().available
    return largest(lambda size: size * each <= room)


def _one_sample(assignment: Assignment, encoders: Encoders, device: torch.device) -> dict[str, Tensor]:
    plan = assignment.plan
    settings = replace(
        plan.settings, micro_batch_size=1, micro_batches=1, resolutions=(max(plan.settings.resolutions),)
    )
    turns = local_stream(replace(plan, settings=replace(settings, steps=1000, epochs=None, holdout=0)), Cursor())
    with closing(Feed(turns, assignment.family, 0, device)) as feed:
        for turn in feed:
            if turn.fault:
                raise turn.fault
            if turn.batch and any(turn.batch.ids):
                return encoders(turn)
    raise JobError("None of the first 1,000 samples can be used. 'orchestrator inspect' lists the reasons.")


def _saved_bytes(stepper: Stepper, inputs: Mapping[str, Tensor]) -> int:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        stepper.loss_sum(inputs)
    return sum(saved.values())
