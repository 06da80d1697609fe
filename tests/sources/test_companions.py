"""Masks and control images are no samples, in folders and tars alike. Pictures that only sound like them are."""

import gzip
import json

import pytest

from orchestrator.job import Data
from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.formats import companions
from orchestrator.sources.listing import list_data
from testing.helpers import captions, encoded, inspected, job_for, picture, report, write
from testing.in_process import train_here
from tests.sources.containers import tar_of

IMAGE, OTHER = encoded(picture(0, (32, 32))), encoded(picture(1, (40, 32)))


def laid_out(root, container, files):
    if container == "tar":
        return write(root / "0.tar", tar_of(*files.items()))
    for name, content in files.items():
        write(root / name, content)
    return root


def verdicts(images, captioned=""):
    """What is left out and what is only doubted. Each is a serious remark."""
    warnings = ListingWarnings()
    left_out = companions.find(f"{images} {captioned}".split(), set(captioned.split()), warnings)
    assert warnings.counts[companions.LEFT_OUT] == len(left_out) and warnings.serious == set(+warnings.counts)
    return " ".join(sorted(left_out)), " ".join(warnings.examples.get(companions.DOUBTFUL, []))


@pytest.mark.parametrize("container", ["folder", "tar"])
@pytest.mark.parametrize(
    ("own", "others"),
    [
        ("@.jpg", "@-masklabel.png @-masklabel1.png @-condlabel.png"),
        ("@.jpg", "@.mask @.mask.png @.depth.png @.jpg.mask.png"),
        ("@.jpg", "@.hint.png @.control_image.png @.conditioning_image.jpg @.Canny.jpg @_mask.png mask_@.png"),
        ("@.target.jpg", "@.source.jpg @.mask.png"),
        ("@.edited_image.jpg", "@.original_image.jpg"),
        ("@_end.jpg", "@_start.jpg"),
        ("10_animal/@.jpg", "10_animal/mask/@.png 10_animal/_controls/@.depth.jpg masks/10_animal/@.jpg.png"),
        ("images/@.jpg", "control/@.jpg control/@_0.png conditioning_images/@.jpg depth_maps/@_depth.png"),
        ("img/5_pet/@.jpg", "conditioning_data/canny/@.jpg pet_masks/@.png"),
    ],
)
def test_what_other_trainers_put_beside_a_picture_is_left_out_and_said(tmp_path, container, own, others):
    files, folder = {}, own.rpartition("@")[0]
    for name in ("fox", "frog"):
        files |= {own.replace("@", name): IMAGE, f"{folder}{name}.txt": f"a {name}".encode()}
        files |= {other.replace("@", name): OTHER for other in others.split()}
    path, prefix = laid_out(tmp_path, container, files), "0.tar/" if container == "tar" else ""
    assert captions(path) == {prefix + own.replace("@", name): f"a {name}" for name in ("fox", "frog")}
    assert companions.LEFT_OUT in report(path)


@pytest.mark.parametrize(
    ("images", "captioned"),
    [
        ("gas_mask.jpg mask.jpg depth_of_field.jpg fox.jpg", ""),
        ("", "gas.jpg gas_mask.jpg fox.jpg"),
        ("mask/venice.jpg mask/gas.jpg hat/top.jpg", ""),
        ("mask/a.jpg mask/b.jpg mask/c.jpg hat/a.jpg", ""),
        ("with_mask/1.jpg without_mask/1.jpg", ""),
        ("fox.left.png fox.right.png", ""),
        ("fox.jpg fox_1.jpg fox_photo.jpg fox_in_a_mask.jpg fox_mask_party.jpg", ""),
        ("cat_photo_1.jpg cat_pose_2.jpg", ""),
        ("source/cats/1.jpg source/dogs/1.jpg", ""),
        ("masks/a_mask.png masks/b_mask.png", ""),
    ],
)
def test_a_word_alone_leaves_nothing_out(images, captioned):
    assert verdicts(images, captioned) == ("", "")


@pytest.mark.parametrize(
    ("images", "captioned", "doubted"),
    [
        ("gas.jpg gas_mask.jpg fox.jpg", "", "gas_mask.jpg"),
        ("hat/1.jpg face/1.jpg face_mask/1.jpg", "", "face_mask/1.jpg"),
        ("originals/a.jpg thumbnails/a.jpg", "", "originals/a.jpg"),
        ("10_hat/a.jpg 10_mask/a.png", "", "10_mask/a.png"),
        ("", "images/a.jpg control/a.jpg", "control/a.jpg"),
        ("", "a.jpg a.depth.png b.jpg b.depth.png", "a.depth.png b.depth.png"),
        ("a.xyz.png", "a.jpg", "a.xyz.png"),
        ("grey/a.png", "colour/a.png", "grey/a.png"),
    ],
)
def test_what_may_be_a_coincidence_is_trained_on_and_said(images, captioned, doubted):
    assert verdicts(images, captioned) == ("", doubted)


