"""`train.loss`: the built-in ones, a user's own, and masks."""

import functools
import json
import pickle
import random
import re
import runpy
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator import Job, JobError, Run
from orchestrator.driver import prepare
from orchestrator.driver.continuation import check_continuation
from orchestrator.job import Train, shared_code
from orchestrator.job.code import Copies
from orchestrator.job.loss import digest_of
from orchestrator.models.objectives import Objective, squared_error
from orchestrator.models.objectives.user_loss import UserLoss
from orchestrator.planning import empty
from orchestrator.planning.encoders import bytes_of
from orchestrator.planning.memory_model import MemoryModel
from orchestrator.planning.meta_loss import on_meta_device
from orchestrator.planning.settings import MemorySettings
from orchestrator.runfolder import RunFolder
from orchestrator.storage import Location
from orchestrator.training import step as step_module
from orchestrator.training.speedups import graphs, loss_audit
from testing import steps
from testing.helpers import assert_within_rounding, column, weights_of, write
from testing.in_process import train_here
from testing.inputs import CPU
from testing.pipelines import job_of
from testing.stand_in import StandIn

MSE = "def loss(prediction, target):\n    return (prediction - target).square().flatten(1).mean(1)\n"
# Three micro-batches a step and one held out, so that the second of two sharded ranks runs fillers.
UNEVEN = ("train.batch_size=6", "train.steps=3", "validation.holdout=1")


def mse(prediction, target, mask):
    return ((prediction - target).square() * mask).flatten(1).mean(1)


def trained(model, data, output, *overrides):
    return train_here(job_of(model, data, output, *UNEVEN, *overrides))


@pytest.fixture(scope="module")
def plain(least_ddpm, photos, tmp_path_factory):
    return trained(least_ddpm, photos, tmp_path_factory.mktemp("plain") / "run", "train.min_snr_gamma=5")


def test_a_loss_equal_to_mse_gives_the_same_weights(plain, on_two_ranks, tmp_path, record_property):
    own = plain.job.replace({"train.loss": f"{write(tmp_path / 'mine.py', MSE)}:loss", "output": tmp_path / "one"})
    one = train_here(own)
    assert torch.equal(weights_of(one), weights_of(plain))
    assert column(one, "validation_loss") == pytest.approx(column(plain, "validation_loss"))
    runs = {"two": own, "sharded": own.replace({"train.shard": True}), "mse": plain.job}
    for name, job in runs.items():
        on_two_ranks(job.replace({"output": tmp_path / name}))
        assert_within_rounding(Run(tmp_path / name), plain)
        record_property(name, (weights_of(Run(tmp_path / name)) - weights_of(plain)).abs().max().item())
    assert torch.equal(weights_of(Run(tmp_path / "two")), weights_of(Run(tmp_path / "mse")))


RANDOM = """import random, numpy, torch
class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torch.nn.Conv2d(3, 4, 3)
    def forward(self, prediction, target):
        scale = random.random() + numpy.random.rand() + torch.rand(len(target))
        return scale * (self.features(prediction) - self.features(target)).abs().flatten(1).mean(1)
"""


def test_random_weights_and_draws_do_not_depend_on_the_workers(plain, on_two_ranks, tmp_path):
    job = plain.job.replace({"train.loss": f"{write(tmp_path / 'mine.py', RANDOM)}:Loss", "output": tmp_path / "two"})
    on_two_ranks(job)
    one = train_here(job.replace({"output": tmp_path / "one"}))
    assert_within_rounding(Run(job.output), one)
    assert column(one, "loss") != column(plain, "loss")


FAILING = """import itertools, torch
calls = itertools.count(1)
def loss(prediction, target):
    if prediction.requires_grad and torch.distributed.get_rank() == 1 and next(calls) == %d:
        raise ValueError("too far")
    return (prediction - target).square().flatten(1).mean(1)
"""


