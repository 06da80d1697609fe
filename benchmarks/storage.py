"""The feed alone, with one actor cutting 3-megapixel JPEGs to 512 px: local files against S3 with 50 ms a request."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import datasets_on_disk, s3
from benchmarks.harness import Figure
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import Shape
from orchestrator.run.inspection import plan_for
from orchestrator.schedule import Cursor, Schedule
from orchestrator.stream.graph import open_stream
from orchestrator.stream.plan import Plan
from orchestrator.telemetry.chatter import Chatter

IMAGES = 768
PAIRS = 3  # taken in turn, because a shared host's speed drifts by more than the margin


def _rate(plan: Plan) -> float:
    """Images a second, from the fourth micro-batch to the last."""
    (outlet,) = open_stream(plan, Cursor(), Shape(1, 0, 1, 1))
    arrivals = [(time.perf_counter(), sum(map(bool, turn.batch.ids))) for turn in outlet.turns() if turn.batch]
    outlet.close()
    assert sum(images for _, images in arrivals) == IMAGES
    return sum(images for _, images in arrivals[4:]) / (arrivals[-1][0] - arrivals[3][0])


def run(scratch: Path) -> Iterator[Figure]:
    items, figures = datasets_on_disk.photographs(IMAGES), []
    size = sum(len(image) for image, _ in items)

    def plan_of(path: str) -> Plan:
        plan = plan_for(path, [f"data.window_mb={size / 2**20 / 11}"])
        return replace(plan, settings=replace(plan.settings, epochs=1), index_folder=None)

    with s3.server() as server, Chatter().capturing(), embedded():
        for name in ("folder", "parquet", "tars"):
            path = datasets_on_disk.WRITERS[name](scratch / name, items, 8)
            plan, pairs = plan_of(server.upload(path, name)), []
            for _ in range(PAIRS):
                server.control(delay=0.05)
                pairs.append((_rate(plan_of(str(path))), _rate(plan)))
            sent, ratio = server.control()["bytes"], statistics.median(distant / local for local, distant in pairs)
            figures.append(Figure(f"{name}, local", statistics.median(local for local, _ in pairs), "images/s"))
            figures.append(Figure(f"{name}, S3 over local, median of {PAIRS} pairs", ratio, "x", at_least=0.9))
            if name != "folder":
                windows = len(Schedule(plan.settings, plan.listing.shards, lambda shards: []).windows(0))
                stored = sum(file.stat().st_size for file in path.iterdir())
                title = (
                    f"{name}, bytes read in the first epoch over bytes stored ({windows} windows, indexing included)"
                )
                figures.append(Figure(title, sent / stored, "x", at_most=1.2))
    yield from figures
