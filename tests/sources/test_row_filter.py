"""`data.filter`: its language, each format under it, and what it spares."""

import datetime
import decimal
import io
import json
import random
import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import JobError
from orchestrator.api.inspection import config_for
from orchestrator.cache.keys import identity
from orchestrator.job import Data
from orchestrator.sources.changes import Comparison
from orchestrator.sources.filtering import selection
from orchestrator.sources.formats import parquet
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import list_data
from orchestrator.sources.reader import Reader
from orchestrator.storage import Location, location
from testing import hub
from testing.helpers import captions, column, counting, epoch_of, inspected, job_for, report, write, write_folder
from testing.in_process import train_here
from tests.sources.containers import database, tar_of
from tests.sources.tables import FORMATS, IMAGES, as_csv, as_jsonl, written

ROWS = [{"score": None if n == 21 else n / 2, "lang": ["en", "de", "fr"][n % 3]} for n in range(24)]
WANTED = "score > 5.5 and lang in ('en', 'de')"
KEPT = ["12", "13", "15", "16", "18", "19", "22"]


def setting(condition):
    return f"data.filter={json.dumps(condition)}"


def indexed(path, condition=None, folder=None):
    """By caption, each sample's id and what its cache keys know of its image."""
    listing = list_data(data := Data(path=str(path), filter=condition))
    reader, found = Reader(data, listing.datasets), {}
    for shard in listing.shards:
        stored = folder and IndexCache(Location.parse(folder), reader.sources)
        for one in stored.get(shard, reader.index) if stored else reader.index(shard):
            assert not one.skipped
            assert reader.read(shard, one.fields["image"]) == IMAGES[int(one.captions[0])]
            found[one.captions[0]] = one.id, identity(reader.sources[0], one.fields["image"])
    return found


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_keeps_the_same_rows_under_their_ids_and_keys(tmp_path, format):
    path, index = written(tmp_path / "set", format, ROWS), tmp_path / "index"
    whole = indexed(path, None, index)
    assert len(whole) == 24
    for _ in range(2):
        assert indexed(path, WANTED, index) == {caption: whole[caption] for caption in KEPT}
        assert list(indexed(path, "score is null", index)) == ["21"]
    assert indexed(path, None, index) == whole
    said = report(path, setting(WANTED))
    assert "data.filter keeps 7 of 24 rows (29.2%)" in said and "7 usable and 0 skipped; an epoch has 7 draws" in said
    assert list_data(Data(path=str(path), filter=WANTED)).datasets[0].samples == 7
    for condition, message in {
        "scor > 1": r"names 'scor', but .* has the columns .*score",
        "lang > 1": r"takes 'lang' as a number, but .* float\(lang\)",
        "score > 99": r"keeps none of the 24 rows",
    }.items():
        with pytest.raises(JobError, match=message):
            list_data(Data(path=str(path), filter=condition))


def test_data_without_columns_is_refused_and_each_set_may_have_its_own_filter(tmp_path):
    plain = write_folder(tmp_path / "plain", 2)
    tar = write(tmp_path / "a.tar", tar_of(("a.png", IMAGES[0]), ("a.txt", b"a")))
    for path in (plain, tar, database(tmp_path / "db", {"image-1": IMAGES[0]})):
        with pytest.raises(JobError, match=r"needs columns, and the samples of .* have none"):
            list_data(Data(path=str(path), filter=WANTED))
    table = str(written(tmp_path / "set", "parquet", ROWS))
    sets = [table, {"path": table, "filter": "lang = 'fr'"}]
    assert list_data(Data(path=[sets[1], str(plain)])).datasets[1].samples == 2
    assert [one.samples for one in list_data(Data(path=sets, filter=WANTED)).datasets] == [7, 8]


def test_a_hub_data_set_is_filtered(tmp_path):
    with hub.server(tmp_path / "home") as server:
        server.repositories["owner/set"] = written(tmp_path / "set", "parquet", ROWS)
        assert list(captions("owner/set", setting(WANTED)).values()) == KEPT


