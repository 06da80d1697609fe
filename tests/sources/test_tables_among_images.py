"""Where tables and loose images meet: which is the data, and how a table's cells name the files."""

import base64
import gzip
import io
import json
import pickle
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import JobError
from orchestrator.job import Data
from orchestrator.sources.listing import list_data
from testing.helpers import captions, encoded, inspected, picture, write
from tests.sources.containers import tar_of

IMAGE = encoded(picture(0, (32, 32)))
BASE64 = base64.b64encode(IMAGE).decode()
EXPECTED = {"7.png": "a fox", "8.png": "a frog"}


@pytest.fixture
def data(tmp_path):
    for name in EXPECTED:
        write(tmp_path / "data" / name, IMAGE)
    return tmp_path / "data"


def table(file, rows):
    name = file.name.removesuffix(".gz")
    if name.endswith(".parquet"):
        pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), buffer := io.BytesIO())
        content = buffer.getvalue()
    else:
        content = (json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows))).encode()
    return write(file, content if name == file.name else gzip.compress(content))


def rows_with(column, cell=lambda name: name):
    return [{column: cell(name), "text": text} for name, text in EXPECTED.items()]


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.parquet"])
@pytest.mark.parametrize(
    "rows",
    [
        rows_with("image", lambda name: {"bytes": None, "path": name}),
        rows_with("images", lambda name: [name]),
        rows_with("file_name", lambda name: int(name[0])),
        [row | {"set_id": "zoo"} for row in rows_with("object_id", lambda name: name[0])],
    ],
    ids=["struct", "list", "number", "id"],
)
def test_a_metadata_file_names_its_images_in_other_ways(data, name, rows):
    table(data / name, rows)
    assert captions(data) == EXPECTED


def test_two_columns_that_both_name_files_are_refused_until_one_is_chosen(data):
    table(data / "metadata.jsonl", [row | {"parent_id": "7"} for row in rows_with("id", lambda name: name[0])])
    with pytest.raises(JobError, match=r"data.image_column"):
        inspected(data)
    assert captions(data, "data.image_column=id") == EXPECTED


@pytest.mark.parametrize("name", ["list.json", "list.json.gz", "list.parquet.gz", "catalogue.jsonl"])
def test_a_table_as_the_path_gives_only_the_images_that_it_names(data, name):
    write(data / "other.png", IMAGE)
    write(data / "7.txt", "not this")
    assert captions(table(data / name, rows_with("image", lambda name: name[0]))) == EXPECTED


def test_files_without_a_suffix_stay_rows_of_their_table(data):
    write(data / "7", IMAGE)
    assert captions(table(data / "t.jsonl", [{"path": "7", "text": "c"}])) == {"t.jsonl:0": "c"}
    assert not captions(table(data / "t.jsonl", [{"path": "a\0", "text": "c"}, {"path": "a" * 300, "text": "c"}]))


def test_json_with_images_in_it_is_refused_and_is_read_as_json_lines(data):
    rows = [{"image": BASE64, "text": "c"}]
    with pytest.raises(JobError, match=r"names no image .* ends in .jsonl"):
        inspected(table(data / "t.json", rows))
    assert captions(table(data / "t.jsonl", rows)) == {"t.jsonl:0": "c"}


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("metadata.jsonl", BASE64),
        ("train.jsonl.gz", BASE64),
        ("metadata.parquet", IMAGE),
        ("train.parquet", [[[9, 9, 9]] * 32] * 32),
    ],
    ids=range(4),
)
def test_images_in_cells_outrank_previews_but_not_captioned_images(data, name, cell):
    table(data / name, [{"image": cell, "label": "c"}])
    assert captions(data, "data.caption_column=label") == {f"{name}:0": "c"}
    if name.startswith("train"):
        write(data / "7.txt", "own")
        assert captions(data) == {"7.png": "own", "8.png": None}


def test_pickled_captions_in_a_metadata_file_are_refused_and_other_pickles_are_not(data):
    pickled = pa.field("text", pa.binary(), metadata={"ARROW:extension:name": "ray.data.arrow_pickled_object"})
    schema = pa.schema([("file_name", pa.string()), pickled, ("title", pa.string())])
    rows = [{"file_name": name, "text": pickle.dumps(text), "title": text} for name, text in EXPECTED.items()]
    table(data / "metadata.parquet", pa.Table.from_pylist(rows, schema))
    with pytest.raises(JobError, match=r"'text' of .* holds pickled objects"):
        inspected(data)
    assert captions(data, "data.caption_column=title") == EXPECTED


def test_a_named_json_key_outranks_a_text_file(data):
    write(data / "7.json", '{"long": "a fox"}')
    write(data / "8.json", "{}")
    write(data / "7.txt", "tags")
    write(data / "8_caption.txt", "a frog")
    assert captions(data, "data.caption_column=long") == EXPECTED
    assert captions(data)["7.png"] == "tags"


def test_a_broken_json_file_among_those_with_captions_skips_its_image(data):
    write(data / "7.json", '{"caption": "a fox",}')
    assert captions(data) == dict.fromkeys(EXPECTED)
    write(data / "8.json", '{"caption": "a frog"}')
    assert inspected(data)["7.png"]["skipped"] == "its caption file is not a valid JSON object"


def test_a_metadata_file_beside_uncaptioned_tars_is_warned_of_until_it_is_inside(tmp_path):
    file = table(tmp_path / "metadata.jsonl", rows_with("file_name"))
    members = [(name, IMAGE) for name in EXPECTED]
    write(tmp_path / "0.tar", tar_of(*members))
    (warning,) = list_data(Data(path=str(tmp_path))).datasets[0].serious
    assert "put one inside each tar" in warning and "metadata.jsonl" in warning
    write(tmp_path / "0.tar", tar_of(*members, (file.name, file.read_bytes())))
    assert not list_data(Data(path=str(tmp_path))).datasets[0].serious
    assert list(captions(tmp_path).values()) == list(EXPECTED.values())


def test_a_tar_with_the_columns_of_diffusers_controlnet_script(tmp_path):
    members = [("a.pixel_values.png", IMAGE), ("a.conditioning_pixel_values.png", IMAGE), ("a.txt", b"c")]
    assert captions(write(tmp_path / "0.tar", tar_of(*members))) == {"0.tar/a.pixel_values.png": "c"}


def test_json_that_does_not_fit_in_memory_is_refused_and_is_read_as_json_lines(data):
    table(data / "metadata.json", rows_with("image"))
    short_of_memory = mock.patch.object(json.JSONDecoder, "raw_decode", side_effect=MemoryError)
    with short_of_memory, pytest.raises(JobError, match=r"too little memory .* Write it as metadata.jsonl"):
        list_data(Data(path=str(data)))
    table(data / "metadata.jsonl", rows_with("image"))
    assert captions(data) == EXPECTED


def test_a_long_file_of_captions_finds_the_few_images_that_are_there(data):
    absent = [{"image": f"x{number}.png", "text": "c"} for number in range(3000)]
    table(data / "captions.json", [absent[0], *rows_with("image"), *absent])
    assert captions(data) == EXPECTED
