"""Earlier releases left tensors out of `init` and `merge` files that are now refused. Their runs still carry on."""

import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import Job, JobError
from orchestrator.models.io.parts import LORA_FILE
from testing.in_process import Listener, train_here
from testing.pipelines import job_of
from tests.models.loras import drawn, keyed, part_of, saved

LAYER = "down_blocks.0.resnets.0.conv1"  # which is not among the default targets
STEM = f"lora_unet_{LAYER.replace('.', '_')}"


def as_released(job, to_dict=Job.to_dict):
    settings = to_dict(job)
    del settings["model"]["lora"]["type"]
    return settings


def begun(base, photos, folder, setting):
    """A run at step 1 of 3 whose file has magnitudes that it never applied, and the weights that it should end with."""
    plain = keyed(STEM, *drawn(part_of(base, "unet").get_submodule(LAYER).weight.shape))
    file = saved(folder / LORA_FILE, plain)
    job = job_of(base, photos, folder / "run", f"{setting}={folder}", "train.steps=3")
    train_here(job.replace({"output": str(folder / "whole")}))
    wanted = load_file(folder / "whole/model" / LORA_FILE)
    with mock.patch.object(Job, "to_dict", as_released):
        run = train_here(job.replace({"train.steps": 1}))
    saved(file, plain | {f"{STEM}.dora_scale": torch.ones(16, 1)})
    (folder / "run/base.json").unlink()  # those releases wrote none
    return job, run, file, wanted


def test_a_checkpoint_takes_the_place_of_init(least_sd, photos, tmp_path):
    job, run, file, wanted = begun(least_sd, photos, tmp_path, "model.lora.init")
    assert f"{LAYER}.lora_A.default" in dict(run.pipeline(step=1).unet.named_modules())
    with pytest.raises(JobError, match=r"other settings: model\.lora\.init"):
        train_here(job.replace({"model.lora.init": str(tmp_path / "whole")}))
    (tmp_path / "moved").mkdir()
    file = file.rename(tmp_path / "moved" / file.name)
    job = job.replace({"model.lora.init": str(file)})
    run = train_here(job.replace({"train.steps": 2}))
    assert run.summary["steps"] == 2 and "Its weights are not used again" in run.warnings[0]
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
    plain = {key: one.clone() for key, one in load_file(file).items() if key != named}

    # Only a worker finds a layer that the model lacks, and by then the launch has recorded the file.
    saved(file, plain | keyed("lora_unet_absent", *drawn((4, 4))))
    with pytest.raises(JobError, match=r"no layer for lora_unet_absent.* without them, and delete any base\.json"):
        train_here(job)
    saved(file, plain)
    (tmp_path / "run/base.json").unlink()
    assert (run.export(tmp_path / "merged", "merged") / "model_index.json").exists()
    train_here(job, listener := Listener())
    assert listener.steps == [2, 3]
    torch.testing.assert_close(load_file(tmp_path / "run/model" / LORA_FILE), wanted, atol=0, rtol=0)
