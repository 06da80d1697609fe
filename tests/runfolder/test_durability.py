"""What keeps a run's work safe: snapshots, leases, pinned models, uploaded folders and credentials."""

import os
import shutil
import time

import pytest
import torch
from ray.data._internal.metadata_exporter import sanitize_for_struct

from orchestrator import Job, JobError, Run
from orchestrator.errors import Stopped, Unusable
from orchestrator.loading import local
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models.io.files import ModelFiles
from orchestrator.runfolder import RunFolder, lease
from orchestrator.sources.images import isolation
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.text import redact
from orchestrator.training.step import TrainStep
from testing.helpers import assert_within_rounding, command_here, job_for, write
from testing.in_process import train_here


def test_snapshots_outlive_pruning_and_give_that_steps_model(ddpm, photos, tmp_path):
    pruned = ("train.snapshot_every=2", "train.checkpoint_every=1", "train.keep_checkpoints=1")
    job = job_for(ddpm, photos, tmp_path / "run", *pruned)
    train_here(job.replace({"train.steps": 3}))
    mine = write(tmp_path / "run/checkpoints/step-00000003/notes.txt", "keep me")
    run = train_here(job.replace({"train.steps": 7}))
    assert run.saved_steps == [2, 4, 6, 7]
    assert [path.name for path in mine.parent.iterdir()] == ["notes.txt"]
    kept = sorted(os.listdir(tmp_path / "run/snapshots/step-00000004"))
    assert kept == ["data.json", "manifest.json", "weights.safetensors"]

    shorter = train_here(job.replace({"train.steps": 4, "output": str(tmp_path / "shorter")}))
    torch.testing.assert_close(run.pipeline(step=4).unet.state_dict(), shorter.pipeline().unet.state_dict())
    assert command_here("sample", run.path, "--to", tmp_path / "out", "--step", 2, "--steps", 1, "--count", 1) == 0
    with pytest.raises(JobError, match=r"no whole snapshot or checkpoint of step 3. Its other steps are: 2, 4, 6, 7"):
        run.pipeline(step=3)


def test_a_stop_while_waiting_for_data_keeps_every_whole_step(ddpm, photos, tmp_path, monkeypatch):
    job, whole = job_for(ddpm, photos, tmp_path / "run"), local.local_stream

    def stalling(*arguments):
        yield from (micro_step for micro_step in whole(*arguments) if micro_step.place <= (4, 0))
        yield MicroStep(closes=True, error=Stopped("asked to"))

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(local, "local_stream", stalling)
        train_here(job)
    assert Run(job.output).saved_steps == [3]
    assert_within_rounding(train_here(job), train_here(job.replace({"output": str(tmp_path / "reference")})))


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Triton Error [CUDA]: out of memory",
        "NCCL error: Failed to CUDA calloc 10485760 bytes",
    ],
)
def test_running_out_of_memory_in_a_cuda_library_names_the_settings(ddpm, photos, tmp_path, monkeypatch, words):
    def fail(*_):
        raise RuntimeError(words)

    monkeypatch.setattr(TrainStep, "add_gradients", fail)
    with pytest.raises(JobError, match=r"To fit, lower train.micro_batch_size from 2"):
        train_here(job_for(ddpm, photos, tmp_path / "run"))


@pytest.fixture
def remote(s3, monkeypatch, tmp_path):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    return RunFolder(Location.parse(f"s3://bucket/leased/{tmp_path.name}"))


def test_a_second_live_run_in_object_storage_is_refused(remote, logged):
    with remote.claimed() as holds:
        with pytest.raises(JobError, match=r"Another run, on .*, is writing to s3://bucket/leased"), remote.claimed():
            pass
        time.sleep(0.5)
        assert holds()
    logged.clear()
    with remote.claimed():
        assert logged == []


def test_a_silent_run_is_taken_over_and_learns_of_it(remote, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 3)  # slower than the newcomer waits for
    with remote.claimed() as holds:
        monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
        with remote.claimed() as newcomer_holds:
            time.sleep(3)
            assert newcomer_holds() and not holds()


