"""The same pictures and captions in every format: do training's micro-batches differ from the folder's?"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import datasets_on_disk, s3
from benchmarks.harness import Figure
from orchestrator.run.inspection import plan_for
from orchestrator.schedule import Cursor
from orchestrator.stream.local import local_stream


def epoch_of(path: str, *overrides: str) -> list[tuple[str, str]]:
    """The caption and a digest of the pixels of each sample, in training order."""
    plan = plan_for(path, ["data.resolution=64", "data.crop=random", "data.flip=true", *overrides])
    plan = replace(plan, settings=replace(plan.settings, epochs=1))
    return [
        (caption, hashlib.sha256(pixels.tobytes()).hexdigest())
        for turn in local_stream(plan, Cursor())
        if turn.batch
        for name, caption, pixels in zip(turn.batch.ids, turn.batch.captions, turn.batch.arrays["image"], strict=True)
        if name
    ]


def run(scratch: Path) -> Iterator[Figure]:
    items = datasets_on_disk.photographs(60, [(320, 240), (240, 320), (256, 256)])
    paths = {name: write(scratch / name, items, 8) for name, write in datasets_on_disk.WRITERS.items()}
    expected = epoch_of(str(paths["folder"]))
    with s3.server() as server:
        for name, path in paths.items():
            remote = server.upload(scratch / name, name) + (f"/{path.name}" if path.is_file() else "")
            same = [sum(a == b for a, b in zip(epoch_of(one), expected, strict=True)) for one in (str(path), remote)]
            yield Figure(f"{name}, local and on S3: identical samples", 100 * min(same) / len(items), "%", at_least=100)
