"""References and masks reach their own samples in every format, and whatever does not fit is named."""

import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator import Job
from orchestrator.errors import JobError
from orchestrator.job import Data, Stage
from orchestrator.runfolder.folder import stored_settings
from orchestrator.sources import pairs
from orchestrator.sources.changes import Comparison
from orchestrator.sources.formats import companions, matching
from orchestrator.sources.user_stages import Stages
from testing.helpers import web_server, write
from tests.sources.containers import database, tar_of
from tests.sources.edits import CONTAINERS, FORMATS, Read, in_folder, png, seeded, written
from tests.sources.tables import as_csv, as_jsonl

both = pytest.mark.parametrize("container", ["folder", "tar"])


def laid_out(root, container, names, **more):
    """`a.png=20` is a picture 20 wide."""
    files = {name: png(int(width or 8)) for name, _, width in (one.partition("=") for one in names.split())}
    return CONTAINERS[container](root, files | {name: one.encode() for name, one in more.items()})


@pytest.mark.parametrize("format", FORMATS)
def test_each_sample_has_its_own_references_and_mask_or_is_skipped(tmp_path, format):
    edits = seeded(format)
    settings = written(tmp_path / "data", format, edits)
    for missing in ("skip", "white"):
        for _ in range(2):  # then from the stored index
            found = Read(tmp_path / "index", **settings, missing_masks=missing)
            assert len(found.samples) == len(edits)
            for edit, (shard, sample) in zip(edits, sorted(found.samples, key=order), strict=True):
                if not edit.references or None in edit.references:
                    assert "reference" in sample.skipped or "empty place" in sample.skipped
                elif not edit.mask and missing == "skip":
                    assert "it has no mask" in sample.skipped
                else:
                    wanted = {f"reference_{at}": one for at, one in enumerate(edit.references)}
                    wanted |= {"image": edit.image} | ({"loss_mask": edit.mask} if edit.mask else {})
                    assert (sample.skipped, sample.captions) == (None, (edit.name,))
                    assert {name: found.reader.read(shard, ref) for name, ref in sample.fields.items()} == wanted
                    for name, ref in sample.fields.items():
                        assert (ref.width, ref.height) == Image.open(io.BytesIO(wanted[name])).size
            whole = [one.id for _, one in found.samples if not one.skipped and "loss_mask" not in one.fields]
            assert found.said(pairs.WITHOUT_MASK) == (missing == "white", whole)
            assert found.said(pairs.AMBIGUOUS)[0] == found.said(pairs.DOUBTFUL)[0] == 0


def order(item):
    name = item[1].id
    return int(name.rpartition(":")[2]) if ":" in name else name


@both
@pytest.mark.parametrize(
    ("pictures", "references", "wanted", "unmatched"),
    [
        ("a", "a_10=30 " + " ".join(f"a_{n}={20 + n}" for n in range(1, 10)), {"a": list(range(21, 31))}, ""),
        ("fox fox_1 fox_2", "fox=20 fox_1=21 fox_2=22", {"fox": [20], "fox_1": [21], "fox_2": [22]}, ""),
        ("fox fox_2", "fox=20 fox_1=21 fox_2=22", {"fox": [20], "fox_2": [22]}, "fox_1"),
        ("fox fox_1", "fox_1=21", {"fox": "no reference", "fox_1": [21]}, ""),
        ("fox fox_7", "fox_0=20 fox_1=21 fox_7_0=22", {"fox": [20, 21], "fox_7": [22]}, ""),
        ("a fox fox_1", "a=9 fox_0 fox_1", {"a": [9], "fox": "ambiguous", "fox_1": "ambiguous"}, ""),
        ("a fox fox_1", "a=9 fox fox_1 fox_1_0", {"a": [9], "fox": "ambiguous", "fox_1": "ambiguous"}, ""),
        ("a b", "a_0=20 b_0 b_2", {"a": [20], "b": "lacks its reference number 1"}, ""),
        ("a b", "a_0=20 b_1 b_2", {"a": [20], "b": "lacks its reference number 0"}, ""),
        ("a b", "a_0=20 b_0 b_00", {"a": [20], "b": "ambiguous"}, ""),
        ("a b", "a=20 " + " ".join(f"b_{n}" for n in range(11)), {"a": [20], "b": "11 references"}, ""),
        ("x/a y/a b", "a b=20", {"x/a": "ambiguous", "y/a": "ambiguous", "b": [20]}, ""),
        ("x/a y/a a", "a=20 x/a=21", {"x/a": [21], "y/a": "no reference", "a": [20]}, ""),
        ("x/a x/b", "a x/b=20", {"x/a": "no reference", "x/b": [20]}, "a"),
        ("Fox caf\xe9 A a", "fox=20 cafe\u0301=21 a=22", {"Fox": [20], "caf\xe9": [21], "A": "no ref", "a": [22]}, ""),
    ],
)
def test_names_never_pair_a_file_with_another_sample(tmp_path, container, pictures, references, wanted, unmatched):
    names = [f"new/{name}.png" for name in pictures.split()]
    names += [f"old/{name}.png={width}" for name, _, width in (one.partition("=") for one in references.split())]
    found = Read(path=laid_out(tmp_path, container, " ".join(names)), references="old")
    assert found.widths.keys() == {f"new/{name}.png" for name in wanted}
    for name, expected in wanted.items():
        own = found.widths[f"new/{name}.png"]
        assert expected in own if isinstance(expected, str) else own == expected
    assert found.said(pairs.UNMATCHED)[1] == [f"old/{name}.png" for name in unmatched.split()]
    assert bool(found.said(pairs.AMBIGUOUS)[0]) == ("ambiguous" in wanted.values())