def test_a_model_in_object_storage_is_pinned(s3, ddpm, photos, tmp_path):
    job = job_for(s3.upload(ddpm, "pinned"), photos, tmp_path / "run", "train.steps=1")
    stamp = train_here(job).job.model.revision
    write(tmp_path / "card/README.md", "a new model card")
    s3.upload(tmp_path / "card", "pinned")
    assert train_here(job.replace({"train.steps": 2})).job.model.revision == stamp

    time.sleep(1)
    s3.upload(ddpm, "pinned")
    with pytest.raises(JobError, match="has changed since this run began"):
        ModelFiles("s3://bucket/pinned", stamp=stamp).folder()  # as a node that joins now would
    with pytest.raises(JobError, match=r"model.revision=listing-\w+") as refusal:
        train_here(job.replace({"train.steps": 3}))
    vouched = str(refusal.value).partition("model.revision=")[2].partition(".")[0]
    assert train_here(job.replace({"train.steps": 3, "model.revision": vouched})).summary["steps"] == 3


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="Ray's job server runs on Linux")
def test_a_job_file_that_an_uploaded_folder_lacks_may_have_been_ignored(tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(JobError, match=r"Ray leaves out what \.gitignore"):
        Job.load("fox.yaml")
    with pytest.raises(JobError, match="Give the path of a YAML file"):
        Job.load(tmp_path / "fox.yaml")


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="Ray's job server runs on Linux")
def test_a_run_in_an_uploaded_folder_outlives_it_and_carries_on_in_the_next(sd, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def submit(package, steps):
        folder = tmp_path / "runtime_resources/working_dir_files" / package
        for name, source in {"model": sd, "photos": photos}.items():
            shutil.copytree(source, folder / name, copy_function=shutil.copy)  # with new modification times
        monkeypatch.chdir(folder)
        summary = train_here(job_for("./model", "./photos", "runs/fox", f"train.steps={steps}")).summary
        assert Run("runs/fox").summary == summary
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(folder)
        return summary

    first, second = submit("_ray_pkg_1", 7), submit("_ray_pkg_2", 14)
    assert (second["restarts"], second["skipped"]) == (1, 0)
    assert first["images_encoded"] == second["images_encoded"] == 23
    assert (tmp_path / "home/orchestrator-outputs/runs/fox/model").is_dir()


def test_credentials_fill_in_for_a_node_without_its_own_and_are_never_shown(monkeypatch):
    token, secret = "hf_" + "a" * 34, "s" * 40
    monkeypatch.setattr(os, "environ", {"HF_TOKEN": token, "AWS_ACCESS_KEY_ID": "head", "AWS_SESSION_TOKEN": secret})
    credentials = Credentials.of_this_process()
    assert token not in str(sanitize_for_struct(credentials))
    assert redact(f"{credentials} {token} {secret}") == "Credentials() *** ***"
    monkeypatch.setattr(os, "environ", {"AWS_ACCESS_KEY_ID": "own"})
    credentials.adopt()
    assert os.environ == {"HF_TOKEN": token, "AWS_ACCESS_KEY_ID": "own"}


def test_an_isolated_call_returns_raises_and_outlives_a_crash_and_a_hang(monkeypatch):
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 2)
    with isolation.Isolated() as isolated:
        with pytest.raises(Unusable, match="crashes"):
            isolated(os._exit, 3)
        with pytest.raises(Unusable, match="hangs"):
            isolated(time.sleep, 60)
        with pytest.raises(ValueError, match="invalid literal"):
            isolated(int, "x")
        assert isolated(os.getpid) != os.getpid() and isolated(print, "noise") is None


def test_a_finished_run_without_its_checkpoints_is_never_overwritten(ddpm, photos, tmp_path):
    job = job_for(ddpm, photos, tmp_path / "run", "train.steps=1")
    train_here(job)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(JobError, match="has a model, but no checkpoint"):
        train_here(job)
