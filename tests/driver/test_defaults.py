"""A new run gets the corrected defaults and stores them. A run from before them carries on with its own."""

import json
import shutil
from unittest import mock

import bitsandbytes as bnb
import pytest
import torch
import yaml

from orchestrator import JobError
from orchestrator.driver import defaults, prepare
from orchestrator.models import trainable
from orchestrator.models.objectives import objective_of
from orchestrator.training.precision import Precision
from testing.helpers import command_here, write
from testing.in_process import Listener, train_here
from testing.inputs import CPU
from testing.pipelines import job_of
from tests.models.test_suitability import SHORT, prepared, single_sd, unrelated_vae


def begun_earlier(job, **then):
    """A step as before the corrections, with `auto` stored and no key for quantising; and the job that adds another."""
    with mock.patch.multiple(defaults, settle=lambda job, *_: job, check_weights=lambda *_: None):
        run = train_here(job)
    manifest = run._folder.checkpoints.location(1) / "manifest.json"
    stored = json.loads(manifest.read()) | then
    del stored["checksum"]
    for key in defaults.FREE:
        del stored["settings"]["model"][key.removeprefix("model.")]
    manifest.write(json.dumps(stored).encode())
    return run, job.replace({"train.steps": 2})


def carried_on(job):
    run = train_here(job, listener := Listener())
    assert (run.summary["status"], run.summary["steps"], run.summary["restarts"]) == ("finished", 2, 1)
    return run, " ".join(listener.shown)


def share_below_half(config):
    clean, quantiles = torch.zeros(1, 1, 64, 64), torch.linspace(0, 1, 10_001)  # klein's latents at 1024 px
    return (objective_of(config.family, config.job.train, CPU).timesteps(quantiles, clean) < 0.5).float().mean().item()


@pytest.mark.parametrize("name", ["flux2-klein", "z-image"])
def test_a_new_run_trains_with_a_shift_of_3_whatever_sampling_uses(tiny, photos, tmp_path, name):
    config = prepared(job := job_of(tiny(name), photos, tmp_path / "run"))
    assert config.job.train.timestep_shift == 3 and share_below_half(config) == pytest.approx(0.136, abs=0.002)
    assert prepared(job.replace({"train.timestep_shift": 2})).job.train.timestep_shift == 2


def test_an_earlier_run_keeps_the_sampling_shift_until_its_user_changes_it(tiny, photos, tmp_path):
    _, job = begun_earlier(job_of(tiny("flux2-klein"), photos, tmp_path / "run", *SHORT))
    run, said = carried_on(job)
    assert run.job.train.timestep_shift == "auto" and "set train.timestep_shift=3" in said
    assert share_below_half(prepared(job)) == pytest.approx(0.022, abs=0.001)
    assert share_below_half(prepared(job.replace({"train.timestep_shift": 3}))) > 0.13


def test_another_family_keeps_its_sampling_shift_and_says_where_that_is_extreme(tiny, photos, tmp_path, logged):
    job = job_of(tiny("flux"), photos, tmp_path / "run")
    assert prepared(job).job.train.timestep_shift == "auto" and not logged
    prepared(job.replace({"data.resolution": 64}))
    assert "of the noise levels below 0.5" in "".join(logged)


def layers_of(config):
    block = trainable.load(config.family, config.job.model, torch.float32, 0).denoiser.transformer_blocks[1]
    return block.img_mod[1], block.txt_mod[1]


def test_int8_keeps_outlying_activations_unless_the_run_began_without(tiny, photos, tmp_path):
    job = job_of(tiny("qwen-image"), photos, tmp_path / "run", *SHORT, "model.quantize=int8")
    new = prepared(job)
    assert new.job.model.int8_threshold == 6 and [one.state.threshold for one in layers_of(new)] == [6, 6]
    _, job = begun_earlier(job)
    run, said = carried_on(job)
    assert run.job.model.int8_threshold == 0 and "set model.int8_threshold=6" in said
    for changes, threshold in (({}, 0), ({"model.int8_threshold": 6}, 6)):
        config = prepared(job.replace(changes))
        assert config.cursor.step == 2 and layers_of(config)[0].state.threshold == threshold


