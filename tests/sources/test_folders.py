"""Folders of images, with their captions stored in every usual way."""

import json
import os
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.sources.images import decoding
from orchestrator.storage import Location
from orchestrator.training.inputs import InputEncoder
from testing.helpers import (
    captions,
    column,
    command,
    command_here,
    counting,
    difference,
    inspected,
    job_for,
    picture,
    real_images,
    report,
    write,
    write_folder,
)
from testing.in_process import Listener, train_here


def images_in(folder, *names):
    for number, name in enumerate(names):
        write(folder / name, picture(number))
    return folder


def test_odd_names_are_found_and_only_the_last_suffix_is_swapped(tmp_path):
    root = tmp_path / "my [data] {1,2}"
    names = ["A.JPG", "a b.v1.2.jpeg", "[x] (1).png", "100%25 #1?.png", "猫/ねこ.webp", "x.png/inner.png", "train.png"]
    for name in names:
        write(root / name, picture(0))
        write(root / f"{name.rpartition('.')[0]}.txt", f"of {name}")
    assert captions(root) == {name: f"of {name}" for name in names}


def test_a_name_that_is_not_utf8_trains(tmp_path, ddpm):
    write(tmp_path / "data" / os.fsdecode(b"caf\xe9.png"), picture(0))
    run = train_here(job_for(ddpm, tmp_path / "data", tmp_path / "run", "train.steps=1"))
    assert column(run, "samples") == [[os.fsdecode(b"caf\xe9.png")] * 2]


def test_links_are_followed_once_and_a_dangling_one_is_named(tmp_path):
    root = images_in(tmp_path / "data", "a.png")
    images_in(tmp_path / "far", "b.png")
    (root / "file.png").symlink_to(tmp_path / "far/b.png")
    (root / "folder").symlink_to(tmp_path / "far")
    (root / "loop").symlink_to(root)
    (root / "up").symlink_to(tmp_path)
    (root / "gone.png").symlink_to(tmp_path / "nothing")
    rows = inspected(root)
    assert list(rows) == ["a.png", "file.png", "folder/b.png", "gone.png"]
    assert [name for name, row in rows.items() if row["skipped"]] == ["gone.png"]


def test_junk_is_ignored_and_counted(tmp_path):
    images_in(tmp_path, "a.jpg", "._a.jpg", "__MACOSX/a.jpg", ".ipynb_checkpoints/a-checkpoint.jpg", "sub/Thumbs.db")
    write(tmp_path / "notes.pdf", "text")
    assert list(inspected(tmp_path)) == ["a.jpg"]
    assert "ignored hidden or system files: 4" in report(tmp_path)
    assert "ignored files that are not images: 1 (notes.pdf)" in report(tmp_path)


def test_a_run_folder_inside_the_data_is_not_trained_on(tmp_path, ddpm):
    images_in(tmp_path, "a.png")
    overrides = ("train.steps=1", "validation.images=1", "validation.inference_steps=1")
    train_here(job_for(ddpm, tmp_path, tmp_path / "runs/first", *overrides))
    assert list(tmp_path.glob("runs/first/samples/*.png")) and list(inspected(tmp_path)) == ["a.png"]


def test_the_same_stem_is_two_samples_and_no_split_is_guessed(tmp_path):
    images_in(tmp_path, "a.png", "a.jpg", "train.png", "test.png", "train/b.png", "test/c.png")
    write(tmp_path / "a.txt", "both")
    found = captions(tmp_path)
    assert len(found) == 6 and found["a.png"] == found["a.jpg"] == "both"
    assert list(captions(tmp_path, "data.split=test")) == ["test/c.png"]