@pytest.mark.parametrize(
    ("images", "left_out"),
    [
        ("a.jpg b.jpg a_mask.jpg b_mask.jpg", "a_mask.jpg b_mask.jpg"),
        ("gas_mask.jpg gas_mask_mask.png", "gas_mask_mask.png"),
        ("a.frame.jpg a.hint.jpg", "a.hint.jpg"),
        ("a.source.jpg a.mask.jpg", "a.mask.jpg"),
        ("originals/1.png masks/1.png", "masks/1.png"),
        ("source/1.png target/1.png", "source/1.png"),
        ("cats/1.jpg dogs/1.jpg masks/cats/1.jpg", "masks/cats/1.jpg"),
        ("a.jpg b.jpg mask/a.jpg mask/b.jpg mask/deleted.jpg", "mask/a.jpg mask/b.jpg mask/deleted.jpg"),
    ],
)
def test_companions_are_known_without_any_caption(images, left_out):
    assert verdicts(images) == (left_out, "")


def test_onetrainers_masks_stay_out_after_a_tagger_has_captioned_them():
    assert verdicts("", "a.jpg a-masklabel.png") == ("a-masklabel.png", "")


@pytest.mark.parametrize("container", ["folder", "tar"])
def test_a_caption_of_its_own_makes_it_a_sample(tmp_path, container):
    files = {"gas.jpg": IMAGE, "gas.txt": b"gas", "gas_mask.png": OTHER}
    assert list(captions(laid_out(tmp_path, container, files)).values()) == ["gas"]
    files["gas_mask.txt"] = b"a mask"
    assert list(captions(laid_out(tmp_path, container, files)).values()) == ["gas", "a mask"]


@pytest.mark.parametrize("container", ["folder", "tar"])
@pytest.mark.parametrize(
    ("table", "row"),
    [
        (
            "metadata.jsonl",
            {"image_path": "x.png", "caption": "c", "control_path_0": "y.png", "control_path_1": "z.png"},
        ),
        ("metadata.json", {"image": "x.png", "prompt": "c", "edit_image": "y.png", "entities": [{"file": "z.png"}]}),
        ("prompt.json", {"source": "y.png", "target": "x.png", "prompt": "c", "more": ["z.png"]}),
    ],
)
def test_images_that_another_column_names_are_no_samples_and_can_be_paired(tmp_path, container, table, row):
    files = {"x.png": IMAGE, "y.png": OTHER, "z.png": OTHER, table: (2 * f"{json.dumps(row)}\n").encode()}
    path = laid_out(tmp_path / "data", container, files)
    assert list(captions(path).values()) == ["c"]
    column = next(name for name in row if row[name] == "y.png")
    (sample,) = inspected(path, f"data.control={column}", preview=tmp_path / "preview").values()
    assert (sample["skipped"], sample["width"]) == (None, 32) and sample["control_preview"]


def test_a_named_picture_is_paired_with_its_named_source(tmp_path):
    path = laid_out(tmp_path, "tar", {"a.source.png": OTHER, "a.target.png": IMAGE, "a.txt": b"c"})
    assert captions(path, "data.control=source.png") == {"0.tar/a.target.png": "c"}


def test_companions_in_a_later_tar_are_said_once(ddpm, tmp_path):
    data = write(tmp_path / "data/0.tar", tar_of(("a.png", IMAGE))).parent
    for name in ("1.tar", "2.tar"):
        write(data / name, tar_of(("a.png", IMAGE), ("a.hint.png", OTHER)))
    assert len(inspected(data)) == 3 and "(a.hint.png in 1.tar, a.hint.png in 2.tar)" in report(data)
    for output in ("run", "from its index"):
        (warning,) = train_here(job_for(ddpm, data, tmp_path / output, "train.steps=1")).summary["warnings"]
        assert "left out" in warning and "such as a.hint.png in" in warning


def test_an_index_that_took_masks_for_samples_is_made_again(tmp_path):
    data = write(tmp_path / "data/0.tar", tar_of(("a.png", IMAGE), ("a.txt", b"c"), ("a.hint.png", OTHER))).parent
    assert len(inspected(data, cache := f"cache.path={tmp_path / 'cache'}")) == 1
    (file,) = (tmp_path / "cache").rglob("*.json.gz")
    stored = json.loads(gzip.decompress(file.read_bytes()))
    (record,) = stored["records"]
    del stored["reading"]
    stored["records"] = [record[:5], ["0.tar/a.hint.png", [], *record[2:5]]]
    write(file, gzip.compress(json.dumps(stored).encode()))
    assert list(inspected(data, cache)) == ["0.tar/a.png"]


def test_companions_change_nothing_in_the_listing_of_the_pictures(tmp_path):
    laid_out(tmp_path, "folder", {"a.jpg": IMAGE, "a.txt": b"c"})
    before = list_data(Data(path=str(tmp_path))).fingerprint
    laid_out(tmp_path, "folder", {"a.mask.png": OTHER, "a.json": b'{"caption": "x"}', "captions.json": b'{"a": "y"}'})
    assert list_data(Data(path=str(tmp_path))).fingerprint == before
