"""jobs/sd15-lora.yaml through the command, from a cold cache to an export. The rehearsal's model is small."""

from pathlib import Path

import diffusers
import torch
from safetensors.torch import load_file

from orchestrator import Run
from testing import datasets_on_disk, models
from testing.helpers import ROOT, column, command
from tests.gpu.conftest import CUDA

# The real photographs are square. Three more shapes give the run several graphs that share a pool.
SIZES = [(2000, 1500), (1500, 2000), (2100, 1400)]


def photographs():
    real = datasets_on_disk.real_photographs()
    drawn = datasets_on_disk.photographs(48 if CUDA else 12, SIZES)
    return [(file.read_bytes(), f"photograph {number}") for number, file in enumerate(real)] + drawn, len(real)


def test_the_main_job_replays_graphs_from_a_cold_cache_to_an_export(tmp_path, record_property):
    model = models.stable_diffusion(tmp_path / "model", "sd15" if CUDA else "small")
    items, real = photographs()
    datasets_on_disk.folder(tmp_path / "photos", items)
    smaller = () if CUDA else ("train.steps=12", "data.resolution=64", "validation.inference_steps=2")
    arguments = (f"model.path={model}", "validation.prompts=[a photo of a dog]", *smaller)
    result = command("train", ROOT / "jobs/sd15-lora.yaml", *arguments, cwd=tmp_path, timeout=3600)
    print(result.stdout)
    assert result.returncode == 0, result.stderr + (tmp_path / "runs/sd15-lora/logs/ray.log").read_text()[-8000:]

    run = Run(tmp_path / "runs/sd15-lora")
    summary = run.summary
    record_property("real photographs", real or "NONE: set ORCHESTRATOR_TEST_IMAGES to a folder with photos/*.jpg")
    record_property("images/s, beside the other checks", summary["samples_per_second"])
    for key in ("graphed_share", "precision", "images_encoded", "seconds", "advice"):
        record_property(key, summary[key])
    assert summary["graphed_share"] > 0.95, summary["eager_reason"]
    assert (summary["restarts"], summary["fallbacks"], summary["skipped"]) == (0, {}, 0)
    assert len(summary["buckets"]) > 1 and all(column(run, "grad_norm"))
    assert len(items) <= summary["images_encoded"] < summary["samples"] / 2

    exported = command("export", run.path, "--format", "kohya", "--to", tmp_path / "lora.safetensors")
    assert exported.returncode == 0, exported.stderr
    ups = [one for name, one in load_file(tmp_path / "lora.safetensors").items() if "lora_up" in name]
    assert ups and all(one.isfinite().all() and one.any() for one in ups)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model, dtype=torch.bfloat16)
    pipeline.load_lora_weights(Path(run.path, "model"))
    assert sum(name.endswith("lora_B") for name, _ in pipeline.unet.named_modules()) == len(ups)