@pytest.mark.parametrize("shard", [False, True])
def test_an_error_on_one_rank_stops_both_and_the_mended_loss_carries_on(plain, on_two_ranks, tmp_path, shard):
    file = write(tmp_path / "mine.py", FAILING % (5 if shard else 3))  # in step 3; a filler is a call too
    job = plain.job.replace({"train.loss": f"{file}:loss", "train.shard": shard, "output": tmp_path / "run"})
    with pytest.raises(JobError, match=r"mine.py:loss raised ValueError: too far \(line 5, in loss\). Mend"):
        on_two_ranks(job)
    assert Run(job.output).saved_steps == [2]
    write(file, MSE)
    assert_within_rounding(run := train_here(job), plain)
    assert "After step 2, the code of the loss mine.py:loss has changed." in run.warnings


@pytest.mark.parametrize(
    ("precision", "faulty"),
    [("fp32", "errors / (errors * 0).sum()"), ("fp16", "errors + (errors * 0).sqrt()")],  # the second in its gradient
)
def test_a_loss_that_gives_nan_is_named_and_costs_no_step(least_ddpm, photos, tmp_path, precision, faulty):
    code = MSE.replace("return", "errors =") + f"    return {faulty} if next(calls) == 3 else errors\n"
    file = write(tmp_path / "mine.py", f"import itertools\ncalls = itertools.count(1)\n{code}")
    settings = (f"train.loss={file}:loss", "train.batch_size=2", "train.steps=3", f"train.precision={precision}")
    job = job_of(least_ddpm, photos, tmp_path / "run", *settings)
    with pytest.raises(JobError, match=r"mine.py:loss gave a result or a gradient that is not finite.*line 3"):
        train_here(job)
    assert Run(job.output).saved_steps == [2]
    write(file, MSE)
    assert np.isfinite(column(train_here(job), "loss")).tolist() == [True] * 3


@pytest.fixture(scope="module")
def made(least_sd):
    """From a loss and overrides to a step with it, and a micro-batch."""

    def made(loss="mse", *overrides, model=least_sd):
        job, family, inputs = steps.prepared(model)
        job = Job.from_dict(job.to_dict(), overrides).replace({"train.loss": loss})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Job, "from_dict", lambda *_: job)  # a function does not survive `to_dict`
            return steps.step_of(job, family), inputs

    return made


@pytest.mark.parametrize("name", ["sd", "flux2-klein"])
def test_masks_and_weights_apply_alike_to_mse_and_to_a_users_loss(made, tiny, name):
    (built_in, inputs), (own, _) = made(model=tiny(name)), made(mse, model=tiny(name))
    whole = steps.gradient(built_in, inputs := inputs | {"weights": torch.tensor([0.5, 2])})
    white, left = torch.ones(2, 1, 32, 32), (torch.arange(32) < 13).float().expand(2, 1, 32, 32)

    def gradient(step, mask):
        return steps.gradient(step, inputs | {"loss_mask": mask})

    assert torch.equal(gradient(built_in, white), whole) and not gradient(built_in, 0 * white).any()
    torch.testing.assert_close(gradient(built_in, left) + gradient(built_in, 1 - left), whole)
    torch.testing.assert_close(gradient(own, left), gradient(built_in, left))
    torch.testing.assert_close(steps.gradient(own, inputs), whole)


def test_a_loss_is_given_what_it_names(made):
    seen, (step, inputs) = {}, made(lambda **given: mse(given["prediction"], given["target"], 1))
    function = step._user_loss.function
    step._user_loss.function = lambda **given: seen.update(given) or function(**given)
    top = (torch.arange(32) < 16).float()[:, None].expand(2, 1, 32, 32)
    step.loss_sum(inputs | {"loss_mask": top})
    alphas = step._objective.alphas_cumprod[seen["timesteps"]].view(2, 1, 1, 1)
    torch.testing.assert_close(seen["noisy"], alphas.sqrt() * seen["clean"] + (1 - alphas).sqrt() * seen["target"])
    upper, lower = seen["mask"].chunk(2, dim=2)
    assert seen["mask"].shape == seen["target"].shape and upper.all() and not lower.any()


def test_huber_is_mse_up_to_its_delta_and_then_linear(made):
    step, _ = made("huber", "train.huber_delta=0.5")
    errors, zeros = torch.tensor([0.25, -2.0]).view(2, 1, 1, 1), torch.zeros(2, 1, 1, 1)
    compare = functools.partial(step._objective.compare, errors, zeros, zeros, zeros)
    assert compare({"clean": zeros}).tolist() == [0.25**2, 2 * 0.5 * 2 - 0.5**2]
    assert compare({"clean": zeros, "loss_mask": torch.full((2, 1, 4, 4), 0.5)}).tolist() == [0.25**2 / 2, 0.875]


