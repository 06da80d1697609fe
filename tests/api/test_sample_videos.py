"""A video model's samples: in validation, in `sample`, on its sheet, and for users' code."""

import json
import weakref
from pathlib import Path
from unittest import mock

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import JobError
from orchestrator.models import catalog, mp4, sampling
from orchestrator.models.families.wan import Wan
from orchestrator.models.family import Guidance
from orchestrator.training import sample_requests
from testing import video_families, videos
from testing.helpers import column, command_here, picture, write
from testing.in_process import train_here
from testing.pipelines import job_of
from testing.video_pipelines import stock_pipeline
from tests.runfolder.test_card import run_snippet


def lengths(images, videos):
    poster = np.abs(np.asarray(images[0], float) - np.asarray(videos[0], float)).mean((1, 2, 3)).argmin()
    return {"mean_frames": [len(one) for one in videos], "poster": poster}


class Counter:
    def on_validation_end(self, context):
        context.log(frames_seen=sum(map(len, context.videos)), widest=max(one.width for one in context.images))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for number in range(3):
        write(folder / f"data/{number}.mp4", videos.encoded(videos.moving_square(10, step=number), fps=12))
        write(folder / f"data/{number}.txt", "a square")
    write(folder / "wide.png", picture(1, (400, 100)))
    video_families.tiny("wan-5b", folder / "base")
    return folder


@pytest.fixture(scope="module")
def run(files):
    more = ("train.steps=1", "train.batch_size=2", "train.learning_rate=0.1", "validation.holdout=1")
    job = job_of(files / "base", files / "data", files / "run", *more, "data.resolution=32", "data.frames=[5, 9]")
    first = {"prompt": "from a frame", "references": files / "wide.png", "frames": 5}
    prompts = [{"prompt": "a 狐", "seed": 7, "negative_prompt": "no"}, first, {"prompt": "still", "frames": 1}]
    changes = {"data.fps": 12, "validation.prompts": prompts, "validation.inference_steps": 2}
    return train_here(job.replace(changes | {"validation.metrics": [lengths], "train.callbacks": [Counter]}))


def frames_of(file):
    return np.stack(list(mp4.decoded(Path(file).read_bytes())))


def notes_of(file):
    with av.open(str(file)) as container:
        return json.loads(container.metadata["comment"])


def test_a_file_is_one_that_browsers_play_with_its_colours_and_its_rate(tmp_path):
    write(file := tmp_path / "a.mp4", mp4.encoded([Image.new("RGB", (64, 32), (200, 40, 40))] * 3, 3, 30000 / 1001))
    assert file.read_bytes().index(b"moov") < file.read_bytes().index(b"mdat")
    with av.open(str(file)) as container:
        codec, frame = (stream := container.streams.video[0]).codec_context, next(container.decode(video=0))
        assert (codec.name, codec.pix_fmt, str(stream.average_rate)) == ("h264", "yuv420p", "30000/1001")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
    luma = 16 + 219 * (0.2126 * 200 + 0.7152 * 40 + 0.0722 * 40) / 255  # BT.601's is 12 more
    assert abs(frame.to_ndarray()[0, 0] - luma) <= 1
    assert np.abs(frames_of(file)[:, 0, 0].astype(int) - (200, 40, 40)).max() <= 2


def test_equal_frames_give_equal_files():
    rng = np.random.default_rng(0)
    still, files = rng.integers(0, 200, (96, 96, 3), np.uint8), set()
    frames = [Image.fromarray(np.roll(still, at, 1) + rng.integers(0, 50, still.shape, np.uint8)) for at in range(9)]
    for _ in range(12):
        [rng.bytes(int(size)) for size in rng.integers(10, 200_000, 50)]  # which the encoder's next buffers then hold
        files.add(mp4.encoded(frames, 9, 12))
    assert len(files) == 1


def test_validation_writes_videos_of_the_longest_bucket_or_as_each_prompt_says(run, files):
    listed = json.loads((files / "run/samples/step-00000001/pictures.json").read_text())["pictures"]
    found = [(one["file"], one["frames"], one.get("fps")) for one in listed]
    assert found == [("000.mp4", 9, 12), ("001.mp4", 5, 12), ("002.png", 1, None)]
    assert [frames_of(one).shape for one in run.videos()] == [(9, 32, 32, 3), (5, 16, 64, 3)]
    assert Image.open(files / "run/samples/references" / listed[1]["references"][0]).size == (64, 16)
    assert not np.array_equal(frames_of(run.videos(0)[0]), frames_of(run.videos(1)[0]))
    assert run.grid().size == (5 * 66 - 2, 32 + 2 + 16 + 2 + 32)
    before, after = column(run, "validation_loss")
    assert before != after and run.summary["buckets"].keys() == {"32x32x9"}


