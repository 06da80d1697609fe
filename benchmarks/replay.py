"""The product's loop on batches that are already on the device: its speed with no input pipeline at all."""

import itertools
import time

import torch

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


def images_per_second(job: Job, steps: int) -> dict[str, float]:
    """From pixels, with the encoders in the step, and from batches that are already encoded."""
    assignment = prepare.prepare(job, prepare.output_of(job, fresh=True), print)
    job, family, cuda = assignment.job, assignment.family, torch.cuda.is_available()
    team = Team(torch.device("cuda", 0) if cuda else torch.device("cpu"))
    precision = Precision.choose(job.train.precision, team.device)
    encoder = Encoder(family, policy.precisions(job, cuda), team.device, None)
    model = trainee.load(family, job.model, precision.dtype, 0)
    stepper, encoders = Stepper(model, job.train, precision, team, print), Encoders(encoder, precision.dtype)
    if job.train.compile is True:
        stepper.compile_for({family.latent_shape(side, side)[1:] for side in job.data.resolutions})
    stream = list(itertools.islice(local_stream(assignment.plan, Cursor()), 1, 1 + 4 * job.train.micro_batches))
    turns = list(Feed(stream, family, 0, team.device))
    encoded = {id(turn): encoders(turn) for turn in turns}

    rates = {}
    for name, encode in {"pixels": encoders, "encoded": lambda turn: encoded[id(turn)]}.items():
        loop = train_steps(itertools.cycle(turns), encode, stepper, lambda share: share, job.train, Clock(cuda))
        for count in (4, steps):  # the first few warm up
            began, trained = time.perf_counter(), list(itertools.islice(loop, count))
            trained[-1].lap.seconds()  # waits for the device
            rates[name] = sum(one.share.samples for one in trained) / (time.perf_counter() - began)
    return rates
