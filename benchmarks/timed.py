"""Runs that last for some seconds, and the figures of their metrics."""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import orchestrator
from benchmarks.harness import apart, rehearsing
from orchestrator import Job, Run, Running

T = TypeVar("T")
_WARM_STEP = 4


def undisturbed(function: Callable[..., T], *arguments: object) -> T:
    """`apart`, for a figure's sake. A rehearsal's figures mean nothing, so it only pickles what would be sent."""
    if not rehearsing():
        return apart(function, *arguments)
    function, arguments = pickle.loads(pickle.dumps((function, arguments)))
    return pickle.loads(pickle.dumps(function(*arguments)))


@contextmanager
def running(job: Job) -> Iterator[Running]:
    """A new, endless run, past its first steps."""
    started = orchestrator.start(job.replace({"train.steps": 10**7, "train.checkpoint_every": 10**7}), fresh=True)
    try:
        while not (started.progress and started.progress.step >= _WARM_STEP):
            if started.status == "failed":
                started.wait()
            time.sleep(0.1)
        yield started
    finally:
        started.stop()


def train_for(job: Job, seconds: float) -> Run:
    with running(job) as started:
        time.sleep(seconds)
    return started.wait()


def last(run: Run, seconds: float) -> list[dict]:
    lines = run.metrics[_WARM_STEP:]
    return [line for line in lines if line["time"] >= lines[-1]["time"] - seconds]


def rate(lines: Sequence[dict]) -> float:
    return sum(line["images"] for line in lines) / sum(line["seconds"] for line in lines)


def waiting(lines: Sequence[dict]) -> float:
    """In percent."""
    return 100 * sum(line["data_wait_seconds"] for line in lines) / sum(line["seconds"] for line in lines)


def pause(image, seconds: float):
    """A stage that waits and does not compute, so that two cores can stand for many."""
    time.sleep(seconds)
    return image