@pytest.mark.parametrize("seed", range(30))
def test_no_loss_of_files_gives_a_sample_the_reference_of_another_that_is_there(seed):
    chance, stems, owners = random.Random(seed), {}, {}
    names = chance.sample(["a", "a_0", "a_1", "a_2", "a_1_0", "a_1_1", "b", "b_1", "b_10"], 5)
    for name in names:
        stems[f"new/{name}.png"] = f"new/{name}"
        owners[f"old/{name}.png"] = f"new/{name}.png"
    kept = [path for path in owners if chance.random() < 0.7]
    found = matching.Candidates.in_folders(kept, "old").match(stems, "reference_0")
    assert found.files == {owners[path]: [path] for path in kept}


@both
def test_a_numbered_name_among_plain_ones_is_paired_and_said(tmp_path, container):
    found = Read(path=laid_out(tmp_path, container, "new/a.png old/a.png=20 old/a_1.png=21"), references="old")
    assert found.widths == {"new/a.png": [20, 21]} and found.said(pairs.DOUBTFUL) == (1, ["old/a_1.png"])


@both
def test_several_folders_keep_their_places(tmp_path, container):
    names = "a.png b.png c.png one/a_0.png=20 one/a_1.png=21 two/a.png=22 two/b.png one/c.png"
    assert Read(path=laid_out(tmp_path, container, names), references=["one", "two"]).widths == {
        "a.png": [20, 21, 22],
        "b.png": "it has no reference in 'one'",
        "c.png": "it has no reference in 'two'",
    }


@both
@pytest.mark.parametrize("mask", ["masks/@", "@_mask", "@.mask", "@-masklabel"])
def test_stray_and_ambiguous_masks_are_counted_and_never_trained_on(tmp_path, container, mask):
    files = [("a", "png=20"), ("b", "png"), ("b", "jpg"), ("c", "webp"), ("w", "png"), ("x", "png")]
    names = [f"{mask.replace('@', name)}.{ending}" for name, ending in files]
    captions = {f"{mask.replace('@', 'x')}.txt": "a tagger's caption"}
    path = laid_out(tmp_path, container, " ".join(["a.jpg b.jpg c.jpg c.png d.jpg", *names]), **captions)
    found = Read(path=path, mask=mask.strip("/@"), missing_masks="white")
    outcome = {name: "ambiguous" in one or one for name, one in found.widths.items()}
    assert outcome == {"a.jpg": [20], "b.jpg": True, "c.jpg": True, "c.png": True, "d.jpg": []}
    assert found.said(pairs.UNMATCHED) == (2, names[-2:])
    assert found.said(pairs.AMBIGUOUS) == (3, sorted(names[1:4]))
    assert found.said(pairs.WITHOUT_MASK)[0] == 1


@both
def test_namesakes_with_their_own_endings_and_a_bare_ending_are_paired(tmp_path, container):
    path = laid_out(tmp_path / "1", container, "a.jpg a.png old/a.jpg=20 old/a.png=21")
    assert Read(path=path, references="old").widths == {"a.jpg": [20], "a.png": [21]}
    assert Read(path=laid_out(tmp_path / "2", container, "a.jpg a.png=20"), mask="png").widths == {"a.jpg": [20]}
    path = laid_out(tmp_path / "3", container, "a.jpg a_ref.png=20 a_ref_2.png=21")
    assert Read(path=path, references=["_ref_2", "_ref"]).widths == {"a.jpg": [21, 20]}


