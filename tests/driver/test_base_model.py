"""A run is never resumed or exported on another base than its own, and no change to a base costs it a step."""

import json
import os
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from orchestrator import JobError, Run
from orchestrator.cache import policy
from orchestrator.driver import prepare
from orchestrator.job import Model
from orchestrator.models import catalog
from orchestrator.models.io import checksums
from orchestrator.storage import Location
from testing.helpers import command_here, counting, write
from testing.in_process import train_here
from testing.pipelines import job_of, stock
from tests.models.test_single_files import clip_of, saved, unet_of, vae_of

UNET = "unet/diffusion_pytorch_model.safetensors"
LORA = "model/pytorch_lora_weights.safetensors"


def edit(file):
    """One number of one tensor, or one character. The file keeps its size and its modification time."""
    status, content = file.stat(), bytearray(file.read_bytes())
    if file.suffix == ".safetensors":
        content[-4] ^= 1
    else:
        content = re.sub(rb"(?<=: )[1-8]", lambda digit: b"%d" % (int(digit[0]) + 1), content, count=1)
    assert content != file.read_bytes()
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def prepared(job):
    return prepare.prepare(job, prepare.output_of(job, fresh=False))


@pytest.fixture(scope="module")
def trained(sd, photos, tmp_path_factory):
    """A run on a folder, and one on a single file with every other kind of source."""
    root, pipeline = tmp_path_factory.mktemp("bases") / "work", stock(sd)
    for name in ("base", "configs"):
        shutil.copytree(sd, root / name)
    shutil.copytree(sd / "vae", root / "vae")
    tensors = unet_of(pipeline.unet) | vae_of(pipeline.vae) | clip_of(pipeline.text_encoder, "cond_stage_model")
    single = saved(root / "one.safetensors", tensors)
    jobs = {"folder": job_of(root / "base", photos, root / "folder", "train.steps=1")}
    sources = (f"model.config={root / 'configs'}", f"model.vae={root / 'vae'}", f"model.merge={root / 'folder'}")
    jobs["single"] = job_of(single, photos, root / "single", "train.steps=1", *sources)
    for job in jobs.values():
        train_here(job)
    shutil.copytree(root, root.with_name("saved"))
    return root, {name: job.replace({"train.steps": 2}) for name, job in jobs.items()}


@pytest.fixture
def runs(trained):
    yield trained
    shutil.rmtree(trained[0])
    shutil.copytree(trained[0].with_name("saved"), trained[0])


@pytest.mark.parametrize(
    ("run", "key", "source", "name"),
    [
        ("folder", "path", "base", UNET),
        ("folder", "path", "base", "text_encoder/model.safetensors"),
        ("folder", "path", "base", "vae/diffusion_pytorch_model.safetensors"),
        ("folder", "path", "base", "tokenizer/tokenizer.json"),
        ("folder", "path", "base", "scheduler/scheduler_config.json"),
        ("single", "path", "one.safetensors", ""),
        ("single", "config", "configs", "unet/config.json"),
        ("single", "vae", "vae", "diffusion_pytorch_model.safetensors"),
        ("single", "merge", f"folder/{LORA}", ""),
    ],
)
def test_a_changed_file_is_refused_until_it_is_restored(runs, tmp_path, capsys, run, key, source, name):
    root, jobs = runs
    original = (file := root / source / name).read_bytes()
    edit(file)
    with pytest.raises(JobError, match=f"model.{key} {root / source} has changed .*{name}") as refusal:
        train_here(jobs[run])
    assert "--fresh" not in str(refusal.value)
    assert command_here("export", root / run, "--to", tmp_path / "exported") == 2
    assert str(root / source) in capsys.readouterr().err
    file.write_bytes(original)
    assert prepared(jobs[run]).cursor.step == 1
    assert command_here("export", root / run, "--to", tmp_path / "exported") == 0


def test_vouching_keeps_the_steps_and_is_said(runs):
    root, jobs = runs
    save_file({name: one + 1e-3 for name, one in load_file(root / "base" / UNET).items()}, root / "base" / UNET)
    with pytest.raises(JobError, match="has changed") as refusal:
        Run(root / "folder").pipeline()
    Path(re.search(r"deleting (\S+)\. ", str(refusal.value))[1]).unlink()
    run = train_here(jobs["folder"])
    assert [line["step"] for line in run.metrics] == [1, 2]
    assert sum(f"{UNET} was modified after" in line for line in run.warnings) == 1
    edit(root / "base" / UNET)
    with pytest.raises(JobError, match="has changed"):
        prepared(jobs["folder"])


