"""The interval between checkpoints, how long ranks wait for each other, and the limit on a command's time."""

import pytest

from orchestrator.driver import time_limit
from orchestrator.events import RegularCheckpoint
from orchestrator.models.compiling import Compiled
from orchestrator.training.callbacks import TrainState, checkpoints
from orchestrator.training.callbacks.checkpoints import auto_minutes
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.step import TrainStep
from testing.in_process import Listener, train_here
from testing.pipelines import job_of


@pytest.mark.parametrize(("seconds", "alone", "with_survivors"), [(0, 1, 5), (6, 5, 10), (12, 10, 20), (600, 15, 30)])
def test_the_interval_follows_the_cost_within_its_bounds(seconds, alone, with_survivors):
    assert [auto_minutes(seconds, False), auto_minutes(seconds, True)] == pytest.approx([alone, with_survivors])


@pytest.mark.parametrize(("spans_nodes", "minutes"), [(False, 1), (True, 5)])
def test_only_workers_on_several_nodes_take_the_longer_interval(
    ddpm, photos, tmp_path, monkeypatch, spans_nodes, minutes
):
    monkeypatch.setattr(TrainState, "has_survivors", True)
    job = job_of(ddpm, photos, tmp_path / "run", "train.steps=1")
    monkeypatch.setattr(checkpoints, "auto_minutes", lambda _, has_survivors: auto_minutes(0, has_survivors))
    assert train_here(job, world=DistributedContext(spans_nodes=spans_nodes)).summary["checkpoint_minutes"] == minutes


@pytest.mark.parametrize(("setting", "steps"), [("checkpoint_every=2", [2]), ("checkpoint_minutes=1e-9", [1, 2, 3])])
def test_the_driver_hears_of_regular_checkpoints_though_only_one_is_kept(ddpm, photos, tmp_path, setting, steps):
    job = job_of(ddpm, photos, tmp_path / "run", "train.steps=3", "train.keep_checkpoints=1", f"train.{setting}")
    train_here(job, listener := Listener())
    assert [one.step for one in listener.of(RegularCheckpoint)] == steps


def test_a_new_run_takes_auto_and_one_that_has_begun_keeps_its_number(least_ddpm, photos, tmp_path):
    job = job_of(least_ddpm, photos, tmp_path / "run", "train.steps=1")
    run = train_here(job)
    assert run.job.train.checkpoint_minutes == "auto" and 1 <= run.summary["checkpoint_minutes"] <= 15
    train_here(job.replace({"train.steps": 2, "train.checkpoint_minutes": 15}))
    run = train_here(job.replace({"train.steps": 3}))
    assert run.job.train.checkpoint_minutes == run.summary["checkpoint_minutes"] == 15


@pytest.mark.parametrize("compiles", [False, True])
def test_ranks_wait_long_in_the_first_step_and_where_one_compiles(least_ddpm, photos, tmp_path, monkeypatch, compiles):
    limits, passes, accumulate = [], [], TrainStep.accumulate

    def noting(self, inputs, *given):
        passes.append((inputs["clean"].shape, limits[-1]))
        return accumulate(self, inputs, *given)

    monkeypatch.setattr(DistributedContext, "wait_at_most", lambda _, seconds: limits.append(seconds))
    monkeypatch.setattr(Compiled, "verify", lambda *_: None)
    monkeypatch.setattr(TrainStep, "accumulate", noting)
    job = job_of(least_ddpm, photos, tmp_path / "run", "train.steps=8", "train.batch_size=2", "data.max_aspect=2")
    train_here(job.replace({"train.compile": compiles, "train.timeout_minutes": 1, "data.outage_seconds": 5}))
    shapes, seconds = zip(*passes, strict=True)
    firsts = {shapes.index(one) for one in shapes}
    assert 1 < len(firsts) < 8
    assert list(seconds) == [7200 if at in (firsts if compiles else {0}) else 65 for at in range(8)]


def test_a_run_whose_time_is_up_says_so_and_carries_on_under_another_limit(least_ddpm, photos, tmp_path):
    job = job_of(least_ddpm, photos, tmp_path / "run", "train.steps=2", "train.max_minutes=1e-9")
    summary = train_here(job, listener := Listener()).summary
    assert (summary["status"], summary["out_of_time"], summary["steps"]) == ("interrupted", True, 0)
    assert any("train.max_minutes ran out before a step" in text for text in listener.shown)
    train_here(job.replace({"train.max_minutes": 60}), Listener(stop_after=0))
    summary = train_here(job.replace({"train.max_minutes": 90, "train.steps": 3}), listener := Listener()).summary
    assert (summary["status"], summary["out_of_time"]) == ("finished", False)
    assert not any("max_minutes" in text for text in listener.shown)


def test_the_limit_counts_from_the_start_of_the_command():
    began = time_limit.time.monotonic() - 90
    assert [time_limit.TimeLimit(minutes, began).is_reached() for minutes in (1, 60, None)] == [True, False, False]
