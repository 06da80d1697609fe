"""The memory and the FLOPs of video models, against real passes of tiny Wans and at the real sizes."""

from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import orchestrator
from orchestrator.driver import prepare
from orchestrator.planning import empty, flops
from orchestrator.planning.encoders import EncoderBytes
from orchestrator.planning.memory_model import MemoryModel
from orchestrator.planning.meta import Tally
from testing import sizes, steps
from testing.inputs import CPU, inputs_of
from testing.video_pipelines import clip_job, write_clips
from tests.planning.test_memory_model import assert_like_a_real_pass

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture(scope="module")
def prepared(tiny, tmp_path_factory):
    """Two experts for image-to-video, and a square clip of the longest bucket."""
    folder = tmp_path_factory.mktemp("clips")
    job = clip_job(
        tiny("wan22-i2v"), write_clips(folder / "data", [17], (32, 32)), folder / "run", "data.frames=[5,17]"
    )
    config, _, inputs = inputs_of(job)
    return config.job, config.family, inputs


def test_the_activations_and_the_weights_are_those_of_a_real_pass(prepared):
    job, family, inputs = prepared
    model = MemoryModel.of(job, family, torch.float32, torch.float32, 1)
    assert model.offloadable(job) == 4
    assert_like_a_real_pass(model, job, family, inputs)


def test_the_vaes_work_is_that_on_a_whole_clip(prepared):
    _, family, _ = prepared
    vae, clip = family.load("vae", torch.float32), torch.zeros(1, 17, 32, 32, 3, dtype=torch.uint8)
    with torch.no_grad(), Tally() as tally:
        tally.given(clip)
        family.encode_clips(vae, clip)
    assert EncoderBytes.of(family, 32, torch.float32).per_image == pytest.approx(tally.peak, rel=0.1)


def test_each_buckets_flops_are_those_of_its_own_pass(prepared):
    job, family, inputs = prepared
    counter = flops.FlopCounter(job, family, torch.float32, CPU)
    still = empty.traced(family, job, torch.float32, 16)[1].flops
    assert counter.per_sample({"clean": torch.empty(1, *family.clip_shape(16, 16, 1))}) == pytest.approx(still)
    with FlopCounterMode(display=False) as real, sdpa_kernel(SDPBackend.MATH):  # it knows no CPU kernel's
        steps.step_of(job, family).add_gradients(inputs)
    # A fused kernel's backward pass computes the scores again: seven products in all, in place of six.
    assert real.get_total_flops() < counter.per_sample(inputs) < 1.01 * 7 / 6 * real.get_total_flops()


def test_large_stills_are_not_planned_as_clips(tiny, tmp_path):
    sets = [{"path": "clips", "resolution": 32, "frames": 33}, {"path": "stills", "resolution": 64, "frames": 1}]
    job, family = prepare.identify(clip_job(tiny("wan-t2v"), sets, tmp_path), configs_only=True)
    assert empty.largest_bucket(family, job) == (32, 33)


def test_the_ready_job_with_two_experts_fits_24_gb(tmp_path):
    job = orchestrator.Job.load(JOBS / "wan22-a14b-lora.yaml", [f"model.path={sizes.configs('wan22-a14b', tmp_path)}"])
    plan = orchestrator.plan(job, 24)
    assert plan.fits and plan.settings["offloaded_blocks"] > 40 and "640 px and 33 frames" in plan.description
    assert plan.host_gb < 50  # both in bf16 would be 57 GB
