"""Large data. The shards are hard links to one file of 10,000 small JPEGs, so they are read from the page cache."""

import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk

PER_SHARD = 10_000


def _peak_megabytes() -> float:
    # ru_maxrss would include what the parent held when it forked.
    if Path("/proc/self/status").exists():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _walk(path: Path, windows: int) -> float:
    """Peak memory when one process lists, indexes, holds and schedules, which a cluster spreads over several."""
    from orchestrator.api.inspection import config_for
    from orchestrator.loading.index import schedule_of
    from orchestrator.sources.reader import Reader

    config = config_for(str(path), [])
    steps = schedule_of(config, Reader(config.data, config.listing.datasets, config.largest_sequential)).steps()
    next(step for step in steps if step.after.window >= windows)
    return _peak_megabytes()


def _list(path: Path) -> tuple[float, float]:
    from orchestrator.api.inspection import config_for

    began = time.perf_counter()
    config_for(str(path), [])
    return time.perf_counter() - began, _peak_megabytes()


def _seconds_to_first_step(model: Path, data: Path, output: Path) -> float:
    job = orchestrator.Job(model={"path": model}, data={"path": data}, train={"steps": 1}, output=output)
    began, metrics = time.time(), output / "metrics.jsonl"
    orchestrator.train(job, quiet=True)
    return metrics.stat().st_mtime - began


def run(scratch: Path) -> Iterator[Figure]:
    from testing import models

    model = apart(models.ddpm, scratch / "model")
    items = datasets_on_disk.photographs(100, [(32, 32)]) * (PER_SHARD // 100)
    for name in ("parquet", "tars"):
        write = datasets_on_disk.WRITERS[name]
        (shard,) = write(scratch / f"{name}-one", items, PER_SHARD).iterdir()
        paths = {1000: write(scratch / f"{name}-1000", items[:1000], 1000)}
        for samples in (10**6, 10**7):
            paths[samples] = scratch / f"{name}-{samples}"
            paths[samples].mkdir()
            for number in range(samples // PER_SHARD):
                os.link(shard, paths[samples] / f"{number:05d}{shard.suffix}")
        few, many = (apart(_seconds_to_first_step, model, paths[n], scratch / f"run-{name}-{n}") for n in (1000, 10**6))
        yield Figure(f"{name}, first step on a thousand samples", few, "s")
        yield Figure(f"{name}, first step on a million, later by", many - few, "s", at_most=15)
        million, ten_million = (apart(_walk, paths[n], 8) for n in (10**6, 10**7))
        yield Figure(f"{name}, peak memory over 8 windows of a million samples", million, "MB", at_most=1024)
        yield Figure(f"{name}, the same for ten million, over that", ten_million / million, "x", at_most=1.1)

    loose = scratch / "loose"
    for part in range(50):
        folder = datasets_on_disk.folder(loose / f"{part:02d}", items[:1])
        for number in range(1, 20_000):
            for suffix in ("jpg", "txt"):
                os.link(f"{folder}/000000.{suffix}", f"{folder}/{number:06d}.{suffix}")
    seconds, megabytes = apart(_list, loose)
    yield Figure("Listing a million loose images and their caption files", seconds, "s")
    yield Figure("Peak memory of that listing", megabytes, "MB", at_most=1024)
