"""A tiny DDPM on drawn images, trained by the real stream and loop in this process."""

import functools
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image

from orchestrator.driver import prepare
from orchestrator.first_use import ATTENTION, COMPILE, GRAPHS, PINNED
from orchestrator.job import Job
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.logs import shown_by
from orchestrator.models import catalog, trainable
from orchestrator.schedule import BucketKey, Cursor
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.loop import train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer

_SIDE, _WIDTH, _IMAGES, _STEPS = 8, 64, 4, 3  # bitsandbytes' kernels want a width of 64


class Outcome(NamedTuple):
    results: torch.Tensor
    """Each step's loss and gradient norm."""
    precision: str
    tolerance: float


@functools.cache
def _job() -> Job:
    catalog.quiet_libraries()
    folder = Path(tempfile.mkdtemp())
    torch.manual_seed(0)
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    UNet2DModel(_SIDE, block_out_channels=(_WIDTH,), layers_per_block=1, **blocks).save_pretrained(folder / "model")
    DDPMScheduler().save_pretrained(folder / "model")
    (folder / "data").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (_IMAGES, _SIDE, _SIDE, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"data/{number}.png")
    settings = {
        "model": {"path": folder / "model"},
        "data": {"path": folder / "data"},
        "train": {"steps": _STEPS, "batch_size": _IMAGES, "micro_batch_size": _IMAGES // 2},
        "cache": {"enabled": False},
        "output": folder / "run",
    }
    return Job.from_dict(settings, [path.override for path in (ATTENTION, COMPILE, GRAPHS, PINNED)])


def train(device: torch.device, changes: Mapping[str, object]) -> Outcome:
    """With no fast path but those in `changes`. Where training would go on without one of them, this raises."""
    job = _job().replace(changes)
    config = prepare.prepare(job, prepare.output_of(job, fresh=True))
    job, family, remarks = config.job, config.family, list[str]()
    precision = Precision.choose(job.train.precision, device)
    with shown_by(remarks.append, all_threads=True):
        model = trainable.load(family, job.model, precision.dtype, 0)
        train_step = TrainStep(model, job.train, precision, DistributedContext(device))
        train_step.compiled.compile_for([BucketKey(_SIDE, _SIDE)] if job.train.compile else [])
        inputs = InputEncoder(Encoder(family, ["fp32"], device, None), precision.dtype)
        timer = StepTimer(device.type == "cuda")
        stream, transfer = local_stream(config.stream, Cursor()), Transfer(device, job.train.pin_memory)
        with closing(DevicePrefetcher(stream, family, job.train, transfer)) as prefetcher:
            next(prefetcher)  # the held-out samples, of which there are none
            steps = list(train_steps(prefetcher, inputs, train_step, lambda own: own, job.train, timer))
    steps[-1].times.seconds()  # waits for the device
    if remarks:
        raise RuntimeError(remarks[0])
    if job.train.cuda_graphs and not steps[-1].stats.graphed:
        raise RuntimeError("No graph was replayed")
    if job.train.compile and not train_step.compiled.shapes:
        raise RuntimeError("Nothing was compiled")
    return Outcome(torch.stack([one.result for one in steps]), precision.name, train_step.tolerance)
