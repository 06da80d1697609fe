"""One of two ranks fails, again and again in one run, and the run ends as if none had."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from orchestrator import Run
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.journal import read_lines
from orchestrator.storage import Location
from testing.faults import Fault
from testing.helpers import assert_within_rounding, write, write_folder
from testing.in_process import Listener, train_here
from testing.pipelines import job_of

SETTINGS = (
    *("train.batch_size=4", "train.micro_batch_size=2", "train.log_samples=true", "train.keep_checkpoints=20"),
    *("validation.holdout=2", "validation.every=5", "validation.images=0", "data.max_skipped=0.5"),
)


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """One image fails as it is indexed, and one only as it is decoded."""
    write_folder(folder := tmp_path_factory.mktemp("damaged"), 14)
    first, *_, last = sorted(folder.glob("*.png"))
    write(first, b"no image")
    write(last, last.read_bytes()[:200])
    return folder


def folder_of(job):
    return RunFolder(Location.parse(job.output))


def fail(on_two_ranks, job, fault):
    began = max(folder_of(job).checkpoints.steps(), default=0)
    outcomes = on_two_ranks.with_fault(job, fault)
    survivor = outcomes[1 - fault.rank]
    assert "error" not in survivor, survivor["error"]
    assert (outcomes[fault.rank], survivor["step"], survivor["saved"]) == (None, fault.step, True), fault
    assert folder_of(job).checkpoints.newest().cursor.step == fault.step and not survivor["threads"]
    assert survivor["timed"] == [fault.step - began] * 2, fault
    return survivor


def undisturbed(on_two_ranks, job, tmp_path):
    """Called first, it also leaves the ranks with every import that their forks need."""
    on_two_ranks(whole := job.replace({"output": tmp_path / "whole"}))
    return whole


def assert_undisturbed(job, whole):
    """Carries the run on to its end, with no step trained twice."""
    saved, listener = folder_of(job).checkpoints.steps()[-1], Listener()
    run, reference = train_here(job, listener), Run(whole.output)
    assert listener.steps == list(range(saved + 1, job.train.steps + 1))
    assert_within_rounding(run, reference)
    own, other = folder_of(job), folder_of(whole)
    assert read_lines(own.skipped) == read_lines(other.skipped) and run.summary["skipped"] == 2
    ours, theirs = own.checkpoints.newest(), other.checkpoints.newest()
    same = {"restarts": 0, "validation_owed": 0}
    assert (ours.cursor, ours.counts | same) == (theirs.cursor, theirs.counts | same)
    states = [json.loads((one.checkpoints.location(job.train.steps) / "data.json").read()) for one in (own, other)]
    assert states[0] == states[1]
    assert own.snapshots.steps() == other.snapshots.steps()


def test_rank_0_dies_anywhere_and_rank_1_has_all_that_it_had(on_two_ranks, least_ddpm, damaged, tmp_path):
    job = job_of(least_ddpm, damaged, tmp_path / "run", *SETTINGS, "train.steps=12", "train.snapshot_every=7")
    job = job.replace({"train.ema_decay": 0.9})
    whole = undisturbed(on_two_ranks, job, tmp_path)
    for place, step in (("forward", 2), ("exchange", 3), ("stats", 4), ("validation", 5), ("checkpoint", 7)):
        fail(on_two_ranks, job, Fault(0, place, step))
    fail(on_two_ranks, job.replace({"train.overlap": True}), Fault(0, "overlapped", 9))
    fail(on_two_ranks, job, Fault(0, "timings", 12))
    fail(on_two_ranks, job, Fault(0, "export", 12))
    assert_undisturbed(job, whole)


def test_rank_1_dies_hangs_or_has_no_memory_and_rank_0_saves(on_two_ranks, least_ddpm, damaged, tmp_path):
    job = job_of(least_ddpm, damaged, tmp_path / "run", *SETTINGS, "train.steps=12")
    whole = undisturbed(on_two_ranks, job, tmp_path)
    fail(on_two_ranks, job, Fault(1, "exchange", 1))
    fail(on_two_ranks, job, Fault(1, "forward", 3, "failed late"))
    fail(on_two_ranks, job, Fault(1, "validation", 5))
    impatient = job.replace({"train.timeout_minutes": 0.01, "data.outage_seconds": 0})
    assert "train.timeout_minutes" in fail(on_two_ranks, impatient, Fault(1, "forward", 6, "hangs"))["reason"]
    fail(on_two_ranks, job, Fault(1, "forward", 7, "starved"))
    assert on_two_ranks.with_fault(job, Fault(1, "forward", 9, "no memory")) == [{"step": 9}] * 2
    assert Run(job.output).saved_steps[-1] == 9
    fail(on_two_ranks, job, Fault(1, "stats", 11))
    assert_undisturbed(job, whole)


def test_in_object_storage_the_survivor_has_the_lines_never_uploaded(on_two_ranks, least_ddpm, damaged, tmp_path, s3):
    job = job_of(least_ddpm, damaged, "s3://bucket/survived", *SETTINGS, "train.steps=6", "train.checkpoint_every=2")
    job = job.replace({"tracking.to": ["tensorboard"]})
    whole = undisturbed(on_two_ranks, job, tmp_path)
    fail(on_two_ranks, job, Fault(0, "validation", 5))
    assert_undisturbed(job, whole)
    events = EventAccumulator(str(s3.download("survived/tensorboard", tmp_path / "events"))).Reload()
    assert {one.step for one in events.Scalars("loss")} == set(range(1, 7))


def test_a_sharded_rank_gives_up_a_checkpoint_whose_rows_never_come(on_two_ranks, least_ddpm, damaged, tmp_path):
    job = job_of(least_ddpm, damaged, tmp_path / "run", *SETTINGS, "train.steps=1", "train.shard=true")
    # So long an outage is also more than gloo can count.
    first, second = on_two_ranks.with_fault(job.replace({"data.outage_seconds": 1e18}), Fault(1, "rows", 1, "hangs"))
    assert (first.get("error"), first.get("saved"), second) == (None, False, None)
    assert not folder_of(job).checkpoints.steps()
