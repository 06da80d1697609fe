"""The columns that stages take by name."""

import datetime
import gzip
import json

import pytest

from orchestrator import JobError
from orchestrator.job import Data, Stage
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import list_data
from orchestrator.sources.reader import Reader
from orchestrator.sources.stage_calls import load_stage
from orchestrator.storage import Location
from testing.helpers import column, job_for, write, write_folder
from testing.in_process import train_here
from tests.sources.tables import FORMATS, written

ROWS = [
    {"Score": 5.5, "votes": 3, "title": "1984", "safe": True, "code": "007"},
    {"Score": None, "votes": -4, "title": "Emma", "safe": False, "code": "12"},
]


def data_for(path, function=None, **options):
    return Data(path=str(path), stages=[load_stage(Stage(filter=function))] if function else [], **options)


def columns_of(data, index, listing=None):
    listing = listing or list_data(data)
    reader = Reader(data, listing.datasets)
    stored = IndexCache(Location.parse(index), reader.sources)
    return [one.columns for shard in listing.shards for one in reader.samples(shard, stored.get(shard, reader.index))]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_the_same_values_also_under_an_earlier_listing(tmp_path, format):
    path, index = written(tmp_path / "set", format, ROWS), tmp_path / "index"
    listing = list_data(data_for(path))
    assert columns_of(data_for(path), index) == [None, None]
    (plain,) = index.rglob("*.gz")
    before = plain.read_bytes()
    assert {len(record) for record in json.loads(gzip.decompress(before))["records"]} == {8}  # as releases wrote them

    assert columns_of(data_for(path, lambda votes: True), index) == [{"votes": 3}, {"votes": -4}]
    mended = data_for(path, lambda code, safe, score, title, votes: True)
    expected = json.dumps([{name.lower(): cell for name, cell in row.items()} for row in ROWS], sort_keys=True)
    for _ in range(2):
        assert json.dumps(columns_of(mended, index, listing)) == expected
    assert list_data(mended).key == listing.key and plain.read_bytes() == before

    assert columns_of(data_for(path, lambda title: True, filter="votes < 0"), index) == [{"title": "Emma"}]
    with pytest.raises(JobError, match=r"has no column stars \(it has .*votes"):
        list_data(data_for(path, lambda stars: True))


@pytest.mark.parametrize("format", ["metadata.csv", "json beside", "parquet"])
def test_an_edited_value_is_never_served_from_an_index(tmp_path, format):
    data = data_for(path := written(tmp_path / "set", format, ROWS[:1]), lambda votes: True)
    assert columns_of(data, tmp_path / "index") == [{"votes": 3}]
    for file in written(tmp_path / "edited", format, [ROWS[0] | {"votes": 9}]).iterdir():
        if file.suffix != ".png":
            write(path / file.name, file.read_bytes())
    assert columns_of(data, tmp_path / "index") == [{"votes": 9}]


def test_typed_cells_arrive_as_json_has_them(tmp_path):
    row = {"cell": {"day": datetime.date(2024, 1, 2), "raw": b"\xff", "boxes": [[1.0, float("nan")]]}}
    path = written(tmp_path / "set", "parquet", [row])
    expected = {"cell": {"day": "2024-01-02", "raw": "/w==", "boxes": [[1.0, None]]}}
    assert columns_of(data_for(path, lambda cell: True), tmp_path / "index") == [expected]


def test_a_signed_address_reaches_the_stage_and_no_index(tmp_path):
    row = {"source": "https://example.invalid/a?signature=hush"}
    data = data_for(written(tmp_path / "set", "parquet", [row]), lambda source: True)
    assert [columns_of(data, tmp_path / "index") for _ in range(2)] == [[row]] * 2
    (stored,) = (tmp_path / "index").rglob("*.gz")
    assert b"hush" not in gzip.decompress(stored.read_bytes())


def test_data_without_columns_and_the_column_of_images_are_refused(tmp_path):
    with pytest.raises(JobError, match="has no column score"):
        list_data(data_for(write_folder(tmp_path / "plain", 1), lambda score: True))
    with pytest.raises(JobError, match="holds the images of"):
        list_data(data_for(written(tmp_path / "set", "parquet", ROWS), lambda IMAGE: True))


def test_a_run_carries_on_when_its_mended_stage_takes_one_more_column(sd, tmp_path):
    path = written(tmp_path / "set", "metadata.csv", ROWS * 2)

    def trained(source, steps):
        stages = f"data.stages=[{{caption: '{write(tmp_path / 'titled.py', source)}:titled'}}]"
        return train_here(job_for(sd, path, tmp_path / "run", f"train.steps={steps}", stages, "data.relist=false"))

    trained("def titled(caption, title):\n    return title.lower()", 1)
    run = trained("def titled(caption, title, votes):\n    return f'{caption} {title.lower()} {votes + 1}'", 2)
    assert column(run, "step") == [1, 2] and run.summary["captions_encoded"] == 2 + 4