@pytest.mark.parametrize("suffix", [".txt", ".caption", ".TXT"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_caption_files_read_alike(tmp_path, suffix, encoding):
    write(images_in(tmp_path, "a.png") / f"a{suffix}", "a café – “CAFÉ”\r\nat night\r\n".encode(encoding))
    given = [f"data.encoding={encoding}"] if encoding.startswith("utf-16-") else []  # these have no mark
    assert captions(tmp_path, *given) == {"a.png": "a café – “CAFÉ”\nat night"}
    lines = inspected(tmp_path, "data.caption_lines=true", *given)["a.png"]["captions"]
    assert lines == ["a café – “CAFÉ”", "at night"]


def test_partial_coverage_is_reported_and_defaults_and_prefixes_apply(tmp_path, sd):
    data = images_in(tmp_path / "data", "a.png", "b.png")
    write(data / "a.txt", "a dog")
    assert "Captions: 1 of 2 (50.0%)" in report(data)
    assert captions(data) == {"a.png": "a dog", "b.png": None}
    options = ("data.caption_prefix=sks,", "data.default_caption=a pet")
    assert captions(data, *options) == {"a.png": "sks, a dog", "b.png": "sks, a pet"}


def test_caption_files_that_are_all_blank_are_no_captions(tmp_path, sd):
    write(images_in(tmp_path / "data", "a.png") / "a.txt", " \r\n")
    with pytest.raises(JobError, match="needs captions"):
        train_here(job_for(sd, tmp_path / "data", tmp_path / "run"))


def test_huge_captions_and_lines_are_refused_by_a_stated_limit(tmp_path):
    write(images_in(tmp_path, "a.png", "b.png", "c.png") / "a.txt", "x" * 70_000)
    with (tmp_path / "b.txt").open("wb") as file:
        file.truncate(1 << 34)
    assert ["65,536 characters" in (row["skipped"] or "") for row in inspected(tmp_path).values()] == [
        True,
        True,
        False,
    ]
    with (tmp_path / "metadata.jsonl").open("wb") as file:
        file.truncate(1 << 34)
    with pytest.raises(JobError, match="line 1, is over the limit of 1,048,576"):
        inspected(tmp_path)


def test_kohya_folders_at_either_level(tmp_path):
    images_in(tmp_path, "10_sks dog/a.png", "10_sks dog/b.png", "plain/c.png", "2024_trip/d.png", "001_cats/e.png")
    write(tmp_path / "10_sks dog/b.txt", "own")
    assert {name: (row["repeats"], row["caption"]) for name, row in inspected(tmp_path).items()} == {
        "10_sks dog/a.png": (10, "sks dog"),
        "10_sks dog/b.png": (10, "own"),
        "plain/c.png": (1, None),
        "2024_trip/d.png": (1, None),
        "001_cats/e.png": (1, None),
    }
    inner = inspected(f"{tmp_path}/10_sks dog/", "data.repeats=2")["a.png"]
    assert (inner["repeats"], inner["caption"]) == (20, "sks dog")
    assert "an epoch has 23 draws" in report(tmp_path)


EXPECTED = {"set/a.png": "007", "set/sub/b.png": "NA", "set/c.png": "null", "set/é.png": 'a café, "open"; late'}
CSV = 'file_name,text\na.png,007\nsub/b.png,NA\nc.png,null\né.png,"a café, ""open""; late"\n'
JSONL = "".join(json.dumps({"file_name": name[4:], "text": text}) + "\n" for name, text in EXPECTED.items())


def delimited(delimiter):
    return CSV.replace(".png,", f".png{delimiter}").replace("name,", f"name{delimiter}")


TABLES = {
    "csv": ("csv", CSV),
    "semicolons": ("csv", delimited(";")),
    "tabs": ("csv", delimited("\t")),
    "tsv": ("tsv", delimited("\t")),
    "excel": ("csv", ("sep=;\n" + delimited(";")).replace("\n", "\r\n").encode("cp1252")),
    "mark": ("csv", CSV.encode("utf-8-sig")),
    "utf-16": ("csv", delimited("\t").replace("\n", "\r\n").encode("utf-16")),
    "old mac": ("csv", CSV.replace("\n", "\r")),
    "title": ("csv", "My pictures, by file_name\n,\n\n" + CSV),
    "blank rows": ("csv", CSV.replace("\n", "\n,\n\n")),
    "header": ("csv", CSV.replace("file_name,text", " File_Name , Caption")),
    "more columns": ("csv", "".join(f"{n or ''},{line},,\n" for n, line in enumerate(CSV.splitlines()))),
    "backslashes": ("csv", CSV.replace("sub/", ".\\sub\\")),
    "spaces": ("csv", CSV.replace(".png,", ".png , ")),
    "unquoted": ("csv", CSV.replace('"a café, ""open""; late"', 'a café, "open"; late')),
    "other case": ("csv", unicodedata.normalize("NFD", CSV).replace("e\u0301,", "é,").replace("a.png", "A.PNG")),
    "jsonl": ("jsonl", JSONL),
    "jsonl from windows": ("jsonl", ("\n" + JSONL).replace("\n", "\r\n\r\n").encode("utf-16")),
    "jsonl prompt": ("jsonl", JSONL.replace('"text"', '"prompt"').replace("file_name", "File_Name").rstrip()),
}


@pytest.mark.parametrize("kind", [*TABLES, "parquet"])
def test_metadata_files_read_alike(tmp_path, kind):
    images_in(tmp_path, *EXPECTED)
    if kind == "parquet":
        pq.write_table(
            pa.Table.from_pylist(list(map(json.loads, JSONL.splitlines()))), tmp_path / "set/metadata.parquet"
        )
    else:
        write(tmp_path / f"set/metadata.{TABLES[kind][0]}", TABLES[kind][1])
    assert captions(tmp_path) == EXPECTED
    assert "match no file" not in report(tmp_path)


def test_unmatched_rows_and_images_are_reported(tmp_path):
    write(images_in(tmp_path, "a.png", "b.png") / "metadata.csv", "file_name,text\na.png,one\nz.png,two\n")
    text = report(tmp_path)
    assert "rows that match no file: 1 (metadata.csv: z.png)" in text and "no metadata row: 1 (b.png)" in text


def test_a_list_of_captions_or_several_rows_give_several_captions(tmp_path):
    lines = [
        {"file_name": "a.png", "caption": ["one", "two"]},
        *({"file_name": "b.png", "caption": n} for n in (1.50, 7)),
    ]
    write(images_in(tmp_path, "a.png", "b.png") / "metadata.jsonl", "\n".join(map(json.dumps, lines)))
    assert [row["captions"] for row in inspected(tmp_path).values()] == [["one", "two"], ["1.5", "7"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "csv",
            "file_name,text,prompt\na.png,x,y\n",
            "any of text, prompt could be meant. Choose with data.caption_column",
        ),
        ("csv", "id,text\n17,x\n", "columns id, text, and none is named like file_name"),
        ("csv", 'file_name,text\na.png,"open\nb.png,x\n', "line 2, opens a quotation"),
        ("csv", "file_name,text,n\na.png,one, two,3\n", "line 2, has more cells than the 3 named"),
        ("csv", "file_name,text,\na.png,a cat, sitting\n", "line 2, has more cells than the 2 named"),
        ("csv", 'file_name,text\na.png,"a dog",0.5\n', "line 2, has more cells than the 2 named"),
        ("csv", "a.png,a cat\n", "starts with data, not with column names"),
        ("csv", "file_name,text,text\na.png,a,b\n", "two columns called text"),
        ("jsonl", '{"file_name": "a.png"}\n{"file_name": \n', "line 2, is not a JSON object"),
        ("parquet", "nonsense", "not a readable Parquet file"),
    ],
)
def test_unclear_metadata_is_an_error_that_names_the_place(tmp_path, name, content, message):
    write(images_in(tmp_path, "a.png") / f"metadata.{name}", content)
    with pytest.raises(JobError, match=message):
        inspected(tmp_path)


def test_a_named_column_settles_an_ambiguity(tmp_path):
    write(images_in(tmp_path, "a.png") / "metadata.csv", "id,text,prompt\na.png,x,y\n")
    assert captions(tmp_path, "data.caption_column=prompt", "data.image_column=id") == {"a.png": "y"}


def test_data_sets_mix_with_their_own_repeats_and_captions(tmp_path, sd):
    images_in(tmp_path, "dog/a.png", "class/a.png", "class/b.png")
    sets = [
        {"path": str(tmp_path / "dog"), "repeats": 3, "caption_prefix": "sks", "default_caption": "dog"},
        {"path": str(tmp_path / "class"), "default_caption": "a dog"},
    ]
    expected = {"dog/a.png": "sks dog", "class/a.png": "a dog", "class/b.png": "a dog"}
    assert captions("unused", f"data.path={json.dumps(sets)}") == expected
    run = train_here(job_for(sd, sets, tmp_path / "run", "train.epochs=1"))
    assert sorted(one for step in column(run, "samples") for one in step) == sorted([*expected, *["dog/a.png"] * 2])


def test_several_resolutions_train_in_one_run(tmp_path, sd, photos):
    options = ("data.resolution=[16,32]", "data.max_aspect=1")
    assert {tuple(row["bucket"]) for row in inspected(photos, *options).values()} == {(16, 16), (32, 32)}
    assert train_here(job_for(sd, photos, tmp_path / "run", *options, "train.epochs=1")).summary["samples"] == 23


@pytest.mark.parametrize("where", ["data/edges", "edges", "column"])
def test_control_images_get_the_same_crop_and_flip(tmp_path, where):
    rows = []
    for number in range(9):
        write(tmp_path / f"data/images/{number}.png", picture(number, (120, 40)))
        folder = {"edges": "edges/images", "column": "data/edges"}.get(where, where)
        if number < 8:  # at another size, as depth maps often are
            write(tmp_path / f"{folder}/{number}.png", picture(number, (120, 40)).resize((64, 64)))
        rows.append(json.dumps({"file_name": f"images/{number}.png", "hint": f"edges/{number}.png"}))
    if where == "column":
        write(tmp_path / "data/metadata.jsonl", "\n".join(rows))
    control = "hint" if where == "column" else tmp_path / where
    options = (f"data.control={control}", "data.crop=random", "data.flip=true", "data.max_aspect=1")
    *paired, alone = inspected(tmp_path / "data", *options, preview=tmp_path / "preview").values()
    assert len(paired) == 8 and alone["skipped"] == "it has no control image"
    assert max(difference(Image.open(row["preview"]), Image.open(row["control_preview"])) for row in paired) < 1.5


def test_previews_are_exactly_what_training_sees(tmp_path, ddpm, photos, monkeypatch, capsys):

    seen, original = [], InputEncoder.__call__
    monkeypatch.setattr(
        InputEncoder,
        "__call__",
        lambda self, micro_step: seen.extend(micro_step.inputs["image"]) or original(self, micro_step),
    )
    job = job_for(ddpm, photos, tmp_path / "run", "data.crop=random", "data.flip=true", "train.steps=5")
    trained = [one for step in column(train_here(job), "samples") for one in step]
    capsys.readouterr()
    assert command_here("inspect", tmp_path / "run/job.yaml", "--list", "--preview", tmp_path / "preview") == 0
    rows = {row["id"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}
    assert len(rows) == 23 and {"caption", "width", "height", "repeats", "skipped"} < rows["000.png"].keys()
    filled = [pixels for pixels in seen if pixels.any()]
    for name, pixels in zip(trained, filled, strict=True):
        assert (np.array(Image.open(rows[name]["preview"])) == pixels.numpy()).all()


def test_inspect_starts_neither_ray_nor_torch_and_keeps_names_as_text(tmp_path):
    write(images_in(tmp_path / "data", "a.png") / "\x1b[2Jbad.png", "no")
    for name in ("ray", "torch"):
        write(tmp_path / f"site/{name}.py", "raise SystemExit('imported')")
    result = command("inspect", "data", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert (result.returncode, result.stderr) == (0, "")
    assert "not an image: 1 (\\x1b[2Jbad.png)" in result.stdout and "Padding: 87.5%" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "site"]


def test_a_run_reads_only_what_changed_and_can_resume_without_listing(tmp_path, ddpm):
    data = write_folder(tmp_path / "data", 300)

    def headers_read(name, *overrides, steps=1):
        with counting(decoding, "upright_size") as reads:
            train_here(job_for(ddpm, data, tmp_path / name, f"train.steps={steps}", *overrides))
        return reads.call_count

    assert (headers_read("first"), headers_read("second")) == (300, 0)
    write(data / "007.png", picture(0, (64, 32)))
    write(data / "100a.png", picture(1))
    write(data / "200.txt", "edited")
    assert headers_read("third") == 2
    rows = inspected(data, f"cache.path={tmp_path / '.orchestrator-cache'}")
    assert (rows["007.png"]["width"], rows["200.png"]["caption"]) == (64, "edited")
    assert headers_read("third", steps=2) == 0
    with counting(Location, "walk") as walks:
        assert headers_read("third", "data.relist=false", steps=3) == 0
    assert not [call for call in walks.call_args_list if call.args[0].path == str(data)]


def test_a_damaged_stored_index_is_rebuilt(tmp_path, photos):
    expected = inspected(photos, f"cache.path={tmp_path}")
    files = list(tmp_path.rglob("*.json.gz"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:40])
    assert inspected(photos, f"cache.path={tmp_path}") == expected


def test_a_file_that_vanishes_mid_run_is_skipped_but_a_vanished_folder_stops_the_run(tmp_path, ddpm):
    from orchestrator.errors import Outage

    data = write_folder(tmp_path / "data", 8)
    job = job_for(ddpm, data, tmp_path / "run", "train.steps=8")
    train_here(job, Listener(stop_after=1))
    data.rename(tmp_path / "away")
    with pytest.raises(Outage, match="gone or empty"):
        train_here(job)
    (tmp_path / "away").rename(data)
    (data / "003.png").unlink()
    run = train_here(job.replace({"data.relist": False}))
    assert [(line["id"], line["reason"][:19]) for line in run.skipped] == [("003.png", "the file is missing")]
    assert column(run, "step") == list(range(1, 9))


def test_real_photographs_of_many_shapes():
    rows = inspected(real_images("fsa-color"), "data.resolution=128")
    assert len(rows) > 700 and all(row["caption"] and not row["skipped"] for row in rows.values())
    assert {tuple(row["bucket"]) for row in rows.values()} == {(112, 144), (144, 112)}


def test_a_pattern_keeps_its_images_captions(tmp_path):
    images_in(tmp_path, "a.png", "b.jpg", "sub/c.png")
    write(tmp_path / "a.txt", "beside")
    write(tmp_path / "metadata.csv", "file_name,text\nsub/c.png,from the table\nb.jpg,left out\n")
    assert captions(f"{tmp_path}/**/*.png") == {"a.png": "beside", "sub/c.png": "from the table"}
    assert captions(f"{tmp_path}/{{a.png,b.jpg}}") == {"a.png": "beside", "b.jpg": "left out"}


def test_camera_and_date_folders_are_not_kohyas_and_kohyas_are_reported(tmp_path):
    images_in(tmp_path, "100_PANA/a.png", "12_25_2023/b.png", "100_ohwx/c.png")
    assert [row["repeats"] for row in inspected(tmp_path).values()] == [1, 100, 1]
    assert "images with 100 repeats from a folder's name (data.kohya_folders): 1" in report(tmp_path)
    assert {(row["repeats"], row["caption"]) for row in inspected(tmp_path, "data.kohya_folders=false").values()} == {
        (1, None)
    }


@pytest.mark.parametrize(
    "table", [{"url": ["http://localhost/a"], "caption": ["x"]}, {"file_name": ["a.png"], "score": [1]}]
)
def test_a_side_table_does_not_take_over_a_folder(tmp_path, table):
    write(images_in(tmp_path, "a.png", "b.png") / "a.txt", "own")
    pq.write_table(pa.table(table), tmp_path / "00000.parquet")
    assert captions(tmp_path) == {"a.png": "own", "b.png": None}
    assert "ignored tables" in report(tmp_path)


def test_one_control_image_is_never_shared_by_accident(tmp_path):
    with pytest.raises(JobError, match=r"Both cats/1.png and dogs/1.png match"):
        inspected(images_in(tmp_path, "cats/1.png", "dogs/1.png", "control/1.png"), "data.control=control")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (r'"a sign \"Open\", red"', ['a sign "Open", red']),
        ("\"['a cat', 'a pet']\"", ["a cat", "a pet"]),
        ("[a]", ["[a]"]),
    ],
)
def test_cells_as_scripts_write_them(tmp_path, cell, expected):
    write(images_in(tmp_path, "a.png") / "metadata.csv", f"file_name,text\na.png,{cell}\n")
    assert inspected(tmp_path)["a.png"]["captions"] == expected
