"""The same edits, with their references and masks, in each format and by each convention."""

import base64
import gzip
import io
import json
import random
from typing import NamedTuple

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from orchestrator.job import Data
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import list_data
from orchestrator.sources.reader import Reader
from orchestrator.storage import Location
from testing.helpers import write
from tests.sources.containers import database, tar_of
from tests.sources.tables import as_csv, as_jsonl


def png(width, height=8):
    """Pictures are told apart by their sizes."""
    Image.new("L", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Edit(NamedTuple):
    name: str
    image: bytes
    references: list
    mask: bytes | None


def seeded(seed, number=12):
    """The first edit is whole. Of the others, some lack all references, or one among several, or the mask."""
    chance, edits = random.Random(seed), []
    widths = iter(chance.sample(range(8, 200), 6 * number))
    faults = ["", *chance.sample(["none", "gap", "mask", *[""] * (number - 4)], number - 1)]
    for at, fault in enumerate(faults):
        references = [png(next(widths), chance.randint(8, 40)) for _ in range(chance.randint(1, 3) if at else 3)]
        references = {"none": [], "gap": [None, references[0]]}.get(fault, references)
        edits.append(Edit(f"n{at:02d}", png(next(widths)), references, None if fault == "mask" else png(next(widths))))
    return edits


def files_of(edits, image, reference, mask):
    """In the patterns, `@` is the name and `#` the reference's number."""
    files = {}
    for one in edits:
        own = {image: one.image, image.rpartition(".")[0] + ".txt": one.name.encode(), mask: one.mask}
        own |= {reference.replace("#", str(at)): content for at, content in enumerate(one.references)}
        files |= {name.replace("@", one.name): content for name, content in own.items() if content}
    return files


def rows_of(edits, cell, numbered):
    """`cell` makes one of a file's name and content. Rows have a list of references, or a column for each."""
    rows = []
    for one in edits:
        cells = [content and cell(f"old/{one.name}-{at}.png", content) for at, content in enumerate(one.references)]
        row = {"target": cell(f"new/{one.name}.png", one.image), "text": one.name}
        row |= {f"source_{at}": (cells + [None] * 3)[at] for at in range(3)} if numbered else {"source": cells}
        rows.append(row | {"area": one.mask and cell(f"areas/{one.name}.png", one.mask)})
    return rows


def in_folder(root, files):
    for name, content in files.items():
        write(root / name, content)
    return root


CONTAINERS = {
    "folder": in_folder,
    "tar": lambda root, files: write(root / "0.tar", tar_of(*files.items())),
    "tar.gz": lambda root, files: write(root / "0.tar.gz", gzip.compress(tar_of(*reversed(files.items())))),
    "lmdb": database,
}
# The pictures, the references and the masks, then `data.references` and `data.mask`.
LAYOUTS = {
    "folders": ("after/@.png", "before/@_#.jpg", "masks/@.webp", "before", "masks"),
    "subfolders": ("target/a/@.png", "source/a/@_000#.png", "masks/a/@_mask.png", "source", "masks"),
    "kohya": ("1_fox/@.jpg", "1_fox/control/@_#.png", "1_fox/mask/@.jpg.png", "control", "mask"),
    "onetrainer": ("@.jpg", "@-condlabel#.png", "@-masklabel.png", "-condlabel", "-masklabel"),
    "fields": ("@.target.png", "@.ref_#.png", "@.mask", "ref.png", "mask"),
}
BY_NAME = [f"{container} {layout}" for container in ("folder", "tar", "tar.gz") for layout in LAYOUTS]
BY_NAME += ["lmdb folders", "lmdb onetrainer"]
TABLES = ["metadata.jsonl", "metadata.csv", "metadata.parquet", "prompts.json", "in a tar", "a.jsonl", "a.csv"]
TABLES += ["links.parquet", "links.arrow", "bytes.parquet", "bytes.arrow", "base64", "maps"]
FORMATS = [*BY_NAME, "beside", "pattern", "roles", *TABLES, *(f"{name} numbered" for name in TABLES)]


def written(root, format, edits):
    """Returns the settings of `data`."""
    root.mkdir(exist_ok=True)
    if format in BY_NAME or format in ("beside", "pattern"):
        container, layout = {"beside": "folder folders", "pattern": "folder onetrainer"}.get(format, format).split()
        *patterns, references, mask = LAYOUTS[layout]
        path = CONTAINERS[container](root, files_of(edits, *patterns))
        path = {"beside": root / "after", "pattern": root / "*.jpg"}.get(format, path)
        return {"path": str(path), "references": references, "mask": mask}
    if format == "roles":
        files = files_of(edits, "image-@.x", "ref_#-@", "mask-@")
        keys = {name.removesuffix(".x"): one for name, one in files.items() if not name.endswith(".txt")}
        database(root, keys | {f"label-{one.name}": one.name.encode() for one in edits})
        return {"path": str(root), "references": "ref", "mask": "mask"}
    path = _table(root, format.removesuffix(" numbered"), edits, format.endswith("numbered"))
    return {"path": str(path), "references": "source", "mask": "area"}


def _table(root, name, edits, numbered):
    files = {}

    def cell(path, content):
        if name == "base64":
            return base64.b64encode(content).decode()
        if name.startswith("bytes") or name == "maps":
            return content if name == "maps" else {"bytes": content, "path": None}
        files[path] = content
        return path

    rows = rows_of(edits, cell, numbered)
    sparse = [{key: one for key, one in row.items() if one} for row in rows]
    if name == "maps":
        return database(root, {row["text"]: msgpack.packb(row) for row in sparse})
    if name == "in a tar":
        return CONTAINERS["tar"](root, files | {"metadata.jsonl": as_jsonl(sparse).encode()})
    table = in_folder(root, files) / ("a.jsonl" if name == "base64" else name)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), table, row_group_size=5)
    elif name.endswith(".arrow"):
        with pa.ipc.new_stream(table, (content := pa.Table.from_pylist(rows)).schema) as stream:
            stream.write_table(content, 5)
    elif name.endswith(".csv"):
        lists = [{"source": [one or "" for one in row["source"]] or ""} if not numbered else {} for row in rows]
        write(table, as_csv([row | own for row, own in zip(rows, lists, strict=True)]))
    else:
        write(table, json.dumps(sparse) if name.endswith(".json") else as_jsonl(sparse))
    return root if name.startswith(("metadata", "prompts")) else table


class Read:
    """What the listing and the index make of a data set."""

    def __init__(self, index=None, **settings):
        self.data = Data(**settings | {"path": str(settings["path"])})
        self.listing = list_data(self.data)
        self.reader = reader = Reader(self.data, self.listing.datasets)
        stored = index and IndexCache(Location.parse(index), reader.sources)
        self.samples = [
            (shard, sample)
            for shard in self.listing.shards
            for sample in reader.samples(shard, stored.get(shard, reader.index) if stored else reader.index(shard))
        ]

    @property
    def widths(self):
        """By the last part of each id: the reason to skip it, or the widths of its other fields in their order."""
        return {
            one.id.rpartition(".tar/")[2]: one.skipped
            or [ref.width for name, ref in sorted(one.fields.items()) if name != "image"]
            for _, one in self.samples
        }

    def said(self, remark):
        """How often the run is told of it, and the examples."""
        named = [example for _, one in self.samples for own, example in one.remarks if own == remark]
        for line in self.listing.datasets[0].serious:
            if line.startswith(f"{remark}: "):
                number, _, examples = line.removeprefix(f"{remark}: ").partition(" (")
                return int(number) + len(named), examples[:-1].split(", ") + named
        return len(named), named
