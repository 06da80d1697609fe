"""A disk that fills up under a run, and a folder that is moved or deleted under it."""

import errno
import os
import pickle
import re
import resource
import shutil
from contextlib import contextmanager

import pytest
import torch

from orchestrator import Run, RunError
from orchestrator.events import StepFinished
from orchestrator.full_disk import explaining_full_disk
from orchestrator.models.methods.full import Full
from orchestrator.runfolder import Checkpoints, Journal, RunFolder
from orchestrator.runfolder.journal import read_lines
from orchestrator.storage import Location
from orchestrator.telemetry.log_capture import LogCapture
from testing.helpers import column, command_here, weights_of
from testing.in_process import Listener, train_here


@contextmanager
def files_limited_to(size):
    """Every library's writes then fail in the kernel, each with its own kind of error, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


class At(Listener):
    """Acts when a step is reported."""

    def __init__(self, step, act):
        super().__init__()
        self.step, self.act = step, act

    def emit(self, event):
        super().emit(event)
        if isinstance(event, StepFinished) and event.progress.step == self.step:
            self.act()


@pytest.mark.parametrize(("size", "file"), [(0, "orchestrator-run"), (100, "base.json")])
def test_a_full_disk_at_the_start(finished, job, size, file):
    with pytest.raises(RunError, match=r"Cannot write .* Make room, and run the same") as stop, files_limited_to(size):
        train_here(job)
    assert job.output in str(stop.value) and (size == 0 or file in str(stop.value))
    assert torch.equal(weights_of(train_here(job)), weights_of(finished))


def test_a_full_disk_at_a_checkpoint_leaves_the_earlier_ones_whole_and_nothing_half_written(copy, job):
    longer = job.replace({"train.steps": 6})
    with pytest.raises(RunError, match=r"Cannot write the checkpoint .* Make room"), files_limited_to(20_000):
        train_here(longer)
    saved = RunFolder(Location.parse(copy)).checkpoints
    assert [saved.verify(step).cursor.step for step in saved.steps(complete=False)] == [2, 3, 4]
    assert column(train_here(longer), "step") == [1, 2, 3, 4, 5, 6]


def test_a_full_disk_at_the_export_keeps_the_last_model_and_every_step(copy, job, tmp_path, monkeypatch, capsys):
    longer, export = job.replace({"train.steps": 5}), Full.export

    def without_room(*arguments):
        with files_limited_to(5000):
            export(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Full, "export", without_room)
        with pytest.raises(RunError, match=r"Cannot write \S+/model: .* Make room"):
            train_here(longer)
        assert command_here("export", copy, "--to", tmp_path / "out") == 2
    assert "Make room" in capsys.readouterr().err and os.listdir(tmp_path) == ["run"]
    assert not (copy / ".model.partial").exists() and (copy / "model/model_index.json").exists()
    assert (train_here(longer, listener := Listener()).summary["status"], listener.steps) == ("finished", [])


def test_lines_wait_for_room_and_none_is_torn(tmp_path, logged):
    journal = Journal(file := Location.parse(tmp_path / "metrics.jsonl"), lambda line: True)
    with files_limited_to(30):
        for step in range(5):
            journal.add({"step": step})
        with pytest.raises(RunError, match=r"metrics\.jsonl"):
            journal.save()
    journal.close()
    assert read_lines(file) == [{"step": step} for step in range(5)]
    assert len(logged) == 1 and "Make room before the next checkpoint" in logged[0]


def test_no_run_stops_for_its_log(tmp_path):
    with LogCapture().capturing() as capture:
        print("before")
        with files_limited_to(0):
            capture.keep_in(Location.parse(tmp_path / "logs/ray.log"))
            print("without room")
        print("after")
    assert (tmp_path / "logs/ray.log").read_text() == "after\n"


def test_only_a_full_disk_is_explained_as_one(tmp_path):
    with pytest.raises(RunError, match="Make room"), explaining_full_disk(), files_limited_to(1000):
        torch.save(torch.ones(10_000), tmp_path / "tensor")
    with pytest.raises(RunError, match="Cannot write /a/file: No space left") as stop, explaining_full_disk():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), "/a/file")
    assert str(pickle.loads(pickle.dumps(stop.value))) == str(stop.value)
    with pytest.raises(KeyError), explaining_full_disk():
        raise KeyError("a bug")


def test_ray_is_not_started_in_a_full_temporary_folder(job_file, tmp_path, monkeypatch, capsys):
    usage = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    monkeypatch.setattr("orchestrator.cluster.connection.is_connected", lambda: False)
    assert command_here("train", job_file, f"output={tmp_path / 'run'}") == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert f"{tmp_path} has only 4.1 kB free" in message and not (tmp_path / "run").exists()


def follow(stop, job):
    """Returns the run and the steps that it trained."""
    output = re.search(r"same command with output=(\S+)$", str(stop.value))[1]
    return train_here(job.replace({"output": output}), listener := Listener()), listener.steps


@pytest.mark.parametrize("what", ["renamed", "deleted", "replaced"])
@pytest.mark.parametrize("step", [2, 4])
def test_a_live_run_whose_folder_goes_stops_and_loses_no_step(finished, job, tmp_path, what, step):
    old = tmp_path / "run"

    def act():
        old.rename(tmp_path / "gone")
        if what == "deleted":  # after the rename, since a thread may be writing into it
            shutil.rmtree(tmp_path / "gone", ignore_errors=True)
        if what == "replaced":
            old.mkdir()

    job = job.replace({"train.checkpoint_every": 100, "train.snapshot_every": None, "cache.enabled": False})
    with pytest.raises(RunError, match=f"was {'deleted' if what == 'deleted' else 'moved'}") as stop:
        train_here(job, first := At(step, act))
    assert os.listdir(old) == [] if what == "replaced" else not old.exists()
    run, steps = follow(stop, job)
    assert first.steps + steps == [1, 2, 3, 4] and torch.equal(weights_of(run), weights_of(finished))
    assert run.path == str(tmp_path / ("run-rescued" if what == "deleted" else "gone"))


def test_a_rename_in_the_middle_of_a_checkpoint_loses_nothing(job, tmp_path, monkeypatch):
    write = Checkpoints._write

    def renaming(self, checkpoint, writers):
        def first(path):
            if (tmp_path / "run").exists():
                (tmp_path / "run").rename(tmp_path / "new")
            writers[path.name](path)

        write(self, checkpoint, dict.fromkeys(writers, first))

    monkeypatch.setattr(Checkpoints, "_write", renaming)
    with pytest.raises(RunError, match="was moved") as stop:
        train_here(job)
    assert not (tmp_path / "run").exists() and 2 in Run(tmp_path / "new").saved_steps
    assert column(follow(stop, job)[0], "step") == [1, 2, 3, 4]


def test_another_process_does_not_make_the_folder_anew(tmp_path):
    with (folder := RunFolder(Location.parse(tmp_path / "run"))).claimed():
        workers = pickle.loads(pickle.dumps(folder))
        (tmp_path / "run").rename(tmp_path / "new")
        for file in (workers.grid(1), workers.index / "a/b", workers.live):
            with pytest.raises(RunError, match="moved or deleted"):
                file.write(b"")
            with pytest.raises(RunError, match="moved or deleted"):
                file.write_pieces(list)
    assert os.listdir(tmp_path) == ["new"] and str(folder) == str(tmp_path / "new")
