"""Offloaded blocks on a real second stream, and a real lack of memory."""

import pytest
import torch

import orchestrator
from testing.helpers import column, job_for
from testing.in_process import Listener, train_here
from tests.gpu.conftest import needs_gpu

SHORT = ("data.max_aspect=1", "train.steps=2", "tracking.to=[]", "validation.prompts=a", "validation.inference_steps=1")


@pytest.mark.parametrize("settings", ["train.gradient_checkpointing=0.5", "model.quantize=fp8 model.fp8_matmul=true"])
def test_offloaded_blocks_are_prefetched_inside_graphs(tiny, photos, tmp_path, world, settings):
    job = job_for(tiny("sdxl"), photos, tmp_path / "plain", *SHORT, "data.resolution=16", *settings.split())
    plain, offloaded = train_here(job, world=world), job.replace({"model.offload": 7, "output": str(tmp_path / "run")})
    run = train_here(offloaded, listener := Listener(), world)
    assert (run.summary["graphed_share"], run.summary["offloaded_blocks"]) == (1, 7)
    assert not any("because" in one for one in listener.messages)
    assert column(run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.05)


@needs_gpu
def test_a_run_under_a_cap_that_it_does_not_know_of_carries_on(tiny, photos, tmp_path, world):
    """Last, since it caps this process's share of the GPU."""
    sizes = ("data.resolution=256", "train.batch_size=16", "train.micro_batch_size=16")
    job = job_for(tiny("sdxl"), photos, tmp_path / "plain", *SHORT, *sizes)
    torch.cuda.reset_peak_memory_stats()
    plain, peak = train_here(job, world=world), torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    cap = peak - 0.3e9 * orchestrator.plan(job).gpu_gb["activations"]
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    run = train_here(job.replace({"output": str(tmp_path / "run"), "cache.enabled": False}), world=world)
    assert run.summary["gradient_checkpointing"] > 0
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=0.05)
