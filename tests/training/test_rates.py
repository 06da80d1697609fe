"""The schedules, and the text encoders' own rates."""

import json
import math
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from orchestrator.driver import continuation
from orchestrator.job import Model, Train
from orchestrator.models import catalog, trainable
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.origin import Origin
from orchestrator.schedule import Cursor
from orchestrator.storage import Location
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.precision import Precision
from orchestrator.training.rates import learning_rate
from orchestrator.training.step import TrainStep
from testing.helpers import column, weights_of
from testing.in_process import Listener, train_here
from testing.pipelines import job_of

RESTARTS = {"lr_schedule": "cosine_with_restarts", "learning_rate": 1}


def rates_of(steps, **settings):
    train = Train(**settings)
    return [learning_rate(train, done + 1, done / steps) for done in range(steps)]


@pytest.mark.parametrize("warmup", [0, 1, 20, 49, 60])
def test_restarts_are_those_of_transformers(warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    [theirs] = transformers.get_cosine_with_hard_restarts_schedule_with_warmup(optimizer, warmup, 50, 3).lr_lambdas
    expected = [theirs(done + (done < warmup)) for done in range(50)]  # whose first step has a rate of 0
    assert rates_of(50, lr_cycles=3, warmup_steps=warmup, **RESTARTS) == pytest.approx(expected)


def test_a_run_in_epochs_restarts_as_one_in_steps(least_sd, photos, tmp_path):
    settings = RESTARTS | {"learning_rate": 1e-4, "lr_cycles": 2, "warmup_steps": 3}
    changes = {f"train.{key}": one for key, one in (settings | {"epochs": 2, "batch_size": 4}).items()}
    rates = column(train_here(job_of(least_sd, photos, tmp_path / "run").replace(changes)), "learning_rate")
    assert len(rates) > 6 and rates == pytest.approx(rates_of(len(rates), **settings))


def test_rounding_delays_no_restart_and_none_warms_up_again():
    assert rates_of(202, lr_cycles=100, warmup_steps=2, **RESTARTS) == pytest.approx([0.5, 1, *[1, 0.5] * 100])


@pytest.mark.parametrize("schedule", ["linear", "cosine", "cosine_with_restarts"])
def test_a_schedule_falls_to_its_floor(schedule):
    train = Train(learning_rate=2, lr_schedule=schedule, lr_floor=0.25)
    assert [learning_rate(train, 1, progress) for progress in (0, 0.5, 1)] == pytest.approx([2, 1.25, 0.5])


@pytest.mark.parametrize("warmup", [50, 90])
@pytest.mark.parametrize(("cycles", "course"), [(1, "falls to 0.1"), (3, "ends the last of its 3 cycles")])
def test_another_length_within_the_first_epoch_states_the_new_rate(tmp_path, cycles, course, warmup):
    settings = RESTARTS | {"lr_cycles": cycles, "lr_floor": 0.1, "warmup_steps": warmup}
    lines = [{"step": at + 1, "learning_rate": one} for at, one in enumerate(rates_of(100, **settings)[:80])]
    (tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    old, new = (SimpleNamespace(train=Train(epochs=epochs, **settings)) for epochs in (1, 2))
    folder = RunFolder(Location.parse(str(tmp_path)))
    [message] = continuation._rate_change(old, new, SimpleNamespace(cursor=Cursor(80)), folder)
    stated = float(re.search(rf"to about ([\d.]+), and {course} at the end of epoch 2", message)[1])
    assert stated == pytest.approx(rates_of(200, **settings)[80], abs=0.025)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "adafactor"])
def test_each_text_encoder_moves_by_its_own_rate(tiny, optimizer):
    model = Model(path=str(tiny("sdxl")), method="lora", lora={"text_encoder": True, "rank": 1})
    train = Train(optimizer=optimizer, learning_rate=0.1, text_encoder_learning_rate=(0.01, 0.04), weight_decay=0)
    loaded, world = trainable.load(catalog.identify(model), model, torch.float32, 0), DistributedContext()
    step = TrainStep(loaded, train, Precision.choose("fp32", world.device), world)
    before = {name: one.detach().clone() for name, one in step.parameters.items()}
    step.flat_grads.fill_(1)
    step.update(1, rate=0.05)  # each optimiser's first step on an even gradient is as long as its rate
    for name, one in step.parameters.items():
        rate = {"unet": 0.05, "text_encoder": 0.005, "text_encoder_2": 0.02}[name.partition(".")[0]]
        torch.testing.assert_close(before[name] - one.detach(), torch.full_like(one, rate), rtol=1e-3, atol=0)


def test_the_text_rate_follows_the_schedule_through_a_resume_and_may_change(least_sd, photos, tmp_path):
    own = ("model.lora.text_encoder=true", "train.text_encoder_learning_rate=1e-4", "train.lr_schedule=cosine")
    job = job_of(least_sd, photos, tmp_path / "whole", *own, "train.steps=3", "train.batch_size=2")
    whole = train_here(job.replace({"train.checkpoint_every": 1}))
    shares = [(1 + math.cos(math.pi * done / 3)) / 2 for done in range(3)]
    assert column(whole, "text_encoder_learning_rate") == pytest.approx([1e-4 * one for one in shares])
    assert "text_encoder_learning_rate" not in whole.summary["metrics"]

    train_here(stopped := job.replace({"output": str(tmp_path / "stopped")}), Listener(stop_after=1))
    assert torch.equal(weights_of(train_here(stopped)), weights_of(whole))

    # With one group in place of two, the same moments take a step that is ten times as long.
    changes = {"output": str(tmp_path / "branch"), "train.text_encoder_learning_rate": None}
    branch = train_here(job.replace(changes), origin=Origin.parse(f"{whole.path}@2"))
    start, slow, fast = (
        load_file(f"{run.path}/checkpoints/step-{step:08d}/weights.safetensors")
        for run, step in ((whole, 2), (whole, 3), (branch, 3))
    )
    for name, one in start.items():
        factor = 1 if name.startswith("unet") else 10
        torch.testing.assert_close(fast[name] - one, factor * (slow[name] - one), rtol=1e-2, atol=1e-6)
    assert any(not torch.equal(one, slow[name]) for name, one in start.items() if name.startswith("text"))
