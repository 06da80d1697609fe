"""Real captures, pinned copies and compiled blocks, against the plain step."""

import numpy as np
import pytest
import torch

from orchestrator.events import FastPathUse
from orchestrator.first_use import GRAPHS
from orchestrator.models import compiling
from orchestrator.training.speedups.graphs import BrokenCapture
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer
from testing.helpers import column, job_for
from testing.in_process import Listener, train_here
from testing.pipelines import job_of
from testing.stand_in import BUCKETS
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