def test_padding_brings_no_nan_through_a_normalised_loss(made):
    step, inputs = made(lambda prediction, target, clean: mse(prediction, target, 1) / clean.flatten(1).norm(dim=1))
    first = torch.tensor([1.0, 0])
    padded = inputs | {"weights": first, "clean": inputs["clean"] * first.view(2, 1, 1, 1)}
    alone = steps.gradient(step, {name: one[:1] for name, one in inputs.items()})
    torch.testing.assert_close(steps.gradient(step, padded), alone)
    assert alone.any() and not steps.gradient(step, {name: one[1:] for name, one in padded.items()}).any()


def test_a_loss_that_is_not_finite_moves_no_weight_though_its_gradient_is(made):
    step, inputs = made(lambda prediction: (prediction - 99).log().flatten(1).mean(1))
    before = [one.clone() for one in step.parameters.values()]
    step.accumulate(inputs, 0)
    assert step.update(2, 1.0).isnan().all() and all(map(torch.equal, before, step.parameters.values()))


def test_a_loss_is_not_blamed_for_a_model_that_overflows(made):
    step, inputs = made(mse)
    step.losses(lambda noisy, _: torch.full_like(noisy, 1e30).requires_grad_(), inputs).sum().backward()
    assert step.loss_error is None


def changes_what_backward_needs(prediction):
    return prediction.exp().add_(1).flatten(1).mean(1)


UNFIT = {
    r"returned a scalar \(line \d+, in <lambda>\).*of shape \(2,\)": lambda prediction: prediction.mean(),
    r"returned the shape \(2, 4, ": lambda prediction: prediction,
    "returned NoneType": lambda prediction: None,
    "no gradient for": lambda prediction, target: mse(prediction.detach(), target, 1),
    "no gradient for the": lambda prediction: torch.ones(2, requires_grad=True),
    r"raised RuntimeError: .*size.* \(line \d+, in mse\)": lambda prediction: mse(prediction, torch.ones(7), 1),
    "inplace operation.*in the backward pass of line": changes_what_backward_needs,
}


@pytest.mark.parametrize("message", UNFIT)
def test_an_unfit_result_is_named_and_trains_nothing(made, message):
    step, inputs = made(UNFIT[message])
    assert steps.gradient(step, inputs)[:-1].isnan().any()
    assert re.match(f"The loss python:.*{message}", str(step.loss_error))


class NeedsArguments:
    def __init__(self, layers):
        pass


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda pred, target: 0, "cannot be called .*'pred'"),
        (lambda target, clean: 0, "does not take the model's prediction"),
        (nn.MSELoss, "cannot be called .*'input'"),
        (NeedsArguments, "cannot be made .*'layers'"),
    ],
)
def test_a_wrong_signature_is_refused_before_the_start(least_sd, photos, tmp_path, loss, message):
    job = job_of(least_sd, photos, tmp_path / "run").replace({"train.loss": loss})
    with pytest.raises(JobError, match=message):
        prepare.prepare(job, prepare.output_of(job, False))


def test_a_mask_stage_is_refused_with_a_loss_that_ignores_it(least_sd, photos, tmp_path):
    job = job_of(least_sd, photos, tmp_path / "run").replace({"data.stages": [{"mask": lambda image: image}]})
    prepare.identify(job.replace({"train.loss": mse}))
    with pytest.raises(JobError, match=r"data.stages\[0\].mask has no effect: .* does not take mask"):
        prepare.identify(job.replace({"train.loss": lambda prediction: 0}))


def test_an_objective_that_ignores_the_loss_is_refused(made, monkeypatch):
    class Own(Objective):
        def loss(self, predict, inputs):
            return squared_error(predict(inputs["noise"], inputs["quantiles"]), inputs["clean"])

    monkeypatch.setattr(step_module, "objective_of", Own)
    assert steps.gradient(*made()).any()
    with pytest.raises(JobError, match=r"Own does not use train\.loss"):
        steps.gradient(*made("huber"))


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scales = nn.Sequential(nn.Conv2d(4, 64, 3), nn.BatchNorm2d(64)), [torch.ones(1, 1, 1)]

    def forward(self, prediction, target):
        return mse(self.layers(prediction), self.layers(target), self.scales[0])


