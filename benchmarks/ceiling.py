"""One stream to 8 ranks, with the real schedule of 65,536 samples and actors that do no work."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from benchmarks.harness import Figure
from orchestrator.api.inspection import config_for
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.micro_steps import MicroBatch, MicroStep
from orchestrator.schedule import Cursor
from orchestrator.stream import graph
from orchestrator.stream.iterator import StreamIterator
from orchestrator.stream.source import ImageSource
from orchestrator.telemetry.log_capture import LogCapture
from testing import datasets_on_disk
from testing.helpers import open_here

RANKS, WARMING, SECONDS = 8, 5, 20


class _Idle(ImageSource):
    def decoder(self, *_: Any) -> Any:
        def decode(block: Sequence[MicroStep], *_: Any) -> list[MicroStep]:
            return [
                replace(micro_step, spec=None, batch=MicroBatch({}, ids, micro_step.spec.bucket, {}))
                if micro_step.spec
                else micro_step
                for micro_step in block
                for ids in [micro_step.spec and [draw.sample.id for draw in micro_step.spec.draws]]
            ]

        return decode


def _take(iterator: StreamIterator) -> list[float]:
    """The time of day at which each micro-batch came, once the first epoch has indexed the shards."""
    times: list[float] = []
    for micro_step in iterator.reader():
        if micro_step.batch and micro_step.step.epoch > 1:
            times.append(time.time())
        if times and times[-1] > times[0] + WARMING + SECONDS:
            break
    return times


def run(scratch: Path) -> Iterator[Figure]:
    items = datasets_on_disk.photographs(64, [(32, 32)]) * 1024
    data, figures = datasets_on_disk.tars(scratch / "data", items, 4096), []
    with LogCapture().capturing(), embedded(num_cpus=4, num_gpus=0), mock.patch.object(graph, "ImageSource", _Idle):
        for micro in (8, 1):
            sizes = [f"train.micro_batch_size={micro}", f"train.batch_size={micro * RANKS}", "train.steps=1000000000"]
            config = config_for(str(data), [*sizes, "data.resolution=32", f"cache.path={scratch / 'cache'}"])
            iterators = open_here(config, Cursor(), ScalingPlan(RANKS, 0, 2, 1))
            ranks = ray.get([ray.remote(num_cpus=0)(_take).remote(iterator) for iterator in iterators])
            iterators[0].close()
            began, ended = max(times[0] for times in ranks) + WARMING, min(times[-1] for times in ranks)
            rate = sum(began < one <= ended for times in ranks for one in times) / (ended - began)
            figures.append(Figure(f"Micro-batches of {micro}", rate, "a second", at_least=2000))
    yield from figures