def test_nf4_spares_qwen_images_modulation_unless_the_run_began_without(tiny, photos, tmp_path):
    job = job_of(tiny("qwen-image"), photos, tmp_path / "run", *SHORT, "model.quantize=nf4")
    new, spared = prepared(job), [torch.nn.Linear, bnb.nn.Linear4bit]
    assert new.job.model.nf4_spared == ["img_mod"] and list(map(type, layers_of(new))) == spared
    with pytest.raises(JobError, match="no layer of the denoiser has 'img'"):
        layers_of(prepared(job.replace({"model.nf4_spared": "img"})))
    _, job = begun_earlier(job)
    assert list(map(type, layers_of(prepared(job)))) == [bnb.nn.Linear4bit] * 2
    run, _ = carried_on(job.replace({"model.nf4_spared": ["img_mod"]}))
    assert list(map(type, layers_of(prepared(job)))) == spared and run.job.model.nf4_spared == ["img_mod"]


def test_a_setting_for_another_quantiser_is_named(sd, photos, tmp_path, logged):
    prepared(job_of(sd, photos, tmp_path / "run", "model.quantize=nf4", "model.int8_threshold=4"))
    assert "Warning: model.int8_threshold has no effect without model.quantize=int8." in logged


def on_an_older_gpu(config):
    with mock.patch.multiple(torch.cuda, is_bf16_supported=lambda **_: False, get_device_name=lambda _: "T4"):
        return Precision.choose(config.job.train.precision, torch.device("cuda"), config.family.survives_fp16).name


@pytest.mark.parametrize("name", ["qwen-image", "z-image", "sana"])
def test_a_family_that_overflows_never_begins_in_fp16(tiny, photos, tmp_path, name):
    job = job_of(tiny(name), photos, tmp_path / "run")
    with pytest.raises(JobError, match="overflows in fp16"):
        prepared(job.replace({"train.precision": "fp16"}))
    with pytest.raises(JobError, match="Use fp32 or auto"):
        on_an_older_gpu(prepared(job.replace({"train.precision": "bf16"})))
    assert on_an_older_gpu(prepared(job)) == "fp32"


def test_a_run_that_began_in_fp16_may_carry_on_in_it(tiny, photos, tmp_path, logged):
    _, job = begun_earlier(job_of(tiny("z-image"), photos, tmp_path / "run", *SHORT), loss_scale=[8192.0, 1])
    assert on_an_older_gpu(prepared(job)) == "fp16" and "set train.precision=bf16" in "".join(logged)
    run, said = carried_on(job.replace({"train.precision": "fp16"}))
    assert run.job.train.precision == "fp16" and "Z-Image overflows" in said


def exported_prediction(folder):
    return json.loads((folder / "scheduler/scheduler_config.json").read_text())["prediction_type"]


def test_a_velocity_note_holds_for_a_new_run_and_not_for_one_that_ignored_it(sd, photos, tmp_path):
    file = single_sd(sd, tmp_path / "v.safetensors", {"modelspec.prediction_type": "v"})
    job = job_of(file, photos, tmp_path / "old", *SHORT, f"model.config={sd}", "model.method=full")
    old, longer = begun_earlier(job)
    assert exported_prediction(old.export(tmp_path / "export")) == "epsilon"
    old, said = carried_on(longer)
    assert exported_prediction(tmp_path / "old/model") == "epsilon" and "notes that it predicts velocity" in said

    train_here(job := job.replace({"output": str(tmp_path / "new")}))
    new, said = carried_on(job.replace({"train.steps": 2}))
    assert new.job.model.prediction == exported_prediction(tmp_path / "new/model") == "v_prediction"
    assert "velocity" not in said.replace(str(tmp_path), "") and new.metrics[0]["loss"] != old.metrics[0]["loss"]


def test_an_earlier_run_on_a_model_that_is_now_refused_carries_on_and_exports(sd, photos, tmp_path):
    file = single_sd(sd, tmp_path / "edm.safetensors", marks=["edm_mean"])
    vae = f"model.vae={unrelated_vae(sd, tmp_path / 'vae.safetensors')}"
    _, job = begun_earlier(job_of(file, photos, tmp_path / "run", *SHORT, f"model.config={sd}", vae))
    run, said = carried_on(job)
    assert "EDM's objective" in said and "another latent space" in said
    assert sum("carries on" in warning for warning in run.warnings) == 2
    assert (run.export(tmp_path / "merged", "merged") / "model_index.json").exists()

    assert prepare.prepare_trial(job).checkpoint is None  # as `cache` and `tune` begin
    settings = write(tmp_path / "job.yaml", yaml.safe_dump(job.to_dict()))
    assert command_here("inspect", settings) == 0
    other = shutil.copy(file, tmp_path / "other.safetensors")
    for change in (f"output={tmp_path / 'new'}", f"model.path={other}"):
        assert command_here("inspect", settings, change) == 2
