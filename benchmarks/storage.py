"""The feed alone, with one actor cutting 3-megapixel JPEGs to 512 px: local files against S3 with 50 ms a request."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Figure
from orchestrator.api.inspection import config_for
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.config import StreamConfig
from orchestrator.schedule import Cursor, Schedule
from orchestrator.telemetry.log_capture import LogCapture
from testing import datasets_on_disk, s3
from testing.helpers import open_here

IMAGES = 768
PAIRS = 3  # taken in turn, because a shared host's speed drifts by more than the margin


def _rate(config: StreamConfig) -> float:
    """Images a second, from the fourth micro-batch to the last."""
    (iterator,) = open_here(config, Cursor(), ScalingPlan(1, 0, 1, 1))
    arrivals = [
        (time.perf_counter(), sum(map(bool, micro_step.batch.ids)))
        for micro_step in iterator.reader()
        if micro_step.batch
    ]
    iterator.close()
    assert sum(images for _, images in arrivals) == IMAGES
    return sum(images for _, images in arrivals[4:]) / (arrivals[-1][0] - arrivals[3][0])


def run(scratch: Path) -> Iterator[Figure]:
    items, figures = datasets_on_disk.photographs(IMAGES), []
    size = sum(len(image) for image, _ in items)

    def config_of(path: str) -> StreamConfig:
        config = config_for(path, [f"data.window_mb={size / 2**20 / 11}"])
        return replace(config, settings=replace(config.settings, epochs=1), index_folder=None)

    with s3.server() as server, LogCapture().capturing(), embedded():
        for name in ("folder", "parquet", "tars"):
            path = datasets_on_disk.WRITERS[name](scratch / name, items, 8)
            config, pairs = config_of(server.upload(path, name)), []
            for _ in range(PAIRS):
                server.control(delay=0.05)
                pairs.append((_rate(config_of(str(path))), _rate(config)))
            sent, ratio = server.control()["bytes"], statistics.median(distant / local for local, distant in pairs)
            figures.append(Figure(f"{name}, local", statistics.median(local for local, _ in pairs), "images/s"))
            figures.append(Figure(f"{name}, S3 over local, median of {PAIRS} pairs", ratio, "x", at_least=0.9))
            if name != "folder":
                windows = len(Schedule(config.settings, config.listing.shards, lambda shards: []).epochs.spans(0))
                stored = sum(file.stat().st_size for file in path.iterdir())
                title = (
                    f"{name}, bytes read in the first epoch over bytes stored ({windows} windows, indexing included)"
                )
                figures.append(Figure(title, sent / stored, "x", at_most=1.2))
    yield from figures
