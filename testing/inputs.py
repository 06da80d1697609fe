"""A job's first micro-batch, as the step gets it."""

from contextlib import closing

import torch

from orchestrator.driver import prepare
from orchestrator.loading import encode
from orchestrator.loading.local import local_stream
from orchestrator.schedule import Cursor
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.transfer import Transfer
from testing.helpers import picture, write
from testing.pipelines import PROMPT, job_of

CPU = torch.device("cpu")


def inputs_of(job):
    """The family, and its first micro-batch as the step gets it, through the stream and the encoders."""
    config = prepare.prepare(job, prepare.output_of(job, False))
    family = config.family
    with closing(DevicePrefetcher(local_stream(config.stream, Cursor()), family, job.train, Transfer(CPU))) as ready:
        micro_step = next(one for one in ready if one.batch)
    return config, micro_step, InputEncoder(encode.Encoder(family, ["fp32"], CPU, None), torch.float32)(micro_step)


def one_picture(model, folder, *overrides):
    """It is square, so it is not cropped."""
    write(folder / "data/a.png", picture(0, (16, 16)))
    write(folder / "data/a.txt", PROMPT)
    sizes = ("train.batch_size=1", "train.micro_batch_size=1", "model.method=full", "model.guidance=3.5")
    return job_of(model, folder / "data", folder / "run", *sizes, *overrides)
