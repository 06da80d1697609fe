"""Real captures, pinned copies and compiled blocks, against the plain step."""

import numpy as np
import pytest
import torch

from orchestrator.events import FastPathFailed, FastPathUse
from orchestrator.first_use import GRAPHS
from orchestrator.models import compiling
from orchestrator.training.callbacks.speedups import Speedups
from orchestrator.training.speedups import attention, precompiling
from orchestrator.training.speedups.graphs import BrokenCapture
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer
from testing.helpers import column, job_for, write
from testing.in_process import Listener, train_here
from testing.pipelines import job_of
from testing.stand_in import BUCKETS, compiling_pays
from tests.gpu.conftest import CUDA, needs_gpu

PLAIN = ("train.cuda_graphs=false", "train.pin_memory=false")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("more", [(), ("model.method=full", "train.gradient_checkpointing=true")], ids=["lora", "full"])
def test_real_graphs_follow_the_eager_step(sd, photos, tmp_path, world, precision, more):
    common = (*BUCKETS, f"train.precision={precision}", *more)
    plain = train_here(job_for(sd, photos, tmp_path / "plain", *common, *PLAIN), world=world)
    fast = train_here(job_for(sd, photos, tmp_path / "fast", *common), world=world)
    assert (plain.summary["graphed_share"], fast.summary["eager_reason"]) == (0, None)
    assert fast.summary["graphed_share"] > 0.8
    assert column(fast, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)
    assert column(fast, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.05)


LOSSES = """import torch
class Features(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = torch.nn.Conv2d(4, 8, 3), torch.ones(1)
    def forward(self, prediction, target):
        errors = (self.layer(prediction) - self.layer(target)).abs().flatten(1).mean(1)
        return errors * (self.scale + torch.rand_like(errors))
def waiting(prediction, target):
    return (prediction - target).square().flatten(1).mean(1) / target.std().item()
"""


@pytest.mark.parametrize("name", ["Features", "waiting"])
def test_a_users_loss_is_captured_unless_it_would_break_the_capture(sd, photos, tmp_path, world, name):
    common = (*BUCKETS, "train.steps=3", f"train.loss={write(tmp_path / 'mine.py', LOSSES)}:{name}")
    plain = train_here(job_for(sd, photos, tmp_path / "plain", *common, *PLAIN), world=world)
    fast = train_here(job_for(sd, photos, tmp_path / "fast", *common), world=world)
    assert ("wait for a value" in (fast.summary["eager_reason"] or "")) == (name == "waiting")
    assert (fast.summary["graphed_share"] > 0.8) == (name == "Features") and not fast.summary["fallbacks"]
    assert column(fast, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.05)


def test_a_batch_that_waits_on_the_device_is_not_overwritten(world):
    """The consumer's stream is kept busy, so the copies run far ahead of it and reuse whatever memory they may."""
    transfer, sums = Transfer(world.device), []
    for number in range(64):
        tensors, arrived = transfer.send({"image": np.full(1 << 20, number, np.uint8)})
        if arrived:
            transfer.receive(tensors, arrived)
            torch.cuda._sleep(10**7)
        sums.append(tensors["image"].sum())
    assert torch.stack(sums).tolist() == [number << 20 for number in range(64)]


def test_compiled_blocks_replay_as_a_graph(sd, photos, tmp_path, world, monkeypatch):
    if not CUDA:  # Inductor's C++ takes minutes for this model
        monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
    job = job_of(sd, photos, tmp_path / "run", "model.method=full", "train.precision=fp32", "data.max_aspect=1")
    run = train_here(job.replace({"train.compile": True}), world=world)
    eager = train_here(job.replace({"train.cuda_graphs": False, "output": str(tmp_path / "eager")}), world=world)
    assert (run.summary["compiled_shapes"], run.summary["graphed_share"]) == (1, 1)
    assert column(run, "grad_norm") == pytest.approx(column(eager, "grad_norm"), rel=0.01)


