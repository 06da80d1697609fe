"""A setting that has no effect is refused or warned of by name, and the advice leads to a job that is sound."""

import shutil
from unittest import mock

import pytest

from orchestrator import Job, JobError
from orchestrator.driver import limits, prepare, unused
from orchestrator.job import files
from orchestrator.runfolder.folder import stored_settings
from testing import datasets_on_disk, video_families
from testing.helpers import ROOT, command, command_here, encoded, job_for, picture, write
from testing.in_process import Listener, train_here
from tests.job.test_job import FOR_RAY


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return datasets_on_disk.table(tmp_path_factory.mktemp("rows"), [(encoded(picture(0)), "a\nb")] * 2)


@pytest.fixture
def check(sd, ddpm, photos, rows, tmp_path, logged):
    """From overrides to the prepared job and its warnings."""

    def warnings_of(overrides):
        names = {"ddpm": ddpm, "photos": photos, "rows": rows}
        job = overrides
        if isinstance(overrides, str):
            job = job_for(sd, photos, tmp_path / "run", *(one % names for one in overrides.split()))
        logged.clear()
        config = prepare.prepare(job, prepare.output_of(job, fresh=False))
        return config.job, [line for line in logged if "no effect" in line]

    return warnings_of


DDPM, ROWS = "model.path=%(ddpm)s", "data.path=%(rows)s"
# What else the job has, the setting, and what gives it an effect.
REFUSED = [
    ("", "data.control=%(photos)s", "model.method=controlnet"),
    ("model.method=full", "data.control=%(photos)s", "model.method=controlnet"),
    ("", "data.regularization=true", "data.path=[%(photos)s,{'path':'%(photos)s','regularization':false}]"),
    ("data.path=[%(photos)s,%(photos)s]", "data.regularization=true", None),
    (ROWS, "data.split=test", None),
    (ROWS, "data.subset=small", None),
    ("data.path=%(photos)s/*.png", "data.subset=small", None),
]
WARNED = [
    (DDPM, "model.lora.rank=4", "model.method=lora"),
    ("", "model.revision=main", None),
    ("", "train.logit_mean=1", "train.timesteps=logit_normal"),
    (ROWS, "data.caption_lines=true", None),
    ("", "data.caption_column=tags", None),
    ("model.method=full", "model.lora.rank=4", "model.method=lora"),
    ("model.method=full", "model.lora.alpha=4", "model.method=lora"),
    ("model.method=controlnet data.conditioning=gray", "model.lora.dropout=0.1", None),
    ("", "model.guidance=3.5", None),
    (DDPM, "model.encoder_precision=bf16", None),
    (DDPM, "cache.max_gb=1", None),
    (DDPM, "data.trigger_word=sks", None),
    (DDPM, "data.caption_dropout=0.1", None),
    (DDPM, "validation.guidance_scale=3", None),
    ("", "data.keep_tags=1", "data.shuffle_tags=true"),
    ("", "data.shuffle_variants=8", "data.shuffle_tags=true"),
    ("", "data.crop_variants=9", "data.crop=random"),
    ("data.path=[{'path':'%(photos)s','repeats':2}]", "data.repeats=3", "data.path=[%(photos)s]"),
    ("", "data.image_column=image", None),
    ("", "data.skip_unreachable=true", ROWS),
    ("", "data.window_mb=64", None),
    (ROWS, "data.kohya_folders=false", "data.path=%(photos)s"),
    ("train.timesteps=uniform", "train.logit_std=2", "train.timesteps=logit_normal"),
    ("train.optimizer=adafactor", "train.betas=[0.8,0.9]", "train.optimizer=adamw"),
    ("train.optimizer=adafactor", "train.epsilon=1e-6", "train.optimizer=adamw"),
    ("resources.workers=1", "train.shard=true", "resources.workers=2"),
    ("resources.workers=1", "train.overlap=true", "resources.workers=2"),
    ("train.micro_batch_size=4", "train.compress_gradients=bf16", "train.micro_batch_size=2"),
    ("", "validation.every=5", "validation.holdout=2"),
    ("", "validation.every=5", "validation.data=%(rows)s"),
    ("", "validation.clip_model=mine", None),
    ("", "train.huber_delta=1", "train.loss=huber"),
    (f"{DDPM} validation.images=0", "validation.every=5", "validation.images=1"),
    ("", "validation.images=4", "validation.prompts=fox"),
    ("validation.images=0", "validation.prompts=fox", "validation.images=1"),
    ("cache.enabled=false", "cache.path=elsewhere", "cache.enabled=true"),
    ("cache.enabled=false", "cache.write=always", "cache.enabled=true"),
    ("", "tracking.project=mine", "tracking.to=wandb"),
    ("resources.gpus_per_worker=0", "resources.accelerator_type=A100", None),
    ("resources.encoders.gpus=0", "resources.encoders.accelerator_type=A100", None),
]


