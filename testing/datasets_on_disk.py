"""The same pictures and captions in each format, written by the libraries that users write them with."""

import csv
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

Items = Sequence[tuple[bytes, str]]
"""Each JPEG's bytes and its caption."""


def photographs(count: int, sizes: Sequence[tuple[int, int]] = ((2000, 1500),)) -> list[tuple[bytes, str]]:
    """JPEGs with detail at several scales and some grain, which compress and decode about as photographs do."""
    chance, items = np.random.default_rng(0), []
    grain = {size: chance.integers(0, 12, (size[1], size[0], 1), dtype=np.uint8) for size in sizes}
    for number in range(count):
        width, height = size = sizes[number % len(sizes)]
        coarse = Image.fromarray(chance.integers(0, 180, (4, 4, 3), dtype=np.uint8))
        fine = chance.integers(0, 60, (height // 8 + 1, width // 8 + 1, 3), dtype=np.uint8)
        both = Image.fromarray(np.asarray(coarse.resize(fine.shape[1::-1], Image.Resampling.BILINEAR)) + fine)
        file = io.BytesIO()
        Image.fromarray(np.asarray(both.resize(size, Image.Resampling.BILINEAR)) + grain[size]).save(
            file, "JPEG", quality=90
        )
        items.append((file.getvalue(), f"picture number {number}"))
    return items


def real_photographs() -> list[Path]:
    """The camera JPEGs in the folder that ORCHESTRATOR_TEST_IMAGES names, if it is set."""
    folder = os.environ.get("ORCHESTRATOR_TEST_IMAGES")
    return sorted(Path(folder, "photos").rglob("*.jpg")) if folder else []


def folder(path: Path, items: Items, per_shard: int = 0) -> Path:
    path.mkdir(parents=True)
    for number, (image, caption) in enumerate(items):
        (path / f"{number:06d}.jpg").write_bytes(image)
        (path / f"{number:06d}.txt").write_text(caption)
    return path


def table(path: Path, items: Items, per_shard: int = 0) -> Path:
    folder(path / "images", items)
    with (path / "index.csv").open("w", newline="") as file:
        rows = [(f"images/{number:06d}.jpg", caption) for number, (_, caption) in enumerate(items)]
        csv.writer(file).writerows([("path", "caption"), *rows])
    return path / "index.csv"


def _dataset(items: Items):
    import datasets

    datasets.disable_progress_bars()
    columns = {"image": [{"bytes": image, "path": None} for image, _ in items], "text": [text for _, text in items]}
    return datasets.Dataset.from_dict(columns, datasets.Features(image=datasets.Image(), text=datasets.Value("string")))


def parquet(path: Path, items: Items, per_shard: int) -> Path:
    """Two row groups a file."""
    path.mkdir(parents=True)
    for start in range(0, len(items), 2 * per_shard):
        _dataset(items[start : start + 2 * per_shard]).to_parquet(path / f"{start:06d}.parquet", batch_size=per_shard)
    return path


def arrow(path: Path, items: Items, per_shard: int) -> Path:
    _dataset(items).save_to_disk(path, num_shards=-(-len(items) // per_shard))
    return path


def tars(path: Path, items: Items, per_shard: int, suffix: str = "tar") -> Path:
    import webdataset

    path.mkdir(parents=True)
    with webdataset.ShardWriter(str(path / f"%05d.{suffix}"), maxcount=per_shard, verbose=0) as writer:
        for number, (image, caption) in enumerate(items):
            writer.write({"__key__": f"{number:06d}", "jpg": image, "txt": caption})
    return path


def compressed_tars(path: Path, items: Items, per_shard: int) -> Path:
    return tars(path, items, per_shard, "tar.gz")


def lmdb(path: Path, items: Items, per_shard: int = 0) -> Path:
    import lmdb

    path.mkdir(parents=True)
    with lmdb.open(str(path), map_size=1 << 32) as database, database.begin(write=True) as transaction:
        transaction.put(b"num-samples", str(len(items)).encode())
        for number, (image, caption) in enumerate(items):
            transaction.put(b"image-%09d" % number, image)
            transaction.put(b"label-%09d" % number, caption.encode())
    return path


WRITERS: dict[str, Callable[[Path, Items, int], Path]] = {
    writer.__name__: writer for writer in (folder, table, parquet, arrow, tars, compressed_tars, lmdb)
}
