"""Two ranks of a gloo group, each in a process that trains one job after another."""

import os
import tempfile
from concurrent.futures import wait
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from orchestrator.errors import Stopped
from orchestrator.loading import local
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.gradient_reducer import GradientReducer
from orchestrator.training.step import TrainStep
from testing import faults, groups
from testing.in_process import train_here


class Seen(NamedTuple):
    fraction: float
    """Of the parameters, on this rank."""
    sent_early: list[float]
    """For each step, the fraction of the gradient that had left when the backward pass ended."""
    weights: list[float]
    """The sum of each trained tensor at the end."""


def _train(job, starved_after=None, all_reduce=True):
    """Rank 1 gets no data after the place `starved_after`. Without `all_reduce`, each keeps its own gradient."""
    rank, built, early = dist.get_rank(), [], []
    made, whole, finished = TrainStep.__init__, local.local_stream, GradientReducer.finish

    def stream(*arguments):
        for micro_step in whole(*arguments):
            yield (
                MicroStep(closes=True, error=Stopped())
                if rank and starved_after and micro_step.place > starved_after
                else micro_step
            )

    def finish(self):
        early.append(sum(len(piece) for piece, *_ in self._sent) / len(self._flat_grads))
        if all_reduce:
            finished(self)

    with (
        mock.patch.object(TrainStep, "__init__", lambda self, *given: built.append(self) or made(self, *given)),
        mock.patch.object(GradientReducer, "finish", finish),
        mock.patch.object(local, "local_stream", stream),
    ):
        train_here(job, world=DistributedContext(torch.device("cpu"), rank, 2, dist.new_group(backend="gloo")))
    parameters = list(built[0].model.parameters())
    own = sum((one.to_local() if hasattr(one, "to_local") else one).numel() for one in parameters)
    sums = [one.detach().double().sum().item() for one in built[0].parameters.values()]
    return Seen(own / sum(one.numel() for one in parameters), early, sums)


@contextmanager
def pair(store):
    def on_both(function, *given, **options):
        outcomes = [rank.submit(function, *given, **options) for rank in ranks]
        assert not wait(outcomes, 300).not_done, "a rank hangs"
        return [one.result() for one in outcomes]

    def train(*given, **options):
        return on_both(_train, *given, **options)

    def with_fault(job, fault):
        """What each rank's `faults.train` returns, or None if it died."""
        with tempfile.TemporaryDirectory() as scratch:
            return on_both(faults.in_child, scratch, dict(os.environ), job, fault)

    train.with_fault = with_fault
    with groups.processes(store, 2) as ranks:
        yield train
