"""A run that has a checkpoint is stopped, and goes on once the message's advice is followed."""

import re
from unittest import mock

import pytest
import torch

from orchestrator import Job, JobError, Run, RunError
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver import prepare, train_worker
from orchestrator.driver.continuation import check_continuation
from orchestrator.driver.monitor import WorkerMonitor
from orchestrator.events import WorkerEnded
from orchestrator.models.methods.full import Full
from orchestrator.telemetry.diagnosis import RunContext, diagnose
from orchestrator.telemetry.timings import RankTimings
from orchestrator.training.step import TrainStep
from testing.helpers import column, job_for, weights_of
from testing.in_process import Listener, train_here
from tests.telemetry.test_diagnosis import table


def running_out(method, call):
    """From that call of one of `TrainStep`'s methods on, once it has done its work."""
    real, calls = getattr(TrainStep, method), []

    def failing(*arguments):
        calls.append(result := real(*arguments))
        if len(calls) >= call:
            raise torch.OutOfMemoryError
        return result

    return mock.patch.object(TrainStep, method, failing)


def test_each_remedy_for_a_lack_of_memory_carries_the_run_on(least_sd, photos, tmp_path):
    sizes = ("train.steps=3", "train.batch_size=4", "train.micro_batch_size=4", "data.max_aspect=1")
    job = job_for(least_sd, photos, tmp_path / "run", *sizes, "tracking.to=[]")
    for step, advice, changes in [
        (1, "set model.quantize=nf4", {"model.quantize": "nf4"}),
        (2, "lower train.micro_batch_size from 4 to 2", {"train.micro_batch_size": 2}),
    ]:
        with running_out("add_gradients", 2), pytest.raises(JobError, match=f"{advice}.* Step {step} is saved"):
            train_here(job)
        job = job.replace(changes)
    run = train_here(job, listener := Listener())
    drawn = [one for step in column(run, "samples") for one in step]
    assert listener.steps == [3] and len(drawn) == len(set(drawn)) == 12


@pytest.mark.parametrize(("method", "saved"), [("add_gradients", [1]), ("update", [])])
def test_a_lack_of_memory_never_saves_part_of_a_step(finished, job, method, saved):
    with running_out(method, 2), pytest.raises(JobError, match="ran out of memory"):
        train_here(job)
    assert Run(job.output).saved_steps == saved
    assert torch.equal(weights_of(train_here(job)), weights_of(finished))


def test_sharding_is_offered_only_with_the_optimiser_that_it_needs(job):
    remedies = Full(mock.Mock(), job.model).memory_remedies
    assert remedies(job.train, 2) and not remedies(job.replace({"train.optimizer": "adafactor"}).train, 2)


def test_a_run_goes_back_before_a_checkpoint_that_has_diverged(copy, job, tmp_path):
    job = job.replace({"train.steps": 6, "train.checkpoint_every": 1})
    for rate in (1e30, 1e-3):
        with pytest.raises(RunError, match=r"not finite at step 6\. Lower train\.learning_rate") as stop:
            train_here(job.replace({"train.learning_rate": rate}))
    assert f"move it out of {copy}/checkpoints" in str(stop.value)
    (copy / "checkpoints/step-00000005").rename(tmp_path / "diverged")
    run = train_here(job, listener := Listener())
    assert (run.summary["status"], listener.steps) == ("finished", [5, 6])


def test_the_same_command_goes_on_after_a_worker_that_kept_failing(copy, job):
    job = job.replace({"train.steps": 5})
    with (
        mock.patch.object(WorkerMonitor, "run", return_value={0: WorkerEnded("0", "a bug")}),
        pytest.raises(RunError, match=r"A worker failed: a bug\..* restarted 1 of .* Run the same command"),
    ):
        train_here(job)
    run = train_here(job, listener := Listener())
    assert (run.summary["status"], listener.steps) == ("finished", [5])


def test_a_folder_that_is_moved_before_the_workers_start_goes_on_at_its_new_place(copy, job, tmp_path):
    job = job.replace({"train.steps": 5})
    prepare.begin(config := prepare.prepare(job, prepare.output_of(job, fresh=False)))
    train_worker._check_output(config)
    moved = copy.rename(tmp_path / "moved")
    with mock.patch.object(train_worker, "time"), pytest.raises(JobError, match="output set to its new place"):
        train_worker._check_output(config)
    train_here(job.replace({"output": str(moved)}), listener := Listener())
    assert listener.steps == [5] and not copy.exists()


def test_a_run_makes_work_for_more_workers_with_the_micro_batch_that_is_named(copy, job):
    with pytest.raises(JobError, match=r"work for only 1\. Lower train\.micro_batch_size to 1,"):
        job.replace({"resources.workers": 2})
    job = job.replace({"resources.workers": 2, "train.micro_batch_size": 1, "train.steps": 5})
    train_here(job, listener := Listener())
    assert listener.steps == [5]


@pytest.mark.parametrize(("batch", "workers"), [(4, 4), (2, 3), (12, 5)])
def test_the_sizes_that_are_named_for_more_workers_are_accepted(batch, workers):
    job = Job(model={"path": "m"}, data={"path": "d"}, train={"batch_size": batch})
    with pytest.raises(JobError) as refusal:
        job.replace({"resources.workers": workers})
    remedies = [{key: int(one) for key, one in re.findall(r"(\S+)=(\d+)", str(refusal.value))}]
    remedies += [{key: int(one)} for key, one in re.findall(r"Lower (\S+) to (\d+)", str(refusal.value))]
    assert len(remedies) == 1 + (batch >= workers)
    assert all(job.replace(one | {"resources.workers": workers}) for one in remedies)


@pytest.mark.parametrize(
    "ranks",
    [
        [{}, {}],
        [{"sync": 1}] * 2,
        [{"checkpoint": 1}] * 2,
        [{"encode": 1}] * 2,
        [{"data_wait": 1, "decode": 4}] * 2,
        [{"graphed": 0, "launch": 1}] * 2,
    ],
)
def test_the_summary_says_when_its_advice_takes_a_new_run(finished, ranks):
    job = finished.job
    folder = prepare.output_of(job, fresh=False)
    found = diagnose(RankTimings.of_step(table(*ranks)), RunContext(job, ScalingPlan(2, 1, 4, 1)))
    if "in a new run" not in found.remedy:
        assert not re.search(r"data\.|train\.batch_size", found.remedy)
        assert check_continuation(job.replace(found.changes), folder.checkpoints.newest(), folder, ()) == []


def test_only_checkpoints_that_a_setting_spares_are_advised_against(job):
    short = train_here(job.replace({"train.steps": 1, "train.checkpoint_every": 500}))
    assert short.summary["seconds"]["checkpoint"] and short.summary["bottleneck"] != "checkpoint"

    context = RunContext(
        job.replace({"train.checkpoint_every": 500, "train.snapshot_every": 2}), ScalingPlan(1, 1, 1, 1)
    )
    assert diagnose(RankTimings.of_step(table({"checkpoint": 1})), context).changes == {"train.snapshot_every": 100}