def assert_advice_works(check, others, setting, remedy):
    assert check(others)[1] == []
    if remedy:
        assert check(f"{others} {setting} {remedy}")[1] == []


@pytest.mark.parametrize(("others", "setting", "remedy"), REFUSED)
def test_a_setting_that_promises_another_model_is_refused(check, others, setting, remedy):
    with pytest.raises(JobError, match=f"^{setting.partition('=')[0]} has no effect: .*emove it"):
        check(f"{others} {setting}")
    assert_advice_works(check, others, setting, remedy)


@pytest.mark.parametrize(("others", "setting", "remedy"), WARNED)
def test_a_harmless_one_is_warned_of(check, others, setting, remedy):
    (warning,) = check(f"{others} {setting}")[1]
    assert warning.startswith(f"Warning: {setting.partition('=')[0]} has no effect: ")
    assert_advice_works(check, others, setting, remedy)


def test_a_merge_into_random_weights_is_refused(check, tmp_path):
    import torch
    from safetensors.torch import save_file

    layer = "unet.down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"
    pair = {f"{layer}.lora_A.weight": torch.ones(1, 32), f"{layer}.lora_B.weight": torch.ones(32, 1)}
    save_file(pair, tmp_path / "style.safetensors")
    with pytest.raises(JobError, match=r"model\.merge has no effect"):
        check(f"model.from_scratch=true model.merge={tmp_path}/style.safetensors")


def test_a_shared_option_needs_only_one_data_set_that_uses_it_and_an_own_one_is_named(check):
    assert check("data.path=[%(photos)s,%(rows)s] data.caption_lines=true data.skip_unreachable=true")[1] == []
    (warning,) = check("data.path=[%(photos)s,{'path':'%(rows)s','caption_lines':true}]")[1]
    assert "data.path[1].caption_lines has no effect" in warning


def test_a_flow_model_uses_what_others_do_not(check, tiny):
    assert (
        check(f"model.path={tiny('flux')} model.guidance=3.5 train.logit_mean=1 validation.guidance_scale=2")[1] == []
    )


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        DDPM,
        f"{DDPM} validation.every=5",
        "model.method=full cache.enabled=false",
        "model.method=controlnet data.conditioning=gray",
        "data.path=[%(photos)s,{'path':'%(rows)s','repeats':1,'regularization':true}] data.repeats=2",
    ],
)
def test_a_runs_own_job_file_gives_no_warning(check, overrides):
    assert check(Job.from_dict(stored_settings(check(overrides)[0])))[1] == []


def test_the_ready_jobs_give_no_warning(check, sd, ddpm, tiny, photos, tmp_path):
    before = shutil.copytree(photos, tmp_path / "before")
    for path in (one for one in ROOT.glob("jobs/*.yaml") if one.name not in FOR_RAY):
        sets = files.read(path)["data"]["path"]
        changes = {"model.path": ddpm if path.stem == "demo" else sd, "output": tmp_path / "run"}
        changes["data.path"] = photos if isinstance(sets, str) else [one | {"path": photos} for one in sets]
        if "references" in files.read(path)["data"]:
            name = path.stem.removesuffix("-lora").replace("klein-edit", "klein")
            changes |= {"model.path": tiny(name), "data.references": str(before)}
        if path.stem.startswith("wan"):
            changes |= {"model.path": tiny(video_families.OF_JOBS[path.stem]), "data.resolution": 32}
        assert check(Job.load(path).replace(changes))[1] == [], path.name


def test_inspect_shows_a_warning_beside_its_rows(photos):
    result = command("inspect", photos, "data.resolution=32", "data.keep_tags=1", "--list")
    assert result.returncode == 0 and len(result.stdout.splitlines()) == 23
    assert "data.keep_tags has no effect: tags are not shuffled." in result.stderr


def test_a_run_that_began_with_a_refused_setting_carries_on(ddpm, photos, tmp_path, capsys, monkeypatch):
    settings = (f"data.control={photos}", "data.caption_column=tags", "data.repeats=3", "train.steps=2")
    job = job_for(ddpm, photos, tmp_path / "run", *settings, "tracking.to=[]")
    with mock.patch.object(unused, "_report"):
        train_here(job.replace({"train.steps": 1}))
    monkeypatch.setattr(limits, "MAX_REPEATS", 2)
    run = train_here(job, listener := Listener())
    assert (run.summary["status"], listener.steps) == ("finished", [2])
    (warning,) = {line for line in listener.shown if "data.control has no effect" in line}
    assert "remove" not in warning  # a run's data settings cannot change
    file = write(tmp_path / "job.yaml", job.model_dump_json())
    assert command_here("train", file, f"output={tmp_path}/other") == 2
    assert "Set model.method=controlnet" in capsys.readouterr().err
