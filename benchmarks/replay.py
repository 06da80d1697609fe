"""The product's loop on batches that are already on the device: its speed with no input pipeline at all."""

import itertools
import time

from benchmarks.harness import device
from orchestrator import Job
from orchestrator.cache import policy
from orchestrator.driver import prepare
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.models import trainable
from orchestrator.schedule import BucketKey, Cursor
from orchestrator.telemetry.timer import StepTimer
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.loop import train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer


class Replay:
    def __init__(self, job: Job) -> None:
        config = prepare.prepare(job, prepare.output_of(job, fresh=True))
        job, family, self.world = config.job, config.family, DistributedContext(device())
        self.train, self.cuda = job.train, self.world.device.type == "cuda"
        precision = Precision.choose(job.train.precision, self.world.device)
        encoder = Encoder(family, policy.precisions(job, self.cuda), self.world.device, None)
        model = trainable.load(family, job.model, precision.dtype, 0)
        self.train_step = TrainStep(model, job.train, precision, self.world)
        self.encoders = InputEncoder(encoder, precision.dtype)
        if job.train.compile is True:
            self.train_step.compiled.compile_for({BucketKey(side, side) for side in job.data.resolutions})
        stream = list(itertools.islice(local_stream(config.stream, Cursor()), 1, 1 + 4 * job.train.micro_batches))
        self.micro_steps = list(DevicePrefetcher(stream, family, job.train, Transfer(self.world.device)))
        self.encoded = {id(micro_step): self.encoders(micro_step) for micro_step in self.micro_steps}

    def rate(self, steps: int, from_pixels: bool = False) -> float:
        """Images a second. `from_pixels`, the encoders are in the step."""
        encode = self.encoders if from_pixels else lambda micro_step: self.encoded[id(micro_step)]
        micro_steps = itertools.cycle(self.micro_steps)
        loop = train_steps(micro_steps, encode, self.train_step, lambda stats: stats, self.train, StepTimer(self.cuda))
        for count in (4, steps):  # the first few warm up
            began, trained = time.perf_counter(), list(itertools.islice(loop, count))
            trained[-1].times.seconds()  # waits for the device
        return sum(one.stats.samples for one in trained) / (time.perf_counter() - began)


def images_per_second(job: Job, steps: int, from_pixels: bool = False) -> float:
    return Replay(job).rate(steps, from_pixels)
