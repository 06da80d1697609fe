"""What `inspect` shows of videos."""

import json

import numpy as np
import pytest
from PIL import Image

from orchestrator.api.inspection import config_for
from orchestrator.loading.local import local_stream
from orchestrator.schedule import Cursor
from testing import videos
from testing.helpers import command_here, inspected, picture, report, write
from tests.sources.clips import clip, number_of
from tests.sources.test_video_formats import ONLY

SETTINGS = ("data.frames=[5, 13]", "data.resolution=32")


@pytest.fixture
def data(tmp_path):
    for name, frames in {"long": 32, "exact": 13, "middling": 8, "short": 3}.items():
        write(tmp_path / f"data/{name}.mp4", clip(frames))
    return write(tmp_path / "data/still.png", picture(0)).parent


def test_the_report_counts_clips_and_what_is_cut(data):
    lines = [" ".join(line.split()) for line in report(data, *SETTINGS).splitlines()]
    assert "Videos: 3, beside 1 still, cut to 5, 13 frames at 16 a second (data.frames, data.fps)" in lines
    # 2 * 13 + 13 + 5 of 32 + 13 + 8 frames
    assert "Clips: 4, of which each use of a video takes one. They hold 2.8 of 3.3 s, so 17.0% is cut" in lines
    assert "Too short: 1 video. To use them, add a lower number to data.frames" in lines
    assert "Padding: 0.0% of the rows, in micro-batches of 1" in lines
    buckets = lines[lines.index("Buckets (width x height x frames):") + 1 :][:3]
    assert [line.rstrip(" #") for line in buckets] == ["32 x 32 x 1 1", "32 x 32 x 5 1", "32 x 32 x 13 2"]


def test_json_is_one_object_and_only_a_videos_row_has_frames(data, capsys):
    assert command_here("inspect", data, *SETTINGS, "--json", "--list") == 0
    found = json.loads(capsys.readouterr().out)
    counts = {"usable": 4, "skipped": 1, "videos": 3, "stills": 1, "clips": 4, "too_short": 1}
    assert {name: found[name] for name in counts} == counts
    assert found["buckets"][-1] == {"width": 32, "height": 32, "frames": 13, "samples": 2}
    assert [one["examples"] for one in found["reasons"]] == [["short.mp4"]]
    frames = {row["id"]: row["frames"] for row in found["samples"] if "frames" in row}
    assert frames == {"long.mp4": 13, "exact.mp4": 13, "middling.mp4": 5, "short.mp4": None}


def test_a_preview_has_evenly_spaced_frames_from_the_clips_start(data, tmp_path):
    row = inspected(data / "long.mp4", "data.frames=13", "data.fps=8", preview=tmp_path / "seen")["long.mp4"]
    assert row["preview_frames"] == [0, 2, 3, 4, 6, 8, 9, 10, 12]
    shown = np.split(np.asarray(Image.open(row["preview"])), 9, axis=1)
    assert [number_of(frame) // 2 for frame in shown] == [row["start"] + one for one in row["preview_frames"]]


def test_a_preview_is_what_training_sees(tmp_path):
    for number in range(4):
        write(tmp_path / f"data/{number}.mp4", videos.encoded(videos.moving_square(30, (64, 32), number + 1)))
    settings = ("data.frames=5", "data.crop=random", "data.flip=true", "data.max_aspect=1", "train.micro_batch_size=4")
    rows = inspected(tmp_path / "data", *settings, preview=tmp_path / "seen")
    assert len({row["start"] for row in rows.values()}) > 1
    config = config_for(str(tmp_path / "data"), ["data.resolution=32", *settings])
    batches = (one.batch for one in local_stream(config, Cursor()) if one.batch)
    seen = {}
    while len(seen) < 4:
        batch = next(batches)
        seen |= dict(zip(batch.ids, batch.arrays["image"], strict=True))
    for name, row in rows.items():
        assert np.array_equal(Image.open(row["preview"]), np.hstack(list(seen[name])))


@pytest.mark.parametrize("layout", ONLY)
def test_data_of_only_videos_needs_no_setting(tmp_path, layout):
    (row,) = inspected(ONLY[layout](tmp_path / "data")).values()
    assert row["seconds"] == pytest.approx(9 / 16, abs=1e-3)


def test_without_a_model_the_frames_are_wans_and_a_rate_is_enough_to_ask_for_them(data):
    assert "ignored videos" in report(data, "data.resolution=32")
    assert inspected(data, "data.fps=32")["long.mp4"]["frames"] == 49
    (data / "still.png").unlink()
    assert "cut to 17, 33, 49, 65, 81 frames at 16 a second" in report(data, "data.resolution=32")
