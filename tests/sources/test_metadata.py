"""Captions in JSON, in compressed tables, inside tars and by a card's word, and names as other programs write them."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import JobError
from orchestrator.job import Data
from orchestrator.sources.formats import compressed, documents, folder
from orchestrator.sources.listing import list_data, open_sources, uncaptioned
from testing.helpers import captions, encoded, inspected, picture, report, write
from tests.sources.containers import tar_of

IMAGE = encoded(picture(0, (32, 32)))
EXPECTED = {"fox.jpg": "a red fox, in snow", "v1.2.png": "a café"}
ROWS = [{"file_name": name, "text": text} for name, text in EXPECTED.items()]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = "file_name,text\n" + "".join(f'{name},"{text}"\n' for name, text in EXPECTED.items())
STEMS = {name.rpartition(".")[0]: text for name, text in EXPECTED.items()}


@pytest.fixture
def data(tmp_path):
    for name in EXPECTED:
        write(tmp_path / "data" / name, IMAGE)
    return tmp_path / "data"


def zipped(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table", content)
    return file.getvalue()


PACK = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    "zip": zipped,
}
DOCUMENTS = {
    "metadata.json": [{"image": name, "prompt": text} for name, text in EXPECTED.items()],
    "captions.json": {name: [text] for name, text in EXPECTED.items()},
    "blip.json": STEMS,
    "meta_cap.json": {stem: {"caption": text, "tags": "x", "train_resolution": [8, 8]} for stem, text in STEMS.items()},
    "meta_lat.json": {f"C:\\train\\{name}": {"caption": text} for name, text in EXPECTED.items()},
    "dataset.json": {"version": 1, "data": ROWS},
    "pairs.json": list(EXPECTED.items()),
    "frame.json": {"file_name": dict(enumerate(EXPECTED)), "text": dict(enumerate(EXPECTED.values()))},
    "index.json": dict(enumerate(ROWS)),
    "annotations/coco.json": {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(EXPECTED)],
        "annotations": [{"image_id": number, "caption": text} for number, text in enumerate(EXPECTED.values())],
    },
}
TABLES = {name: json.dumps(one, indent=1, ensure_ascii=False) for name, one in DOCUMENTS.items()} | {
    "metadata.jsonl": JSONL,
    "prompt.json": JSONL,
    "train.csv": CSV,
    "metadata.csv": CSV.replace(".jpg", "").replace(".png", "").replace('fox,"', 'FOX,"'),
    "metadata.tsv": "file_name\ttext\n" + "".join(f"data/{name}\t{text}\n" for name, text in EXPECTED.items()),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_any_shape_gives_its_captions_in_a_folder_and_in_a_tar(data, name):
    write(data / name, TABLES[name])
    assert captions(data) == EXPECTED
    members = [(f"set/{name}", TABLES[name].encode()), *((f"set/{one}", IMAGE) for one in EXPECTED)]
    tar = write(data.parent / "0.tgz", gzip.compress(tar_of(*members)))
    assert captions(tar) == {f"0.tgz/set/{one}": text for one, text in EXPECTED.items()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_json_is_read_in_the_usual_encodings(data, encoding):
    write(data / "captions.json", TABLES["captions.json"].replace("\n", "\r\n").encode(encoding))
    assert captions(data) == EXPECTED
    assert ("not UTF-8: 1. captions.json" in report(data)) == (encoding != "utf-8-sig")


@pytest.mark.parametrize(
    "content",
    [
        {"fox.jpg": "9f3a11", "v1.2.png": "c2e1"},
        {"fox.jpg": "https://host/a"},
        {"labels": [["fox.jpg", 3]]},
        {"fox.jpg": {"original_size": [32, 32]}},
        {"name": "my set", "description": "two pictures"},
        [1, 2],
        "text",
    ],
)
@pytest.mark.parametrize("name", ["info.json", "metadata.json"])
def test_other_json_gives_no_captions_and_no_error(data, name, content):
    write(data / name, json.dumps(content))
    if name == "metadata.json" and "9f3a11" in str(content):  # there, one word is a caption
        assert captions(data)["fox.jpg"] == "9f3a11"
    else:
        assert captions(data) == dict.fromkeys(EXPECTED)


def test_a_caption_file_outranks_a_table_of_another_name(data):
    write(data / "captions.json", TABLES["captions.json"])
    write(data / "fox.txt", "own")
    assert captions(data) == EXPECTED | {"fox.jpg": "own"}


def test_two_files_that_disagree_give_no_caption_until_one_is_chosen(data):
    write(data / "captions_long.json", TABLES["captions.json"])
    write(data / "captions_short.json", json.dumps(dict.fromkeys(EXPECTED, "short")))
    (info,) = list_data(Data(path=str(data))).datasets
    assert not info.captioned and "captions_long.json and captions_short.json" in str(uncaptioned(info))
    (data / "captions_long.json").rename(data / "metadata.json")
    assert captions(data) == EXPECTED


def test_faults_in_metadata_json_are_refused_and_their_remedies_work(data, monkeypatch):
    write(data / "metadata.json", TABLES["metadata.json"][:-9])
    with pytest.raises(JobError, match=r"metadata.json is not valid JSON \(.*line \d"):
        inspected(data)
    file = write(data / "metadata.json", json.dumps([row | {"prompt": "other"} for row in ROWS]))
    with pytest.raises(JobError, match=r"Choose with data.caption_column=text"):
        inspected(data)
    assert captions(data, "data.caption_column=text") == captions(file, "data.caption_column=text") == EXPECTED
    monkeypatch.setattr(documents, "MAX_BYTES", 50)
    with pytest.raises(JobError, match=r"over the limit of .* Write it as metadata.jsonl"):
        inspected(data)
    write(data / "metadata.jsonl", JSONL)
    assert captions(data) == EXPECTED


def test_a_broken_table_in_a_tar_refuses_a_listing_and_never_stops_a_run(tmp_path):
    broken = write(tmp_path / "1.tar", tar_of(("a.png", IMAGE), ("metadata.jsonl", b"{")))
    with pytest.raises(JobError, match=r"1.tar/metadata.jsonl, line 1, is not a JSON object"):
        inspected(broken)
    write(tmp_path / "0.tar", tar_of(("a.png", IMAGE), ("metadata.jsonl", b'{"file_name": "a", "text": "c"}')))
    assert captions(tmp_path) == {"0.tar/a.png": "c", "1.tar/a.png": None}


def test_bare_names_find_the_one_folder_that_has_them_and_no_other_split(tmp_path):
    for name in ("images/1.jpg", "masks/1.png"):
        write(tmp_path / name, IMAGE)
    write(tmp_path / "metadata.csv", "file_name,text\n1,c\n")
    assert captions(tmp_path) == {"images/1.jpg": "c"}
    write(tmp_path / "metadata.csv", "file_name,text\ntest/1.jpg,c\n")
    assert captions(tmp_path) == {"images/1.jpg": None}
    write(tmp_path / "metadata.csv", f"file_name,text\n{tmp_path}/test/1.jpg,c\n")
    assert captions(tmp_path) == {"images/1.jpg": None}
    write(tmp_path / "metadata.csv", "file_name,text\n" + "/old/test/1.jpg,c\n" * 1000 + "images/1.jpg,own\n")
    assert inspected(tmp_path)["images/1.jpg"]["captions"] == ["own"]


@pytest.mark.parametrize("name", ["{stem}.json", "{name}.json", "{name}.txt", "{name}.caption", "{stem}.prompt"])
def test_files_beside_an_image(data, name):
    files = {}
    for image, text in EXPECTED.items():
        content = json.dumps({"id": 1, "Caption": text}) if name.endswith("json") else text
        files |= {image: IMAGE, name.format(name=image, stem=image.rpartition(".")[0]): content.encode()}
    for file, content in files.items():
        write(data / file, content)
    assert captions(data) == captions(f"{data}/*.*g") == EXPECTED
    assert captions(data / "fox.jpg") == {"fox.jpg": EXPECTED["fox.jpg"]}
    assert list(captions(write(data.parent / "0.tar", tar_of(*files.items()))).values()) == list(EXPECTED.values())


def test_json_beside_images_under_another_key_is_named_with_the_setting(data):
    write(data / "fox.jpg.json", '{"title": "a fox"}')
    (info,) = list_data(Data(path=str(data))).datasets
    assert "name another key in data.caption_column): 1 (fox.jpg.json)" in str(uncaptioned(info))
    assert captions(data, "data.caption_column=title")["fox.jpg"] == "a fox"


def test_of_many_json_files_few_are_opened_and_one_without_a_caption_keeps_its_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_JSON_PROBES", 2)
    for number in range(4):
        write(tmp_path / f"2_pet/{number}.png", IMAGE)
        write(tmp_path / f"2_pet/{number}.json", "{}" if number == 1 else f'{{"text": {number}}}')
    assert list(captions(tmp_path).values()) == ["0", "pet", "2", "3"]


@pytest.mark.parametrize("ending", PACK)
@pytest.mark.parametrize(
    ("name", "content"),
    [("metadata.jsonl", JSONL.encode()), ("metadata.csv", CSV.encode("utf-16"))],
    ids=["jsonl", "csv"],
)
def test_compressed_tables_read_as_plain_ones_and_cut_off_ones_are_refused(data, ending, name, content):
    file = write(data / f"{name}.{ending}", PACK[ending](content)[:-12])
    with pytest.raises(JobError, match=f"{name}.{ending} cannot be unpacked"):
        inspected(data)
    write(file, PACK[ending](content))
    assert captions(data) == EXPECTED and list(captions(file).values()) == list(EXPECTED.values())


def test_compressed_json_and_parquet_and_a_plain_file_under_such_a_name(data):
    pq.write_table(pa.Table.from_pylist(ROWS), parquet := io.BytesIO())
    cases = {"metadata.json.gz": gzip.compress(TABLES["metadata.json"].encode()), "metadata.csv.gz": CSV}
    for name, content in (cases | {"metadata.parquet.gzip": parquet.getvalue()}).items():
        file = write(data / name, content)
        assert captions(data) == EXPECTED
        file.unlink()


def test_a_table_beside_its_compressed_copy_is_read_once(data):
    table = write(data.parent / "tables/t.csv", "path,text\n../data/fox.jpg,c\n")
    write(table.with_suffix(".csv.gz"), gzip.compress(table.read_bytes()))
    assert captions(table.parent) == {"t.csv:0": "c"}


def test_a_long_compressed_table_is_unpacked_once_for_shards_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(compressed, "_SKIP_BYTES", 20_000)
    table = "path,text\n" + "".join(f"a.png,é {number}\n" for number in range(4000))
    options = Data(path=str(write(tmp_path / "t.csv.gz", gzip.compress(table.encode()))))
    listing, before = list_data(options), compressed._unpacked_copy.cache_info().misses
    (source,) = open_sources(options, listing.datasets)
    found = {one.id: one.captions for shard in reversed(listing.shards) for one in source.records(shard, None)}
    assert found == {f"t.csv.gz:{number}": (f"é {number}",) for number in range(4000)}
    assert compressed._unpacked_copy.cache_info().misses == before + 1


@pytest.mark.parametrize("more", ["", "\n  data_files: '*.*g'"])
def test_each_subset_has_the_metadata_that_the_card_gives_it(data, more):
    card = f"---\nconfigs:\n- config_name: default\n- config_name: long\n  metadata_filenames: [long.csv]{more}\n---\n"
    write(data / "README.md", card)
    write(data / "metadata.jsonl", "\n".join(json.dumps(row | {"text": "short"}) for row in ROWS))
    with pytest.raises(JobError, match=r"long.csv, which is missing"):
        inspected(data, "data.subset=long")
    write(data / "long.csv", CSV)
    assert [row["captions"] for row in inspected(data, "data.subset=long").values()] == [
        [one] for one in EXPECTED.values()
    ]
    assert captions(data) == dict.fromkeys(EXPECTED, "short")


@pytest.mark.parametrize(
    "url",
    [
        "https://me:SECRET@host/a.png",
        "https://host/a.png?name=a b'&X-Amz-Signature=SECRET",
        f"https://me:SECRET{'x' * 2000}@host/a.png",
        "https://host/a.png?by=me@host&token=SECRET",
        "//host/a.png#token=SECRET",
        "https://me:SECRET?x@host/a.png",
    ],
    ids=range(6),
)
@pytest.mark.parametrize("name", ["metadata.csv", "captions.csv"])
def test_a_row_that_matches_no_file_leaves_no_credential_in_the_listing(data, name, url):
    write(data / name, f'{CSV}"{url}",c\n')
    stored = gzip.decompress(list_data(Data(path=str(data))).to_bytes())
    assert b"match no file: 1" in stored and b"SECRET" not in stored


def test_a_folder_whose_number_gives_no_repeats_says_why(tmp_path):
    write(tmp_path / "1000_name/a.png", IMAGE)
    assert "its number is over 999 or starts with 0 (for more repeats, set data.repeats): 1" in report(tmp_path)
    assert inspected(tmp_path, "data.repeats=1000")["1000_name/a.png"]["repeats"] == 1000
    assert "999" not in report(tmp_path, "data.kohya_folders=false").partition("\n")[2]
