"""`export --to` and `sample --to` in object storage."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from orchestrator import JobError, Run, cli
from orchestrator.api import targets
from orchestrator.errors import Outage
from orchestrator.storage import Location
from testing.in_process import train_here
from testing.pipelines import job_of


@pytest.fixture(scope="module")
def run(ddpm, photos, tmp_path_factory):
    return train_here(job_of(ddpm, photos, tmp_path_factory.mktemp("run"), "train.steps=1", "model.method=lora"))


def files(place):
    folder = Location.parse(place)
    return {entry.path: (folder / entry.path).read() for entry in folder.walk()}


def test_a_bucket_gets_what_a_disk_does_and_nothing_is_overwritten(s3, run, tmp_path, monkeypatch, capsys):
    assert run.export("s3://bucket/to/fox") == "s3://bucket/to/fox"
    assert files("s3://bucket/to/fox") == files(run.export(tmp_path / "fox"))
    file = run.export("s3://bucket/to/kohya", "kohya")
    assert Location.parse(file).read() == run.export(tmp_path / "kohya", "kohya").read_bytes()
    for taken, format in (("s3://bucket/to/fox", "merged"), ("s3://bucket/to", "merged"), (file, "kohya")):
        with pytest.raises(JobError, match="nothing is overwritten"):
            run.export(taken, format)

    first = run.sample("s3://bucket/to/images", count=1, steps=1)
    assert first == ["s3://bucket/to/images/sample-000.png", "s3://bucket/to/images/grid-000.png"]
    assert Location.parse(first[0]).read() == run.sample(tmp_path / "images", count=1, steps=1)[0].read_bytes()
    monkeypatch.setattr(sys, "argv", ["", "sample", run.path, "--to=s3://bucket/to/images", "--count=1", "--steps=1"])
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert capsys.readouterr().out.split() == [one.replace("000", "001") for one in first]
    assert len(files("s3://bucket/to/images")) == 4


@pytest.mark.parametrize("action", [Run.export, Run.sample])
@pytest.mark.parametrize(
    ("to", "status", "error", "message"),
    [
        ("s3://absent/fox", None, JobError, "no such bucket"),
        ("s3://bucket/taken.txt", None, JobError, "exists"),
        ("s3://bucket/new", 403, JobError, "permissions and credentials"),
        ("s3://bucket/new", 503, Outage, "unreachable"),
        ("hf://someone/fox", None, JobError, "read-only"),
        ("s3://", None, JobError, "names no bucket"),
        (Path("s3://bucket/new"), None, JobError, "Give it as a string"),
    ],
)
def test_a_wrong_place_is_found_before_any_weights_are_read(s3, run, monkeypatch, action, to, status, error, message):
    Location.parse("s3://bucket/taken.txt").write(b"mine")
    monkeypatch.setattr(targets, "_CHECK_SECONDS", 0)
    monkeypatch.setattr("orchestrator.models.trainable.load", None)
    monkeypatch.setattr("orchestrator.runfolder.recovery.weights", None)
    s3.control(status=status)
    try:
        with pytest.raises(error, match=message):
            action(run, to)
    finally:
        s3.control()


def test_an_upload_that_was_cut_off_is_no_model_and_the_same_command_completes_it(s3, run, tmp_path):
    upload, place = Location.upload, "s3://bucket/cut"

    def until_the_outage(self, local):
        if len(files(place)) > 2:
            raise Outage("It was unreachable.")
        upload(self, local)

    with mock.patch.object(Location, "upload", until_the_outage), pytest.raises(Outage):
        run.export(place)
    assert len(files(place)) == 3 and "model_index.json" not in files(place)
    (mine := Location.parse(place) / "mine.txt").write(b"mine")
    with pytest.raises(JobError, match="exists"):
        run.export(place)
    mine.remove()
    assert files(run.export(place)) == files(run.export(tmp_path / "whole"))


def test_an_export_that_another_overtakes_leaves_no_file_of_its_own_in_that_one(s3, run):
    upload, place = Location.upload, "s3://bucket/both"

    def overtaken(self, local):
        (Location.parse(place) / ".export-unfinished").write(b'{"upload": ["other"]}')
        upload(self, local)

    with mock.patch.object(Location, "upload", overtaken), pytest.raises(JobError, match="neither may be whole"):
        run.export(place)
    assert list(files(place)) == [".export-unfinished"]
