"""A run is finished only if it trained on its data, says what it left out, and carries on once that is mended."""

import contextlib
import gzip
import os
import re
import resource
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import JobError, RunError
from orchestrator.api.inspection import config_for
from orchestrator.driver.conclusion import stop_message
from orchestrator.sources.reader import Reader
from testing import datasets_on_disk
from testing.helpers import column, inspected, picture, report, write, write_folder
from testing.in_process import Listener, train_here
from tests.driver.test_relisting import by_epoch, cut_off, job_on, jpeg, names, once


@pytest.mark.parametrize(
    ("length", "broken"), [("train.epochs=1", cut_off), ("train.steps=14", lambda _: "no picture")]
)
def test_a_run_that_stopped_for_skips_stops_again_until_they_are_mended(least_ddpm, tmp_path, length, broken):
    data = write_folder(tmp_path / "data", 30)
    for number, name in enumerate(names(15)):
        write(data / name, broken(number))
    job = job_on(least_ddpm, data, tmp_path / "run", length)
    for _ in range(2):
        with pytest.raises(JobError, match=r"over data.max_skipped .* Mend them or raise the limit, then run the same"):
            train_here(job)
        assert not (tmp_path / "run/model").exists()
    for number, name in enumerate(names(15)):
        write(data / name, picture(number))
    run = train_here(job)
    assert run.summary["status"] == "finished" and by_epoch(run)[1] == once(names(30))
    assert any(text.endswith("stopped for them were trained on.") for text in run.summary["warnings"])


def test_deleting_the_broken_pictures_carries_the_run_on_too(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 2)
    bad = [write(data / f"bad{number}.png", "no") for number in range(11)]
    job = job_on(least_ddpm, data, tmp_path / "run", "train.epochs=1")
    for _ in range(2):
        with pytest.raises(JobError, match=r"over data.max_skipped"):
            train_here(job)
    list(map(os.remove, bad))
    assert by_epoch(train_here(job)) == {1: once(names(2))} and (tmp_path / "run/model").exists()


@pytest.mark.parametrize("broken", [11, 21])
def test_pictures_that_break_within_a_window_stop_the_run_and_come_once_when_mended(least_ddpm, tmp_path, broken):
    """When all of them break, no step is left that would come upon them."""
    data = write_folder(tmp_path / "data", 21)
    job = job_on(least_ddpm, data, tmp_path / "run", "train.epochs=1")
    drawn = by_epoch(train_here(job, Listener(stop_after=1)))[1]
    for name in sorted(names(21), key=drawn.__contains__)[:broken]:
        write(data / name, "no")
    with pytest.raises(JobError, match=r"over data.max_skipped"):
        train_here(job)
    write_folder(data, 21)
    assert by_epoch(train_here(job)) == {1: once(names(21))}


def test_skips_of_the_last_step_count_too(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 14)
    for name in names(11):
        write(data / name, "no")
    job = job_on(least_ddpm, data, tmp_path / "run", "train.steps=1")
    for _ in range(2):
        with pytest.raises(JobError, match=r"No step is left, so mend them and raise train.steps"):
            train_here(job)
    write_folder(data, 14)
    assert by_epoch(train_here(job.replace({"train.steps": 8})))[1] == once(names(14))


