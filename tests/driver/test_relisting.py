"""Data that is edited, added to, damaged, mended and moved between the stops of a run."""

import functools
import os
import random
import shutil
from collections import Counter

import pytest

from orchestrator import JobError, RunError
from orchestrator.sources import base
from orchestrator.sources.formats import table
from orchestrator.training.callbacks.samples import SampleLedger
from testing import datasets_on_disk
from testing.helpers import column, encoded, inspected, job_for, picture, write, write_folder
from testing.in_process import Listener, train_here

SEEDS = range(int(os.environ.get("ORCHESTRATOR_TEST_SEEDS", "2")))


def job_on(model, data, output, *overrides):
    """One micro-batch a step, so that a step's epoch is that of all its samples."""
    small = ("train.batch_size=3", "train.micro_batch_size=3", "tracking.to=[]", "data.outage_seconds=1")
    return job_for(model, data, output, "data.resolution=8", *small, *overrides)


def by_epoch(run):
    drawn = {}
    for line in run.metrics:
        drawn.setdefault(line["epoch"], Counter()).update(line.get("samples", ()))
    drawn.pop(0, None)
    return drawn


def once(names):
    return Counter(set(names))


def names(count):
    return [f"{number:03d}.png" for number in range(count)]


@functools.cache
def jpeg(seed):
    return encoded(picture(seed, [(48, 48), (72, 40)][seed % 2]), "JPEG")


def cut_off(seed):
    """Its header is whole, so only decoding finds the damage."""
    return encoded(picture(seed, (256, 256)), "JPEG")[:1500]


def touch(folder):
    for file in filter(os.path.isfile, folder.rglob("*")):
        os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))


