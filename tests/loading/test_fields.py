"""What the standard fields bring to the step."""

import numpy as np
from PIL import Image

from testing.helpers import write, write_folder
from testing.inputs import inputs_of
from testing.pipelines import job_of


def test_sdxl_is_told_each_images_size_and_the_crop_that_was_cut(tiny, tmp_path):
    ramp = np.broadcast_to(np.arange(0, 240, 2, dtype=np.uint8)[None, :, None], (40, 120, 3))  # brightness is position
    write(tmp_path / "data/a.png", Image.fromarray(ramp.copy()))
    varied = ("data.default_caption=a", "data.max_aspect=1", "data.crop=random", "data.flip=true", "data.repeats=16")
    job = job_of(
        tiny("sdxl"), tmp_path / "data", tmp_path / "run", *varied, "train.batch_size=16", "train.micro_batch_size=16"
    )
    _, micro_step, inputs = inputs_of(job)
    assert inputs["frames"][:, :3].tolist() == [[40, 120, 0]] * 16 and len(set(inputs["frames"][:, 3].tolist())) > 2
    for (*_, left), pixels in zip(inputs["frames"].tolist(), micro_step.inputs["image"][:, 0, :, 0].int(), strict=True):
        first = 239 - pixels[0] if pixels[0] > pixels[-1] else pixels[0]  # in the picture as flipped
        assert abs(first / 5 - left) < 1.5  # 48 pixels wide once scaled, over 240 levels


def test_class_images_weigh_what_their_data_set_says(least_sd, photos, tmp_path):
    subject = write_folder(tmp_path / "subject", 1)
    sets = [{"path": str(subject), "repeats": 23}, {"path": str(photos), "weight": 0.25}]
    whole = ("data.max_aspect=1", "train.batch_size=46", "train.micro_batch_size=46")
    _, micro_step, inputs = inputs_of(job_of(least_sd, sets, tmp_path / "run", *whole))
    weights = {
        (name.startswith("subject"), one)
        for name, one in zip(micro_step.batch.ids, inputs["weights"].tolist(), strict=True)
    }
    assert weights == {(True, 1), (False, 0.25)}
