"""Callbacks beside CUDA graphs, and the CLIP model's stay on the GPU."""

import pytest
import torch
from PIL import Image

from orchestrator.training.own_code.scores import Scorer
from testing.clip import tiny_clip
from testing.helpers import column, job_for
from testing.in_process import train_here
from tests.gpu.conftest import needs_gpu


class Drawing:
    def on_step_end(self, context):
        device = next(context.model.parameters()).device
        context.log(drawn=torch.rand((), device=device), again=context.metrics["loss"])


def test_a_callback_that_draws_on_the_device_leaves_graphed_steps_alone(ddpm, photos, tmp_path, world):
    job = job_for(ddpm, photos, tmp_path / "plain", "data.max_aspect=1", "train.steps=3", "tracking.to=[]")
    plain = train_here(job, world=world)
    run = train_here(job.replace({"train.callbacks": [Drawing], "output": tmp_path / "run"}), world=world)
    assert run.summary["graphed_share"] == 1 and len(set(column(run, "drawn"))) == 3
    assert column(run, "again") == column(run, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)


@needs_gpu
def test_clip_holds_no_memory_between_validations(ddpm, photos, tmp_path, world):
    settings = ("validation.metrics=clip_text", f"validation.clip_model={tiny_clip(tmp_path)}")
    job, arguments = job_for(ddpm, photos, tmp_path / "run", *settings), ([Image.new("RGB", (8, 8))], ["a"], 0)
    Scorer(job, None, world.device)(*arguments)  # cuBLAS keeps its workspace
    scorer, before = Scorer(job, None, world.device), torch.cuda.memory_allocated()
    scores, failures = scorer(*arguments)
    assert list(scores) == ["clip_text"] and not failures and torch.cuda.memory_allocated() <= before
