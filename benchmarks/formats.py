"""The same pictures and captions in every format: do training's micro-batches differ from the folder's?"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure
from testing import datasets_on_disk, s3
from testing.helpers import epoch_of


def run(scratch: Path) -> Iterator[Figure]:
    items = datasets_on_disk.photographs(60, [(320, 240), (240, 320), (256, 256)])
    paths = {name: write(scratch / name, items, 8) for name, write in datasets_on_disk.WRITERS.items()}
    expected = epoch_of(str(paths["folder"]))
    with s3.server() as server:
        for name, path in paths.items():
            remote = server.upload(scratch / name, name) + (f"/{path.name}" if path.is_file() else "")
            same = [sum(a == b for a, b in zip(epoch_of(one), expected, strict=True)) for one in (str(path), remote)]
            yield Figure(f"{name}, local and on S3: identical samples", 100 * min(same) / len(items), "%", at_least=100)
