"""Images inside tables: pixels, bytes beside old paths, lists and base64."""

import base64
import csv
import gzip
import io
import json
import os
import pickle
from dataclasses import replace

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.api.inspection import config_for
from orchestrator.sources.base import Shard
from orchestrator.sources.formats import arrow_types, parquet, table
from orchestrator.sources.images import arrays, as_text, decoding
from orchestrator.sources.reader import Reader
from testing.helpers import command_here, encoded, epoch_of, inspected, picture, write
from tests.sources.containers import database

PICTURES = [picture(number, size) for number, size in enumerate([(24, 16), (16, 24), (18, 18)])]
MANY = [np.asarray(one) for one in PICTURES]
SAME = np.stack([picture(number, (24, 16)) for number in range(3)])
FILES = [encoded(one) for one in PICTURES]


def save(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".parquet", ".arrow"):
        whole = columns if isinstance(columns, pa.Table) else pa.table(columns)
        with (pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_file)(path, whole.schema) as file:
            file.write_table(whole, 2)
        return path
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix in (".mdb", ".lmdb"):
        pack = msgpack.packb if path.suffix == ".mdb" else lambda row: json.dumps(row).encode()
        return database(path, {str(at): pack(row) for at, row in enumerate(rows)}, subdir=False, map_size=1 << 26)
    if path.suffix == ".jsonl":  # with its slashes escaped, as pandas writes them
        return write(path, "".join(json.dumps(row).replace("/", "\\/") + "\n" for row in rows))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(columns), delimiter="," if path.suffix == ".csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
    return path


def read(path, *overrides, field="image", change=lambda shard: shard):
    """Each sample's pixels, or why it is skipped."""
    config, found = config_for(str(path), overrides), []
    reader = Reader(config.data, config.listing.datasets)
    for shard in map(change, config.listing.shards):
        for record in reader.index(shard):
            ref = record.fields.get(field)
            found.append(record.skipped or decoding.render(reader.read(shard, ref), (ref.width, ref.height)))
    return found


def assert_pixels(found, expected):
    assert len(found) == len(expected)
    for one, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, np.asarray(Image.fromarray(wanted).convert("RGB")))


def typed(name, details, storage):
    """A table as another library writes it, whether or not this process knows the type."""
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": details}
    return pa.table([storage], pa.schema([pa.field("image", storage.type, metadata=metadata)]))


def flat(images):
    return pa.array([one.ravel() for one in images], pa.large_list(pa.uint8()))


def with_shapes(images):
    return pa.StructArray.from_arrays([flat(images), pa.array([one.shape for one in images])], ["data", "shape"])


