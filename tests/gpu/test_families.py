"""Every family and method, tiny, through the real loop at the device's own precision, against fp32 on CPU."""

import os

import pytest

from orchestrator.driver import prepare
from orchestrator.models import catalog
from orchestrator.training.speedups.batch_size_finder import largest_micro_batch
from testing import REHEARSAL
from testing.edit_data import left_half, write_pairs
from testing.helpers import column, job_for, write
from testing.in_process import train_here
from testing.pipelines import ALL_FAMILIES, FAMILIES
from testing.video_pipelines import write_clips
from tests.gpu.conftest import gpus

SHORT = ("data.resolution=16", "data.max_aspect=1", "train.steps=2", "validation.holdout=2", "tracking.to=[]")


def trained(model, photos, folder, world, *overrides, tolerance=0.05):
    """Stopped and carried on, so that a checkpoint goes through the device too."""
    job = job_for(model, photos, folder / "run", *SHORT, *overrides)
    train_here(job.replace({"train.steps": 1}), world=world)
    run = train_here(job, world=world)
    plain = {"train.cuda_graphs": False, "validation.images": 0, "output": str(folder / "cpu")}
    assert run.summary["status"] == "finished" and all(column(run, "grad_norm"))
    assert column(run, "loss") == pytest.approx(column(train_here(job.replace(plain)), "loss"), rel=tolerance)
    return run


@pytest.mark.parametrize("name", ["ddpm", *(FAMILIES if os.environ.get(REHEARSAL) else ALL_FAMILIES)])
def test_a_family_trains_replays_graphs_and_draws(tiny, ddpm, photos, tmp_path, world, name):
    # A GPU draws other dropout masks than a CPU, and the DDPM has dropout.
    model, wanted = (ddpm, "validation.images=1") if name == "ddpm" else (tiny(name), "validation.prompts=[a fox]")
    run = trained(model, photos, tmp_path, world, wanted, "validation.inference_steps=2")
    reason = catalog.identify(run.job.model).eager_reason
    assert (run.summary["eager_reason"], run.summary["graphed_share"]) == (reason, reason is None)
    assert (tmp_path / "run/samples/before-after.png").exists()
    assert all(path.exists() for path in run.sample(tmp_path / "drawn", count=1, steps=2))


@pytest.mark.parametrize(
    "recipe",
    [
        "sd model.method=controlnet data.conditioning=gray",
        "pixart-sigma model.method=controlnet data.conditioning=gray",
        "sdxl model.lora.text_encoder=true",
        "flux model.method=full train.gradient_checkpointing=true train.ema_decay=0.9",
        "sd train.optimizer=adafactor",
        "sdxl model.lora.type=dora model.lora.conv_rank=2",
        "flux model.lora.type=lokr",
        "sd model.lora.type=loha",
    ],
)
def test_a_method_replays_graphs(tiny, photos, tmp_path, world, recipe):
    name, *overrides = recipe.split()
    summary = trained(tiny(name), photos, tmp_path, world, *overrides).summary
    assert (summary["eager_reason"], summary["graphed_share"]) == (None, 1)


@pytest.mark.parametrize("name", ["flux-kontext", "flux2-klein", "qwen-image-edit"])
def test_an_edit_with_masks_replays_graphs(tiny, tmp_path, world, name):
    after = write_pairs(tmp_path, [(32, 32)] * 6) / "after"
    for number in range(6):
        write(tmp_path / f"masks/{number:03d}.png", left_half((32, 32)))
    summary = trained(tiny(name), after, tmp_path, world, "data.references=before", "data.mask=masks").summary
    assert (summary["eager_reason"], summary["graphed_share"]) == (None, 1)


WANS = ["wan-i2v", "wan-t2v model.method=full", "wan-5b model.task=image_to_video", "wan22-t2v"]


@pytest.mark.parametrize("recipe", WANS[1:2] if os.environ.get(REHEARSAL) else WANS)
def test_a_wan_trains_on_clips_and_stills_replays_graphs_and_draws(tiny, tmp_path, world, recipe):
    name, *overrides = recipe.split()
    clips = write_clips(tmp_path / "clips", [9, 9, 9, 5, 5, 5, 1, 1], (16, 16))
    first = "" if "t2v" in name else f", references: [{clips / '7.png'}]"
    overrides += ["data.frames=[5,9]", "data.fps=16", "validation.inference_steps=2"]
    overrides.append(f"validation.prompts=[{{prompt: a fox{first}}}]")
    run = trained(tiny(name), clips, tmp_path, world, *overrides)
    assert (run.summary["eager_reason"], run.summary["graphed_share"]) == (None, 1)
    assert list((tmp_path / "run/samples").rglob("*.mp4"))


@pytest.mark.parametrize("setting", ["model.quantize=nf4", "model.quantize=int8", "train.optimizer=adamw8bit"])
def test_bitsandbytes_trains(tiny, photos, tmp_path, world, setting, record_property):
    pytest.importorskip("bitsandbytes")
    run = trained(tiny("flux"), photos, tmp_path, world, setting, tolerance=0.1)
    record_property(f"graphed_share with {setting}", run.summary["graphed_share"])


def test_tune_finds_a_micro_batch_that_fits(sd, photos, tmp_path, world):
    """Last, since it caps this process's share of the GPU."""
    job = job_for(sd, photos, tmp_path / "run", "data.resolution=64")
    config = prepare.prepare(job, prepare.output_of(job, False))
    assert largest_micro_batch(prepare.with_encoding(config, world.device.type == "cuda"), gpus(0.05)) >= 2
