"""Four runs that are slow on purpose: the cause that each is given, and what following its advice brings."""

import pickle
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import timed
from benchmarks.harness import Figure, apart, not_run, one_thread_each
from orchestrator import Job
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.pool_autoscaler import PoolAutoscaler
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.telemetry import timings
from orchestrator.telemetry.diagnosis import RunContext
from orchestrator.telemetry.summary import RunStats, RunTimings, summarise
from orchestrator.telemetry.timer import StepTimer
from testing import datasets_on_disk, models, network, s3

SECONDS = 30


def _judged(name: str, job: Job, cause: str) -> Iterator[Figure]:
    slow = timed.train_for(job, SECONDS)
    found = slow.summary["diagnosis"]
    yield Figure(f"{name}: is the cause `{cause}`? {slow.summary['advice']}", found["cause"] == cause, "", at_least=1)
    if found["changes"]:
        advised = timed.train_for(job.replace(found["changes"]), SECONDS)
        gain = timed.rate(timed.last(advised, SECONDS)) / timed.rate(timed.last(slow, SECONDS))
        yield Figure(f"{name}: with that advice", gain, "x", at_least=1.2)


def _bookkeeping(job: Job, step_seconds: float, ranks: int = 8, steps: int = 2000) -> float:
    """The CPU seconds a step, in one worker and in the command together, with a new verdict every five seconds."""
    import torch

    timer, run_timings, autoscaler = StepTimer(torch.cuda.is_available()), RunTimings(), PoolAutoscaler()
    setting, began = RunContext(job, ScalingPlan(ranks, 1, ranks, 1)), time.process_time()
    for step in range(steps):
        timer.note(dict.fromkeys(("steps", "images", "micro_batches", *timings.STREAM), 1))
        for phase in ("encode", "compute", "sync", "update", "other", "data_wait"):
            timer.switch(phase)
        table = np.array([timings.row_of(timer.end_step().seconds())] * ranks)
        timings.RankTimings.of_step(table)
        autoscaler.note(run_timings.add(pickle.loads(pickle.dumps(table))).load, setting.plan)
        if step % max(1, round(5 / step_seconds)) == 0:
            summarise(RunStats(), run_timings, setting, 1, run_timings.recent)
    return (time.process_time() - began) / steps


def run(scratch: Path) -> Iterator[Figure]:
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(64, 64)]) * 4)
    job = Job(
        model={"path": apart(models.one_block, scratch / "model", 48, 32)},
        data={"path": data},
        resources={"workers": 1, "cpus_per_worker": 1},
        output=scratch / "run",
    )
    with s3.server() as server, one_thread_each(), embedded(num_cpus=17, num_gpus=0):
        distant = job.replace({"data.path": server.upload(data, "data")})
        server.control(delay=2)
        yield from _judged("Storage that takes 2 s to answer", distant, "storage")
        costly = job.replace({"data.stages": [{"image": timed.pause, "args": {"seconds": 0.05}}]})
        yield from _judged("One CPU for a stage of 50 ms", costly, "cpus")
        heavy = job.replace({"model.path": str(apart(models.one_block, scratch / "heavy", 64, 64))})
        yield from _judged("A heavy model", heavy, "model")

    if network.possible():
        small = job.replace({"model.path": str(apart(models.stable_diffusion, scratch / "sd", "small"))})
        with network.two_nodes() as link:
            link.limit(50)
            two = {"model.method": "full", "resources.workers": 2, "train.batch_size": 16, "data.resolution": 128}
            yield from _judged("Two workers on a 50 Mbit/s link", small.replace(two), "exchange")
    else:
        not_run(network.NEEDS)

    seconds = _bookkeeping(job, 0.03)
    yield Figure("The diagnosis of 8 ranks, each step", 1e6 * seconds, "µs")
    yield Figure("The same, of a step of 30 ms", 100 * seconds / 0.03, "%", at_most=1)
