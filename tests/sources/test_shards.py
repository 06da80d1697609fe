"""Parquet, Arrow, tars, LMDB, Hugging Face layouts and tables of URLs."""

import gzip
import io
import json
import pickle
import sys
import tarfile

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import JobError
from orchestrator.api.inspection import config_for
from orchestrator.errors import DataChanged, Outage
from orchestrator.sources import hub
from orchestrator.sources.formats import parquet
from orchestrator.sources.reader import Reader
from orchestrator.sources.shard_cache import CachedShard, ShardCache
from testing import datasets_on_disk
from testing.helpers import captions, counting, encoded, epoch_of, inspected, job_for, picture, report, write
from testing.in_process import train_here
from tests.sources.containers import database, tar_of

ITEMS = datasets_on_disk.photographs(20, [(96, 64), (64, 96), (64, 64)])
A, B, C = (encoded(picture(number, (32 + number, 32))) for number in range(3))


@pytest.mark.parametrize("name", [name for name in datasets_on_disk.WRITERS if name != "folder"])
def test_every_format_gives_the_folders_samples_in_the_folders_order(tmp_path, name):
    expected = epoch_of(str(datasets_on_disk.folder(tmp_path / "folder", ITEMS)))
    path = datasets_on_disk.WRITERS[name](tmp_path / name, ITEMS, 3)
    assert len(set(expected)) == 20
    assert epoch_of(str(path)) == epoch_of(str(path), f"cache.path={tmp_path / 'cache'}") == expected
    assert epoch_of(str(path), f"cache.path={tmp_path / 'cache'}") == expected


def widths_and_captions(data, *overrides):
    return [row["skipped"] or (row["width"], row["caption"]) for row in inspected(data, *overrides).values()]


def test_parquet_images_as_bytes_structs_paths_and_urls(tmp_path, web):
    write(tmp_path / "set/images/b.png", B)
    write(web.folder / "c.png", C)
    columns = {
        "bytes": [A, B, C, None],
        "struct": [
            {"bytes": A, "path": "x"},
            {"bytes": None, "path": "images/b.png"},
            {"path": f"{web.url}/c.png"},
            None,
        ],
        "text": [str(write(tmp_path / "a.png", A)), "images\\b.png", f"{web.url}/c.png", None],
    }
    for name, cells in columns.items():
        pq.write_table(pa.table({"image": cells, "prompt": [["007"], ["b", "c"], None, None]}), tmp_path / "set" / name)
        expected = [(32, "007"), (33, "b"), (34, None), "the row's 'image' holds no image"]
        assert widths_and_captions(tmp_path / "set" / name) == expected


def test_a_parquet_table_beside_its_images_describes_them(tmp_path):
    write(tmp_path / "images/a.png", A)
    pq.write_table(pa.table({"path": ["images/a.png"], "caption": ["one"]}), tmp_path / "table.parquet")
    assert captions(tmp_path) == {"table.parquet:0": "one"}


def test_a_large_row_group_is_read_in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_READ_BYTES", 1 << 16)
    monkeypatch.setattr(parquet, "_MAX_ROWS_WITH_BYTES", 1500)
    table = pa.table(
        {"image": [A + bytes(20_000) + b"%d" % n for n in range(2000)], "text": list(map(str, range(2000)))}
    )
    pq.write_table(table, tmp_path / "a.parquet", compression=None, use_dictionary=False, write_batch_size=8)
    config, taken, allocated = config_for(str(tmp_path), []), {}, []
    source, before = Reader(config.data, config.listing.datasets).sources[0], pa.total_allocated_bytes()

    def keep(part, data):
        taken[part] = data[len(A) + 20_000 :].decode()
        allocated.append(pa.total_allocated_bytes() - before)

    records = [record for shard in config.listing.shards for record in source.records(shard, keep)]
    assert [(taken[one.fields["image"].part], *one.captions) for one in records] == [
        (str(n), str(n)) for n in range(2000)
    ]
    assert len(config.listing.shards) == 2 and max(allocated) < table.nbytes / 8


