"""One stream to 8 ranks, with the real schedule of 65,536 samples and actors that do no work."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from benchmarks import datasets_on_disk
from benchmarks.harness import Figure
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import Shape
from orchestrator.run.inspection import plan_for
from orchestrator.schedule import Cursor
from orchestrator.stream import graph
from orchestrator.stream.outlet import Outlet
from orchestrator.stream.turns import Batch, Turn
from orchestrator.stream.work import Images
from orchestrator.telemetry.chatter import Chatter

RANKS, WARMING, SECONDS = 8, 5, 20


class _Idle(Images):
    def decoder(self, *_: Any) -> Any:
        def decode(parcel: Sequence[Turn], *_: Any) -> list[Turn]:
            return [
                replace(turn, order=None, batch=Batch({}, ids, (), turn.order.bucket, {})) if turn.order else turn
                for turn in parcel
                for ids in [turn.order and [visit.sample.id for visit in turn.order.visits]]
            ]

        return decode


def _take(outlet: Outlet) -> list[float]:
    """The time of day at which each micro-batch came, once the first epoch has indexed the shards."""
    times: list[float] = []
    for turn in outlet.turns():
        times += [time.time()] * bool(turn.batch and turn.step.epoch > 1)
        if times and times[-1] > times[0] + WARMING + SECONDS:
            break
    return times


def run(scratch: Path) -> Iterator[Figure]:
    items = datasets_on_disk.photographs(64, [(32, 32)]) * 1024
    data, figures = datasets_on_disk.tars(scratch / "data", items, 4096), []
    with Chatter().capturing(), embedded(num_cpus=4, num_gpus=0), mock.patch.object(graph, "Images", _Idle):
        for micro in (8, 1):
            sizes = [f"train.micro_batch_size={micro}", f"train.batch_size={micro * RANKS}", "train.steps=1000000000"]
            plan = plan_for(str(data), [*sizes, "data.resolution=32", f"cache.path={scratch / 'cache'}"])
            outlets = graph.open_stream(plan, Cursor(), Shape(RANKS, 0, 2, 1))
            ranks = ray.get([ray.remote(num_cpus=0)(_take).remote(outlet) for outlet in outlets])
            outlets[0].close()
            began, ended = max(times[0] for times in ranks) + WARMING, min(times[-1] for times in ranks)
            rate = sum(began < one <= ended for times in ranks for one in times) / (ended - began)
            figures.append(Figure(f"Micro-batches of {micro}", rate, "a second", at_least=2000))
    yield from figures
