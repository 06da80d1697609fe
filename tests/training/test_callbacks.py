"""Users' callbacks: what they are told, what they log, their state, and how they stop a run or fail."""

import json
import random
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from orchestrator import JobError, Run
from orchestrator.driver import launch
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.own_code import plain_state
from testing.faults import Fault
from testing.helpers import column, weights_of
from testing.in_process import Listener, train_here
from testing.pipelines import job_of

VALIDATED = ("validation.holdout=2", "validation.every=2", "validation.images=0")


class Witness:
    """Logs all that it has seen, over any restarts."""

    def __init__(self):
        self.steps, self.validations, self.total = [], [], torch.zeros(1)

    def on_step_end(self, context):
        self.steps.append(context.step)
        self.total += context.metrics["loss"]
        context.log(seen=len(self.steps), total=self.total)

    def on_validation_end(self, context):
        self.validations.append(context.step)
        context.log("validated", len(self.validations))
        assert not context.step or context.metrics["loss"] > 0  # also where a survivor left it owed

    def on_train_end(self, context):
        assert not self.validations or context.metrics["validation_loss"] > 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Stopper:
    def __init__(self, step=3, rank=0, hook="on_step_end"):
        self.step, self.rank = step, rank
        setattr(self, hook, self.decide)

    def decide(self, context):
        if (context.step, context.rank) == (self.step, self.rank):
            context.stop("enough")


@pytest.fixture
def job(least_ddpm, photos, tmp_path):
    return job_of(least_ddpm, photos, tmp_path / "run", *VALIDATED)


def using(job, *callbacks):
    return job.replace({"train.callbacks": list(callbacks)})


def assert_each_seen_once(run, validations):
    steps = run.summary["steps"]
    assert column(run, "seen") == list(range(1, steps + 1))
    assert column(run, "total") == pytest.approx(np.cumsum(column(run, "loss")))
    assert [line["step"] for line in run.metrics if "validated" in line] == validations
    assert column(run, "validated") == list(range(1, len(validations) + 1))


def test_they_are_told_in_order_and_disturb_nothing(ddpm, photos, tmp_path):
    class Meddler:
        def note(self, hook, context, *more):
            with (context.folder / "told").open("a") as file:
                print(hook, context.step, context.epoch, *more, file=file)
            torch.manual_seed(random.randrange(9)), torch.rand(3), context.model.eval(), torch.set_grad_enabled(False)

        def on_train_begin(self, context):
            self.note("begin", context)

        def on_step_end(self, context):
            self.note("step", context)

        def on_epoch_end(self, context):
            self.note("epoch", context)

        def on_validation_end(self, context):
            self.note("validation", context, "validation_loss" in context.metrics)

        def on_checkpoint(self, context):
            self.note("checkpoint", context, (context.checkpoint / "manifest.json").exists())
            context.log(saved=context.step)

        def on_train_end(self, context):
            self.note("end", context, (context.folder / "model/model_index.json").exists())

    settings = ("train.steps=3", "train.batch_size=12", "train.micro_batch_size=6", "data.max_aspect=1")
    job = job_of(ddpm, photos, tmp_path / "plain", *VALIDATED, *settings, "train.checkpoint_every=2")
    plain, run = train_here(job), train_here(using(job, Meddler).replace({"output": tmp_path / "run"}))
    assert torch.equal(weights_of(run), weights_of(plain))  # with dropout
    assert (tmp_path / "run/told").read_text().splitlines() == [
        *("begin 0 0", "validation 0 0 True", "step 1 1"),
        *("step 2 1", "epoch 2 1", "validation 2 1 True", "checkpoint 2 1 True"),
        *("step 3 2", "validation 3 2 True", "checkpoint 3 2 True", "end 3 2 True"),
    ]
    assert [(line["step"], line.get("saved")) for line in run.metrics] == [(0, None), (1, None), (2, 2), (3, 3)]
    assert run.summary["metrics"]["saved"] == 3 and run.summary["stopped_early"] is None


