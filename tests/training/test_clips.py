"""Runs on videos and stills, through the real launch."""

from pathlib import Path

import pytest

from orchestrator import Job, JobError, Run
from orchestrator.driver import launch
from orchestrator.training.step import TrainStep
from testing import video_families
from testing.faults import Fault
from testing.helpers import assert_within_rounding, column, counting, picture, write
from testing.in_process import train_here
from testing.pipelines import job_of
from testing.videos import encoded, moving_square
from tests.training.test_edits_and_masks import work_done

CLIPS = ("data.frames=[5,13]", "data.clip_variants=2", "data.default_caption=a", "data.max_aspect=1")


@pytest.fixture(scope="module")
def wan(tiny):
    return tiny("wan-i2v")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """A video that gives two long clips, one that gives one, three short ones and four stills."""
    folder = tmp_path_factory.mktemp("clips")
    for number, (frames, kind) in enumerate([(40, "mp4"), (14, "mkv"), (5, "mp4"), (7, "webm"), (9, "mov")]):
        write(folder / f"{number}.{kind}", encoded(moving_square(frames, step=number + 1), kind))
    for number in range(5, 9):
        write(folder / f"{number}.png", picture(number, (32, 32)))
    return folder


def test_any_cache_any_workers_and_a_kill_train_clips_alike(wan, clips, tmp_path, on_two_ranks):
    options = ("train.batch_size=8", "train.micro_batch_size=auto", "train.steps=3", "data.flip=true")
    job = job_of(wan, clips, tmp_path / "off", *CLIPS, *options)

    def into(name, **changes):
        return job.replace({"output": str(tmp_path / name), **changes})

    with counting(TrainStep, "accumulate") as passes:
        off = train_here(job)
    shapes = {tuple(one.args[1]["clean"].shape[::2]) for one in passes.call_args_list}
    assert {(rows, frames) for rows, frames, _ in shapes} >= {(1, 4), (2, 2), (4, 1)}
    assert all(rows * frames <= 4 for rows, frames, _ in shapes)
    assert off.summary["buckets"].keys() == {"16x16", "16x16x5", "16x16x13"}

    cached = {"cache.enabled": True, "cache.write": "always", "train.max_micro_batch_size": 1}
    assert_within_rounding(train_here(into("cold", **cached)), off)
    with work_done() as (rows, files):
        assert_within_rounding(train_here(into("warm", **cached)), off)
    assert (rows, files) == ({}, [])

    on_two_ranks(into("two"))
    assert_within_rounding(Run(tmp_path / "two"), off)
    assert column(Run(tmp_path / "two"), "samples") == column(off, "samples")
    assert on_two_ranks.with_fault(into("killed"), Fault(0, "forward", 1))[1]["saved"]
    assert_within_rounding(train_here(into("killed")), off)
    with pytest.raises(AssertionError):  # the cache must not take another rate's frames for these
        assert_within_rounding(train_here(into("slower", **cached, **{"data.fps": 15})), off)


def test_a_step_of_clips_has_work_for_a_worker_for_each(wan, clips, tmp_path):
    options = ("train.batch_size=2", "train.micro_batch_size=auto", "train.steps=1", "resources.workers=[1,2]")
    with counting(launch, "judge") as judged:
        train_here(job_of(wan, clips, tmp_path / "run", *CLIPS, *options))
    assert judged.call_args.args[1] == 2


def test_a_width_and_a_height_are_refused_with_the_resolution_that_has_their_pixels():
    with pytest.raises(JobError, match=r"data.resolution: .* 640 has about as many pixels"):
        Job(model={"path": "wan"}, data={"path": "clips", "resolution": "832x480"})


@pytest.mark.parametrize(
    ("model", "frames", "message"),
    [("wan", 16, "data.frames has 16, .* Try 13 or 17"), ("sd", 5, "is an image model, and cannot train on clips")],
)
def test_frames_that_do_not_suit_the_model_are_refused(request, clips, tmp_path, model, frames, message):
    with pytest.raises(JobError, match=message):
        train_here(job_of(request.getfixturevalue(model), clips, tmp_path / "run", f"data.frames={frames}"))


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[2].glob("jobs/wan*.yaml")), ids=lambda file: file.stem)
def test_each_ready_job_trains_its_family(tiny, tmp_path, file):
    job = Job.load(file)
    write(tmp_path / "data/a.mp4", encoded(moving_square(job.data.frames[-1]), fps=int(job.data.fps or 16)))
    small = {"model.path": str(tiny(video_families.OF_JOBS[file.stem])), "data.path": str(tmp_path / "data")}
    small |= {"data.resolution": 16, "data.default_caption": "a", "train.steps": 1, "train.batch_size": 1}
    small |= {"resources.workers": 1, "resources.accelerator_type": None, "resources.encoders": "trainer"}
    run = train_here(job.replace(small | {"tracking.to": [], "output": str(tmp_path / "run")}))
    assert run.summary["status"] == "finished" and run.metrics[0]["grad_norm"] > 0
