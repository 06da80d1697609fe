import json

import pytest

from testing.helpers import write
from tests.importing.test_ai_toolkit import changed
from tests.importing.test_simpletuner import SETTINGS


def test_ai_toolkits_clips_stills_expert_and_first_frames(imported, elsewhere):
    write(elsewhere / "stills/stray.mp4", b"video")
    model = {"arch": "wan22_14b_i2v", "name_or_path": "ai-toolkit/Wan2.2-I2V-A14B-Diffusers-bf16"}
    datasets = [
        {"folder_path": "whole", "num_frames": 40, "fps": 30},
        {"folder_path": "parts", "num_frames": 17, "shrink_video_to_frames": False},
        {"folder_path": "stills"},
    ]
    sample = {"num_frames": 33, "prompts": ["a --ctrl_img a.png", "b --ctrl_img b.png --frames 10", "no first frame"]}
    model["model_kwargs"] = {"train_high_noise": False}
    result = imported(
        "a.json", changed(model=model, datasets=datasets, sample=sample, train={"timestep_type": "shift"})
    )
    result.has({"model.path": "Wan-AI/Wan2.2-I2V-A14B-Diffusers", "model.expert": "low_noise"})
    result.has({"train.timesteps": "uniform", "train.timestep_shift": 3})
    assert [(one.frames, one.fps) for one in result.job.data.sets] == [([37], None), ([17], 24), ([1], None)]
    drawn = [(one["frames"], one["references"]) for one in result.job.validation.pictures]
    assert drawn == [(33, ["./a.png"]), (9, ["./b.png"])]
    changing = result.noted("changes_the_model")
    assert {"datasets[0].shrink_video_to_frames", "datasets[2].num_frames"} <= set(changing)


@pytest.mark.parametrize(("do_i2v", "task"), [(True, "image_to_video"), (False, "auto")])
def test_ai_toolkits_5b_takes_its_task_from_the_data(imported, do_i2v, task):
    datasets = [{"folder_path": "a", "auto_frame_count": True, "do_i2v": do_i2v, "resolution": 720}]
    result = imported("a.json", changed(model={"arch": "wan22_5b", "name_or_path": "a/b"}, datasets=datasets))
    result.has({"model.task": task, "data.fps": 24, "data.resolution": 704, "validation.frames": 1})
    assert result.job.data.frames[:2] == [5, 9]


@pytest.mark.parametrize(
    ("flavour", "expected"),
    [
        ("", {"model.path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "validation.frames": 81, "model.task": "auto"}),
        ("i2v-14b-2.2-high", {"model.expert": "high_noise", "validation.prompts": []}),
        ("ti2v-5b-2.2", {"model.path": "Wan-AI/Wan2.2-TI2V-5B-Diffusers", "model.task": "image_to_video"}),
    ],
)
def test_simpletuners_flavours(imported, elsewhere, flavour, expected):
    video = {"id": "a", "dataset_type": "video", "instance_data_dir": "a", "video": {"num_frames": 50, "is_i2v": True}}
    write(elsewhere / "config/backends.json", json.dumps([video, {"id": "b", "instance_data_dir": "b"}]))
    result = imported("config/config.json", SETTINGS | {"model_family": "wan", "model_flavour": flavour})
    result.has(expected)
    assert [one.frames for one in result.job.data.sets] == [[49], [1]]