def in_numpy_file(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


tensor = pa.FixedShapeTensorArray.from_numpy_ndarray
FIRST = SAME.transpose(0, 3, 1, 2)
SIZES = {"height": [one.height for one in PICTURES], "width": [one.width for one in PICTURES]}
SPARK = [{"height": len(a), "width": len(a[0]), "nChannels": 3, "data": a[..., ::-1].tobytes()} for a in MANY]
PIXELS = {
    "tensor": ({"image": tensor(SAME)}, SAME),
    "under another name": ({"pixel_values": tensor(SAME), "boxes": [[[1, 2, 3, 4]]] * 3}, SAME),
    "channels first": ({"image": tensor(FIRST.copy())}, SAME),
    "a view with channels first": ({"image": tensor(FIRST)}, SAME),
    "permuted": (typed("arrow.fixed_shape_tensor", '{"shape":[24,16,3],"permutation":[2,1,0]}',
                       pa.FixedSizeListArray.from_arrays(SAME.transpose(0, 2, 1, 3).ravel(), 1152)), SAME),
    "grey": ({"image": tensor(SAME[..., 0].copy())}, SAME[..., 0]),
    "one channel": ({"image": tensor(FIRST[:, :1].copy())}, SAME[..., 0]),
    "alpha": ({"image": tensor(np.concatenate([SAME, np.full((3, 16, 24, 1), 255, np.uint8)], 3))}, SAME),
    "fractions": ({"image": tensor((SAME / 255).astype(np.float32))}, SAME),
    "sixteen bits": ({"image": tensor(SAME.astype(np.uint16) * 257)}, SAME),
    "nested lists": ({"image": [one.tolist() for one in MANY]}, MANY),
    "a list of one": ({"images": [[one.tolist()] for one in MANY]}, MANY),
    "flat": ({"image": flat(MANY), **SIZES}, MANY),
    "raw bytes": ({"image": [one.tobytes() for one in MANY], **SIZES}, MANY),
    "beside a shape": ({"image": flat(MANY), "shape": [one.shape for one in MANY]}, MANY),
    "numpy files": ({"image": list(map(in_numpy_file, MANY))}, MANY),
    "spark": ({"image": SPARK}, MANY),
    "files as numbers": ({"image": list(map(list, FILES))}, MANY),
    "ray": (typed("ray.data.arrow_tensor_v2", "[16, 24, 3]", flat(SAME)), SAME),
    "ray with a pickled shape": (typed("ray.data.arrow_tensor_v2", pickle.dumps((16, 24, 3)), flat(SAME)), SAME),
    "ray of many sizes": (typed("ray.data.arrow_variable_shaped_tensor", "3", with_shapes(MANY)), MANY),
}  # fmt: skip


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("name", PIXELS)
def test_pixel_arrays(tmp_path, name, suffix):
    columns, expected = PIXELS[name]
    assert_pixels(read(save(tmp_path / f"a.{suffix}", columns)), expected)


class Harmful:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_the_types_of_ray_data_and_datasets_are_read_and_nothing_is_unpickled(tmp_path, suffix):
    import datasets
    from ray.data.extensions import ArrowPythonObjectArray, ArrowTensorArray

    objects = ArrowPythonObjectArray.from_objects([Harmful(tmp_path / "ran")] * 3)
    for name, images in {"same": SAME, "many": MANY}.items():
        columns = {"image": ArrowTensorArray.from_numpy(images), "notes": objects}
        assert_pixels(read(save(tmp_path / f"{name}.{suffix}", columns)), images)
    assert_pixels(read(save(tmp_path / f"old.{suffix}", PIXELS["ray with a pickled shape"][0])), SAME)
    features = datasets.Features({"image": datasets.Array3D((16, 24, 3), "uint8")})
    columns = datasets.Dataset.from_dict({"image": SAME}, features).data.table
    assert_pixels(read(save(tmp_path / f"hub.{suffix}", columns)), SAME)
    for columns in ({"image": objects}, {"image": FILES, "text": objects}):
        with pytest.raises(JobError, match="holds pickled objects"):
            read(save(tmp_path / f"pickled.{suffix}", columns))
    assert not (tmp_path / "ran").exists()


def test_pixels_in_json(tmp_path):
    columns = {"image": [MANY[0].tolist(), (MANY[1] / 255).tolist(), MANY[2].ravel().tolist()], **SIZES}
    assert_pixels(read(save(tmp_path / "a.jsonl", columns)), MANY)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ((MANY[0] / 127.5 - 1).tolist(), "Store them unnormalised"),
        ([[float("nan")] * 8] * 8, "not pixels"),
        ([[1, 2], [3]], "differ in length"),
        ([[1, None]], "missing values"),
        (np.zeros((6, 7, 8), int).tolist(), "shape (6, 7, 8)"),
        (list(range(20)), "Store its shape"),
        (SAME.tolist(), "holds 3 images"),
        (in_numpy_file(np.array([None])), "not of numbers"),
        ({"data": [1, 2, 3], "shape": [2, 2]}, "do not fill its shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_that_is_no_picture_is_skipped_with_the_cause(tmp_path, cell, reason):
    first, second = read(save(tmp_path / "a.parquet", {"image": [cell, None]}))
    assert reason in first and "holds no image" in second


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize(("held", "link"), [("bytes", "path"), ("content", "file_name"), ("foto", "image")])
def test_bytes_come_before_the_paths_that_they_had(tmp_path, suffix, held, link):
    columns = {link: ["/old/a.png", "b.png", "c.png"], "md5": [b"x" * 16] * 3, held: FILES, "mask": FILES[::-1]}
    write(tmp_path / "b.png", FILES[1])
    assert_pixels(read(save(tmp_path / f"a.{suffix}", columns)), MANY)


def test_paths_that_lead_to_the_images_are_kept(tmp_path, web):
    names = [write(tmp_path / f"{at}.png", file).name for at, file in enumerate(FILES)]
    urls = [f"{web.url}/{write(web.folder / name, file).name}" for name, file in zip(names, FILES, strict=True)]
    for columns, chosen in [
        ({"path": names, "bytes": FILES}, "path"),
        ({"path": names, "small": FILES[::-1]}, "path"),
        ({"path": names[::-1], "bytes": FILES}, "bytes"),
        ({"url": urls, "small": FILES[::-1]}, "url"),
        ({"url": [f"{web.url}/gone.png"] * 3, "bytes": FILES}, "bytes"),
    ]:
        path = save(tmp_path / "a.parquet", columns)
        assert f"images from '{chosen}'" in config_for(str(path), []).listing.datasets[0].notes[0]
        assert_pixels(read(path), MANY)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_a_list_of_one_is_a_sample_and_a_list_of_several_is_named(tmp_path, suffix):
    names = [write(tmp_path / f"{at}.png", file).name for at, file in enumerate(FILES)]
    structs = [{"bytes": file, "path": "old.png"} for file in FILES]
    for items in [names, list(map(spelled, FILES))] if suffix == "jsonl" else [names, FILES, structs]:
        path = save(tmp_path / f"a.{suffix}", {"images": [items[:1], items, [], [None, items[2]]]})
        for overrides in ([], ["data.image_column=images"]):
            first, several, empty, last = read(path, *overrides)
            assert_pixels([first, last], MANY[::2])
            assert "holds 3 images" in several and "holds no image" in empty


def spelled(data):
    return base64.b64encode(data).decode()


SPELLINGS = [
    spelled,
    lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: f" data:image/png;base64,{spelled(data)}",
    lambda data: f"data:;charset=utf-8;BASE64,{spelled(data).replace('+', '%2B')}",
    lambda data: base64.encodebytes(data).decode(),
    lambda data: str(base64.b64encode(data)),
    lambda data: str({"bytes": data, "path": "it's.png"}),
]
TABLES = ["csv", "tsv", "jsonl", "parquet", "arrow", "mdb", "lmdb"]


@pytest.mark.parametrize("suffix", TABLES)
def test_base64_in_every_spelling_for_images_and_controls(tmp_path, suffix):
    images, controls = ([spell(file) for spell in SPELLINGS] for file in FILES[:2])
    columns = {"file_name": ["old.png"] * 7, "image_base64": images, "guide": controls, "text": ["a"] * 7}
    path = save(tmp_path / f"a.{suffix}", columns)
    assert_pixels(read(path, "data.control=guide"), [MANY[0]] * 7)
    assert_pixels(read(path, "data.control=guide", field="control"), [MANY[1]] * 7)


def test_base64_as_bytes_and_inside_objects(tmp_path):
    texts = [base64.b64encode(file) for file in FILES]
    values = {f"image-{at}": text for at, text in enumerate(texts)}
    assert_pixels(read(database(tmp_path / "database", values)), MANY)
    assert_pixels(read(save(tmp_path / "a.parquet", {"image": texts})), MANY)
    for suffix in ("jsonl", "parquet"):
        objects = [{"bytes": spelled(file), "path": "old.png"} for file in FILES]
        assert_pixels(read(save(tmp_path / f"b.{suffix}", {"image": objects})), MANY)


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM"])
def test_base64_of_every_format_is_told_from_a_path(format):
    data = encoded(PICTURES[0], format)
    assert as_text.file_or_link(spelled(data)) == data
    path = f"{spelled(data)[:40]}.jpg"
    assert as_text.file_or_link(path) == path


@pytest.mark.parametrize("suffix", TABLES[:-1])
def test_large_pictures_train_as_their_files_do_and_are_stored_nowhere(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(table, "_INLINE_SHARD_BYTES", 1 << 20)
    noise = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (500, 600, 3), np.uint8)), "BMP")
    write(tmp_path / "files/a.bmp", noise)
    write(tmp_path / "files/a.txt", "a")
    text = spelled(noise)
    cells = [text, f"{text[:9000]}*{text[9000:]}", text[5000:20_000], text[:-5000]]
    path = save(tmp_path / f"set/a.{suffix}", {"image": cells, "text": ["a"] * 4})
    plain, cache = ("data.crop=center", "data.flip=false"), f"cache.path={tmp_path / 'cache'}"
    assert epoch_of(str(path), cache, *plain) == epoch_of(str(tmp_path / "files"), *plain)
    rows = inspected(path)
    assert [bool(row["skipped"]) for row in rows.values()].count(True) == 3 and len(json.dumps(rows)) < 2000
    indexes = [gzip.decompress(file.read_bytes()) for file in (tmp_path / "cache").rglob("*.json.gz")]
    assert indexes and max(map(len, indexes)) < 2000 and len(config_for(str(path), []).listing.to_bytes()) < 2000