def test_metrics_and_callbacks_get_the_middle_frames_and_all_frames(run):
    expected = {"mean_frames": 5, "poster": 4, "frames_seen": 15, "widest": 64}
    assert {key: run.metrics[-1][key] for key in expected} == expected


def test_sample_the_runs_pipeline_and_the_cards_code_draw_a_validations_video_again(run, files, tmp_path, monkeypatch):
    for kept in run.videos():
        notes = notes_of(kept)
        options = [
            f"--{key.replace('_', '-')}={notes[key]}" for key in ("prompt", "frames", "negative_prompt") if key in notes
        ]
        options += [f"--reference={one}" for one in notes.get("references", ())]
        assert (
            command_here("sample", run.path, "--to", tmp_path, "--count=1", "--exact-seed", notes["seed"], *options)
            == 0
        )
    assert [(tmp_path / f"sample-00{at}.mp4").read_bytes() for at in (0, 1)] == [
        one.read_bytes() for one in run.videos()
    ]

    with stock_pipeline(files / "base", False):
        stock = run_snippet(run, files / "base", tmp_path, monkeypatch, "sample.mp4")["pipeline"]
        assert type(stock) is diffusers.WanPipeline and frames_of("sample.mp4").shape == (9, 32, 32, 3)
        for pipeline in stock, run.pipeline():
            generator, middle = torch.Generator().manual_seed(7), Image.open(run.videos()[0].with_suffix(".png"))
            frames = pipeline("a 狐", "no", 32, 32, 9, 2, generator=generator).frames[0]
            np.testing.assert_allclose(255 * frames[4], middle, atol=1)


def test_a_sheet_plays_each_step_in_its_column_and_a_shorter_video_stays_at_its_end(run, tmp_path):
    def coloured(_, pipeline, prompts, side, guidance, num_frames, **options):
        calls.append(None)
        return [[Image.new("RGB", (32, 32), (25 * at, 50 * len(calls), 0)) for at in range(num_frames)]]

    calls = []
    with mock.patch.object(Wan, "generate", coloured):
        *written, sheet = run.sample(tmp_path, ["a", "b"], count=1, frames=[9, 5], step="all")
    assert [one.name for one in written] == [
        f"{stem}-00{at}.mp4" for stem in ("base", "step-00000001") for at in (0, 1)
    ]
    frames = frames_of(sheet)
    for call, (column_, row) in enumerate([(0, 0), (0, 1), (1, 0), (1, 1)], start=1):
        expected = [(25 * min(at, 4 if row else 8), 50 * call, 0) for at in range(9)]
        np.testing.assert_allclose(frames[:, 100 + 134 * row, 316 + 134 * column_], expected, atol=8)


def test_one_video_is_held_at_a_time_and_ranks_that_are_sharded_draw_the_same_lengths():
    def generate(*_, num_frames, **options):
        assert sum(one() is not None for one in held) <= mp4.STILLS * len(held) // 17
        frames = [Image.new("RGB", (16, 16)) for _ in range(num_frames)]
        held.extend(map(weakref.ref, frames))
        return [frames]

    held, request = [], sampling.SampleRequest("a", 0, (16, 16), Guidance(1), 1, frames=17, fps=8)
    assert len(sampling.generate(mock.Mock(generate=generate), object(), [request] * 3)) == 3
    assert sampling.shares([request, request._replace(frames=5)], 2, sharded=True) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("first_frame", "given", "count", "words"),
    [
        ("no", {"frames": 40}, 1, "cannot draw 40 frames.*Try 37 or 41"),
        ("no", {"references": ["a"]}, 1, "takes no first frame"),
        ("optional", {"references": ["a", "b"]}, 1, "takes one reference"),
        ("required", {}, 1, "has none.*--reference"),
        ("no", {"frames": 1025, "width": 1024, "height": 1024}, 1, "limit of 500,000,000 pixels"),
        ("no", {"frames": 81, "width": 1024, "height": 1024}, 200, "200 videos.*in their frames"),
        ("no", {"frames": 5, "width": 1024, "height": 1024}, 400, "400 videos.*in their grid"),
    ],
)
def test_what_cannot_be_drawn_is_refused(run, first_frame, given, count, words):
    (family := catalog.identify(run.job.model)).first_frame = first_frame
    with pytest.raises(JobError, match=words):
        raise JobError(*sample_requests.refusals(run.job, family, [given], count))


def test_an_image_model_draws_no_video_and_sample_names_a_missing_extra(run, sd, photos, tmp_path, monkeypatch):
    with pytest.raises(JobError, match="draws no videos"):
        train_here(job_of(sd, photos, tmp_path / "run", "validation.prompts=a", "validation.frames=5"))
    monkeypatch.setattr(mp4, "is_available", lambda: False)
    with pytest.raises(JobError, match="'video' extra"):
        run.sample(tmp_path)
