"""A job with an error gets one plain message and exit status 2, before Ray starts or any weights load."""

import json
import shutil

import pytest

from orchestrator.driver import launch
from testing.helpers import command, command_here, job_for, picture, write
from testing.in_process import train_here


@pytest.fixture
def job_file(sd, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launch, "connected", lambda: pytest.fail("Ray was started"))
    (tmp_path / "empty").mkdir()
    write(tmp_path / "bare/a.png", picture(0))
    write(tmp_path / "mine/notes.txt", "keep me")
    write(tmp_path / "flux/model_index.json", json.dumps({"_class_name": "KandinskyPipeline"}))
    write(tmp_path / "one.safetensors", b"")
    shutil.copytree(sd, tmp_path / "hollow", ignore=shutil.ignore_patterns("*.safetensors"))
    return write(tmp_path / "job.yaml", f"model: {{path: {sd}}}\ndata: {{path: {photos}}}\n")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "Did you mean train.steps?"),
        ("data.path=./nowhere", "data.path does not exist"),
        ("data.path=no/where", "data.path does not exist"),
        ("data.path=ftp://host/x", "not a known kind of storage"),
        ("data.path=empty", "holds no images"),
        ("data.path=mine", "holds no images"),
        ("data.path=bare", "set data.default_caption"),
        ("data.resolution=17", "multiple of 2"),
        ("validation.holdout=23", "none to train on"),
        ("model.path=./nowhere", "model.path does not exist"),
        ("model.path=nobody/nothing", "is unknown"),
        ("model.path=empty", "has no model_index.json"),
        ("model.path=flux", "is a KandinskyPipeline, which cannot be trained"),
        ("model.path=one.safetensors", "is cut off, or is not a safetensors file"),
        ("model.path=hollow", "model.from_scratch=true"),
        ("output=mine", "exists and is not a run"),
        ("output=job.yaml", "exists and is not a run"),
    ],
)
def test_one_message_and_status_2(job_file, tmp_path, capsys, override, message):
    assert command_here("train", job_file, override) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err
    assert not (tmp_path / "runs").exists()
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["notes.txt"]


def test_a_missing_job_file_through_the_real_command(tmp_path):
    result = command("train", tmp_path / "none.yaml")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_rerunning_a_finished_run_trains_nothing_and_reports_whether_the_data_changed(sd, job_file, tmp_path, capsys):
    overrides = ("data.path=bare", "data.default_caption=a", "train.steps=1", "train.batch_size=4")
    overrides += ("train.micro_batch_size=2", "output=run")
    train_here(job_for(sd, "bare", "run", *overrides))
    assert command_here("train", job_file, *overrides) == 0
    assert "Nothing was trained" in (out := capsys.readouterr().out) and "data is unchanged" in out
    write(tmp_path / "bare/b.png", picture(1))
    assert command_here("train", job_file, *overrides) == 0
    assert "data has changed" in capsys.readouterr().out