def test_only_a_callback_of_steps_makes_the_host_read_each_loss_at_once(job, tmp_path):
    class OfCheckpoints:
        def on_checkpoint(self, context):
            pass

        def on_validation_end(self, context):
            raise AssertionError("the job has nothing to validate")

    def lateness(*callbacks):
        """For each step, whether the next had been queued when its loss was read."""
        late, original = [], MetricsLogger._line_of

        def line_of(self, result):
            state = self.state.train_step.optimizer.state
            late.append(int(next(iter(state.values()))["step"]) > result.step.number)
            return original(self, result)

        changes = {"validation": None, "train.steps": 3, "output": tmp_path / str(len(callbacks))}
        with mock.patch.object(MetricsLogger, "_line_of", line_of):
            train_here(using(job, *callbacks).replace(changes))
        return late

    assert lateness() == lateness(OfCheckpoints) == [True, True, False]
    assert lateness(OfCheckpoints, Witness) == [False] * 3


def test_state_survives_a_stop_and_a_kill_and_callbacks_may_come_and_go(job):
    job = job.replace({"train.checkpoint_every": 2, "train.keep_checkpoints": 2})
    train_here(using(job, Witness), Listener(stop_after=2))
    train_here(using(job, Stopper(99), Witness))
    shutil.rmtree(Path(job.output, "checkpoints/step-00000006"))
    Path(job.output, "summary.json").unlink()
    assert_each_seen_once(train_here(using(job, Witness())), [0, 2, 4, 6])
    train_here(job.replace({"train.steps": 7}))
    run = train_here(using(job, Witness).replace({"train.steps": 8}))
    assert column(run, "seen")[-2:] == [6, 1]
    assert sorted(one.name[-1] for one in Path(job.output, "checkpoints").iterdir()) == ["7", "8"]


def test_a_state_comes_back_with_its_types():
    tensors, weight = {}, torch.arange(6.0).view(2, 3).T
    plain = {"best": float("inf"), 3: (1, [None, "a", True]), (1, 2): {"tensor": "x"}, "set": {1}}
    stored = json.dumps(plain_state.encode([plain, weight, weight.numpy(), np.float32(2)], tensors, "0"))
    expected = weight.clone()
    weight += 1  # the checkpoint's thread writes later
    back, tensor, array, number = plain_state.decode(json.loads(stored), tensors)
    assert (back, number) == (plain, 2) and torch.equal(tensor, expected)
    assert isinstance(array, np.ndarray) and array.tolist() == expected.tolist()


def test_a_type_that_safetensors_lacks_is_refused_with_the_state():
    with pytest.raises(JobError, match=r"its state has numbers in torch\.complex128"):
        plain_state.encode([np.fft.rfft([1.0, 2])], {}, "0")


def test_a_slow_one_is_diagnosed_and_its_last_nan_is_null(job, monkeypatch):
    class Slow:
        def on_step_end(self, context):
            (context.folder / f"slept-{context.step}").touch()
            context.log(mine=1 if context.step < 2 else float("nan"), never=float("inf"))

    def now():
        return time.perf_counter() + 1000 * len(list(Path(job.output).glob("slept-*")))

    for module in ("telemetry.timer", "training.callbacks.users"):
        monkeypatch.setattr(f"orchestrator.{module}.time", SimpleNamespace(perf_counter=now))
    summary = train_here(using(job, Slow).replace({"train.steps": 2, "validation": None})).summary
    assert summary["diagnosis"]["cause"] == "callbacks" and "Slow) took 99% of the time" in summary["advice"]
    assert summary["metrics"] == {"mine": None, "never": None}


@pytest.mark.parametrize("hook", ["on_step_end", "on_checkpoint"])
def test_a_stop_finishes_the_run_and_holds_until_the_job_changes(job, hook):
    job = using(job.replace({"train.checkpoint_every": 3}), Stopper(hook=hook))
    run = train_here(job)
    assert (run.summary["status"], run.summary["steps"], run.saved_steps) == ("finished", 3, [3])
    assert run.summary["stopped_early"] == {"callback": "python:Stopper", "reason": "enough"}
    assert "stopped the run at step 3 (enough), short of train.steps=6" in run.warnings[-1]
    assert [line["step"] for line in run.metrics if "validation_loss" in line] == [0, 2, 3]

    train_here(job, again := Listener())
    assert not again.steps and "To train on, change that callback" in again.shown[0]
    shutil.rmtree(Path(job.output, "model"))
    assert train_here(job, again).summary["stopped_early"] and not again.steps
    assert Path(job.output, "model/model_index.json").exists()

    run = train_here(job.replace({"train.steps": 4}) if hook == "on_step_end" else using(job, Stopper(99)), again)
    assert again.steps[0] == 4 and not run.summary["stopped_early"] and not Path(job.output, "stopped.json").exists()


