"""A tiny DDPM on drawn pictures, trained by the real stream and loop in this process."""

import functools
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from orchestrator.driver import prepare
from orchestrator.first_use import FirstUse
from orchestrator.job import Job
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.models import catalog, trainable
from orchestrator.schedule import Cursor
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.encoders import Encoders
from orchestrator.training.loop import train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer

_SIDE, _WIDTH, _PICTURES, _STEPS = 8, 64, 4, 3  # bitsandbytes' kernels want a width of 64


class Outcome(NamedTuple):
    results: torch.Tensor
    """Each step's loss and gradient norm."""
    precision: str
    tolerance: float


@functools.cache
def _job() -> Job:
    from diffusers import DDPMScheduler, UNet2DModel

    catalog.quiet_libraries()
    folder = Path(tempfile.mkdtemp())
    torch.manual_seed(0)
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    UNet2DModel(_SIDE, block_out_channels=(_WIDTH,), layers_per_block=1, **blocks).save_pretrained(folder / "model")
    DDPMScheduler().save_pretrained(folder / "model")
    (folder / "data").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (_PICTURES, _SIDE, _SIDE, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"data/{number}.png")
    settings = {
        "model": {"path": folder / "model"},
        "data": {"path": folder / "data"},
        "train": {"steps": _STEPS, "batch_size": _PICTURES, "micro_batch_size": _PICTURES // 2},
        "cache": {"enabled": False},
        "output": folder / "run",
    }
    return Job.from_dict(settings, ["train.cuda_graphs=false", "train.compile=false", "train.pin_memory=false"])


def train(device: torch.device, changes: Mapping[str, Any]) -> Outcome:
    """With no fast path but those in `changes`. Where training would go on without one of them, this raises."""
    job = _job().replace(changes)
    config = prepare.prepare(job, prepare.output_of(job, fresh=True), print)
    job, family, remarks = config.job, config.family, list[str]()
    precision = Precision.choose(job.train.precision, device)
    train_step = TrainStep(
        trainable.load(family, job.model, precision.dtype, 0),
        job.train,
        precision,
        DistributedContext(device),
        remarks.append,
    )
    if job.train.compile:
        train_step.compile_for({(_SIDE, _SIDE)})
    encoders = Encoders(Encoder(family, ["fp32"], device, None), precision.dtype)
    transfer = Transfer(device, job.train.pin_memory, FirstUse(), remarks.append)
    with closing(
        DevicePrefetcher(local_stream(config.stream_config, Cursor()), family, 0, device, transfer=transfer)
    ) as prefetcher:
        next(prefetcher)  # the held-out samples, of which there are none
        steps = list(
            train_steps(prefetcher, encoders, train_step, lambda own: own, job.train, StepTimer(device.type == "cuda"))
        )
    steps[-1].lap.seconds()  # waits for the device
    if remarks:
        raise RuntimeError(remarks[0])
    if job.train.cuda_graphs and not steps[-1].stats.graphed:
        raise RuntimeError("No graph was replayed")
    if job.train.compile and not train_step.compiled.verified:
        raise RuntimeError("Nothing was compiled")
    return Outcome(torch.stack([one.result for one in steps]), precision.name, train_step.tolerance)