def test_many_buckets_replay_one_compiled_model_that_a_child_has_prepared(sd, photos, tmp_path, world, monkeypatch):
    def after_the_child(self, result):
        if self._child:
            children.append(self._child._child.wait())
        on_step_end(self, result)
        traced.add(counters["stats"]["unique_graphs"])

    job = job_of(sd, photos, tmp_path / "run", "train.steps=8", "train.precision=fp32", "train.batch_size=2")
    eager = train_here(job.replace({"train.cuda_graphs": False, "output": str(tmp_path / "eager")}), world=world)
    children, traced, on_step_end, counters = [], set(), Speedups.on_step_end, torch._dynamo.utils.counters
    compiling_pays(monkeypatch, tmp_path, after_step=4, seconds=lambda compiled: 0.8 if compiled else 1)
    monkeypatch.setattr(Speedups, "on_step_end", after_the_child)
    monkeypatch.setattr(precompiling, "spare_memory", lambda device: 2e9)
    if not CUDA:
        monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
        monkeypatch.setattr(precompiling, "COMMAND", ("true",))
    torch.compiler.reset()
    counters.clear()
    run = train_here(job, world=world)
    assert children == [0] and run.summary["compiled_shapes"] > 1 and run.summary["graphed_share"] == 1
    assert column(run, "grad_norm") == pytest.approx(column(eager, "grad_norm"), rel=0.01)
    if CUDA:  # nothing is traced before the trial, or after it
        assert len(traced) == 2 and counters["aot_autograd"]["autograd_cache_hit"] >= 1


@pytest.mark.parametrize("kind", ["nf4", "int8", "fp8"])
def test_a_quantised_model_is_compiled(tiny, photos, tmp_path, world, monkeypatch, kind):
    if not CUDA:
        monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
    few = ("train.steps=1", "train.batch_size=2", "data.max_aspect=1")
    job = job_for(tiny("pixart-alpha"), photos, tmp_path / "run", "data.resolution=16", f"model.quantize={kind}", *few)
    assert train_here(job.replace({"train.compile": True}), world=world).summary["compiled_shapes"] == 1


@pytest.mark.parametrize("kernel", attention.FUSED if CUDA else ["flash"])
def test_each_attention_kernel_follows_the_default_in_graphs(sd, photos, tmp_path, world, monkeypatch, kernel):
    """The trial is real, and whichever kernel it prefers, this one comes first if it has matched."""

    def preferring_it(timings, kernels):
        tried.extend(timings)
        return tuple(sorted(kernels, key=lambda name: name != kernel))

    tried, more = (
        [],
        ("train.gradient_checkpointing=true", "train.steps=2", f"train.precision={'bf16' if CUDA else 'fp32'}"),
    )
    job = job_of(sd, photos, tmp_path / "run", *more)
    plain = train_here(
        job.replace({"train.attention_backend": "default", "output": str(tmp_path / "plain")}), world=world
    )
    monkeypatch.setattr(attention, "DEVICES", (world.device.type,))
    monkeypatch.setattr(attention, "fastest", preferring_it)
    run = train_here(job, listener := Listener(), world)
    assert tried and all(len(own) > 1 and min(own.values()) > 0 for own in tried)
    assert run.summary["graphed_share"] == 1 and not listener.of(FastPathFailed)
    assert column(run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.05)


@needs_gpu
def test_a_real_broken_capture_ends_the_worker_within_its_first_use(sd, photos, tmp_path, world, monkeypatch):
    """Last, since nothing may use CUDA in this process afterwards."""
    original, listener = TrainStep.loss_sum, Listener()
    monkeypatch.setattr(
        TrainStep, "loss_sum", lambda self, inputs: (inputs["weights"].sum().item(), original(self, inputs))[1]
    )
    with pytest.raises(BrokenCapture, match="captur"):
        train_here(job_for(sd, photos, tmp_path / "run", *BUCKETS), listener, world)
    assert [one for one in listener.of(FastPathUse) if one.path == GRAPHS] == [FastPathUse(0, GRAPHS, True)]