def test_damaged_parquet_is_named(tmp_path):
    path = datasets_on_disk.parquet(tmp_path / "set", ITEMS[:8], 4) / "000000.parquet"
    data = path.read_bytes()
    path.write_bytes(data[:4] + b"\xff" * 64 + data[68:])
    found = widths_and_captions(path)
    assert "the row group is damaged" in found[0] and [one[1][-1] for one in found[1:]] == list("4567")
    path.write_bytes(data[:-100])
    with pytest.raises(JobError, match=r"000000.parquet is not a readable Parquet file"):
        inspected(path.parent)


def test_ambiguous_or_missing_columns_are_listed(tmp_path, sd):
    pq.write_table(pa.table({"left": [A], "right": [B], "label": ["x"]}), tmp_path / "a.parquet")
    with pytest.raises(JobError, match="any of left, right could be meant"):
        inspected(tmp_path)
    assert widths_and_captions(tmp_path, "data.control=left", "data.caption_column=label") == [(33, "x")]
    with pytest.raises(JobError, match=r"columns \(left, right, label\) in data.caption_column"):
        train_here(job_for(sd, tmp_path, tmp_path / "run", "data.image_column=left"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_tars_are_grouped_over_the_whole_shard_and_images_never_merge(tmp_path, pack):
    members = [("./v1.0/a.1.txt", b"first"), ("v1.0/a.2.png", B), ("b.png", A), ("v1.0/a.1.png", A), ("._b.png", b"x")]
    members += [("b.JPG", C), ("v1.0/a.2.txt", "second".encode("utf-16")), ("b.txt", b"shared"), ("c.image.png", A)]
    members += [
        ("c.json", b'{"caption": "short key"}'),
        ("d.png", A),
        ("d.txt", b"once"),
        ("d.png", B),
        ("d.txt", b"twice"),
    ]
    write(tmp_path / "0.tar", pack(tar_of(*members)))
    assert {name: (row["width"], row["caption"]) for name, row in inspected(tmp_path).items()} == {
        "0.tar/v1.0/a.2.png": (33, "second"),
        "0.tar/v1.0/a.1.png": (32, "first"),
        "0.tar/b.png": (32, "shared"),
        "0.tar/b.JPG": (34, "shared"),
        "0.tar/c.image.png": (32, "short key"),
        "0.tar/d.png": (32, "once"),
        "0.tar/d.png#2": (33, "twice"),
    }


def test_img2datasets_output(tmp_path):
    fields = json.dumps({"caption": "from json", "url": "http://localhost/a", "aesthetic": 5.5}).encode()
    write(
        tmp_path / "00000.tar",
        tar_of(("0.jpg", A), ("0.json", fields), ("0.txt", b"from text"), ("1.jpg", B), ("1.json", fields)),
    )
    pq.write_table(pa.table({"url": ["http://localhost/a"], "caption": ["x"]}), tmp_path / "00000.parquet")
    write(tmp_path / "00000_stats.json", "{}")
    assert list(captions(tmp_path).values()) == ["from text", "from json"]
    assert list(captions(tmp_path, "data.caption_column=aesthetic").values()) == ["5.5", "5.5"]


def test_control_members_in_tars(tmp_path):
    write(tmp_path / "0.tar", tar_of(("0.edges.png", B), ("0.png", A), ("0.txt", b"one"), ("1.png", C)))
    assert widths_and_captions(tmp_path, "data.control=edges.png") == [
        (32, "one"),
        "it has no member that ends in .edges.png",
    ]


def test_patterns(tmp_path):
    for number in range(12):
        write(tmp_path / f"[set]/s-{number:03d}.tar", tar_of(("a.png", A)))

    def shards(pattern):
        return [int(name[2:5]) for name in inspected(f"{tmp_path}/[set]/{pattern}")]

    assert shards("s-{008..010}.tar") == [8, 9, 10]
    assert shards("s-{001,011}.tar") == [1, 11]
    assert shards("s-01*.tar") == shards("s-01?.tar") == [10, 11]
    with pytest.raises(JobError, match=r"s-012.tar, which does not exist"):
        shards("s-{000..127}.tar")
    with pytest.raises(JobError, match="between 1 and 1,000,000 files"):
        shards("s-{0..99999999999}.tar")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("where", ["header", "content"])
def test_a_cut_off_tar_gives_what_it_has_and_is_named(tmp_path, pack, where):
    data = tar_of(("a.png", A), ("a.txt", b"one"), ("b.png", B))
    write(tmp_path / "0.tar", pack(data[: data.index(b"b.png") + (100 if where == "header" else 600)]))
    found = widths_and_captions(tmp_path)
    assert found[0] == (32, "one") and all(isinstance(one, str) for one in found[1:])
    assert "the tar is damaged or cut off" in found[-1]


def test_tars_without_captions_are_an_error_for_a_text_model(tmp_path, sd):
    write(tmp_path / "data/0.tar", tar_of(("a.png", A)))
    with pytest.raises(JobError, match="needs captions"):
        train_here(job_for(sd, tmp_path / "data", tmp_path / "run"))


def test_a_shard_rewritten_after_the_listing_never_pairs_wrongly(tmp_path):
    write(tmp_path / "0.tar", tar_of(("a.png", A), ("a.txt", b"one")))
    config = config_for(str(tmp_path), [])
    reader, (shard,) = Reader(config.data, config.listing.datasets), config.listing.shards
    (record,) = reader.index(shard)
    write(tmp_path / "0.tar", tar_of(("b.png", B), ("b.txt", b"two"), ("c.png", bytes(20_000))))
    with pytest.raises(DataChanged, match="changed after it was listed"):
        reader.read(shard, record.fields["image"])


def test_a_backup_archive_does_not_hide_the_images_beside_it(tmp_path):
    write(tmp_path / "backup.tar", tar_of(("a.png", A)))
    write(tmp_path / "a.png", A)
    write(tmp_path / "b.png", B)
    assert list(inspected(tmp_path)) == ["a.png", "b.png"]
    assert list(inspected(tmp_path, "data.format=webdataset")) == ["backup.tar/a.png"]


def test_the_shard_cache_keeps_a_bounded_number_of_bytes(tmp_path):
    config = config_for(str(datasets_on_disk.parquet(tmp_path / "set", [ITEMS[0]] * 8, 2)), [])
    first, second, third, _ = config.listing.shards
    shard_cache = ShardCache(Reader(config.data, config.listing.datasets).sources, 4 * len(ITEMS[0][0]), 1000)
    with counting(CachedShard, "__init__") as reads:
        for shard in (first, second, first, third, first, second):
            shard_cache.get(shard)
    assert [call.args[2] for call in reads.call_args_list] == [first, second, third, second]


@pytest.mark.parametrize(
    "values",
    [
        {"a.jpg": A, "a.txt": b"one", "b.png": B, "b.txt": b"two", "__len__": b"2"},
        {"0_image": A, "0_caption": b"one", "0_label": b"7", "1_image": B, "1_text": b"two", "1_label": b"3"},
        {
            "0": msgpack.packb({"image": A, "text": "one"}),
            "1": msgpack.packb({"image": B, "text": "two"}),
            "length": b"2",
        },
    ],
    ids=["suffixes", "roles", "maps"],
)
def test_lmdb_layouts(tmp_path, values):
    assert widths_and_captions(database(tmp_path / "set", values)) == [(32, "one"), (33, "two")]
    assert widths_and_captions(database(tmp_path / "one.db", values, subdir=False)) == [(32, "one"), (33, "two")]


def test_lmdb_errors(tmp_path, monkeypatch):
    assert widths_and_captions(database(tmp_path / "lsun", {"9f3a": A, "c2e1": b"?"})) == [(32, None), "not an image"]
    with pytest.raises(JobError, match="pickled"):
        inspected(database(tmp_path / "pickles", {"0": pickle.dumps((A, "one"))}))
    file = database(tmp_path / "cut", {str(n): bytes(9000) for n in range(20)}) / "data.mdb"
    file.write_bytes(file.read_bytes()[:20_000])
    with pytest.raises(JobError, match="cut off"):
        inspected(file.parent)
    monkeypatch.setitem(sys.modules, "lmdb", None)
    with pytest.raises(JobError, match="'lmdb' extra: run pip install"):
        inspected(tmp_path / "lsun")


CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: test, path: small/test-*}
- config_name: large
  data_dir: large
---
"""


@pytest.fixture
def repository(tmp_path):
    for name in ("small/train", "small/test", "large/train", "large/validation"):
        file = write(tmp_path / f"repo/{name}-00000-of-00001.parquet", b"")
        pq.write_table(pa.table({"image": [{"bytes": A, "path": None}], "text": [name]}), file)
    write(tmp_path / "repo/preview.png", B)
    return write(tmp_path / "repo/README.md", CARD).parent


def test_a_hub_layout_gives_one_subset_and_split(repository):
    def texts(path, *overrides):
        return list(captions(path, *overrides).values())

    assert texts(repository, "data.subset=small") == texts(repository / "small") == ["small/train"]
    assert texts(repository, "data.subset=small", "data.split=test") == ["small/test"]
    assert texts(repository, "data.subset=large", "data.split=validation") == ["large/validation"]
    assert "outside the split 'train': 1 (test-00000-of-00001.parquet)" in report(repository / "small")
    with pytest.raises(JobError, match="has the subsets small, large"):
        texts(repository)
    with pytest.raises(JobError, match="has the splits train, test"):
        texts(repository, "data.subset=small", "data.split=dev")


@pytest.mark.parametrize("card", [CARD.encode() + "”".encode() + b"\xff", b"---\nconfigs: [\n---\n"])
def test_a_card_that_cannot_be_read_is_named(repository, card):
    write(repository / "README.md", card)
    assert "so that their splits do not apply: 1 (README.md)" in report(repository)


def test_only_a_name_that_cannot_be_a_path_is_asked_of_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["owner/set", "owner/set@v1", "data/typo", "./a/b", "a/b/c", "photos", "s3://a/b"]
    assert [name for name in names if hub.is_name(name)] == ["owner/set", "owner/set@v1"]


def test_a_table_of_urls(tmp_path, web):
    write(web.folder / "a b.png", A)
    write(web.folder / "b.png", B)
    write(web.folder / "page.png", "<html>")
    web.failures["/b.png"] = [503, 429]
    cells = ["a%20b.png?signature=SECRET", "b.png", "gone.png?signature=SECRET", "page.png"]
    table = "URL\tTEXT\n" + "".join(f"{web.url}/{cell}\ttext {n}\n" for n, cell in enumerate(cells)) + "\tnone\n"
    found = widths_and_captions(write(tmp_path / "table.tsv", table), "data.outage_seconds=10")
    assert found[:2] == [(32, "text 0"), (33, "text 1")]
    assert found[2:] == [
        f"{web.url}/gone.png?signature=***: HTTP 404",
        "not an image",
        "the row's 'URL' holds no image",
    ]
    assert widths_and_captions(write(tmp_path / "list.txt", f"{web.url}/b.png\n")) == [(33, None)]


def test_samples_that_are_skipped_alike_are_counted_together_wherever_they_lie(tmp_path, web):
    write(web.folder / "a.png", A)
    good, rows = f"{web.url}/a.png", []
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        web.failures[f"/{name}-dead.png"] = [500] * 100
        bad = [f"{web.url}/{name}.png", f"{web.url}/{name}-dead.png", f"{name}.png", name]
        rows += [f"{one},{good}" for one in bad] + [f"{good},{one}" for one in bad]
    table = write(tmp_path / "t.csv", "\n".join(["image,edges", f"{good},{good}", *rows]))
    lines = report(table, "data.control=edges", "data.skip_unreachable=true").partition("Skipped:\n")[2].splitlines()
    reasons = ["HTTP 404", "it is a folder", "its host does not answer", "the file is missing"]
    expected = [f"{field}{reason}: 2" for field in ("", "control image: ") for reason in reasons]
    assert [line.strip().partition(" (")[0] for line in lines if line.startswith("  ")] == sorted(expected)


def test_size_columns_spare_the_headers(tmp_path, web):
    write(web.folder / "a.png", A)
    table = write(tmp_path / "t.jsonl", json.dumps({"url": f"{web.url}/a.png", "WIDTH": 32.0, "HEIGHT": 32}))
    assert "1 usable" in report(table) and web.seen == []


def test_a_long_table_is_cut_at_exact_rows(tmp_path):
    write(tmp_path / "a.png", A)
    texts = [f"é猫 {n}\nsecond line" for n in range(2100)]
    for encoding in ("utf-8-sig", "utf-16"):
        table = "path,text\r\n" + "".join(f'a.png,"{text}"\r\n' for text in texts)
        config = config_for(str(write(tmp_path / "t.csv", table.encode(encoding))), [])
        source = Reader(config.data, config.listing.datasets).sources[0]
        assert [one.captions[0] for shard in config.listing.shards for one in source.records(shard, None)] == texts
        assert len(config.listing.shards) == 3


def test_a_dead_host_stops_the_run_unless_the_job_says_to_skip(tmp_path, web):
    write(web.folder / "a.png", A)
    web.failures["/b.png"] = [500] * 100
    table = write(tmp_path / "t.csv", f"url\n{web.url}/a.png\n{web.url}/b.png\n")
    with pytest.raises(Outage, match=r"data.skip_unreachable=true"):
        inspected(table)
    assert widths_and_captions(table, "data.skip_unreachable=true") == [(32, None), f"{web.url}/b.png does not answer"]


def test_shards_on_a_web_server_with_a_signed_address(tmp_path, web, ddpm):
    datasets_on_disk.tars(web.folder / "tars", ITEMS, 8)
    datasets_on_disk.parquet(web.folder / "parquet", ITEMS, 10)
    expected = epoch_of(str(web.folder / "tars"))
    pattern = web.url.replace("//", "//me:SECRET@") + "/tars/{00000..00002}.tar?token=SECRET"
    assert epoch_of(pattern) == epoch_of(f"{web.url}/parquet/000000.parquet?token=SECRET") == expected
    assert all(path.endswith("?token=SECRET") for path in web.seen)

    job = job_for(ddpm, pattern, tmp_path / "out/run", "train.steps=1")
    train_here(job)
    assert train_here(job.replace({"train.steps": 2})).summary["steps"] == 2
    for file in (tmp_path / "out").rglob("*.*"):
        if file.is_file():
            assert b"SECRET" not in (gzip.decompress if file.suffix == ".gz" else bytes)(file.read_bytes()), file


def test_tars_as_other_tools_leave_them(tmp_path):
    first = tar_of(
        ("0.png", A), ("0.mask.png", B), ("0.caption", b"second best"), ("0.txt", b"old"), ("0.txt", b"corrected")
    )
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, target, kind in (
            ("2.txt", "0.txt", tarfile.LNKTYPE),
            ("d/3.png", "../1.png", tarfile.SYMTYPE),
            ("4.png", "/x", tarfile.SYMTYPE),
        ):
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    joined = first + tar_of(("1.png", B), ("1.caption.txt", b"one"), ("2.png", C)) + file.getvalue()
    expected = [(32, "corrected"), (33, "one"), (34, "corrected"), (33, None), "it is a link to a file outside the tar"]
    for pack in (bytes, gzip.compress):
        assert widths_and_captions(write(tmp_path / "0.tar", pack(joined))) == expected
    assert "ignored members at the start of the first tar: 1 (0.mask.png)" in report(tmp_path)


def test_save_to_disk_with_leftovers_other_splits_and_class_labels(tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    one = datasets.Dataset.from_dict({"image": [A, B, C], "label": [0, 1, 1]}, features)
    datasets.DatasetDict(train=one, holdout=one).save_to_disk(tmp_path / "set", num_shards={"train": 3})
    datasets.load_from_disk(tmp_path / "set")["train"].filter(lambda row: row["label"])
    one.select([0, 1]).save_to_disk(tmp_path / "set/train")
    one.select([0, 1]).to_parquet(tmp_path / "a.parquet")
    assert len(list(tmp_path.glob("set/train/*.arrow"))) == 5
    for path in ("set", "a.parquet"):
        assert widths_and_captions(tmp_path / path, "data.caption_column=label") == [(32, "cat"), (33, "dog")]


def test_the_image_column_is_chosen_by_name_before_type_and_is_reported(tmp_path):
    write(tmp_path / "a.png", A)
    pq.write_table(pa.table({"path": ["a.png"], "embedding": [b"123"], "text": ["x"]}), tmp_path / "a.parquet")
    assert "images from 'path' (data.image_column), captions from 'text'" in report(tmp_path / "a.parquet")
    pq.write_table(pa.table({"image": pa.array([B]).dictionary_encode()}), tmp_path / "a.parquet")
    assert widths_and_captions(tmp_path / "a.parquet") == [(33, None)]


def test_a_local_files_header_outranks_the_tables_size(tmp_path):
    write(tmp_path / "a.png", B)
    assert widths_and_captions(write(tmp_path / "t.csv", "path,width,height\na.png,32,33\n")) == [(33, None)]