def test_a_table_without_a_header_is_refused_without_its_picture_until_it_has_one(tmp_path, capsys):
    lines = "".join(f"{spelled(file)}\tone\n" for file in FILES)
    assert command_here("inspect", write(tmp_path / "a.tsv", lines)) == 2
    message = capsys.readouterr().err
    assert "Add a first line" in message and "iVBOR" not in message
    assert_pixels(read(write(tmp_path / "a.tsv", f"image\ttext\n{lines}")), MANY)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "arrow"])
def test_a_shard_listed_as_links_still_skips_its_images(tmp_path, suffix):
    write(tmp_path / "a.png", FILES[0])
    path = save(tmp_path / f"a.{suffix}", {"image": ["a.png", spelled(FILES[1])]})
    assert_pixels(read(path), MANY[:2])
    found = read(path, change=lambda one: replace(one, packed=Shard.pack(one.spec[:-1]), sequential=suffix == "arrow"))
    assert_pixels(found[:1], MANY[:1])
    assert "the listing found only paths" in found[1] and "iVBOR" not in found[1]


def test_cells_past_the_limits_are_refused_and_smaller_ones_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_VALUES", 1100)
    with pytest.raises(JobError, match="values for an array of pixels"):
        read(save(tmp_path / "a.parquet", {"image": tensor(SAME)}))
    assert "values for an array of pixels" in read(save(tmp_path / "a.arrow", {"image": tensor(SAME)}))[0]
    assert_pixels(read(save(tmp_path / "b.parquet", {"image": tensor(SAME[:, :8].copy())})), SAME[:, :8])

    monkeypatch.setattr(parquet, "_LARGE_COLUMN_BYTES", 1 << 20)
    columns = {"image": [file + bytes(600_000) for file in FILES]}
    pq.write_table(pa.table(columns), tmp_path / "c.parquet", compression="zstd")
    with pytest.raises(JobError, match="write smaller row groups"):
        read(tmp_path / "c.parquet")
    pq.write_table(pa.table(columns), tmp_path / "d.parquet", compression="zstd", row_group_size=1)
    assert_pixels(read(tmp_path / "d.parquet"), MANY)

    monkeypatch.setattr(arrow_types, "_AT_ONCE_BYTES", 5000)
    for module in ("arrow_types", "lmdb"):
        monkeypatch.setattr(f"orchestrator.sources.formats.{module}.MAX_IMAGE_BYTES", 5000)
    for suffix in ("arrow", "mdb"):
        huge, sound = read(save(tmp_path / f"e.{suffix}", {"image": [columns["image"][0], FILES[1]]}))
        assert "over the limit" in huge
        assert_pixels([sound], MANY[1:2])

    monkeypatch.setattr(as_text, "MAX_CHARACTERS", 1 << 21)
    with pytest.raises(JobError, match=r"line 2, is over the limit .* 2,097,152 with images"):
        read(save(tmp_path / "f.csv", {"image": [spelled(FILES[0] + bytes(1 << 21))]}))
