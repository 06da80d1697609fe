"""A file that links lead to again is one sample, or the listing says that it is more."""

import os

from testing.helpers import captions, encoded, inspected, picture, report, write
from tests.sources.containers import tar_of

IMAGE = encoded(picture(0, (32, 32)))


def test_links_to_listed_folders_and_files_count_once(tmp_path):
    write(tmp_path / "cats/a.png", IMAGE)
    write(tmp_path / "cats/a.txt", "a cat")
    for name, target in (("all", "cats"), ("latest", "all"), ("best.png", "cats/a.png")):
        (tmp_path / name).symlink_to(target)
    assert captions(tmp_path) == {"cats/a.png": "a cat"}
    assert "counted once, though a link leads to them again: 3" in report(tmp_path)
    assert captions(tmp_path / "latest") == captions(f"{tmp_path}/latest/*.png") == {"a.png": "a cat"}


def test_a_link_that_brings_a_caption_or_a_split_is_kept(tmp_path):
    write(tmp_path / "raw/a.png", IMAGE)
    (tmp_path / "train").symlink_to("raw")
    assert list(inspected(tmp_path, "data.split=train")) == ["train/a.png"]
    (tmp_path / "5_dog").symlink_to("raw")
    assert captions(tmp_path) == {"5_dog/a.png": "dog"}
    (tmp_path / "2_pet").symlink_to("raw")
    assert len(inspected(tmp_path)) == 2 and "trained on more than once" in report(tmp_path)


def test_two_links_to_a_file_elsewhere_are_said(tmp_path):
    write(tmp_path / "far.png", IMAGE)
    (tmp_path / "data").mkdir()
    for name in ("a.png", "b.png"):
        (tmp_path / "data" / name).symlink_to(tmp_path / "far.png")
    assert "several links lead to them: 1 (b.png is a.png)" in report(tmp_path / "data")


def test_copies_and_a_shared_caption_file_are_not_merged(tmp_path):
    for name in ("a.png", "b.png"):
        os.utime(write(tmp_path / name, IMAGE), (1, 1))
    (tmp_path / "b.txt").symlink_to(write(tmp_path / "a.txt", "both"))
    assert captions(tmp_path) == {"a.png": "both", "b.png": "both"}


def test_a_linked_shard_counts_once(tmp_path):
    (tmp_path / "latest.tar").symlink_to(write(tmp_path / "v2.tar", tar_of(("a.png", IMAGE))))
    assert list(inspected(tmp_path)) == ["v2.tar/a.png"]
