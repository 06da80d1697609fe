"""The model stages' graph on a real Ray, whose one GPU is only a number."""

import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import ray

from orchestrator import Job
from orchestrator.api.inspection import NO_MODEL, config_of
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.cluster.stage_pools import pools_of
from orchestrator.schedule import Cursor
from orchestrator.stream.graph import close_stream, restart_stream
from testing.helpers import open_here, write_folder

pytestmark = pytest.mark.on_ray


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with embedded(num_cpus=4, num_gpus=1):
        yield


def opened(data, cache, stage):
    settings = {"path": data, "resolution": 16, "stages": [stage]}
    job = Job(model={"path": NO_MODEL}, data=settings, train={"epochs": 2, "batch_size": 2}, cache={"path": cache})
    config = config_of(job, keep_index=True)
    plan = ScalingPlan(1, 0, 1, 1, stages=pools_of(config.stages))
    return config, plan, open_here(config, Cursor(), plan)[0]


def test_a_stage_on_a_gpu_sees_each_picture_once_through_a_resize_and_new_ranks(tmp_path):
    class Captioner:
        def __call__(self, image, id):
            share = ray.get_runtime_context().get_assigned_resources()["GPU"]
            with open(log, "a") as file:
                file.writelines(f"{name}\n" for name in id)
            return [f"{name} {one.width} {share} {os.getpid()}" for one, name in zip(image, id, strict=True)]

    log, stage = str(tmp_path / "log"), {"caption": Captioner, "batch_size": 2, "gpus": 0.25}
    config, plan, iterator = opened(write_folder(tmp_path / "data", 240), tmp_path / "cache", stage)
    seen, reader = [], iterator.reader()
    for micro_step in filter(lambda one: one.batch, reader):
        seen += micro_step.batch.captions
        if micro_step.step.number == 1:
            ray.get(
                iterator.actors.coordinator.resize_stages.remote(
                    (plan.stages[0], replace(plan.stages[1], actors=2)), False
                )
            )
        if micro_step.step.number == 80:
            break
    reader.close()
    (iterator,) = restart_stream(iterator.actors, config, micro_step.step.after, plan)
    seen += [caption for one in iterator.reader() if one.batch for caption in one.batch.captions]
    close_stream(iterator.actors)
    names, widths, shares, processes = zip(*map(str.split, seen), strict=True)
    assert set(Counter(names).values()) == {2} and Counter(Path(log).read_text().split()) == Counter(set(names))
    assert len(set(names)) == 240 and set(widths) == {"48", "72", "40"} and set(shares) == {"0.25"}
    assert 2 <= len(set(processes)) <= 3


@pytest.mark.parametrize(
    ("ending", "keys", "message"),
    [
        (lambda: time.sleep(9999), {"batch_size": 2, "timeout_seconds": 2}, "did not return within 2 s on 013.png"),
        (lambda: os.kill(os.getpid(), 9), {"batch_size": 1}, "crashed its process again and again on 013.png"),
    ],
    ids=["hangs", "is killed"],
)
def test_a_stage_that_never_returns_is_named_with_its_sample_at_its_step(photos, tmp_path, ending, keys, message):
    def stage(id):
        return ending() if "013.png" in id else id

    *_, iterator = opened(photos, tmp_path, {"caption": stage, **keys})
    *before, last = iterator.reader()
    close_stream(iterator.actors)
    assert message in str(last.error) and sum(one.has_samples for one in before) > 0
