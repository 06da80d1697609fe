"""The product's loop on batches that are already on the device: its speed with no input pipeline at all."""

import itertools
import time

from benchmarks.harness import device
from orchestrator import Job
from orchestrator.models import trainee
from orchestrator.run import prepare
from orchestrator.schedule import Cursor
from orchestrator.stream.cache import policy
from orchestrator.stream.encode import Encoder
from orchestrator.stream.local import local_stream
from orchestrator.telemetry.clock import Clock
from orchestrator.training.encoders import Encoders
from orchestrator.training.feed import Feed
from orchestrator.training.loop import train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.stepper import Stepper
from orchestrator.training.team import Team


class Replay:
    def __init__(self, job: Job) -> None:
        assignment = prepare.prepare(job, prepare.output_of(job, fresh=True), print)
        job, family, self.team = assignment.job, assignment.family, Team(device())
        self.train, self.cuda = job.train, self.team.device.type == "cuda"
        precision = Precision.choose(job.train.precision, self.team.device)
        encoder = Encoder(family, policy.precisions(job, self.cuda), self.team.device, None)
        model = trainee.load(family, job.model, precision.dtype, 0)
        self.stepper = Stepper(model, job.train, precision, self.team, print)
        self.encoders = Encoders(encoder, precision.dtype)
        if job.train.compile is True:
            self.stepper.compile_for({family.latent_shape(side, side)[1:] for side in job.data.resolutions})
        stream = list(itertools.islice(local_stream(assignment.plan, Cursor()), 1, 1 + 4 * job.train.micro_batches))
        self.turns = list(Feed(stream, family, 0, self.team.device))
        self.encoded = {id(turn): self.encoders(turn) for turn in self.turns}

    def rate(self, steps: int, from_pixels: bool = False) -> float:
        """Images a second. `from_pixels`, the encoders are in the step."""
        encode = self.encoders if from_pixels else lambda turn: self.encoded[id(turn)]
        turns = itertools.cycle(self.turns)
        loop = train_steps(turns, encode, self.stepper, lambda share: share, self.train, Clock(self.cuda))
        for count in (4, steps):  # the first few warm up
            began, trained = time.perf_counter(), list(itertools.islice(loop, count))
            trained[-1].lap.seconds()  # waits for the device
        return sum(one.share.samples for one in trained) / (time.perf_counter() - began)


def images_per_second(job: Job, steps: int, from_pixels: bool = False) -> float:
    return Replay(job).rate(steps, from_pixels)