class Edited:
    """A data set that is written anew after each edit, so that every file of it is touched too."""

    def __init__(self, format, folder, chance):
        self.format, self.folder, self.chance, self.made = format, folder, chance, 0
        self.items = {10 * number: self.new() for number in range(16)}

    def new(self):
        self.made += 1
        return jpeg(self.made), f"picture {self.made}"

    def edit(self):
        chance, items = self.chance, self.items
        for kind in chance.choices(["add", "remove", "caption", "replace", "damage", "mend"], k=chance.randrange(7)):
            key = chance.choice(sorted(items))
            if kind == "add":
                items[chance.randrange(200)] = self.new()
            elif kind == "remove":
                del items[key]
            elif kind == "caption":
                items[key] = items[key][0], "another caption"
            elif kind == "damage":
                items[key] = chance.choice([b"no picture", cut_off(key)]), "damaged"
            else:
                damaged = [key for key, (_, caption) in items.items() if caption == "damaged"]
                items[chance.choice(damaged) if kind == "mend" and damaged else key] = self.new()

    def save(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.format != "folder":
            return datasets_on_disk.WRITERS[self.format](self.folder, [one for _, one in sorted(self.items.items())], 4)
        for key, (image, caption) in self.items.items():
            write(self.folder / f"{key:03d}.jpg", image)
            write(self.folder / f"{key:03d}.txt", caption)
        return self.folder


@pytest.mark.parametrize("seed", SEEDS)
def test_each_epoch_visits_its_usable_samples_once_whatever_is_edited(least_ddpm, tmp_path, monkeypatch, seed):
    """The run has a data set in each format."""
    chance, runs_of = random.Random(seed), base.runs_of
    monkeypatch.setattr(base, "runs_of", lambda keys, usual=0: runs_of(keys, 3))
    monkeypatch.setattr(table, "_SHARD_ROWS", 4)
    sets = [Edited(format, tmp_path / format, chance) for format in datasets_on_disk.WRITERS]
    options = (f"data.window_samples={[30, 1000, 60][seed % 3]}", "data.max_skipped=1")
    options += (f"cache.enabled={seed % 2 == 1}", f"validation.holdout={[6, 6, 0, 0][seed % 4]}")
    batch, usable, unusable, step = ("train.batch_size=24", "train.micro_batch_size=24"), {}, {}, 0
    for launch in range(5):
        for data in sets if launch else ():
            data.edit()
        paths = [str(data.save()) for data in sets]
        steps = range(step + 1, step + 1 + (14 if launch == 4 else chance.randint(1, 5)))
        rows, step = inspected(paths[0], f"data.path={paths}", *options), steps[-1]
        for one in steps:
            unusable[one] = {name for name, row in rows.items() if row["skipped"]}
            usable[one] = rows.keys() - unusable[one]
        run = train_here(job_on(least_ddpm, paths, tmp_path / "run", *options, *batch, f"train.steps={step}"))
        if not launch:
            held_out = {name for name, row in rows.items() if row["held_out"]}

    lines, skipped = [line for line in run.metrics if line["step"]], {line["id"] for line in run.skipped}
    assert all(set(line["samples"]) <= usable[line["step"]] - held_out for line in lines)
    epochs = by_epoch(run)
    assert len(epochs) > 1 and all(set(drawn.values()) == {1} for drawn in epochs.values())
    for epoch in sorted(epochs)[:-1]:
        steps = [line["step"] for line in lines if line["epoch"] == epoch]
        steps.append(steps[-1] + 1)  # a stop may come just before its last micro-batch was found to be gone
        assert set.intersection(*map(usable.get, steps)) - held_out <= set(epochs[epoch])
        assert set.intersection(*map(unusable.get, steps)) <= skipped
        # The listing of these names only files.
        listed = {name for name in epochs[epoch] if not name.startswith(("tars/", "compressed_tars/", "arrow/"))}
        assert listed <= usable[steps[0]] | unusable[steps[0]] | usable[max(1, steps[0] - 1)]
    assert all(line["id"] in unusable[line["step"]] for line in run.skipped)
    summary = run.summary
    assert (summary["status"], summary["steps"], len(lines)) == ("finished", step, step)
    assert summary["samples"] == sum(drawn.total() for drawn in epochs.values())
    assert summary["skipped"] == len(skipped) == len(run.skipped)
    assert summary["empty_steps"] == sum(not line["samples"] for line in lines)


def test_data_that_was_touched_and_moved_trains_as_if_it_was_not(least_ddpm, tmp_path):
    items, writers = [(jpeg(number), "a") for number in range(7)], datasets_on_disk.WRITERS
    formats = ("folder", "tars", "parquet", "lmdb")
    touched, moved = ([writers[one](tmp_path / f"{kind}-{one}", items, 4) for one in formats] for kind in "ab")
    paths, options = [str(one) for one in touched + moved], ("train.steps=10", "data.window_samples=30")
    options += ("validation.holdout=4", "train.batch_size=12", "train.micro_batch_size=12")
    whole = train_here(job_on(least_ddpm, paths, tmp_path / "whole", *options))
    job = job_on(least_ddpm, paths, tmp_path / "run", *options)
    train_here(job, Listener(stop_after=1))
    list(map(touch, touched))
    copies = [shutil.copytree(one, tmp_path / f"disk/copy-{one.name}", copy_function=shutil.copy) for one in moved]
    list(map(shutil.rmtree, moved))
    run = train_here(job.replace({"data.path": [str(one) for one in touched + copies]}), listener := Listener())
    for name in ("loss", "validation_loss"):
        assert column(run, name) == pytest.approx(column(whole, name))
    assert column(run, "samples") == column(whole, "samples")
    assert (run.summary["skipped"], run.summary["warnings"]) == (0, [])
    assert any("changed or only touched" in text for text in listener.shown)


def test_changes_are_named_and_added_pictures_join_the_next_epoch(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 9)
    job = job_on(least_ddpm, data, tmp_path / "run", "train.steps=1")
    (drawn,) = column(train_here(job), "samples")
    gone = next(name for name in names(9) if name not in drawn)
    (data / gone).unlink()
    write(data / "new.png", picture(50))
    write(data / drawn[0].replace("png", "txt"), "a longer caption")

    warnings = train_here(job.replace({"train.steps": 2})).summary["warnings"]
    changes = f"1 added (new.png), 1 changed ({drawn[0]}), 1 removed ({gone})"
    assert warnings[0] == f"The data changed after step 1: {changes}. New samples join from epoch 2."
    assert "are left out, as the run ended before epoch 2. Raise train.steps" in warnings[1]

    run = train_here(job.replace({"train.steps": 9}), listener := Listener())
    kept = set(names(9)) - {gone}
    assert (by_epoch(run)[1], by_epoch(run)[2]) == (once(kept), once(kept | {"new.png"}))
    assert run.summary["warnings"] == warnings[:1] and listener.shown[-1] == f"Warning: {warnings[0]}"
    (relisting,) = run.summary["relistings"]
    assert [relisting[key] for key in ("step", "added", "changed", "removed")] == [1, 1, 1, 1]


@pytest.mark.parametrize("relist", ["auto", "false"])
def test_a_mended_picture_joins_the_next_epoch_and_displaces_none(least_ddpm, tmp_path, relist):
    data = write_folder(tmp_path / "data", 18)
    write(data / "004.png", "no")
    job = job_on(least_ddpm, data, tmp_path / "run", "train.epochs=2", f"data.relist={relist}")
    train_here(job, Listener(stop_after=2))
    write(data / "004.png", picture(4))
    assert by_epoch(train_here(job)) == {1: once(set(names(18)) - {"004.png"}), 2: once(names(18))}


def test_a_large_set_is_listed_again_only_when_asked(least_ddpm, tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.driver.relisting.MANY_FILES", 3)
    data = write_folder(tmp_path / "data", 3)
    train_here(job := job_on(least_ddpm, data, tmp_path / "run", "train.epochs=1"))
    write_folder(data, 4)
    run = train_here(job.replace({"train.epochs": 2}))
    assert by_epoch(run)[2] == once(names(3)) and "set data.relist=true" in run.summary["warnings"][0]
    assert by_epoch(train_here(job.replace({"train.epochs": 3, "data.relist": True})))[3] == once(names(4))


def test_other_data_is_refused_and_the_run_carries_on_with_its_own(least_ddpm, tmp_path):
    job = job_on(least_ddpm, write_folder(tmp_path / "data", 4), tmp_path / "run")
    train_here(job, Listener(stop_after=1))
    write(tmp_path / "other/cat.png", picture(0))
    with pytest.raises(JobError, match=r"data.path was .*no copy of that \(1 added \(cat.png\), 4 removed"):
        train_here(job.replace({"data.path": str(tmp_path / "other")}))
    assert column(train_here(job), "step") == [1, 2, 3, 4, 5, 6]


def test_a_broken_new_file_can_be_left_out_and_a_shorter_one_is_told_by_its_rows(least_ddpm, tmp_path):
    items = [(jpeg(number), "a") for number in range(12)]
    data = datasets_on_disk.parquet(tmp_path / "data", items, 12)
    train_here(job := job_on(least_ddpm, data, tmp_path / "run", "train.steps=1"))
    write(data / "new.parquet", "no")
    with pytest.raises(JobError, match=r"new.parquet .* data.relist=false carries on"):
        train_here(job.replace({"train.steps": 2}))
    assert train_here(job.replace({"train.steps": 2, "data.relist": False})).summary["warnings"] == []
    shutil.rmtree(data)
    datasets_on_disk.parquet(data, items[:2], 12)
    assert "data has 2 samples, and had 12." in train_here(job.replace({"train.steps": 3})).summary["warnings"][0]


def test_a_finished_run_needs_no_data(least_ddpm, tmp_path):
    job = job_on(least_ddpm, write_folder(tmp_path / "data", 3), tmp_path / "run", "train.steps=1")
    train_here(job)
    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(tmp_path / "run/model")
    assert train_here(job).summary["status"] == "finished" and (tmp_path / "run/model").exists()


def test_a_tar_that_is_replaced_under_a_live_run_is_listed_again(least_ddpm, tmp_path):
    data = datasets_on_disk.tars(tmp_path / "data", [(jpeg(n), "a") for n in range(60)], 30)

    class Touching(Listener):
        def emit(self, event):
            super().emit(event)
            if self.steps == [1] and not hasattr(self, "touched"):
                self.touched = touch(data)

    job = job_on(least_ddpm, data, tmp_path / "run", "train.epochs=1")
    run = train_here(job, listener := Touching())
    assert any(text.endswith("changed after it was listed. Listing the data again.") for text in listener.shown)
    assert (run.summary["status"], run.summary["skipped"], run.summary["restarts"]) == ("finished", 0, 1)
    assert by_epoch(run) == {1: once(inspected(data))}

    job = job.replace({"train.epochs": 2, "data.relist": False})
    touch(data)
    with pytest.raises(RunError, match=r"changed after it was listed. Run the same command, with data.relist=true"):
        train_here(job)
    assert by_epoch(train_here(job.replace({"data.relist": True})))[2] == once(inspected(data))


def test_pictures_added_while_the_run_trains_are_said_to_be_left_out(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 3)

    class Adding(Listener):
        def emit(self, event):
            super().emit(event)
            write(data / "late.png", picture(9))

    (warning,) = train_here(job_on(least_ddpm, data, tmp_path / "run", "train.steps=1"), Adding()).summary["warnings"]
    assert "left out: 1 added (late.png)" in warning


@pytest.mark.parametrize(
    ("damage", "changed"), [(os.remove, True), (lambda file: write(file, file.read_bytes()[:20] + bytes(99)), False)]
)
def test_a_lost_listing_is_made_again_and_loses_no_step(least_ddpm, tmp_path, damage, changed):
    data = write_folder(tmp_path / "data", 12)
    job = job_on(least_ddpm, data, tmp_path / "run", "train.epochs=1")
    before = train_here(job, Listener(stop_after=1)).metrics
    damage(tmp_path / "run/listing.json.gz")
    if changed:
        write_folder(data, 13)
    run = train_here(job)
    assert run.metrics[: len(before)] == before
    twice = Counter(name for line in before for name in line["samples"])
    assert by_epoch(run) == {1: once(names(13)) + twice if changed else once(names(12))}
    assert any("Epoch 1 begins again" in text for text in run.summary["warnings"]) == changed
    assert not any("missing" in text for text in train_here(job.replace({"train.epochs": 2})).summary["warnings"][1:])


def test_a_checkpoint_that_names_no_holdout_keeps_it_when_pictures_are_added(least_ddpm, tmp_path, monkeypatch):
    data, options = write_folder(tmp_path / "data", 15), ("train.epochs=1", "validation.holdout=3")
    trained = {name for name, row in inspected(data, *options).items() if not row["held_out"]}
    with monkeypatch.context() as patch:
        patch.setattr(SampleLedger, "writers", lambda _: {})  # as the first release wrote them
        train_here(job := job_on(least_ddpm, data, tmp_path / "run", *options), Listener(stop_after=1))
    for number in range(30):
        write(data / f"new{number}.png", picture(number))
    assert by_epoch(train_here(job)) == {1: once(trained)}


def test_a_smaller_micro_batch_carries_on_within_an_epoch(least_ddpm, tmp_path):
    """It is the remedy for running out of memory."""
    job = job_on(least_ddpm, write_folder(tmp_path / "data", 18), tmp_path / "run", "train.epochs=1")
    train_here(job, Listener(stop_after=1))
    job = job.replace({"train.micro_batch_size": 1})
    train_here(job, Listener(stop_after=3))
    assert by_epoch(train_here(job)) == {1: once(names(18))}
