"""Captions in every encoding, in every place where they may be."""

import gzip
import json
import random
import shutil

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import JobError, text
from orchestrator.job import Data
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import Listing, list_data
from orchestrator.sources.reader import Reader
from orchestrator.storage import Location
from testing.helpers import encoded, job_for, picture, report, write, write_folder
from testing.in_process import Listener, train_here
from tests.sources.containers import database, tar_of

IMAGE = encoded(picture(0))
FILES = ["a.txt", "0.tar/a.txt", "0.tar/a.json", "data.mdb/a.txt", "data.mdb/a", "a.parquet"]
TABLES = ["metadata.csv", "metadata.jsonl", "t.csv", "t.jsonl"]


def data_with(folder, place, caption, encoding):
    """One sample, whose caption is in `place`. Returns its `data.path`."""
    row = json.dumps({"file_name": "a.png", "text": caption}, ensure_ascii=False)
    written = row if "json" in place else f"file_name,text\r\na.png,{caption}\r\n" if "csv" in place else caption
    content, (container, _, name) = written.encode(encoding), place.rpartition("/")
    if container == "0.tar":
        return write(folder / container, tar_of(("a.png", IMAGE), (name, content)))
    if place == "data.mdb/a":
        return database(folder, {"a": msgpack.packb({"image": IMAGE, "text": content})})
    if container == "data.mdb":
        return database(folder, {"a.png": IMAGE, name: content})
    if place == "a.parquet":
        pq.write_table(pa.table({"image": [IMAGE], "text": [content]}), folder / place)
        return folder
    write(folder / "a.png", IMAGE)
    file = write(folder / place, content)
    return file if place.startswith("t.") else folder


def samples_of(path, cache=None, listing=None, **options):
    data = Data(path=path, **options)
    listing = Listing.from_bytes((listing or list_data(data)).to_bytes())
    reader = Reader(data, listing.datasets)
    indexes = IndexCache(Location.parse(cache), reader.sources) if cache else None
    return [
        sample
        for shard in listing.shards
        for sample in reader.samples(shard, indexes.get(shard, reader.index) if indexes else reader.index(shard))
    ]


def test_unicode_is_never_mistaken_however_short_or_odd():
    letters, draw = "aX ,.1éß×÷°½©–“”€😀猫к\u200b", random.Random(0)
    odd = ["", "❤️‍🔥", "1girl, ^_^, >_<", "Ã©", "coding: cp1252 ★", *letters]
    for written in odd + ["".join(draw.choices(letters, k=draw.randint(2, 8))) for _ in range(500)]:
        assert text.read(written.encode()) == text.read(written.encode("utf-8-sig")) == (written, False)
        for encoding in ("utf-16-le", "utf-16-be", "utf-32-le"):
            assert text.read(f"\ufeff{written}".encode(encoding)) == (written, True)


@pytest.mark.parametrize("written", ["café", "é", "20°C", "£5", "“x”", "¿Qué?", "…"])
def test_short_windows_1252(written):
    assert text.read(written.encode("cp1252")) == (written, True)


