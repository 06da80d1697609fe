"""Videos that are held out, and those that scores compare with."""

from unittest import mock

import pytest

from orchestrator import JobError
from orchestrator.api.inspection import config_of
from orchestrator.driver import held_out, prepare, training_images
from orchestrator.runfolder import training_images as stored_images
from orchestrator.sources.listing import list_data
from orchestrator.storage import Location
from orchestrator.training.callbacks.validation import Validator
from testing import video_families
from testing.helpers import column, counting, picture, write
from testing.in_process import train_here
from testing.pipelines import job_of
from tests.sources.clips import clip, number_of


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return video_families.tiny("wan-i2v", tmp_path_factory.mktemp("wan"))


@pytest.fixture
def job(wan, tmp_path):
    files = {"data/a.mp4": clip(9), "data/b.mp4": clip(10), "held/still.png": picture(0), "held/short.mp4": clip(3)}
    for name, content in (files | {"held/long.mp4": clip(30), "held/middling.mp4": clip(6)}).items():
        write(tmp_path / name, content)
    settings = ("data.frames=[5,9]", "data.default_caption=a", "train.steps=1", "train.micro_batch_size=1")
    return job_of(wan, tmp_path / "data", tmp_path / "run", *settings, f"validation.data={tmp_path / 'held'}")


def listed(job):
    job, family = prepare.identify(job)
    return held_out.listed(held_out.resolved(job, family), family, list_data(job.data), None)


def test_held_out_clips_get_a_loss_and_take_the_memory_that_was_forecast(job, tmp_path, monkeypatch):
    write(tmp_path / "held/copy.mp4", clip(10))
    with counting(Validator, "loss") as losses:
        run = train_here(job)
    assert column(run, "validation_loss")[-1] > 0
    warnings = "\n".join(run.summary["warnings"])
    assert "Skipped 1 sample of validation.data: short.mp4: the video is shorter" in warnings
    assert "also in validation.data" in warnings and "b.mp4" in warnings
    kept = [inputs for _, inputs in losses.call_args.args[0]._held_out]
    assert sorted(one["clean"].shape[2] for one in kept) == [1, 2, 3, 3]
    monkeypatch.setattr(held_out, "specs_of", lambda family: {})  # a tiny model's captions would outweigh its latents
    size = sum(tensor.nbytes for one in kept for name, tensor in one.items() if name not in ("text", "mask"))
    with mock.patch.object(held_out, "MAX_BYTES", int(1.1 * size)):
        assert listed(job).usable == 4
    with mock.patch.object(held_out, "MAX_BYTES", int(0.9 * size)), pytest.raises(JobError, match="the limit is 3"):
        listed(job)


def test_the_held_out_set_has_the_frames_of_all_training_sets(job):
    sets = [{"path": f"{job.data.path}/{name}.mp4", "frames": frames} for name, frames in (("a", 5), ("b", 9))]
    assert listed(job.replace({"data.path": sets, "data.frames": None})).options.frames == [5, 9]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"frames": 8}, r"validation\.data\.frames has 8, .* Try 5 or 9"),
        ({"clip_variants": 2}, r"validation\.data\.clip_variants has no effect"),
    ],
)
def test_held_out_settings_that_cannot_work_are_refused(job, own, message):
    with pytest.raises(JobError, match=message):
        listed(job.replace({"validation.data": {"path": job.validation.data, **own}}))


def test_a_holdout_of_more_clips_than_the_memory_takes_is_refused(job):
    with pytest.raises(JobError, match=r"validation\.holdout is 1,000,000\. The workers keep those clips"):
        listed(job.replace({"validation.data": None, "validation.holdout": 10**6}))


def test_scores_compare_with_the_middle_frames(job, tmp_path):
    folder = mock.Mock(training_images=Location.parse(str(tmp_path / "training-images.zip")))
    training_images.keep(mock.Mock(folder=folder, checkpoint=None, stream=config_of(job, keep_index=False)))
    assert list(map(number_of, stored_images.read(folder))) == [4, 4]


def test_a_video_models_job_is_inspected_with_its_frames(job):
    clips = config_of(job.replace({"data.frames": None}), keep_index=False).settings.clips
    assert (clips.frames, clips.fps) == ((17, 33, 49, 65, 81), 16)
