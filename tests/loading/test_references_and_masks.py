"""The pixels of references and masks, as the stream gives them."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.api.inspection import config_for
from orchestrator.job import Data
from orchestrator.loading.fields.reference import Reference
from orchestrator.loading.local import local_stream
from orchestrator.schedule import BucketKey, Cursor, SampleDraw
from orchestrator.sources.base import ImageRef, Sample
from orchestrator.sources.listing import list_data
from testing.edit_data import left_half, write_pairs
from testing.helpers import difference, encoded, inspected, picture, report, write

VARIED = ("data.resolution=32", "data.max_aspect=1", "data.crop=random", "data.flip=true", "data.repeats=24")


def rows(data, *overrides):
    config = config_for(str(data), overrides)
    config = replace(config, settings=replace(config.settings, epochs=1))
    batches = [one.batch for one in local_stream(config, Cursor()) if one.batch]
    return [batch.row(at) for batch in batches for at, name in enumerate(batch.ids) if name]


def shrunk(array, size):
    return Image.fromarray(array).resize(size, Image.Resampling.BICUBIC)


@pytest.mark.parametrize("resolution", [32, 16])
def test_a_reference_of_its_samples_shape_gets_its_crop_and_flip_at_any_size(tmp_path, resolution):
    write_pairs(tmp_path, [(120, 60)])
    write(tmp_path / "before/000.png", picture(0, (120, 60)).resize((250, 125)))
    found = rows(tmp_path / "after", *VARIED, "data.references=before", f"data.reference_resolution={resolution}")
    assert len({row["image"].tobytes() for row in found}) > 5
    for row in found:
        assert difference(shrunk(row["image"][:, :, ::-1], (resolution,) * 2), row["reference_0"]) < 2


def test_a_reference_of_another_shape_is_cropped_at_its_centre_and_flipped_with_its_sample(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 240, 2, dtype=np.uint8)[None, :, None], (60, 120, 3)).copy()
    write(tmp_path / "after/a.png", Image.fromarray(ramp))
    write(tmp_path / "before/a.png", Image.fromarray(ramp[:40]))
    found = rows(tmp_path / "after", *VARIED, "data.references=before")
    edges = {(row["image"][0, 0, 0] < row["image"][0, -1, 0], *row["reference_0"][0, [0, -1], 0]) for row in found}
    (_, right, left), (_, *unflipped) = sorted(edges)
    assert unflipped == [left, right] and (left, right) == pytest.approx((80, 158), abs=2)


def red_of(image):
    return image.getchannel("R")


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


SAVED_AS = {
    "grey": red_of,
    "colour": lambda image: image,
    "opaque RGBA": lambda image: image.convert("RGBA"),
    "palette": lambda image: red_of(image).convert("P"),
    "16 bits": lambda image: Image.fromarray(np.asarray(red_of(image)).astype(np.uint16) * 257),
    "white on transparent": lambda image: Image.merge("LA", [Image.new("L", image.size, 255), red_of(image)]),
    "square": lambda image: red_of(image).resize((90, 90)),
    "EXIF": lambda image: rotated(red_of(image)),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_mask_gets_its_pictures_crop_and_flip_however_it_was_saved(tmp_path, saved):
    write(tmp_path / "data/a.png", image := picture(0, (120, 60)))
    write(tmp_path / "masks/a.png", SAVED_AS[saved](image))
    found = rows(tmp_path / "data", *VARIED, "data.mask=masks")
    assert len({row["loss_mask"].tobytes() for row in found}) > 5
    assert all(difference(row["image"][:, :, 0], row["loss_mask"][:, :, 0]) < 1.5 for row in found)


def test_the_alpha_channel_gets_the_crop_and_flip_too(tmp_path):
    alpha = red_of(picture(0, (120, 60)))
    write(tmp_path / "a.png", Image.merge("LA", [Image.new("L", alpha.size, 0), alpha]))  # black, laid on white
    found = rows(tmp_path, *VARIED, "data.mask=alpha")
    assert len({row["loss_mask"].tobytes() for row in found}) > 5
    assert all(difference(255 - row["image"], row["loss_mask"]) < 1.5 for row in found)


def test_a_picture_without_alpha_is_named_or_else_trained_on_whole(tmp_path):
    write(tmp_path / "a.jpg", encoded(picture(0), "JPEG"))
    assert "no alpha channel" in inspected(tmp_path, "data.mask=alpha")["a.jpg"]["skipped"]
    assert "0 usable and 1 skipped; an epoch has 0 draws" in report(tmp_path, "data.mask=alpha")
    (row,) = rows(tmp_path, "data.mask=alpha", "data.missing_masks=white", "data.resolution=32")
    assert (row["loss_mask"] == 255).all()


def test_an_ambiguous_mask_is_named_and_a_black_one_remarked(tmp_path):
    half = left_half((60, 40))
    masks = {"turned": left_half((40, 60)), "painted": Image.merge("LA", [Image.new("L", half.size, 0), half])}
    masks |= {"labels": half.point(lambda value: value // 255), "sound": half}
    for name, mask in masks.items():
        write(tmp_path / f"data/{name}.png", picture(0, half.size))
        write(tmp_path / f"masks/{name}.png", mask)
    found = inspected(tmp_path / "data", "data.mask=masks")
    assert "it is 40 x 60 and its picture 60 x 40" in found["turned.png"]["skipped"]
    assert "black on transparent" in found["painted.png"]["skipped"]
    assert "is black, or nearly (white trains): 1 (labels.png)" in report(tmp_path / "data", "data.mask=masks")


def test_inspect_lists_and_previews_references_and_masks(tmp_path):
    write_pairs(tmp_path, [(64, 64)] * 2)
    for number, size in enumerate([(30, 90), (64, 64)]):
        write(tmp_path / f"style/{number:03d}.png", picture(9, size))
        write(tmp_path / f"masks/{number:03d}.png", left_half((64, 64)))
    options = ("data.references=[before,style]", "data.mask=masks")
    row = inspected(tmp_path / "after", *options, preview=tmp_path / "preview")["000.png"]
    assert [name.split("/")[-2:] for name in row["references"]] == [["before", "000.png"], ["style", "000.png"]]
    assert row["mask"].endswith("masks/000.png") and row["mask_mean"] == pytest.approx(0.5, abs=0.01)
    sizes = [list(Image.open(row[f"reference_{number}_preview"]).size) for number in (0, 1)]
    assert sizes == row["reference_buckets"] and sizes[0] == [32, 32] and sizes[1][0] < sizes[1][1]
    assert Image.open(row["loss_mask_preview"]).size == (32, 32)
    lines = report(tmp_path / "after", *options).splitlines()
    assert {"References: 2 samples with 2, in 2 combinations of sizes", "Masks: 2 of 2"} <= set(lines)


def test_inspect_takes_settings_alone_and_suggests_a_folder_that_is_nearly_named(tmp_path):
    path = f"data.path={write_pairs(tmp_path, [(8, 8)])}/after"
    assert config_for("data.references=before", [path]).data.references == ["before"]
    with pytest.raises(JobError, match="Give the data or a job file first"):
        config_for("data.references=before", [])
    with pytest.raises(JobError, match=r"Did you mean before\?"):
        config_for(path, ["data.references=befor"])
    with pytest.raises(JobError, match="the samples' own folder"):
        config_for(path, [f"data.references={tmp_path}/after"])


def test_tag_dropout_leaves_out_that_share_and_never_a_kept_tag_or_the_trigger(tmp_path):
    tags = [f"tag{number}" for number in range(50)]
    write(tmp_path / "a.png", picture(0))
    write(tmp_path / "a.txt", ", ".join(tags))
    options = ("data.tag_dropout=0.3", "data.keep_tags=2", "data.shuffle_variants=64", "data.trigger_word=sks")
    forms = [one.split(", ") for one in inspected(tmp_path, *options)["a.png"]["captions"]]
    assert len(forms) == 64 and all(form[:3] == ["sks", *tags[:2]] for form in forms)
    assert all(form[1:] == [tag for tag in tags if tag in form] for form in forms)
    assert np.mean([len(form) - 3 for form in forms]) / 48 == pytest.approx(0.7, abs=0.03)
    shuffled = [one.split(", ") for one in inspected(tmp_path, *options, "data.shuffle_tags=true")["a.png"]["captions"]]
    assert list(map(set, shuffled)) == list(map(set, forms)) and shuffled[1] != forms[1]


def test_a_tables_wrong_sizes_do_not_part_a_reference_from_its_picture(web, tmp_path):
    write(web.folder / "after.png", image := picture(0, (120, 60)))
    write(web.folder / "before.png", image)
    table = write(tmp_path / "a.csv", f"url,source,width,height\n{web.url}/after.png,{web.url}/before.png,60,120\n")
    found = rows(table, *VARIED, "data.references=source")
    assert found and all(np.array_equal(row["image"], row["reference_0"]) for row in found)


def test_a_reference_that_is_given_its_samples_shape_during_the_epoch_is_not_squeezed(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 240, 2, dtype=np.uint8)[:, None, None], (120, 120, 3)).copy()
    fields = dict.fromkeys(["image", "reference_0"], ImageRef("a.png", "1", width=120, height=120))
    draw = SampleDraw(Sample("a.png", (), 1, fields), None, 0.5, False, "")
    wide = Reference("reference_0").decode(encoded(Image.fromarray(ramp)), draw, BucketKey(32, 32, ((64, 16),)), None)
    assert wide[[0, -1], 0, 0] == pytest.approx((91, 147), abs=2)  # a quarter of its height


def test_masks_that_two_data_sets_find_in_one_folder_are_warned_of(tmp_path):
    for name in ("subject/1.png", "regular/1.png", "masks/1.png"):
        write(tmp_path / name, picture(0))

    def warnings(*names):
        data = Data(path=[str(tmp_path / name) for name in names], mask="masks")
        return [note for info in list_data(data).datasets for note in info.serious]

    (warning,) = warnings("subject", "regular")
    assert "another data set" in warning and warning.endswith(f"1 ({tmp_path}/masks/1.png)")
    assert not warnings("subject", "subject")


def test_stages_that_would_lose_the_mask_are_refused_or_warned_of(tmp_path, logged):
    write(tmp_path / "data/a.png", picture(0).convert("RGBA"))
    file = write(tmp_path / "mine.py", "def turn(image, mask=None):\n    return image.rotate(90)\n")
    with pytest.raises(JobError, match="no alpha channel"):
        rows(tmp_path / "data", "data.mask=alpha", f"data.stages=[{{image: '{file}:turn', actors: 1}}]")
    rows(tmp_path / "data", "data.mask=alpha", f"data.stages=[{{image: '{file}:turn'}}]")
    assert "turn is not given the masks" in "".join(logged)
