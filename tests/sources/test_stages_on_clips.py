"""Users' stages, given videos."""

import json

import numpy as np
import pytest
from PIL import Image

from testing import stage_models, videos
from testing.helpers import command_here, inspected, picture, write
from tests.sources.clips import clip

CODE = """
import random

import numpy as np
from PIL import ImageOps

from tests.sources.clips import number_of


def numbered(image):
    return f"frame {number_of(image)} of {image.width}x{image.height}"


def is_fourth(image):
    return number_of(image) == 4


def brighter(image, rng):
    return np.asarray(image) + np.uint8(rng.integers(1, 40) + random.randrange(40) + np.random.randint(40))


def mirrored(image, mask):
    return ImageOps.mirror(image), ImageOps.mirror(mask)


def bright_parts(image):
    return (np.asarray(image)[..., 0] > 128).astype(np.float32)


def same(image):
    return image
"""


@pytest.fixture
def through(tmp_path):
    code = write(tmp_path / "mine.py", CODE)

    def rows(files, stage, *overrides, **options):
        for name, content in files.items():
            write(tmp_path / "data" / name, content)
        kind, name = next(iter(stage.items()))
        stages = json.dumps([stage | {kind: name if ":" in name else f"{code}:{name}"}])
        return inspected(tmp_path / "data", "data.frames=[5, 9]", f"data.stages={stages}", *overrides, **options)

    return rows


def frames_in(row):
    return np.split(np.asarray(Image.open(row["preview"])).astype(int), row["frames"], axis=1)


def test_a_model_stage_sees_the_whole_middle_frame_of_the_video(through):
    rows = through({"a.mp4": clip(9), "b.mp4": clip(31, size=(128, 32))}, {"caption": "numbered", "max_side": 64})
    assert [row["caption"] for row in rows.values()] == ["frame 4 of 32x32", "frame 15 of 64x16"]


def test_what_a_stage_made_of_a_gifs_first_frame_is_not_taken_for_its_middle(through, tmp_path):
    frames = [Image.new("L", (32, 32), 10 + 6 * number) for number in range(9)]
    (tmp_path / "data").mkdir()
    frames[0].save(tmp_path / "data/a.gif", save_all=True, append_images=frames[1:], duration=100)
    for setting, expected in (("data.frames=null", "frame 0"), ("data.frames=5", "frame 4")):
        rows = through({}, {"caption": "numbered"}, f"cache.path={tmp_path / 'cache'}", setting)
        assert rows["a.gif"]["caption"].startswith(expected)


def test_a_filter_at_each_use_sees_the_middle_frame_of_the_clip(through):
    rows = through({"a.mp4": clip(9), "b.mp4": clip(5)}, {"filter": "is_fourth"})
    assert [bool(row["skipped"]) for row in rows.values()] == [False, True]


def test_an_image_stage_changes_each_frame_with_the_same_random_numbers(through, tmp_path):
    files = {"a.mp4": clip(9), "b.mp4": clip(9)}
    plain = through(files, {"image": "same"}, preview=tmp_path / "plain")
    changed = through(files, {"image": "brighter"}, preview=tmp_path / "changed")
    added = [np.unique(np.subtract(frames_in(changed[name]), frames_in(plain[name]))).tolist() for name in files]
    assert [len(one) for one in added] == [1, 1] and added[0] != added[1]


def test_an_image_stage_moves_a_clips_mask_once(through, tmp_path):
    left = np.zeros((32, 32), np.uint8)
    left[:, :16] = 255
    files = {"a.mp4": clip(6), "a_mask.png": Image.fromarray(left)}
    rows = through(files, {"image": "mirrored"}, "data.mask=_mask", "data.frames=6", preview=tmp_path / "seen")
    assert np.array_equal(Image.open(rows["a.mp4"]["loss_mask_preview"]).convert("L"), left[:, ::-1])


def test_a_mask_stage_masks_a_clip_by_its_middle_frame(through, tmp_path):
    frames = videos.moving_square(9, step=2)
    rows = through({"a.mp4": videos.encoded(frames)}, {"mask": "bright_parts"}, preview=tmp_path / "seen")
    mask = np.asarray(Image.open(rows["a.mp4"]["loss_mask_preview"]).convert("L")) > 128
    assert np.argmax([np.mean(mask == (frame[..., 0] > 128)) for frame in frames]) == 4


@pytest.mark.parametrize("stage", [{"image": "same", "actors": 1}, {"control": "same"}])
def test_a_model_stage_that_makes_one_picture_skips_only_the_videos(through, stage):
    rows = through({"a.mp4": clip(9), "b.png": picture(0, (32, 32))}, stage)
    assert "mine.py:same makes one picture, and not one for each frame" in rows["a.mp4"]["skipped"]
    assert not rows["b.png"]["skipped"]


def test_a_copy_of_a_video_in_another_container_is_a_near_duplicate(through, tmp_path):
    first, second = ([np.asarray(picture(seed + number)) for number in range(5)] for seed in (0, 10))
    files = {"a.mp4": videos.encoded(first), "b.mkv": videos.encoded(first, "mkv"), "c.mp4": videos.encoded(second)}
    stage = {"filter": "orchestrator.stages:NearDuplicates", "max_similarity": 0.995}
    rows = through(files, stage | {"args": {"model": str(stage_models.tiny_dinov2(tmp_path / "dino"))}})
    assert [name for name, row in rows.items() if row["skipped"]] in (["a.mp4"], ["b.mkv"])


def test_generated_captions_are_named_as_the_videos_find_them(tmp_path):
    data, code = write(tmp_path / "data/a.mp4", clip(17)).parent, write(tmp_path / "mine.py", CODE)
    stages = f"data.stages=[{{caption: '{code}:numbered'}}]"
    assert command_here("inspect", data, stages, "data.resolution=32", "--captions-to", data) == 0
    assert inspected(data)["a.mp4"]["caption"] == "frame 8 of 32x32"