def test_a_folder_may_be_absolute_or_hold_references_for_kohyas_folders(tmp_path):
    laid_out(tmp_path, "folder", "data/3_fox/a.png data/2_owl/b.png data/2_owl/gas_old.png old/a.png=20 old/b.png=21")
    write(tmp_path / "old/._a.png", b"what macOS leaves")
    for where in (str(tmp_path / "old"), "../old", "old", f"file://{tmp_path}/old"):
        found = Read(path=tmp_path / "data", references=where)
        assert [found.widths["3_fox/a.png"], found.widths["2_owl/b.png"]] == [[20], [21]]
        assert [shard.repeats for shard in found.listing.shards] == [2, 3] and not found.listing.datasets[0].serious


def test_a_hub_split_finds_the_folders_and_columns_of_imagefolder(tmp_path):
    row = {"file_name": "a.png", "text": "c", "source_file_names": ["../shared/x.png", "y.png"]}
    names = "train/a.png train/y.png=21 shared/x.png=20 train/masks/a.png=22 test/a.png test/masks/a.png"
    path = laid_out(tmp_path, "folder", names, **{"train/metadata.jsonl": json.dumps(row)})
    found = Read(path=path, format="hub", split="train", references="source", mask="masks")
    assert found.widths == {"train/a.png": [22, 20, 21]} and not found.listing.datasets[0].serious


@both
def test_rows_chain_edits_and_name_what_does_not_fit(tmp_path, container):
    pairs_of = [("1", "0"), ("2", "1"), ("3", "gone"), ("4", "0"), ("4", "1"), ("deleted", "5")]
    rows = [{"file_name": f"{new}.png", "text": "c", "before": f"{old}.png"} for new, old in pairs_of]
    names = "0.png=20 1.png=21 2.png 3.png 4.png 5.png stray.png"
    found = Read(path=laid_out(tmp_path, container, names, **{"metadata.csv": as_csv(rows)}), references="before")
    widths = found.widths
    assert "its rows name different ones" in widths.pop("4.png")
    assert widths == {"1.png": [20], "2.png": [21], "3.png": "its reference gone.png is missing"}
    assert found.said(pairs.UNMATCHED) == (2, ["5.png", "stray.png"])


@both
def test_a_mask_that_no_row_names_is_no_sample_and_a_url_is_not_stored(tmp_path, container):
    cells = {"a.png": "m/1.png", "b.png": "https://me:secret@host/2.png"}
    table = as_csv([{"file_name": name, "text": "c", "area": cell} for name, cell in cells.items()])
    texts = {"metadata.csv": table, "m/3.txt": "a tagger's caption"}
    path = laid_out(tmp_path, container, "a.png b.png m/1.png=20 m/3.png", **texts)
    found = Read(path=path, mask="area", missing_masks="white")
    assert [*found.widths] == [*cells] and "give the table as data.path" in found.widths["b.png"]
    assert found.said(pairs.UNMATCHED) == (1, ["m/3.png"]) and "secret" not in str(found.listing.shards[0].spec)


def test_a_column_outranks_a_folder_of_its_name(tmp_path):
    rows = as_jsonl([{"source": "source/1.png", "target": "target/0.png", "prompt": "c"}] * 2)
    path = laid_out(tmp_path, "folder", "target/0.png source/0.png=20 source/1.png=21", **{"prompt.json": rows})
    assert Read(path=path, references="source").widths == {"target/0.png": [21]}


@pytest.mark.parametrize("table", ["a.jsonl", "metadata.jsonl"])
def test_musubis_rows_may_have_a_further_reference_far_down(tmp_path, table):
    rows = [{"image_path": "a.png", "caption": "c", "control_path": "x.png"}] * 1000
    rows += [{"image_path": "b.png", "caption": "c", "control_path_1": "x.png", "control_path_0": "y.png"}]
    laid_out(tmp_path, "folder", "a.png b.png x.png=20 y.png=21", **{table: as_jsonl(rows)})
    found = Read(path=tmp_path / table.removeprefix("metadata.jsonl"), references="control_path")
    assert [*found.widths.values()][-2:] == [[20], [21, 20]]