def test_a_damaged_parquet_file_counts_as_all_its_rows(least_ddpm, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, rows in (("small", 6), ("large", 30)):
        pq.write_table(pa.table({"image": [jpeg(row) for row in range(rows)]}), data / f"{name}.parquet")
    sound = (data / "large.parquet").read_bytes()
    write(data / "large.parquet", sound[:4] + bytes(64) + sound[68:])
    assert "6 usable and 30 skipped" in report(data)
    job = job_on(least_ddpm, data, tmp_path / "run", "train.epochs=1")
    with pytest.raises(JobError, match=r"83% of the samples .*large.parquet"):
        train_here(job)

    accepted = train_here(job.replace({"data.max_skipped": 0.9, "output": str(tmp_path / "accepted")})).summary
    assert (accepted["listed"], accepted["samples"], accepted["skipped"]) == (36, 6, 30)
    assert "30 samples that could not be used, counting those of 1 damaged shard" in accepted["warnings"][0]
    write(data / "large.parquet", sound)
    assert by_epoch(train_here(job)) == {1: once(inspected(data))}


@pytest.mark.parametrize("format", ["tars", "compressed_tars"])
def test_a_cut_tar_counts_as_the_samples_that_its_neighbours_have(least_ddpm, tmp_path, format):
    data = datasets_on_disk.WRITERS[format](tmp_path / "data", [(jpeg(number), "a") for number in range(60)], 20)
    file = sorted(data.iterdir())[1]
    sound = file.read_bytes()
    write(file, sound[: len(sound) // 6])
    job = job_on(
        least_ddpm, data, tmp_path / "run", "train.epochs=1", "train.batch_size=10", "train.micro_batch_size=10"
    )
    with pytest.raises(JobError, match=r"(2\d|3[0-3])% of the samples"):
        train_here(job)
    if format == "tars":  # a second stop must not have the rest drawn twice
        with pytest.raises(JobError, match=r"(2\d|3[0-3])% of the samples"):
            train_here(job)
    write(file, sound)
    assert by_epoch(run := train_here(job)) == {1: once(inspected(data))}
    assert not any("left out" in text for text in run.summary["warnings"])


def test_empty_steps_are_counted_and_are_the_last_line(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 1)
    for number in range(9):
        write(data / f"cut{number}.jpg", cut_off(number))
    run = train_here(job_on(least_ddpm, data, tmp_path / "run", "train.steps=8"), listener := Listener())
    assert run.summary["empty_steps"] == column(run, "images").count(0) == 6
    assert listener.shown[-2:] == [f"Warning: {text}" for text in run.summary["warnings"]]
    assert listener.shown[-1] == "Warning: 6 steps had no usable sample, and trained nothing."


def test_filtered_samples_are_counted_once_across_a_stop(least_ddpm, tmp_path):
    code = write(tmp_path / "mine.py", "def is_square(width, height):\n    return width == height\n")
    stages = f"data.stages=[{{filter: '{code}:is_square'}}]"
    job = job_on(least_ddpm, write_folder(tmp_path / "data", 36), tmp_path / "run", "train.epochs=1", stages)
    assert train_here(job, Listener(stop_after=1)).summary["samples"] < 12
    assert train_here(job).summary["filtered"] == 24


@pytest.mark.parametrize("format", datasets_on_disk.WRITERS)
def test_running_out_of_file_handles_skips_nothing(tmp_path, format):
    path = datasets_on_disk.WRITERS[format](tmp_path / "data", [(jpeg(0), "a")], 4)
    config = config_for(str(path), ["data.outage_seconds=0"])
    reader, (shard,) = Reader(config.data, config.listing.datasets), config.listing.shards
    assert not reader.index(shard)[0].skipped
    reader, limits = Reader(config.data, config.listing.datasets), resource.getrlimit(resource.RLIMIT_NOFILE)
    # LMDB needs no further handle once it is open.
    stops = contextlib.nullcontext() if format == "lmdb" else pytest.raises(RunError, match=r"may have 3 .*ulimit -n")
    with stops, contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        assert not reader.index(shard)[0].skipped


def test_no_credential_of_a_table_is_stored_and_headers_are_still_read_once(least_ddpm, web, tmp_path):
    write_folder(web.folder, 3)
    host = web.url.replace("://", "://me:hunter2@")
    urls = write(tmp_path / "urls.csv", "url\n" + "".join(f"{host}/{name}?sig=SIGNED\n" for name in names(3)))
    job = job_on(least_ddpm, urls, tmp_path / "run", "cache.enabled=false", "train.epochs=1")
    assert train_here(job).summary["samples"] == 3
    web.seen.clear()
    assert len(inspected(urls, f"cache.path={tmp_path / 'run'}")) == 3
    assert sorted(web.seen) == [f"/{name}?sig=SIGNED" for name in names(3)]  # each image, and no header before it
    assert list((tmp_path / "run/index").rglob("*.gz"))
    for file in filter(os.path.isfile, (tmp_path / "run").rglob("*")):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert b"hunter2" not in content and b"SIGNED" not in content, file


@pytest.mark.parametrize("length", ["steps", "epochs"])
def test_extending_a_decaying_run_states_both_rates(least_ddpm, tmp_path, length):
    job = job_on(least_ddpm, write_folder(tmp_path / "data", 2), tmp_path / "run", "train.lr_schedule=cosine")
    job = job.replace({"train.steps": None, f"train.{length}": 3})
    steps = len(train_here(job).metrics)
    run = train_here(job.replace({f"train.{length}": 6}))
    old, new = column(run, "learning_rate")[steps - 1 : steps + 1]
    assert new > 1.5 * old
    (warning,) = run.summary["warnings"]
    assert f"goes from {old:.3g} to {new:.3g}," in warning.replace("about ", "")


def test_the_new_rate_is_known_within_the_first_epoch_too(least_ddpm, tmp_path):
    job = job_on(least_ddpm, write_folder(tmp_path / "data", 18), tmp_path / "run", "train.lr_schedule=linear")
    steps = len(train_here(job.replace({"train.epochs": 1}), Listener(stop_after=3)).metrics)
    run = train_here(job.replace({"train.epochs": 2}), Listener(stop_after=1))
    stated = float(re.search(r"to about (\S+),", run.summary["warnings"][0])[1])
    assert stated == pytest.approx(column(run, "learning_rate")[steps], rel=0.15)


def test_a_run_whose_captions_are_gone_carries_on_once_they_are_back(sd, tmp_path):
    data = write_folder(tmp_path / "data", 1)
    train_here(job := job_on(sd, data, tmp_path / "run", "train.steps=1"))
    (data / "000.txt").unlink()
    with pytest.raises(JobError, match="has lost its captions since the run began"):
        train_here(job := job.replace({"train.steps": 2}))
    write_folder(data, 1)
    assert train_here(job).summary["steps"] == 2


def test_setting_the_encoding_as_advised_carries_the_run_on(sd, tmp_path):
    data = write_folder(tmp_path / "data", 2)
    write(data / "000.txt", "лиса".encode("cp1251"))
    job = job_on(sd, data, tmp_path / "run", "train.epochs=1", "cache.write=always", "data.resolution=32")
    before = train_here(job).summary
    assert "set data.encoding" in before["warnings"][-1]
    run = train_here(job.replace({"train.epochs": 2, "data.encoding": "cp1251"}))
    assert run.summary["captions_encoded"] == before["captions_encoded"] + 1
    assert run.summary["warnings"] == [f"After step {before['steps']}, data.encoding was None, and is now cp1251."]


@pytest.mark.parametrize(("subject", "held", "repeats", "others"), [(2, 0, 2, 10), (2, 1, 3, 4)])
def test_regularisation_images_are_drawn_as_often_as_the_subject(least_ddpm, tmp_path, subject, held, repeats, others):
    sets = [
        {"path": str(write_folder(tmp_path / "dog", subject + held)), "repeats": repeats},
        {"path": str(write_folder(tmp_path / "reg", others)), "regularization": True},
    ]
    job = job_on(least_ddpm, sets, tmp_path / "run", "train.epochs=3", f"validation.holdout={held}")
    train_here(job, Listener(stop_after=1))
    epochs, regular = by_epoch(train_here(job)), Counter()
    for drawn in epochs.values():
        own = {name: times for name, times in drawn.items() if name.startswith("dog/")}
        assert list(own.values()) == [repeats] * subject
        assert drawn.total() == 2 * subject * repeats
        regular += drawn - Counter(own)
    assert len(regular) == others and max(regular.values()) - min(regular.values()) <= 1


def test_a_stop_names_the_step_that_is_saved():
    assert stop_message(reached=7, saved=7) == "Stopped at step 7. Run the same command to carry on."
    assert stop_message(reached=7, saved=5).startswith("Stopped at step 5, the last checkpoint. The 2 steps after it")
    assert "no step is saved" in stop_message(reached=7, saved=0)
