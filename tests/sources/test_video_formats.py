"""Videos among stills, in every format. A video has as many frames as tell it from the others."""

import base64
import gzip
import json

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.job import Data
from orchestrator.sources.changes import Comparison
from orchestrator.sources.formats import thumbnails, unread_videos
from orchestrator.sources.listing import list_data
from testing import videos
from testing.helpers import encoded, inspected, picture, write
from tests.sources.clips import clip
from tests.sources.containers import database, tar_of
from tests.sources.tables import as_csv, as_jsonl

FRAMES = "data.frames=[5, 9]"
STILL = encoded(picture(0, (32, 32)), "JPEG")
FILES = {"long.mp4": clip(9), "short.webm": clip(5, "webm"), "still.jpg": STILL}
EXPECTED = {"a long": 9, "a short": 5, "a still": 1}


def files_in(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def caption_of(name):
    return f"a {name.partition('.')[0]}"


def frames_by(key, data, *overrides):
    """Of each sample, once it is decoded."""
    rows = inspected(data, FRAMES, *overrides).values()
    assert not [row for row in rows if row["skipped"]]
    assert len({row[key] for row in rows}) == len(rows)
    return {row[key]: row.get("frames", 1) for row in rows}


def notes(path, **options):
    return "\n".join(list_data(Data(path=str(path), **options)).datasets[0].notes)


def parquet(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file


def linked(column, prefix="", **more):
    return [{column: prefix + name, "text": caption_of(name), **more} for name in FILES]


def held(column, cell=bytes, **more):
    return [{column: cell(content), "text": caption_of(name), **more} for name, content in FILES.items()]


def with_caption_files():
    return FILES | {f"{name.partition('.')[0]}.txt": caption_of(name).encode() for name in FILES}


def saved_by_datasets(folder):
    import datasets

    features = datasets.Features(video=datasets.Video(decode=False), text=datasets.Value("string"))
    rows = held("video", lambda content: {"bytes": content, "path": None})
    datasets.Dataset.from_list(rows, features).save_to_disk(folder)
    return folder


def in_folder(files):
    return lambda folder: files_in(folder, files)


def beside_files(name, content):
    """With the table as `data.path`."""
    return lambda folder: write(files_in(folder, FILES) / name, content)


TAR = tar_of(*with_caption_files().items())
LINES = {"videos.txt": "".join(f"videos/{name}\n" for name in FILES), "prompts.txt": "\n".join(EXPECTED)}
IN_VIDEOS = {f"videos/{name}": content for name, content in FILES.items()}
EITHER = [
    {"video_path" if "jpg" not in name else "image_path": name, "caption": caption_of(name)} for name in sorted(FILES)
]
LAYOUTS = {
    "caption files": in_folder(with_caption_files()),
    "kohya": in_folder({f"1_{caption_of(name)}/{name}": content for name, content in FILES.items()}),
    "videofolder": in_folder(FILES | {"metadata.csv": as_csv(linked("file_name"))}),
    "video column": in_folder(FILES | {"metadata.jsonl": as_jsonl(linked("video"))}),
    "names without endings": in_folder(
        IN_VIDEOS | {"metadata.csv": as_csv([{"id": caption[2:], "text": caption} for caption in EXPECTED])}
    ),
    "media_path in a list": in_folder(IN_VIDEOS | {"dataset.json": json.dumps(linked("media_path", "videos/"))}),
    "a column each": in_folder(FILES | {"metadata.jsonl": as_jsonl(EITHER)}),
    "line lists": in_folder(IN_VIDEOS | LINES),
    "videos.txt": lambda folder: files_in(folder, IN_VIDEOS | LINES) / "videos.txt",
    "pattern": lambda folder: files_in(folder, with_caption_files() | {"other.mov": clip(9)}) / "*.{mp4,webm,jpg}",
    "csv": beside_files("a.csv", as_csv(linked("video_path"))),
    "jsonl with a column each": beside_files("a.jsonl", as_jsonl(EITHER)),
    "base64": lambda folder: write(
        folder / "a.jsonl", as_jsonl(held("video", lambda it: base64.b64encode(it).decode()))
    ),
    "tar": in_folder({"a.tar": TAR}),
    "tar.gz": in_folder({"a.tar.gz": gzip.compress(TAR)}),
    "tar of a folder": in_folder({"a.tar": tar_of(*FILES.items(), ("metadata.csv", as_csv(linked("video")).encode()))}),
    "parquet": lambda folder: parquet(folder / "a.parquet", held("mp4")).parent,
    "parquet of paths": lambda folder: parquet(files_in(folder, FILES) / "a.parquet", linked("video")).parent,
    "parquet of structs": lambda folder: parquet(
        files_in(folder, FILES) / "a.parquet",
        [row | {"video": {"bytes": None, "path": row["video"]}} for row in linked("video")[:1]]
        + held("video", lambda content: {"bytes": content, "path": "gone.mp4"})[1:],
    ),
    "parquet with a column each": lambda folder: parquet(
        folder / "a.parquet",
        [row | {"image": None} for row in held("video")[:2]] + [{"image": STILL, "text": "a still"}],
    ),
    "arrow": saved_by_datasets,
    "lmdb": lambda folder: database(folder, with_caption_files()),
    "lmdb of maps": lambda folder: database(folder, {row["text"]: msgpack.packb(row) for row in held("video")}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_videos_are_read_among_stills(tmp_path, layout):
    assert frames_by("caption", LAYOUTS[layout](tmp_path / "data")) == EXPECTED


@pytest.mark.parametrize("layout", ["caption files", "line lists", "csv", "tar", "parquet of structs", "lmdb"])
def test_they_are_read_from_object_storage(tmp_path, s3, layout):
    path = LAYOUTS[layout](tmp_path / "data")
    remote = s3.upload(tmp_path / "data", layout.replace(" ", "-")) + str(path).removeprefix(str(tmp_path / "data"))
    assert frames_by("caption", remote) == EXPECTED


def test_a_table_of_urls_with_stated_sizes_and_thumbnails(tmp_path, web):
    files_in(web.folder, FILES)
    rows = linked("contentUrl", f"{web.url}/", width=32, height=32, image_url=f"{web.url}/still.jpg")
    assert frames_by("caption", write(tmp_path / "a.csv", as_csv(rows))) == EXPECTED


def test_a_copy_of_a_hub_data_set_gives_its_split(tmp_path):
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n  - {split: train, path: train/*}\n---"
    files = {f"train/{name}": one for name, one in (FILES | {"metadata.csv": as_csv(linked("file_name"))}).items()}
    assert frames_by("caption", files_in(tmp_path, files | {"test/a.mp4": clip(9), "README.md": card})) == EXPECTED


def test_one_video_is_a_data_set(tmp_path):
    path = files_in(tmp_path, with_caption_files()) / "long.mp4"
    assert frames_by("caption", path) == {"a long": 9}
    with pytest.raises(JobError, match=r"use a video model or set data\.frames"):
        notes(path)


def test_a_video_is_known_by_its_content_and_other_containers_are_named(tmp_path):
    files_in(tmp_path, {"a.MOV": clip(9), "b": clip(5), "c.gif": clip(9, "gif"), "a.LRV": clip(9), "d.wmv": b"0&\xb2u"})
    assert frames_by("id", tmp_path) == {"a.MOV": 9, "b": 5, "c.gif": 9}
    assert (
        f"{unread_videos.OTHER_CONTAINERS}: 1 (d.wmv)"
        in list_data(Data(path=str(tmp_path), frames=5)).datasets[0].serious
    )


THUMBNAILS = ["a.jpg", "a.mp4.png", "a.gif", "a-poster.jpg", "a.small.jpg", "thumb_a.jpg", "thumbnails/a.jpg"]


@pytest.mark.parametrize("container", ["folder", "tar"])
def test_thumbnails_are_left_out_unless_they_have_a_caption_of_their_own(tmp_path, container):
    files = dict.fromkeys([*THUMBNAILS, "b.jpg", "cats/a.jpg", "a_2.jpg"], STILL) | {"a.mp4": clip(9), "b.mp4": clip(5)}
    files |= {"a.txt": b"clip a", "b.json": b'{"text": "clip b"}', "b.jpg.txt": b"still b"}
    files_in(tmp_path, {"t.tar": tar_of(*files.items())} if container == "tar" else files)
    found = {name.removeprefix("t.tar/"): row["caption"] for name, row in inspected(tmp_path, FRAMES).items()}
    assert found == {"a.mp4": "clip a", "b.mp4": "clip b", "b.jpg": "still b", "cats/a.jpg": None, "a_2.jpg": None}
    (warning,) = [one for one in list_data(Data(path=str(tmp_path), frames=5)).datasets[0].serious if "thumb" in one]
    assert warning.startswith(f"{thumbnails.LEFT_OUT}: {len(THUMBNAILS)} (")


def test_a_row_without_an_ending_means_the_video_and_not_its_thumbnail(tmp_path):
    files_in(tmp_path, {"a.mp4": clip(9), "a.jpg": STILL, "metadata.csv": "file_name,text\na,clip a"})
    assert frames_by("id", tmp_path) == {"a.mp4": 9}


def test_a_database_leaves_out_the_image_of_a_video(tmp_path):
    database(tmp_path, {"video-1": clip(9), "image-1": STILL, "text-1": b"one", "image-2": STILL, "text-2": b"two"})
    assert frames_by("caption", tmp_path) == {"one": 9, "two": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"image": "cover.jpg", "video": "a.mp4"},
        {"file_name": "cover.jpg", "video_file_name": "a.mp4"},
        {"image": "cover.jpg", "path": "a.mp4"},
        {"file_name": "a.mp4", "video_url": "https://example.invalid/b.mp4"},
        {"path": "a.mp4", "video": "dQw4w9"},
        {"video": "a.mp4", "depth_video": "b.mp4"},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("table", ["", "metadata.csv"])
def test_the_column_with_the_videos_is_chosen(tmp_path, row, table):
    files = {
        name: STILL if "jpg" in name else clip(9 if name == "a.mp4" else 5)
        for name in row.values()
        if name[1:2] in ".o"
    }
    files_in(tmp_path, files | {"metadata.csv": as_csv([row | {"text": "one"}])})
    assert frames_by("caption", tmp_path / table) == {"one": 9}


def test_stills_are_not_given_up_for_the_video_that_they_came_from(tmp_path):
    row = {"image": STILL, "origin": "a.mp4", "source_video": "a.mp4", "path": "gone.mp4", "text": "one"}
    assert frames_by("caption", parquet(files_in(tmp_path, {"a.mp4": clip(9)}) / "a.parquet", [row])) == {"one": 1}


def test_thumbnails_do_not_stand_in_for_videos_that_were_not_downloaded(tmp_path):
    table = parquet(tmp_path / "a.parquet", [{"image": STILL, "video": "gone.mp4", "text": "one"}])
    assert "gone.mp4" in inspected(table, FRAMES)["a.parquet:0"]["skipped"]


def test_a_row_that_lacks_its_video_is_skipped_and_its_thumbnail_is_not_trained_on(tmp_path):
    rows = [{"video": video, "image": STILL, "text": "one"} for video in (clip(9), None)]
    found = inspected(table := parquet(tmp_path / "a.parquet", rows), FRAMES)
    assert [(row.get("frames"), bool(row["skipped"])) for row in found.values()] == [(9, False), (None, True)]
    assert frames_by("id", table, "data.image_column=image") == {"a.parquet:0": 1, "a.parquet:1": 1}


def test_two_columns_of_videos_need_a_choice(tmp_path):
    with pytest.raises(JobError, match=r"any of left, right could be meant\. Choose with data\.image_column"):
        notes(parquet(tmp_path / "a.parquet", [{"left": clip(9), "right": clip(5)}]), frames=5)


@pytest.mark.parametrize(
    ("names", "prompts", "expected"),
    [
        ("\ufeffa.mp4\r\nb.mp4\r\n\r\n", "one\r\ntwo", ["one", "two"]),
        ("a.mp4\nb.mp4\n", "one\n\ntwo\n", ["one", "two"]),
        ("a.mp4\nb.mp4\n", "\ntwo\n", [None, "two"]),
        ("a.mp4\nb.mp4\n", 'one\u2028more, "and"\ntwo', ['one\u2028more, "and"', "two"]),
    ],
)
def test_lists_pair_by_line(tmp_path, names, prompts, expected):
    lists = {"videos.txt": names, "prompt.txt": prompts, "images.txt": "images/1.jpg\nimages/2.jpg"}
    files_in(tmp_path, lists | {"a.mp4": clip(9), "b.mp4": clip(5), "images/1.jpg": STILL, "images/2.jpg": STILL})
    assert [row["caption"] for row in inspected(tmp_path, FRAMES).values()] == expected


def test_lists_of_different_lengths_are_refused(tmp_path):
    files_in(tmp_path, {"videos.txt": "a.mp4\nb.mp4", "prompts.txt": "one\nand more\ntwo", "a.mp4": clip(9)})
    with pytest.raises(JobError, match=r"videos.txt has 2 lines, and \S+prompts.txt has 3"):
        notes(tmp_path, frames=5)


@pytest.mark.parametrize("container", ["folder", "tar"])
@pytest.mark.parametrize(("name", "setting"), [("masks/a.png", "masks"), ("a_mask.png", "_mask"), ("a.png", "png")])
def test_a_still_masks_a_clip(tmp_path, container, name, setting):
    files = {"a.mp4": clip(9), "a.txt": b"one", name: encoded(Image.new("L", (32, 32), 51))}
    files_in(tmp_path, {"t.tar": tar_of(*files.items())} if container == "tar" else files)
    (row,) = inspected(tmp_path, FRAMES, f"data.mask={setting}").values()
    assert (row["caption"], row["frames"], row["mask_mean"]) == ("one", 9, 0.2)


def test_a_video_is_no_mask(tmp_path):
    files_in(tmp_path, {"a.mp4": clip(9), "a.txt": "one", "masks/a.mp4": clip(9)})
    assert frames_by("id", tmp_path) == {"a.mp4": 9}
    with pytest.raises(JobError, match="A video cannot be one"):
        notes(tmp_path, frames=5, mask="masks")
    write(tmp_path / "metadata.csv", "video,alpha_matte\na.mp4,masks/a.mp4")
    assert "still" in inspected(tmp_path, FRAMES, "data.mask=alpha_matte")["a.mp4"]["skipped"]


def test_without_frames_the_videos_change_nothing_and_are_named(tmp_path):
    files_in(tmp_path, {"a.jpg": STILL, "a.txt": "one", "b.gif": clip(9, "gif")})
    before = list_data(Data(path=str(tmp_path)))
    files_in(tmp_path, {"a.mp4": clip(9), "c.webm": clip(5, "webm"), "videos.txt": "a.mp4", "prompts.txt": "two"})
    assert list_data(Data(path=str(tmp_path))).key == before.key
    assert f"{unread_videos.PASSED_OVER}: 2 (a.mp4, c.webm)" in notes(tmp_path)
    assert [(row["caption"], "frames" in row) for row in inspected(tmp_path).values()] == [
        ("one", False),
        (None, False),
    ]


ONLY = {
    "folder": in_folder({"a.mp4": clip(9)}),
    "with thumbnails": in_folder({"a.mp4": clip(9), "a.jpg": STILL}),
    "videofolder": in_folder({"a.mp4": clip(9), "metadata.csv": "file_name,text\na.mp4,one"}),
    "video column": in_folder({"a.mp4": clip(9), "metadata.csv": "video,text\na.mp4,one"}),
    "beside a table": in_folder({"a.mp4": clip(9), "captions.csv": "path,text\na.mp4,one"}),
    "videos.txt": lambda folder: files_in(folder, {"a.mp4": clip(9), "videos.txt": "a.mp4", "prompts.txt": "one"}),
    "tar": in_folder({"a.tar": tar_of(("a.mp4", clip(9)))}),
    "parquet": lambda folder: parquet(folder / "a.parquet", [{"video": clip(9)}]),
    "parquet of paths": lambda folder: parquet(files_in(folder, {"a.mp4": clip(9)}) / "a.parquet", [{"path": "a.mp4"}]),
    "lmdb": lambda folder: database(folder, {"1": clip(9)}),
    "lmdb of maps": lambda folder: database(folder, {"1": msgpack.packb({"video": clip(9)})}),
}


@pytest.mark.parametrize("layout", ONLY)
def test_a_data_set_of_videos_asks_for_frames(tmp_path, layout):
    try:
        said = notes(ONLY[layout](tmp_path / "data"))
    except JobError as error:
        said = str(error)
    assert unread_videos.ONLY_VIDEOS in said


def test_changes_are_reported_by_video(tmp_path):
    data = Data(path=str(files_in(tmp_path, with_caption_files())), frames=5)
    before = list_data(data)
    files_in(tmp_path, {"long.mp4": clip(20), "new.mkv": clip(5, "mkv"), "short.jpg": STILL})
    assert str(Comparison(data, before, list_data(data)).changes) == "1 added (new.mkv), 1 changed (long.mp4)"


def test_a_stored_index_follows_frames(tmp_path):
    root = files_in(tmp_path / "data", {"t.tar": tar_of(("a.mp4", clip(9)), ("b.gif", clip(9, "gif")))})
    for settings, expected in [((), [None]), ((FRAMES,), [9, 9]), (("data.frames=5",), [5, 5]), ((), [None])]:
        rows = inspected(root, f"cache.path={tmp_path / 'cache'}", *settings)
        assert [row.get("frames") for row in rows.values()] == expected
    assert list((tmp_path / "cache/index").rglob("*.gz"))


def test_a_tar_of_large_videos_is_counted_without_reading_them(tmp_path, s3):
    large = videos.encoded(
        np.random.default_rng(0).integers(0, 256, (5, 256, 256, 3), np.uint8), qp="0", preset="ultrafast"
    )
    assert len(large) > 1 << 19
    members = [(f"{number}.{end}", one) for number in range(24) for end, one in (("mp4", large), ("txt", b"noise"))]
    remote = s3.upload(files_in(tmp_path / "data", {"a.tar": tar_of(*members)}), "large")
    s3.control()
    (info,) = list_data(Data(path=remote, frames=5)).datasets
    assert (info.samples, info.captioned) == (24, True)
    assert s3.control()["bytes"] < 2 * len(large)


def test_a_video_that_is_not_read_leaves_a_table_of_links_as_it_is(tmp_path):
    write(tmp_path / "a.jpg", STILL)
    rows = [{"image": "a.jpg", "text": "a"}, {"image": base64.b64encode(clip(9)).decode(), "text": "b"}]
    for table in (write(tmp_path / "a.csv", as_csv(rows)), parquet(tmp_path / "a.parquet", rows)):
        for frames in (None, [9]):
            (shard,) = list_data(Data(path=str(table), frames=frames)).shards
            assert shard.sequential == bool(frames)
        still, video = inspected(table).values()
        assert not still["skipped"] and "set data.frames" in video["skipped"]


def test_a_column_named_clip_may_be_a_caption_with_bare_commas(tmp_path):
    write(tmp_path / "a.jpg", STILL)
    (row,) = inspected(write(tmp_path / "a.csv", "image,clip\na.jpg,a fox, red\n"), "data.caption_column=clip").values()
    assert row["caption"] == "a fox, red"