def test_a_picture_and_its_references_are_measured_upright_whatever_the_columns_state(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (30, 10)).save(laid_out(tmp_path, "folder", "a.png m.png") / "r.jpg", exif=exif)
    write(tmp_path / "broken.png", png(20)[:12])
    with web_server(tmp_path) as server:
        address = server.url
        cells = [("r.jpg", "m.png"), ("broken.png", "m.png"), ("r.jpg", "gone.png")]
        rows = [{"url": f"{address}/a.png", "old": [f"{address}/{old}"], "m": f"{address}/{m}"} for old, m in cells]
        table = write(tmp_path / "a.jsonl", as_jsonl([row | {"width": 64, "height": 48} for row in rows]))
        found = Read(path=table, references="old", mask="m", missing_masks="white")
    whole, broken, without = (one for _, one in found.samples)
    assert whole.skipped is None
    assert [(one.width, one.height) for one in map(whole.fields.get, ("image", "reference_0"))] == [(8, 8), (10, 30)]
    assert broken.skipped.startswith("reference_0 image: ") and not found.listing.shards[0].sequential
    assert found.said(pairs.MASK_IS_GONE) == (1, [without.id]) and "loss_mask" not in without.fields


def test_a_column_named_image_may_hold_the_references_as_a_stack_of_arrays(tmp_path):
    row = {"image": np.zeros((2, 9, 20, 3), np.uint8).tolist(), "edited_image": png(30), "edit_prompt": "c"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    found = Read(path=tmp_path, references="image")
    assert found.widths == {"a.parquet:0": [20, 20]} and found.samples[0][1].captions == ("c",)


def test_names_that_a_tar_has_twice_are_paired_in_order_or_not_at_all(tmp_path):
    members = [("a.jpg", 8), ("a.mask", 20), ("a.jpg", 8), ("a.mask", 21), ("b.jpg", 8), ("b.jpg", 8), ("b.mask", 8)]
    write(tmp_path / "0.tar", tar_of(*((name, png(width)) for name, width in members)))
    write(tmp_path / "1.tar", tar_of(("c.mask", png(8))))
    found = Read(path=tmp_path, mask="mask")
    first, second, *doubled, alone = found.widths.values()
    assert (first, second) == ([20], [21]) and all("ambiguous" in one for one in doubled) and len(doubled) == 2
    assert "only references or masks" in alone and found.said(pairs.UNMATCHED) == (1, ["c.mask"])


def test_a_database_names_a_stray_key_and_tells_columns_apart(tmp_path):
    found = Read(path=database(tmp_path / "a", {"image-1": png(8), "mask-1": png(20), "mask-2": png(8)}), mask="mask")
    assert [*found.widths.values()] == [[20]] and found.said(pairs.UNMATCHED) == (1, ["mask-2"])
    path = written(tmp_path / "b", "maps numbered", seeded(0))["path"]
    first, second = (Read(path=path, references=one).samples[0][1] for one in ("source_0", "source_1"))
    assert first.fields["reference_0"].part != second.fields["reference_0"].part


def test_the_filter_makes_no_file_unmatched(tmp_path):
    rows = as_csv([{"file_name": name, "text": name} for name in ("a.png", "b.png")])
    path = laid_out(tmp_path, "folder", "a.png b.png m/a.png=20 m/b.png", **{"metadata.csv": rows})
    found = Read(path=path, mask="m", filter="text == 'a.png'")
    assert found.widths == {"a.png": [20]} and not found.listing.datasets[0].serious


@pytest.mark.parametrize("references", ["old", "column"])
def test_a_relisting_notices_every_change_and_the_index_follows(tmp_path, references):
    def rows(*names):
        return as_jsonl([{"file_name": "a.png", "text": "c", "column": [f"old/{name}.png" for name in names]}])

    def after(change):
        before = Read(tmp_path / "index", **settings)
        change()
        now = Read(tmp_path / "index", **settings)
        changes = Comparison(now.data, before.listing, now.listing).changes
        assert changes.changed + changes.touched == ["a.png"]
        return now.widths["a.png"]

    def swap():
        for old, new in (("a_0", "x"), ("a_1", "a_0"), ("x", "a_1")):
            (data / f"old/{old}.png").rename(data / f"old/{new}.png")

    names = "a.png b.png old/a_0.png=20 old/b_0.png a_mask.png=30 b_mask.png"
    other = as_jsonl([{"file_name": "b.png", "text": "c", "column": "old/b_0.png"}])
    data = laid_out(tmp_path / "data", "folder", names, **{"metadata.jsonl": rows("a_0") + other})
    settings = {"path": data, "references": references, "mask": "_mask", "missing_masks": "white"}
    assert after(lambda: write(data / "old/a_0.png", png(90))) == [30, 90]
    added = {"old/a_1.png": png(21), "metadata.jsonl": rows("a_0", "a_1") + other}
    assert after(lambda: in_folder(data, added)) == [30, 90, 21]
    assert after(swap) == [30, 21, 90]
    assert after((data / "a_mask.png").unlink) == [21, 90]
    assert after(lambda: write(data / "a_mask.png", png(31))) == [31, 21, 90]
    assert "reference" in after((data / "old/a_0.png").unlink)


def test_a_relisting_notices_that_a_sample_is_no_longer_ambiguous(tmp_path):
    settings = {"path": laid_out(tmp_path, "folder", "a.png b.png m/a.png m/a.jpg m/b.png"), "mask": "m"}
    before = Read(**settings, missing_masks="white")
    for name in ("m/a.png", "m/a.jpg"):
        (tmp_path / name).unlink()
    now = Read(**settings, missing_masks="white")
    assert Comparison(now.data, before.listing, now.listing).changes.changed == ["a.png"]


def test_a_mask_file_that_a_table_names_is_taken_up_once_it_is_there(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"image": png(8), "m": "m.png"}]), table := tmp_path / "a.parquet")
    settings = {"index": tmp_path / "index", "path": table, "mask": "m"}
    assert "missing" in Read(**settings).widths["a.parquet:0"]
    for width in (None, 20, 90):
        if width:
            write(tmp_path / "m.png", png(width))
        assert Read(**settings, missing_masks="white").widths == {"a.parquet:0": [width] if width else []}


