"""A gloo group of any size, whose ranks call one function after another."""

import multiprocessing
import os
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import contextmanager

import torch
import torch.distributed as dist

from orchestrator.training.distributed.context import DistributedContext


def _preloaded():
    """Processes that share one import of the libraries, which takes longer than a tiny run."""
    context = multiprocessing.get_context("forkserver")
    models = "diffusers.models.unets.unet_2d"
    context.set_forkserver_preload(["orchestrator.training.distributed.sharding", "testing.in_process", models])
    return context


def _join(store, rank, size, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def _call(function, *given):
    return function(DistributedContext.current(), *given)


@contextmanager
def processes(store, size):
    """Yields an executor for each rank."""
    ranks = [ProcessPoolExecutor(1, _preloaded(), _join, (store, rank, size, dict(os.environ))) for rank in range(size)]
    try:
        yield ranks
    finally:
        for rank in ranks:
            for process in (rank._processes or {}).values():
                process.kill()


@contextmanager
def group(store, size):
    """Yields a function that gives each rank's `function(world, *given)`, or the error that it raised."""

    def call(function, *given):
        outcomes = [rank.submit(_call, function, *given) for rank in ranks]
        wait(outcomes, 300, FIRST_EXCEPTION)
        ended, hanging = wait(outcomes, 30)
        assert not hanging, f"a rank hangs, and the others ended with {[one.exception() for one in ended]}"
        return [one.exception() or one.result() for one in outcomes]

    with processes(store, size) as ranks:
        yield call
