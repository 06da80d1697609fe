"""A further paired field or format needs only its line in the registry.

The job's keys are made when it is first imported, so a process of its own reads the data.
"""

import json
import subprocess
import sys

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from testing.helpers import ROOT, encoded, picture, write
from tests.sources.containers import database, tar_of

WIDTHS = {"image": 32, "control": 33, "depth": 34}
IMAGES = {name: encoded(picture(0, (width, 32))) for name, width in WIDTHS.items()}
FORMATS = ["folder", "metadata", "table", "parquet", "arrow", "tar", "lmdb", "maps"]

NEW_FORMAT = """
from orchestrator.sources.base import Contents, ImageRef, Record, Shard, Source

class Shot(Source):
    def scan(self, files, warnings):
        return Contents([Shard(entry.path, 1, entry.size, Shard.pack(entry)) for entry in files], False)

    def records(self, shard, keep):
        path, size, version = shard.spec
        yield Record(path, (), {"image": ImageRef(path, version, size - 4, offset=4)})
"""

SCRIPT = """
import json, pathlib, sys, tempfile
from orchestrator import registry
from orchestrator.sources import formats

extended, folder, cases = json.load(sys.stdin)
if extended:
    registry.FIELDS["depth"] = registry.FieldEntry("loading.fields.depth:Depth", "A depth map.")
    registry.FORMATS["shot"] = registry.FormatEntry("sources.formats.shot:Shot", (".shot",))
    formats.__path__.append(folder)

import numpy as np
from orchestrator.job import Data, Stage
from orchestrator.sources.images.decoding import upright_size
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import list_data
from orchestrator.sources.reader import Reader
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location

found = {}
for name, options in cases.items():
    listing, cache = list_data(data := Data(**options)), pathlib.Path(tempfile.mkdtemp(dir=folder))
    reader, (shard,) = Reader(data, listing.datasets), listing.shards
    records = IndexCache(Location.parse(cache), reader.sources).get(shard, reader.index)
    sample = min(reader.samples(shard, records), key=lambda one: bool(one.skipped))
    widths = {field: upright_size(reader.read(shard, ref))[0] for field, ref in sample.fields.items()}
    found[name] = dict(widths=widths, skipped=sample.skipped, format=reader.sources[0].format)
    found[name] |= dict(fingerprint=listing.fingerprint, index=[one.name for one in cache.iterdir()])
if extended:
    stages = Stages.of([Stage(image=lambda image, depth, control: (image, np.asarray(depth) + 10, control))])
    arrays = {name: np.full((2, 2, 3), n, np.uint8) for n, name in enumerate(["image", "control", "depth"])}
    found["staged"] = {name: int(one.max()) for name, one in stages.pixels(sample, "", 0, arrays).items()}
print(json.dumps(found))
"""


def write_formats(root):
    """For each format, a data set with one sample that has all three images."""
    row = {name: f"{name}/a.png" for name in IMAGES}
    for name, content in IMAGES.items():
        write(root / "loose" / row[name], content)
        write(root / "described" / row[name], content)
    write(root / "described/metadata.jsonl", json.dumps(row))
    table = pa.Table.from_pylist([IMAGES])
    pq.write_table(table, root / "a.parquet")
    with pa.ipc.new_stream(root / "a.arrow", table.schema) as file:
        file.write_table(table)
    members = {f"a.{name}": content for name, content in IMAGES.items()}
    return {
        "folder": root / "loose/image",
        "metadata": root / "described",
        "table": write(root / "loose/t.jsonl", json.dumps(row)),
        "parquet": root / "a.parquet",
        "arrow": root / "a.arrow",
        "tar": write(root / "a.tar", tar_of(*members.items())),
        "lmdb": database(root / "lmdb", members),
        "maps": database(root / "maps", {"a": msgpack.packb(IMAGES)}),
    }


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """What each case gives with the further lines, and what it gives without them."""
    root, cases = tmp_path_factory.mktemp("registry"), {}
    for name, path in write_formats(root).items():
        where = {field: str(root / "loose" / field) if name == "folder" else field for field in ("control", "depth")}
        for fields in (["control"], ["depth"], ["control", "depth"]):
            cases[" ".join([name, *fields])] = {"path": str(path), **{field: where[field] for field in fields}}
    write(root / "shot.py", NEW_FORMAT)
    shot = write(root / "shots/a.shot", b"SHOT" + IMAGES["image"])
    cases["unpaired"] = {"path": str(database(root / "alone", {"a.png": IMAGES["image"]})), "depth": "depth"}
    cases["shots"], cases["shot"] = {"path": str(shot.parent)}, {"path": str(shot)}
    cases["named shots"] = {"path": str(shot.parent), "format": "shot"}

    def run(extended, cases):
        given = json.dumps([extended, str(root), cases])
        return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT], input=given, text=True, cwd=ROOT))

    return run(True, cases), run(False, {name: one for name, one in cases.items() if name.endswith(" control")})


@pytest.mark.parametrize("name", FORMATS)
def test_a_second_paired_field_is_read_with_or_without_the_first(read, name):
    extended, _ = read
    assert extended[f"{name} control depth"]["widths"] == WIDTHS
    assert extended[f"{name} depth"]["widths"] == {"image": 32, "depth": 34}
    assert extended[f"{name} control depth"]["index"] != extended[f"{name} control"]["index"]


@pytest.mark.parametrize("name", FORMATS)
def test_an_unset_field_changes_no_fingerprint_and_no_index_name(read, name):
    extended, plain = read
    assert extended[f"{name} control"] == plain[f"{name} control"]


def test_a_sample_without_its_partner_is_skipped(read):
    assert read[0]["unpaired"]["skipped"] == "it has no depth image"


def test_an_image_stage_returns_paired_fields_in_the_order_that_it_takes_them(read):
    assert read[0]["staged"] == {"image": 0, "control": 1, "depth": 12}


@pytest.mark.parametrize("case", ["shots", "shot", "named shots"])
def test_a_listed_format_is_detected_and_read(read, case):
    assert (read[0][case]["format"], read[0][case]["widths"]) == ("shot", {"image": 32})