class Ramp:
    """It does the same in its first thousand calls."""

    calls = 0

    def __call__(self, prediction, target):
        type(self).calls += 1
        return mse(prediction, target, 1 + (self.calls > 1000))


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))

    def forward(self, prediction, target):
        return mse(prediction, target, 1 / self.mean.lerp_(target.square().mean(), 0.1))


def scaled(factor):
    return lambda prediction, target: mse(prediction, target, factor(prediction))


TABLE = torch.ones(1)
VERDICTS = {
    "plain": (mse, None),
    "module": (Features, None),
    "draw on the device": (scaled(torch.rand_like), None),
    "item": (scaled(lambda x: x.mean().item()), r"wait for a value \(aten._local_scalar_dense.*, in line \d+"),
    "branch": (scaled(lambda x: 2 if x.mean() > 0 else 1), "wait for a value"),
    "host tensor": (scaled(lambda x: TABLE.to(x.device)), "on the host"),
    "random": (scaled(lambda x: 1 + (random.random() < 2)), "draws random numbers"),
    "own generator": (scaled(lambda x, rng=np.random.default_rng(0): 1 + (rng.random() < 2)), "keeps state"),  # noqa: B008
    "print": (scaled(lambda x: print(end="") or 1), r"leave out \(print"),
    "counter": (Ramp, "keeps state"),
    "buffer": (Average, "keeps state"),
    "numpy": (scaled(lambda x: float(x.detach().numpy().std())), "cannot be checked"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_a_loss_is_captured_if_it_can_be_and_otherwise_the_step_says_why(made, monkeypatch, logged, name):
    (loss, reason), recorder = VERDICTS[name], StandIn()
    monkeypatch.setattr(graphs, "recorder_for", lambda device: recorder)
    step, inputs = made(loss)
    assert step.accumulate(inputs, 0) == (recorder.captures == 1) == (reason is None), step.graphs.eager_reason
    assert step.flat_grads.isfinite().all() and step.flat_grads.any()
    if reason:
        assert re.match(f"Going on without CUDA graphs, because the loss python:.*{reason}", "".join(logged))


def test_only_real_micro_batches_reach_a_loss_with_state(least_sd, photos, tmp_path, monkeypatch):
    """The planning, the audit and the comparison of compiled blocks would each count too."""
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    monkeypatch.setattr("orchestrator.models.compiling._compiled", lambda forward: forward)
    code = "calls = 0\ndef loss(prediction):\n    global calls\n    calls += 1\n"
    file = write(tmp_path / "mine.py", code + "    return 0 * prediction.flatten(1).mean(1) + calls\n")
    options = ("train.batch_size=2", "train.steps=3", "train.compile=true", "data.max_aspect=1")
    run = train_here(job_of(least_sd, photos, tmp_path / "run", *options, f"train.loss={file}:loss"))
    assert column(run, "loss") == [1, 2, 3] and run.summary["compiled_shapes"] == 1
    assert run.summary["eager_reason"].startswith("the loss mine.py:loss uses a Python number that changes")


RAMPED = """import torch
S, W = {"w": 1.0}, 0
def loss(prediction):
    return 0 * prediction.flatten(1).mean(1) + S["w"] + W
class Ramp:
    def on_step_end(self, context):
        S["w"] = float(context.step)
class Both(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.ones(())
    def forward(self, prediction):
        return 0 * prediction.flatten(1).mean(1) + self.w
    def on_step_end(self, context):
        assert context.loss is self
        if context.step > 1:
            self.w += 1
"""
IMPORTING = """import ramped
class Ramp:
    def on_step_end(self, context):
        ramped.W = context.step - 1
"""


@pytest.mark.parametrize("way", ["one file", "two files", "one class", "one object", "sent"])
def test_a_callback_changes_what_the_loss_reads_and_graphs_end(least_ddpm, photos, tmp_path, monkeypatch, way):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    monkeypatch.setattr(loss_audit, "state_of", looks := mock.Mock(wraps=loss_audit.state_of))
    file, other = write(tmp_path / "ramped.py", RAMPED), write(tmp_path / "other.py", IMPORTING)
    names = runpy.run_path(file)
    loss, callback = {
        "one file": (f"{file}:loss", f"{file}:Ramp"),
        "two files": (f"{file}:loss", f"{other}:Ramp"),
        "one class": (f"{file}:Both",) * 2,
        "one object": (names["Both"](),) * 2,
        "sent": (names["loss"], names["Ramp"]),
    }[way]
    job = job_of(least_ddpm, photos, tmp_path / "run", "train.batch_size=6", "train.steps=4", "data.max_aspect=1")
    job = job.replace({"train.loss": loss}).replace({"train.callbacks": [callback]})
    run = train_here(pickle.loads(pickle.dumps(shared_code.sendable(job))) if way == "sent" else job)
    sys.modules.pop("ramped", None)
    assert column(run, "loss") == [1, 1, 2, 3] and not run.warnings
    assert run.summary["graphed_share"] == 0.5 and "has changed since its capture" in run.summary["eager_reason"]
    assert looks.call_count == 5  # twice for the audit, at the capture, and once in each of two steps


def test_code_that_changed_after_it_was_given_runs_as_it_was_with_a_warning(plain, logged):
    names = {"w": 1}
    job = plain.job.replace({"train.loss": lambda: names["w"], "validation.metrics": [lambda: 0]})
    names["w"] = 2
    assert Copies().of(shared_code.joined(job).train.loss)() == 1 and "shares no variable" in logged[0]


def test_a_class_is_made_once_and_frozen_and_all_its_tensors_are_found():
    train = Train(loss=Features)
    loss = UserLoss.of(train, CPU)
    assert loss.function is UserLoss.of(train, CPU).function and not loss.function.layers.training
    assert not any(one.requires_grad for one in loss.function.parameters())
    copy = on_meta_device(loss).function
    assert copy.layers[0].weight.is_meta and copy.scales[0].is_meta and loss.function.scales[0].is_cpu


def test_planning_counts_a_loss_that_runs_on_meta_and_survives_one_that_does_not(least_sd):
    job, family, _ = steps.prepared(least_sd)
    losses = ("mse", VERDICTS["item"][0], Features)
    plain, blind, heavy = (
        empty.traced(family, job.replace({"train.loss": one}), torch.float32, 32)[1] for one in losses
    )
    assert blind.flops == plain.flops < heavy.flops
    assert blind.activations(bool, 2) == plain.activations(bool, 2) < heavy.activations(bool, 2)
    light, laden = (
        MemoryModel.of(own, family, torch.float32, torch.float32, 1).gpu(
            own, MemorySettings.given(own.train, own.model)
        )
        for own in (job, job.replace({"train.loss": Features}))
    )
    assert laden.weights - light.weights == bytes_of(Features()) + 4


WATCHER = "class Watcher:\n    def on_step_end(self, context):\n        pass\n"


def test_what_changes_between_launches_is_told(plain, tmp_path, logged):
    folder = RunFolder(Location.parse(plain.path))
    saved = folder.checkpoints.newest()

    def told(before, now):
        earlier, job = (prepare.identify(plain.job.replace(one))[0] for one in (before, now))
        settings = json.loads(json.dumps(earlier.to_dict()))
        logged.clear()
        checkpoint = replace(saved, settings=settings, counts=digest_of(earlier.train.loss))
        return check_continuation(job, checkpoint, folder, ()), list(logged)

    def named(where, code=MSE):
        name = f"{write(tmp_path / where / 'mine.py', code + WATCHER)}"
        return {"train.loss": f"{name}:loss", "train.callbacks": [f"{name}:Watcher"]}

    assert told(named("a"), named("b", f"# moved\n{MSE}")) == ([], [])
    mended = told(named("a"), named("b", MSE.replace("square", "abs")))
    assert mended == (["After step 3, the code of the loss mine.py:loss has changed."], [])
    assert told({}, {"train.loss": "huber"})[0] == ["After step 3, train.loss was mse, and is now huber."]
    sets = [{"validation.holdout": 0, "validation.data": one} for one in ("/a", {"path": "/a"}, "/b")]
    assert told(*sets[:2])[0] == [] and "validation.data was /a, and is now /b, so" in told(*sets[1:])[0][0]
