"""Compiling a LoRA step's blocks for eleven buckets against one, each from an empty compile cache."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.harness import Figure, apart, rehearsing
from benchmarks.replay import Replay
from benchmarks.timed import undisturbed
from orchestrator import Job
from orchestrator.models import compiling
from orchestrator.schedule import BucketKey, Buckets
from orchestrator.training.inputs import latent_shape
from testing import datasets_on_disk, families


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    graphs: int
    """That torch compiled."""
    speed: float
    """Of the first bucket's compiled pass, over the plain one's."""


def _cpu_seconds() -> float:
    return sum(os.times()[:4])  # with the C++ compiler's, and without those of a pool that is still running


def _compile(job: Job, buckets: Sequence[BucketKey], cache: Path) -> Cost:
    """It includes each bucket's comparison with the plain pass, and no graph's capture."""
    replay = Replay(job)
    step, (example, *_) = replay.train_step, replay.encoded.values()

    def inputs_of(bucket: BucketKey) -> dict[str, torch.Tensor]:
        shape = (job.train.batch_size, *latent_shape(step.model.family, bucket))
        return example | {name: example[name].new_empty(shape).normal_() for name in ("clean", "noise")}

    def pass_seconds() -> float:
        times = []
        for _ in range(2 if rehearsing() else 10):
            began = time.perf_counter()
            step.accumulate(inputs_of(buckets[0]), 0)
            step.world.synchronize()
            times.append(time.perf_counter() - began)
        return min(times)

    plain = pass_seconds()
    without_inductor = mock.patch.object(compiling, "_compiled", lambda forward: forward)
    with (
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(cache)),
        without_inductor if rehearsing() else nullcontext(),
    ):
        began, cpu = time.perf_counter(), _cpu_seconds()
        step.compiled.compile_for(buckets)
        for bucket in buckets:
            step.compiled.prepare(inputs_of(bucket), lambda: None)
        seconds, cpu = time.perf_counter() - began, _cpu_seconds() - cpu
        assert step.compiled.shapes == len(buckets), "compiling failed"
        return Cost(seconds, cpu, torch._dynamo.utils.counters["stats"]["unique_graphs"], plain / pass_seconds())


def run(scratch: Path, *parts: str) -> Iterator[Figure]:
    cuda = torch.cuda.is_available()
    side, multiple = (1024, 64) if cuda else (36, 4)
    buckets = sorted(Buckets(side, multiple, 5).sizes, key=lambda bucket: abs(bucket.slant))[:11]
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(4, [(side, side)]))
    in_new_process = undisturbed if rehearsing() else apart
    for name in parts or ["sdxl"]:
        job = Job(
            model={"path": undisturbed(families.full_size if cuda else families.tiny, name, scratch / name)},
            data={"path": data, "resolution": side, "max_aspect": 1},
            train={"steps": 4, "batch_size": 1, "compile": False, "gradient_checkpointing": False},
            cache={"enabled": False},
            output=scratch / "run",
        ).replace({"model.method": "lora"})
        one, eleven, again = (
            in_new_process(_compile, job, own, scratch / f"{name}-{len(own)}")
            for own in (buckets[:1], buckets, buckets)
        )
        yield Figure(f"{name}: buckets", len(buckets), "", at_least=11)
        for title, cost in (("one bucket", one), ("eleven", eleven), ("eleven, from the kept cache", again)):
            yield Figure(f"{name}, {title}: {cost.graphs} graphs in {cost.cpu_seconds:.0f} CPU-s", cost.seconds, "s")
        target = None if rehearsing() else 1.5
        yield Figure(f"{name}: eleven over one", eleven.seconds / one.seconds, "x", at_most=target)
        yield Figure(f"{name}: the same in CPU-seconds", eleven.cpu_seconds / max(one.cpu_seconds, 0.01), "x")
        yield Figure(f"{name}: a pass compiled for one bucket, over the plain one's speed", one.speed, "x")
        yield Figure(f"{name}: the same, compiled for eleven", eleven.speed, "x")