def test_one_that_raises_is_named_and_the_run_is_saved(job):
    class Faulty:
        def on_step_end(self, context):
            return 1 / (context.step - 2)

    message = r"Faulty failed in on_step_end at step 2: ZeroDivisionError: .*\(line \d+, in on_step_end\).* from step 2"
    with pytest.raises(JobError, match=message):
        train_here(using(job, Faulty, Witness))
    assert Run(job.output).saved_steps == [2] and Run(job.output).summary["restarts"] == 0
    assert_each_seen_once(train_here(using(job, Witness)), [0, 2, 4, 6])


def test_a_state_that_cannot_be_stored_costs_no_step(job):
    class Hoarder(Witness):
        def on_step_end(self, context):
            self.kept = object() if context.step == 2 else None

    job = using(job.replace({"train.checkpoint_every": 1, "train.steps": 3}), Hoarder)
    with pytest.raises(JobError, match="in state_dict at step 2: its state has a object"):
        train_here(job)
    run = train_here(job, listener := Listener())
    assert listener.steps == [3] and any("carries on from that of step 1" in one for one in listener.messages)
    assert run.summary["status"] == "finished"


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda self, context: context.log(loss=1), "loss is one of the run's own metrics"),
        (lambda self, context: context.log(mine=torch.ones(2)), "logged a Tensor as mine"),
        (lambda self, context: context.stop(), "at step 0, so there is no model"),
    ],
)
def test_misusing_the_context_is_explained(job, method, message):
    with pytest.raises(JobError, match=message):
        train_here(using(job, type("Mine", (), {"on_train_begin": method})))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"on_step_ned": lambda self, context: 0},
            "on_step_ned, which would never be called. Did you mean on_step_end",
        ),
        ({"on_save": lambda self, context: 0}, "Did you mean on_checkpoint"),
        ({"after_step": lambda self, context: 0}, "has no method that would be called"),
        ({"on_step_end": lambda self, args, state, control: 0}, r"Write it as def on_step_end\(self, context\)"),
        ({"on_step_end": lambda self, context: 0, "state_dict": lambda self: 0}, "has only state_dict"),
        ({"on_step_end": lambda self, context: 0, "__init__": lambda self, patience: None}, "without arguments"),
    ],
)
def test_one_that_could_not_be_called_is_refused_before_ray_starts(job, members, message):
    with mock.patch.object(launch, "LogCapture", side_effect=AssertionError), pytest.raises(JobError, match=message):
        train_here(using(job, type("Mine", (), members)))


def test_on_two_ranks_a_survivor_has_the_state_and_the_stop(job, on_two_ranks, tmp_path):
    job = using(job.replace({"train.steps": 9}), Witness, Stopper(5, rank=1))
    on_two_ranks(whole := job.replace({"output": tmp_path / "whole"}))
    assert_each_seen_once(Run(whole.output), [0, 2, 4, 5])
    for place, step in (("validation", 2), ("forward", 4), ("validation", 5)):
        assert on_two_ranks.with_fault(job, Fault(0, place, step))[1]["step"] == step
    run = train_here(job, listener := Listener())
    assert not listener.steps and run.summary["stopped_early"]
    assert_each_seen_once(run, [0, 2, 4, 5])


def test_an_error_on_one_sharded_rank_stops_both_with_a_checkpoint(job, on_two_ranks):
    class Faulty:
        def on_checkpoint(self, context):
            assert (context.checkpoint / "manifest.json").exists() and context.rank == 0

    job = using(job.replace({"train.shard": True, "train.checkpoint_every": 3}), Faulty, Witness)
    with pytest.raises(JobError, match="in on_checkpoint at step 3 on rank 1: AssertionError"):
        on_two_ranks(job)
    assert_each_seen_once(train_here(using(job, Witness)), [0, 2, 4, 6])
