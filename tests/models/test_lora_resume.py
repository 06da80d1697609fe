"""Earlier releases left tensors out of `init` and `merge` files that are now refused. Their runs still carry on."""

import re

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import JobError
from orchestrator.models.io.parts import LORA_FILE
from testing.in_process import Listener, train_here
from testing.pipelines import job_of
from tests.models.loras import drawn, keyed, part_of, saved

LAYER = "down_blocks.0.resnets.0.conv1"  # which is not among the default targets
STEM = f"lora_unet_{LAYER.replace('.', '_')}"


def begun(base, photos, folder, setting):
    """A run at step 1 of 3 whose file has magnitudes that it never applied, and the weights that it should end with."""
    plain = keyed(STEM, *drawn(part_of(base, "unet").get_submodule(LAYER).weight.shape))
    file = saved(folder / LORA_FILE, plain)
    job = job_of(base, photos, folder / "run", f"{setting}={folder}", "train.steps=3")
    train_here(job.replace({"output": str(folder / "whole")}))
    wanted = load_file(folder / "whole/model" / LORA_FILE)
    run = train_here(job.replace({"train.steps": 1}))
    saved(file, plain | {f"{STEM}.dora_scale": torch.ones(16, 1)})
    return job, run, file, wanted


def test_a_checkpoint_takes_the_place_of_init(least_sd, photos, tmp_path):
    job, run, file, wanted = begun(least_sd, photos, tmp_path, "model.lora.init")
    assert f"{LAYER}.lora_A.default" in dict(run.pipeline(step=1).unet.named_modules())
    with pytest.raises(JobError, match=r"other settings: model\.lora\.init"):
        train_here(job.replace({"model.lora.init": str(tmp_path / "whole")}))
    assert train_here(job.replace({"train.steps": 2})).summary["steps"] == 2
    file.unlink()
    assert train_here(job).job.model.lora.init == str(file)
    torch.testing.assert_close(load_file(tmp_path / "run/model" / LORA_FILE), wanted, atol=0, rtol=0)


def test_a_refused_merge_says_how_the_run_carries_on(least_sd, photos, tmp_path):
    job, run, file, wanted = begun(least_sd, photos, tmp_path, "model.merge")
    advice = r"such as (\S+)\. .* save it again under the same name without them"
    with pytest.raises(JobError, match=advice):
        run.export(tmp_path / "merged", "merged")
    with pytest.raises(JobError, match=advice) as refusal:
        train_here(job)
    named = re.search(advice, str(refusal.value))[1]
    saved(file, {key: one.clone() for key, one in load_file(file).items() if key != named})
    assert (run.export(tmp_path / "merged", "merged") / "model_index.json").exists()
    train_here(job, listener := Listener())
    assert listener.steps == [2, 3]
    torch.testing.assert_close(load_file(tmp_path / "run/model" / LORA_FILE), wanted, atol=0, rtol=0)