def test_what_leaves_the_model_as_it_is_is_no_change(runs):
    root, jobs = runs
    for file in [*(root / "base").rglob("*"), root / "one.safetensors", root / "folder" / LORA]:
        os.utime(file, (1, 1))
    for name in ("README.md", "unet/old.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "vae/a.json"):
        write(root / "base" / name, "unread")
    config = json.loads((root / "base/unet/config.json").read_text())
    write(root / "base/unet/config.json", json.dumps(config | {"_name_or_path": "x", "_diffusers_version": "9"}))
    edit(root / "configs" / UNET)  # the single file has its own
    assert [prepared(job).cursor.step for job in jobs.values()] == [1, 1]


def test_a_base_may_move_but_not_be_swapped(runs):
    root, jobs = runs
    names = {"path": "one.safetensors", "config": "configs", "vae": "vae"}
    moved = {f"model.{key}": str((root / name).rename(root / f"moved-{name}")) for key, name in names.items()}
    assert train_here(jobs["single"].replace(moved)).summary["steps"] == 2
    edit(shutil.copytree(root / "base", root / "other") / UNET)
    for key, value in {"model.path": root / "other", "model.vae": root / "moved-vae"}.items():
        with pytest.raises(JobError, match=f"other settings: {key} was"):
            prepared(jobs["folder"].replace({key: str(value)}))


def test_without_a_record_a_base_may_move_only_under_its_name(runs, logged):
    root, jobs = runs
    (root / "folder/base.json").unlink()
    job = jobs["folder"].replace({"model.path": str(shutil.copytree(root / "base", root / "disk/base"))})
    with pytest.raises(JobError, match="other settings"):  # the earlier one can still be given
        prepared(job)
    with pytest.raises(JobError, match="other settings"):
        prepared(job.replace({"model.path": str((root / "base").rename(root / "other"))}))
    assert prepared(job).cursor.step == 1 and "disk/base is taken for the same" in "".join(logged)


def test_a_new_run_on_an_earlier_one_says_where_to_correct_its_base(runs):
    root, jobs = runs
    job = jobs["folder"].replace({"model.path": str(root / "folder"), "output": str(root / "next")})
    moved, settings = (root / "base").rename(root / "moved"), root / "folder/job.yaml"
    with pytest.raises(JobError, match=f"trained on {root / 'base'}, .* correct its path in {settings}"):
        prepared(job)
    write(settings, settings.read_text().replace(str(root / "base"), str(moved)))
    assert prepared(job).job.model.path == str(moved)


def test_a_base_that_each_submission_unpacks_anew_is_no_change(runs, monkeypatch):
    root, jobs = runs
    sources = {"path": "one.safetensors", "config": "configs", "vae": "vae"}
    job = jobs["single"].replace({f"model.{key}": f"./{name}" for key, name in sources.items()})
    first, second = (root / "runtime_resources/working_dir_files" / name for name in ("first", "second"))
    for folder in (first, second):
        shutil.copytree(root.with_name("saved"), folder, copy_function=shutil.copy)
    monkeypatch.chdir(first)
    assert train_here(job).warnings == []
    monkeypatch.chdir(second)
    shutil.rmtree(first)
    assert prepared(job).cursor.step == 2
    edit(second / "one.safetensors")
    with pytest.raises(JobError, match="has changed since the run"):
        prepared(job)


def test_a_new_run_is_refused_on_an_earlier_one_whose_base_changed(runs):
    root, jobs = runs
    job = jobs["folder"].replace({"model.path": str(root / "folder"), "output": str(root / "next")})
    assert prepared(job).family.parts.merged
    edit(root / "base" / UNET)
    with pytest.raises(JobError, match=f"has changed since the run {root / 'folder'} began"):
        prepared(job)


@pytest.mark.parametrize("content", [None, "", '{"format_version": 1, "fi', "[]", '{"format_version": 1, "files": 1}'])
def test_a_run_without_a_record_carries_on(runs, logged, content):
    root, jobs = runs
    record = root / "folder/base.json"
    record.unlink() if content is None else record.write_text(content)
    assert prepared(jobs["folder"]).cursor.step == 1
    assert ["base.json is damaged" in line for line in logged] == ([] if content is None else [True])


@pytest.mark.parametrize(
    ("run", "name"), [("folder", f"base/{UNET}"), ("single", "one.safetensors"), ("single", f"folder/{LORA}")]
)
def test_a_worker_refuses_weights_that_changed_after_the_launch_but_not_a_newer_time(runs, run, name):
    root, jobs = runs
    family, file = pickle.loads(pickle.dumps(prepared(jobs[run]).family)), root / name
    original = file.read_bytes()
    edit(file)
    with pytest.raises(JobError, match="changed since this command began"):
        family.load("unet", torch.float32)
    file.write_bytes(original)
    family.load("unet", torch.float32)


def test_the_cache_tells_an_edited_single_file_from_the_one_that_it_saw(runs, tmp_path):
    root, _ = runs
    model = Model(path=str(root / "one.safetensors"), config=str(root / "configs"))

    def namespaces(folder=None):
        found = policy.namespaces(catalog.identify(model), ["fp32"], folder and Location.parse(folder), writes=True)
        return {one["fp32"] for one in found.values()}

    first = namespaces(tmp_path)
    assert first == namespaces()  # as caches from before it noted the content have them
    edit(root / "one.safetensors")
    assert namespaces(tmp_path).isdisjoint(first)
    edit(root / "one.safetensors")
    assert namespaces(tmp_path) == first


def test_a_large_file_is_read_once_while_its_times_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    file = Location.parse(write(tmp_path / "large.safetensors", bytes(16 << 20)))
    with counting(checksums, "_read") as reads:
        first = checksums.of(file)
        assert checksums.of(file) == first
        shutil.rmtree(tmp_path / "xdg")  # as on another machine, with the run's record
        assert checksums.of(file, first) == first and reads.call_count == 1
        os.utime(file.path, (1, 1))
        assert checksums.of(file, first).content == first.content and reads.call_count == 2
