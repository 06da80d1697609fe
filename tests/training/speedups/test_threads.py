"""How many threads a worker on CPU computes with."""

import numpy as np
import torch

from orchestrator.telemetry.timings import RankTimings, row_of
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.speedups import fast_paths
from orchestrator.training.speedups.fast_paths import ThreadTrial
from testing.helpers import assert_within_rounding, job_for
from testing.in_process import train_here


def chosen(trial, seconds, decoding):
    """The threads of 60 steps. `seconds` has a step's for each number of them, and `decoding` is the actors' CPU."""
    threads = []
    for step in range(60):
        threads.append(trial.threads)
        late = threads[max(0, step - 2)]
        row = row_of({"steps": 1, "images": 8, "compute": seconds[late], "actor_cpu": decoding})
        trial.note(RankTimings.of_step(np.array([row], float)))
    return threads


def test_busy_actors_keep_their_cores_where_that_is_faster():
    assert chosen(ThreadTrial(2), {2: 1, 1: 0.8}, 0.3)[-40:] == [1] * 40
    assert chosen(ThreadTrial(14), {14: 1, 11: 0.8}, 2.5)[-40:] == [11] * 40


def test_fewer_threads_that_lose_are_tried_once():
    threads = chosen(ThreadTrial(2), {2: 1, 1: 1.5}, 0.3)
    assert threads.count(1) == 11 and threads[-30:] == [2] * 30


def test_nothing_is_tried_beside_idle_actors():
    assert chosen(ThreadTrial(2), {2: 1}, 0.05) == [2] * 60


def test_the_cores_are_taken_back_once_the_cache_is_warm():
    trial = ThreadTrial(2)
    assert chosen(trial, {2: 1, 1: 0.8}, 0.3)[-1] == 1
    assert chosen(trial, {2: 0.5, 1: 0.8}, 0.01)[-30:] == [2] * 30


def test_the_worker_follows_the_trial_and_the_model_is_the_same(least_ddpm, photos, tmp_path, monkeypatch):
    job, before = job_for(least_ddpm, photos, tmp_path / "run", "train.steps=8"), torch.get_num_threads()
    monkeypatch.setattr(fast_paths.ThreadTrial, "note", lambda self, timings: setattr(self, "threads", before + 1))
    try:
        run = train_here(job, world=DistributedContext(torch.device("cpu"), cores=2))
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)
    assert_within_rounding(run, train_here(job.replace({"output": str(tmp_path / "plain")})))