@both
@pytest.mark.parametrize(
    ("others", "setting", "where"),
    [
        ("@-masklabel.png", "mask", "-masklabel"),
        ("@.mask.png", "mask", ".mask"),
        ("pet_masks/@.png", "mask", "pet_masks"),
        ("@-condlabel.png", "references", "-condlabel"),
        ("before/@.png", "references", "before"),
    ],
)
def test_what_is_left_out_names_the_setting_that_uses_it(tmp_path, container, others, setting, where):
    names = " ".join(f"{name}.jpg {others.replace('@', name)}=20" for name in "ab")
    path = laid_out(tmp_path, container, names, **{"a.txt": "c", "b.txt": "c"})
    (warning,) = Read(path=path).listing.datasets[0].serious
    assert warning.startswith(companions.LEFT_OUT) and f"set data.{setting}={where})" in warning
    found = Read(path=path, **{setting: where})
    assert found.widths == {"a.jpg": [20], "b.jpg": [20]} and not found.listing.datasets[0].serious


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"references": "befor"}, "data.references is 'befor', which is no metadata column, no folder"),
        ({"references": "."}, "no folder of images"),
        ({"mask": "a.png"}, "no suffix of a file"),
        ({"mask": "other"}, "other/x.png is not named after a picture such as a.png"),
    ],
)
def test_a_setting_that_pairs_nothing_is_refused(tmp_path, settings, message):
    with pytest.raises(JobError, match=message):
        Read(path=laid_out(tmp_path, "folder", "a.png other/x.png"), **settings)
    with pytest.raises(JobError, match=f"data.{min(settings)} is '.*', but .* has the columns url, text"):
        Read(path=write(tmp_path / "a.csv", "url,text\na.png,c"), **settings)


def test_alpha_pairs_no_file_and_changes_no_listing(tmp_path):
    path = laid_out(tmp_path, "folder", "a.png")
    found = Read(path=path, mask="alpha")
    assert found.data.masks_by_alpha and found.listing.fingerprint == Read(path=path).listing.fingerprint


def test_an_image_stage_moves_the_mask_and_a_mask_stage_is_refused_beside_one(tmp_path):
    ((_, sample),) = Read(path=laid_out(tmp_path, "folder", "a.png a.mask.png"), mask="mask").samples
    stages = Stages.of([Stage(image=lambda image, mask: (image, np.asarray(mask)[:, ::-1]))])
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    moved = stages.pixels(sample, "", 0, dict.fromkeys(sample.fields, pixels))
    assert (moved["loss_mask"] == pixels[:, ::-1]).all() and (moved["image"] == pixels).all()
    with pytest.raises(JobError, match=r"data\.mask and a mask stage"):
        Job(
            model={"path": "m"},
            output="o",
            data={"path": [{"path": "a", "mask": "alpha"}], "stages": [{"mask": np.abs}]},
        )


def test_a_run_folder_stores_no_password_of_references_or_masks():
    address = "https://me:secret@host/x"
    own = {"path": "a", "references": [address], "mask": address}
    job = Job(model={"path": "m"}, output="o", data=own | {"path": [own]}, validation={"data": own})
    assert "secret" in json.dumps(job.to_dict()) and "secret" not in json.dumps(stored_settings(job))
    assert Data(**own).paired == {"reference_0": address, "loss_mask": address}