def numbers(path, condition):
    """Of the rows that a listing keeps."""
    listing = list_data(data := Data(path=str(path), filter=condition))
    source = Reader(data, listing.datasets).sources[0]
    return [int(name.rpartition(":")[2]) for shard in listing.shards for name in source.ids(shard)]


def table_of(folder, suffix, columns, **options):
    columns = {"url": [f"{n}.png" for n in range(len(next(iter(columns.values()))))]} | columns
    if suffix == "parquet":
        pq.write_table(pa.table(columns), folder / "a.parquet", **options)
        return folder / "a.parquet"
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return write(folder / f"a.{suffix}", as_csv(rows) if suffix == "csv" else as_jsonl(rows))


def random_condition(rng, depth=0):
    if depth < 3 and rng.random() < 0.6:
        parts = random_condition(rng, depth + 1), random_condition(rng, depth + 1)
        return rng.choice(["({} AND {})", "({} OR {})", "NOT ({})"]).format(*parts)
    sign, maybe, number = rng.choice(["=", "<>", "<", "<=", ">", ">="]), rng.choice(["", "NOT"]), rng.randrange(-1, 11)
    return rng.choice(
        [
            f"a {sign} {number}",
            f"{number}.5 {sign} a",
            f"x {sign} {number / 2}",
            f"a {sign} x",
            f"x / a {sign} 0.5",
            f"s {sign} 'k{number}'",
            f"a {maybe} IN ({number}, 3)",
            f"x {maybe} BETWEEN 1 AND {number}",
            f"s {maybe} LIKE '_{number}%'",
            f"{rng.choice('axs')} IS {maybe} NULL",
            "flag",
        ]
    )


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_random_conditions_keep_what_sqlite_keeps(tmp_path, suffix):
    """The columns rise, so that statistics rule many groups out."""
    rng = random.Random(suffix)
    rising = {"a": lambda n: n // 4, "x": lambda n: n // 3 / 2, "s": lambda n: f"k{n // 4}", "flag": lambda n: n > 17}
    columns = {name: [None if rng.random() < 0.2 else of(n) for n in range(40)] for name, of in rising.items()}
    path, oracle = table_of(tmp_path, suffix, columns, row_group_size=3), sqlite3.connect(":memory:")
    oracle.execute("CREATE TABLE t (a, x, s, flag)")
    oracle.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", zip(*columns.values(), strict=True))
    for condition in (random_condition(rng) for _ in range(80)):
        if expected := [n for (n,) in oracle.execute(f"SELECT rowid - 1 FROM t WHERE {condition}")]:
            assert numbers(path, condition) == expected, condition
        else:
            with pytest.raises(JobError, match="keeps none"):
                numbers(path, condition)
    oracle.close()


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_spellings(tmp_path, suffix):
    columns = {
        "AESTHETIC_SCORE": [1.0, 6.0, float("nan")],
        "class": ["it's", "A Cat", None],
        "p (nsfw)": [0, 1, 2],
        "meta": [{"size": {"w": 1}, "by": "x"}, {"size": {"w": 9}, "by": "y"}, None],
        "a.b": ["7", "many", "9"],
        "tags": [["cat", "dog"], [], None],
        "hash": [2**62 + 1, 2**62, 3],
        "ok": [True, False, None],
    }
    path = table_of(tmp_path, suffix, columns, row_group_size=1)
    for condition, expected in {
        "aesthetic_score != 1": [1],
        "aesthetic_score == None": [2],
        "0 < aesthetic_score <= 1": [0],
        "(aesthetic_score > 0) & ~(ok)\n| hash == 3": [1, 2],
        "class = 'it''s'": [0],
        'class in ("it\'s")': [0],
        "'cat' in lower(class)": [1],
        "class ILIKE 'a c%' or class.endswith('s')": [0, 1],
        "len(class) > 4": [1],
        "`p (nsfw)` > -1 and max(`p (nsfw)`, 1) * 2 - abs(-1) < 2": [0, 1],
        "meta.size.w > 5 and meta['by'] == \"y\"": [1],
        "meta.size.w is null": [2],
        "float(a.b) > 8": [2],
        "'cat' in tags": [0],
        "'cat' not in tags and len(tags) = 0": [1],
        f"hash == {2**62 + 1}": [0],
        "hash % 2 == 1 and hash > 0.5 and hash < 99999999999999999999999": [0, 2],
        "ok is not true": [1, 2],
    }.items():
        assert numbers(path, condition) == expected, condition


def test_parquet_types(tmp_path):
    days = [datetime.datetime(2024, 1, day, tzinfo=datetime.UTC) for day in (1, 2)]
    labels = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    columns = {
        "url": ["a.png", "b.png"],
        "single": pa.array([5.0, 5.1], pa.float32()),
        "unsigned": pa.array([1, 2**64 - 1], pa.uint64()),
        "small": pa.array([1, 127], pa.int8()),
        "price": [decimal.Decimal("0.10"), decimal.Decimal("0.30")],
        "category": pa.array(["z", "b"]).dictionary_encode(),
        "taken": days,
        "day": [one.date() for one in days],
        "label": [0, 1],
        "empty": [None, None],
    }
    pq.write_table(pa.table(columns, metadata=labels), path := tmp_path / "a.parquet", row_group_size=1)
    conditions = ["single >= 5.1", "unsigned > 2 and unsigned > -1", "small + small > 200 and small < 1000"]
    conditions += ["price = 0.3", "category = 'b'", "taken > '2024-01-02 00:30+01:00'", "day >= '2024-01-02'"]
    for condition in [*conditions, "label = 'dog'", "label = 1 or empty = 'x'"]:
        assert numbers(path, condition) == [1], condition
    for condition, message in {"day > 'May'": "Write it as '2024-12-31", "small > day": "does not fit"}.items():
        with pytest.raises(JobError, match=message):
            numbers(path, condition)


@pytest.mark.parametrize(
    "condition, message",
    [
        ("score >", "not a valid condition"),
        ("score > 1 # and lang = 'en'", "not a valid condition"),
        ("lang = 'en", "not a valid condition"),
        ("my score > 1", "`backticks`"),
        ('"my score" > 1', "names no column. Quotes make text"),
        ("true", "names no column"),
        ("score + 1", "is a number, where true or false is needed"),
        ("score ** 9 > 1", r"score \*\* 9 is not supported"),
        ("tags[0] = 'a'", "search a list with"),
        ("lang in ('en', null)", "column is null"),
        ("__import__('os').system('true')", "calls an unknown function"),
        ("(" * 4000 + "a" + ")" * 4000, "nested more than 50 deep"),
        ("~" * 9000 + "a", "nested more than 50 deep"),
        ("a" + "+a" * 4000 + ">1", "nested more than 50 deep"),
        ("a" + ".a" * 400, "nested more than 50 deep"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_condition_is_refused_before_the_data_is_looked_for(condition, message):
    with pytest.raises(JobError, match=message):
        list_data(Data(path="/nowhere", filter=condition))


@pytest.mark.parametrize(
    ("cells", "condition", "kept"),
    [
        (
            ["2024-12-31T08:00:00", "2024-12-31 13:00", "2025-01-01T01:00:00+09:00", "NA"],
            "c > '2024-12-31 12:00'",
            "12",
        ),
        (["2024-12-31T00:00:00", "2025-01-01T01:00:00+09:00", "2025-01-01"], "c <= '2024-12-31 23:59'", "01"),
        (["6", "NA", "NaN", "", "null", "1"], "c > 5 or c is null", "01234"),
        (["NA", "", "DE"], "c is not null and c != 'DE'", "0"),
        (["2024-01-02", "3/15/2024"], "c >= '2024-01-01'", None),
    ],
)
def test_dates_and_missing_values_in_a_csv(tmp_path, cells, condition, kept):
    path = written(tmp_path / "set", "csv", [{"c": cell} for cell in cells])
    if kept:
        assert "".join(indexed(path, condition)) == kept
        return
    with pytest.raises(JobError, match=r"takes 'c' as a date, but it is .*3/15/2024"):
        indexed(path, condition)


def test_a_filter_that_yaml_would_turn_round_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"line 2, .* starts with !"):
        config_for(str(write(tmp_path / "job.yaml", "model: {path: m}\ndata: {path: d, filter: ! nsfw}")), [])


def test_a_column_that_a_stages_default_hides_is_warned_of(tmp_path):
    mine = write(tmp_path / "mine.py", "def good(score=99):\n    return score > 6")
    said = report(written(tmp_path / "set", "csv", ROWS), f"data.stages=[{{filter: '{mine}:good'}}]")
    assert "has a default: 1 (score in mine.py:good)" in said


def test_a_csv_cell_that_is_no_number_is_named(tmp_path):
    path = table_of(tmp_path, "csv", {"score": ["7", "NA", "1e1", "high"], "code": ["007", "7", "", ""]})
    with pytest.raises(JobError, match=r'but it is "high" for line 5 of .*a.csv'):
        numbers(path, "score > 5")
    assert (numbers(path, "float(score) > 5"), numbers(path, "code = '007'")) == ([0, 2], [0])


def test_an_image_with_several_rows_keeps_the_captions_of_those_that_match(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.png", IMAGES[0])
    write(tmp_path / "metadata.csv", "file_name,text,lang\na.png,Hund,de\na.png,dog,en\nb.png,Katze,de\n")
    write(tmp_path / "metadata.jsonl", as_jsonl({"file_name": f"{name}.png", "score": 9} for name in "ab"))
    write(tmp_path / "a.json", '{"safe": true}')
    write(tmp_path / "b.json", '{"safe": tr')
    condition = setting("lang = 'en' and score > 5 and safe")
    assert {name: row["captions"] for name, row in inspected(tmp_path, condition).items()} == {"a.png": ["dog"]}
    said = report(tmp_path, condition)
    assert "no metadata row or JSON file: 1 (c.png)" in said and "JSON file cannot be read: 1 (b.json)" in said


def test_tars_beyond_the_first_are_filtered_as_they_are_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_PROBED_BYTES", 20_000)
    path = written(tmp_path / "set", "tar", [*ROWS[:23], {"score": "high"}])
    write(path / "99.tar", tar_of(("a.png", IMAGES[0]), ("a.txt", b"a"), ("a.json", b"{")))
    condition = setting("score < 1 or score = 8")
    rows = inspected(path, condition).values()
    assert [row["caption"] for row in rows if not row["skipped"]] == ["0", "1", "16"]
    assert [row["skipped"][:36] for row in rows if row["skipped"]] == [
        "data.filter takes 'score' as a numbe",
        "its columns are not in a valid JSON ",
    ]
    config = config_for(str(path), [condition])
    assert "keeps 2 of the first 4 rows" in config.listing.datasets[0].notes[0]
    reader = Reader(config.data, config.listing.datasets)
    stored = IndexCache(Location.parse(tmp_path / "index"), reader.sources)
    with counting(Reader, "index") as calls:
        assert [stored.get(config.listing.shards[1], reader.index) for _ in range(2)] == [[], []]
    assert calls.call_count == 1


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_a_changed_table_is_followed_by_the_ids_that_are_kept(tmp_path, format):
    def listed(*kept):
        path = written(tmp_path / "set", format, [{"score": int(n in kept)} for n in range(8)])
        return (data := Data(path=str(path), filter="score = 1")), list_data(data)

    (data, old), (_, new) = listed(1, 5), listed(1, 6)
    [[(_, ids)]] = Comparison(data, old, new).earlier.holders
    assert ids == {f"a.{format}:1"}


def test_a_damaged_column_of_the_filter_costs_its_group_and_is_warned_of(tmp_path):
    path = written(tmp_path, "parquet", ROWS) / "a.parquet"
    data, start = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(3).column(2).dictionary_page_offset
    data[start : start + 16] = b"\xff" * 16
    (info,) = list_data(Data(path=str(write(path, bytes(data))), filter=WANTED)).datasets
    assert info.samples == 4 and "damaged: 1 (3 of a.parquet)" in info.serious[0]


def test_a_run_trains_each_kept_row_once_an_epoch(ddpm, tmp_path):
    path = written(tmp_path / "set", "parquet", ROWS)
    run = train_here(job_for(ddpm, path, tmp_path / "run", "train.steps=null", "train.epochs=2", setting(WANTED)))
    assert sorted(name for step in column(run, "samples") for name in step) == sorted(
        f"a.parquet:{n}" for n in KEPT * 2
    )
    assert (run.summary["listed"], run.summary["filtered"], run.skipped) == (7, 0, [])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two files of 1,000 images of 10 kB, in groups of 20. Only the statistics of `rank` tell anything."""
    folder, rng = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    for ranks in np.arange(2000).reshape(2, -1):
        columns = {"image": [IMAGES[0] + rng.bytes(8000) for _ in ranks], "text": ranks.astype(str), "rank": ranks}
        columns |= {"site": np.where(ranks // 20 == 70, "m", np.where(ranks % 2, "a", "z")), "luck": rng.random(1000)}
        options = {"row_group_size": 20, "write_batch_size": 2, "data_page_size": 1 << 14, "use_dictionary": False}
        pq.write_table(pa.table(columns), folder / f"{ranks[0]}.parquet", write_statistics=list(columns)[1:], **options)
    return folder


def size_of(folder):
    return sum(one.stat().st_size for one in folder.iterdir())


@pytest.fixture
def reads(monkeypatch):
    """The sizes that the operating system has given for the files opened on a disk."""
    sizes = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    monkeypatch.setattr(location, "open", lambda path, _: io.BufferedReader(Counted(path)), raising=False)
    return sizes


def whole_epoch(path, condition):
    parquet.footer.cache_clear()
    return len(epoch_of(str(path), setting(condition)))


def inspection(path, condition):
    parquet.footer.cache_clear()
    return len(captions(path, setting(condition)))


@pytest.mark.parametrize("use", [whole_epoch, inspection])
def test_a_hundredth_of_the_rows_costs_under_a_twentieth_of_the_bytes(large, reads, s3, use):
    remote = s3.upload(large, "large")
    condition = "rank between 1010 and 1029"  # halves of two groups
    assert use(large, condition) == 20
    s3.control()
    assert use(remote, condition) == 20
    for read in (sum(reads), s3.control()["bytes"]):
        assert 0.01 < read / size_of(large) < 0.05


def test_statistics_spare_even_the_filters_columns(large):
    with counting(parquet.RowGroups, "kept") as calls:
        assert len(numbers(large, "not rank < 1980 and luck >= 0")) == 20
    assert calls.call_count == 1


def test_without_help_from_statistics_only_groups_with_a_kept_row_are_read(large, reads, s3):
    remote = s3.upload(large, "large")
    s3.control()
    assert whole_epoch(remote, "site = 'm'") == 20
    assert 0.01 < s3.control()["bytes"] / size_of(large) < 0.05
    assert whole_epoch(large, "luck < 0.01") == (pq.read_table(large, columns=["luck"])["luck"].to_numpy() < 0.01).sum()
    assert sum(reads) / size_of(large) < 0.2
    assert len(list_data(Data(path=str(large), filter="luck < 0.01")).shards) == 2
