"""Whole runs on one shared Ray."""

import time

import pytest
import ray

import orchestrator
from orchestrator import JobError
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver import prepare
from orchestrator.loading.local import local_stream
from orchestrator.runfolder import Checkpoints
from orchestrator.schedule import Cursor
from testing.helpers import assert_within_rounding, column, encoded, job_for, open_here, picture, write, write_folder
from testing.in_process import train_here

pytestmark = pytest.mark.usefixtures("cluster")
VARIED = ("data.crop=random", "data.flip=true", "validation.holdout=3", "train.warmup_steps=3", "train.steps=12")


def test_one_and_two_workers_train_the_same_lora(sd, photos, tmp_path, capsys):
    common = (*VARIED, "train.batch_size=8", "train.lr_schedule=cosine", "data.resolution=32")
    common += ("validation.prompts=[a, b, c]", "validation.inference_steps=2")
    one = orchestrator.train(job_for(sd, photos, tmp_path / "one", *common))
    two = orchestrator.train(job_for(sd, photos, tmp_path / "two", *common, "resources.workers=2"))
    assert (set(column(one, "workers")), set(column(two, "workers"))) == ({1}, {2})
    assert max(column(one, "epoch")) > 2
    assert_within_rounding(two, one)

    for run in (one, two):
        seconds = run.summary["seconds"]
        # `startup` takes whatever was not measured, so this finds only seconds that were counted twice.
        assert sum(seconds.values()) == pytest.approx(run.summary["wall_seconds"], rel=0.01)
        stepping = sum(seconds[phase] for phase in ("data_wait", "encode", "compute", "sync", "other"))
        assert stepping >= 0.99 * sum(column(run, "seconds")) / run.summary["workers"]
        assert min(seconds[phase] for phase in ("startup", "encode", "compute", "checkpoint", "validation")) > 0
    out, err = capsys.readouterr()
    assert "step 12/12" in out and "pid=" not in out + err
    assert "pid=" in (tmp_path / "two/logs/ray.log").read_text()


def test_two_workers_on_three_micro_batches_then_one_worker_carries_on(ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 23)
    write(data / "cut.jpg", encoded(picture(0, (256, 256)), "JPEG")[:1500])
    job = job_for(
        ddpm, data, tmp_path / "run", *VARIED, "train.batch_size=6", "validation.every=8", "validation.images=0"
    )
    reference = train_here(job.replace({"output": str(tmp_path / "reference")}))
    shorter = train_here(job.replace({"output": str(tmp_path / "shorter"), "train.steps": 8}))

    run = orchestrator.train(job.replace({"train.steps": 8, "resources.workers": 2}), quiet=True)
    assert_within_rounding(run, shorter)
    assert [line["id"] for line in run.skipped] == ["cut.jpg"]
    run = train_here(job)
    assert column(run, "workers") == [2] * 9 + [1] * 4
    assert_within_rounding(run, reference)


def test_resources_that_can_never_come_are_refused_before_anything_is_written(ddpm, photos, tmp_path):
    with pytest.raises(JobError, match="at most 0 GPUs and 2 CPUs"):
        orchestrator.train(job_for(ddpm, photos, tmp_path / "run", "resources.gpus_per_worker=1"))
    assert not list(tmp_path.iterdir())


def test_a_fault_found_in_the_stream_reaches_the_caller_plainly(ddpm, tmp_path):
    write(tmp_path / "data/a.png", "not a picture")
    with pytest.raises(JobError, match=r"^No sample in the data can be used \(a.png: not an image\)"):
        orchestrator.train(job_for(ddpm, tmp_path / "data", tmp_path / "run"), quiet=True)
    assert orchestrator.Run(tmp_path / "run").summary["status"] == "failed"


def test_the_stream_stays_a_bounded_way_ahead_and_in_order(ddpm, photos, tmp_path):
    job = job_for(ddpm, photos, tmp_path / "run", "train.steps=100000", "data.flip=true")
    config = prepare.prepare(job, prepare.output_of(job, False)).stream
    (iterator,) = open_here(config, Cursor(), ScalingPlan(1, 0, 2, 0.5))
    micro_steps = iter(iterator.reader())
    for _, got, expected in zip(range(200), micro_steps, local_stream(config, Cursor()), strict=False):
        assert (got.step, got.position, got.closes) == (expected.step, expected.position, expected.closes)
        if got.batch:
            assert got.batch.arrays["image"].dtype == "uint8" and not got.batch.arrays["image"].flags.owndata
            assert (got.batch.arrays["image"] == expected.batch.arrays["image"]).all()
    time.sleep(2)
    admitted = ray.get(iterator.actors.coordinator.admit.remote(0, 0))[0]
    time.sleep(1)
    assert admitted == ray.get(iterator.actors.coordinator.admit.remote(0, 0))[0] < 200 + 10
    iterator.close()


def test_a_fault_on_two_workers_lets_a_slow_checkpoint_finish(ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 12)
    for number in range(12):
        write(data / f"bad{number}.png", "no")

    class SlowDisk(Checkpoints):
        def write(self, *arguments):
            time.sleep(3)  # longer than Ray Train takes to notice a failed worker
            super().write(*arguments)

    job = job_for(ddpm, data, tmp_path / "run", "resources.workers=2")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match=r"data.max_skipped"):
        patch.setattr("orchestrator.runfolder.folder.Checkpoints", SlowDisk)
        orchestrator.train(job, quiet=True)
    assert (tmp_path / "run/checkpoints/step-00000001/manifest.json").exists()