@pytest.mark.parametrize("place", FILES + TABLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_usual_encodings_read_alike_and_all_but_utf8_are_named(tmp_path, place, encoding):
    path = data_with(tmp_path, place, "café", encoding)
    for _ in range(2):  # the second time from the stored index
        (sample,) = samples_of(path, tmp_path / ".cache")
        assert (sample.captions, sample.recoded) == (("café",), None if "utf-8" in encoding else place)
    (sample,) = samples_of(path, tmp_path / ".cache", encoding=encoding)
    assert (sample.captions, sample.recoded) == (("café",), None)


@pytest.mark.parametrize("place", FILES + TABLES)
@pytest.mark.parametrize(
    ("caption", "encoding"),
    [("猫の写真", "shift_jis"), ("猫的照片", "gbk"), ("кошка", "cp1251"), ("ab", "utf-16-le"), ("é", "utf-16-be")],
)
def test_other_encodings_never_pass_unnamed_and_data_encoding_reads_them(tmp_path, place, caption, encoding):
    path = data_with(tmp_path, place, caption, encoding)
    try:
        (sample,) = samples_of(path, tmp_path / ".cache")
    except JobError as error:
        assert place in TABLES and f"{place}, line" in str(error) and "set data.encoding" in str(error)
    else:
        assert sample.recoded == place or "set data.encoding" in sample.skipped
    (sample,) = samples_of(path, tmp_path / ".cache", encoding=encoding)
    assert (sample.captions, sample.recoded, sample.skipped) == ((caption,), None, None)


def test_a_wrong_data_encoding_is_named(tmp_path):
    (sample,) = samples_of(data_with(tmp_path, "a.txt", "café", "cp1252"), encoding="utf-8")
    assert "not in utf-8, as data.encoding says" in sample.skipped
    with pytest.raises(JobError, match=r"line 2, is not in utf-8, as data.encoding says"):
        samples_of(data_with(tmp_path, "t.csv", "café", "cp1252"), encoding="utf-8")


def test_each_data_set_has_its_own_encoding_and_names(tmp_path):
    sets = [{"path": data_with(tmp_path / name, "a.txt", "é", "cp1252")} for name in "ab"]
    sets.append({"path": data_with(tmp_path / "c", "a.txt", "猫", "gbk"), "encoding": "gbk"})
    found = [(*sample.captions, sample.recoded) for sample in samples_of(sets)]
    assert found == [("é", "a/a.txt"), ("é", "b/a.txt"), ("猫", None)]


def test_each_line_of_a_long_table_is_decoded_alone(tmp_path):
    write(tmp_path / "a.png", IMAGE)
    rows = [b"path,text", *[b"a.png," + b"plain " * 50] * 1100, "a.png,café".encode("cp1252"), "a.png,猫".encode()]
    *plain, western, utf8 = samples_of(write(tmp_path / "t.csv", b"\n".join(rows)))
    assert (western.captions, western.recoded, utf8.captions) == (("café",), "t.csv", ("猫",))
    assert len(plain) == 1100 and not any(sample.recoded for sample in [*plain, utf8])


def test_a_stored_layout_needs_no_data_encoding(tmp_path):
    path = data_with(tmp_path, "t.csv", "café", "utf-16-be")
    (sample,) = samples_of(path, listing=list_data(Data(path=path, encoding="utf-16-be")))
    assert sample.captions == ("café",)


def test_a_metadata_files_encoding_is_not_in_the_fingerprint(tmp_path):
    before = list_data(Data(path=data_with(tmp_path, "metadata.csv", "café", "cp1252")))
    write(tmp_path / "metadata.csv", "file_name,text\na.png,café\n")
    assert list_data(Data(path=tmp_path)).fingerprint == before.fingerprint


def test_an_index_without_recoded_loads_and_a_missing_decoder_gets_another_try(tmp_path):
    path = data_with(tmp_path, "0.tar/a.txt", "café", "utf-8")
    samples_of(path, tmp_path / ".cache")
    (file,) = (tmp_path / ".cache").rglob("*.json.gz")
    stored = json.loads(gzip.decompress(file.read_bytes()))
    no_decoder = "HEIC needs the 'heic' extra: run pip install '.[heic]' in the project's folder"
    for reason, expected in (("not an image", "not an image"), (no_decoder, None), (f"x image: {no_decoder}", None)):
        stored["records"][0][4:] = [reason]
        file.write_bytes(gzip.compress(json.dumps(stored).encode()))
        assert samples_of(path, tmp_path / ".cache")[0].skipped == expected


def test_inspect_and_the_summary_count_each_file_that_was_not_utf8_once(ddpm, tmp_path):
    data = write_folder(tmp_path / "data/2_twice", 6)
    write(data / "001.txt", "café".encode("cp1252"))
    write(data / "004.txt", "café".encode("utf-16"))
    warning = "Caption files that are not UTF-8: 2. 001.txt was read as 'café'; if that is wrong, set data.encoding."
    assert warning in report(data) and "UTF-8" not in report(write_folder(tmp_path / "plain", 2))

    job, first, second = job_for(ddpm, data, tmp_path / "run"), Listener(stop_after=1), Listener()
    assert train_here(job, first).summary["files_not_utf8"] == train_here(job, second).summary["files_not_utf8"] == 2
    assert [text.startswith(warning) for text in first.messages + second.messages] == [True]
    lines = (tmp_path / "run/not_utf8.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [{"file": name, "caption": "café"} for name in ("001.txt", "004.txt")]


def test_a_run_that_begins_again_forgets_the_files_that_were_not_utf8(ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 4)
    write(data / "001.txt", "café".encode("cp1252"))
    job = job_for(ddpm, data, tmp_path / "run", "train.steps=1")
    assert train_here(job).summary["files_not_utf8"] == 1
    for folder in ("checkpoints", "model"):  # as after a kill before the first checkpoint
        shutil.rmtree(tmp_path / "run" / folder)
    assert train_here(job.replace({"data.encoding": "cp1252"})).summary["files_not_utf8"] == 0
    assert not (tmp_path / "run/not_utf8.jsonl").exists()


def test_a_stored_listing_has_only_the_keys_of_version_1(tmp_path):
    listing = list_data(Data(path=data_with(tmp_path, "metadata.csv", "café", "cp1252")))
    stored = json.loads(gzip.decompress(listing.to_bytes()))
    assert set(stored["shards"][0]) == {"name", "samples", "bytes", "packed", "repeats", "held", "dataset"}
    assert set(stored["origins"][0]) == {
        "format",
        "root",
        "samples",
        "counted",
        "captioned",
        "columns",
        "notes",
        "uncaptioned",
    }
    assert Listing.from_bytes(listing.to_bytes()).shards[0].recoded == {"a.png": "metadata.csv"}
