"""The largest micro-batch that a worker's memory holds."""

import gc
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import psutil
import torch

from orchestrator.errors import JobError
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.models import catalog, memory, trainable
from orchestrator.models.family import Family
from orchestrator.models.types import Inputs, Tensor, Tensors
from orchestrator.schedule import Cursor
from orchestrator.training import fitting
from orchestrator.training.config import WorkerConfig
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer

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


def largest_micro_batch(config: WorkerConfig, gpu_share: float) -> int:
    """On a GPU by trial, with the optimiser's state and any encoders in place. On a CPU, from the saved activations.

    Blocks are recomputed and offloaded as they would be for the job's own micro-batch.
    """
    job, family, stream = config.job, config.family, config.stream
    stream.credentials.adopt()
    catalog.quiet_libraries()
    cuda = bool(gpu_share) and torch.cuda.is_available()
    device = torch.device("cuda", 0) if cuda else torch.device("cpu")
    precision = Precision.choose(job.train.precision, device, family.survives_fp16)
    settings, _ = fitting.fit(config, device, precision.dtype, 1)
    if cuda and job.resources.gpu_memory_gb == "auto":
        torch.cuda.set_per_process_memory_fraction(_USABLE * gpu_share)
    try:
        encoders = InputEncoder(Encoder(family, stream.precisions, device, None), precision.dtype)
        encoders.encoder.offloaded = settings.encoders_offloaded
        inputs = _at_full_length(family, _one_sample(config, encoders, device))
        for name in family.encoders if job.resources.encoders != "trainer" else ():
            encoders.encoder.park(name)
        train = job.train.model_copy(update={"cuda_graphs": False, "compile": False})
        model = trainable.load(family, job.model, precision.dtype, 0)
        placement = fitting.placement_of(model, config, device, precision.dtype, settings)
        train_step = TrainStep(model, train, precision, DistributedContext(device), placement)
        train_step.recovery.encoder = encoders.encoder
        train_step.recovery.add_gradients(inputs, lambda: None)
        train_step.update(1, rate=0)
    except RuntimeError as error:
        if not memory.ran_out(error):
            raise
        return 0
    if train_step.loss_error:
        raise train_step.loss_error

    def batch(size: int) -> Tensors:
        return {name: torch.cat([one] * size) for name, one in inputs.items()}

    def fits_gpu(size: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            train_step.add_gradients(batch(size))
        except RuntimeError as error:
            if not memory.may_have_run_out(error):
                raise
            return False
        return True

    if cuda:
        return largest(fits_gpu)
    each = _BACKWARD_FACTOR * (_saved_bytes(train_step, batch(2)) - _saved_bytes(train_step, batch(1)))
    room = _USABLE * psutil.virtual_memory().available
    return largest(lambda size: size * each <= room)


def _one_sample(config: WorkerConfig, encoders: InputEncoder, device: torch.device) -> Tensors:
    settings = replace(config.stream.settings, micro_batch_size=1, micro_batches=1, steps=1000, epochs=None, holdout=0)
    largest = (max(config.job.data.resolutions),)
    settings = replace(settings, resolutions=largest, upscale=True, other_transforms=(), transforms_by_set=())
    micro_steps, first = local_stream(replace(config.stream, settings=settings), Cursor()), None
    with closing(DevicePrefetcher(micro_steps, config.family, config.train, Transfer(device))) as prefetcher:
        for micro_step in prefetcher:
            if micro_step.error:
                raise micro_step.error
            if micro_step.has_samples and micro_step.batch:
                first = first or micro_step
                if len(micro_step.batch.bucket.references) >= config.family.references:  # some data sets may have none
                    return encoders(micro_step)
    if first:
        return encoders(first)
    raise JobError("None of the first 1,000 samples can be used. 'orchestrator inspect' lists the reasons.")


def _at_full_length(family: Family, inputs: Tensors) -> Tensors:
    """A still or a short clip as one of the longest bucket, which the first samples may all lack."""
    if not family.frame_multiple:
        return inputs
    frames = family.clip_shape(0, 0, family.longest_clip)[1]
    return {name: one[:, :, :1].repeat(1, 1, frames, 1, 1) if one.ndim == 5 else one for name, one in inputs.items()}


def _saved_bytes(train_step: TrainStep, inputs: Inputs) -> int:
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        train_step.loss_sum(inputs)
    return sum(saved.values())
