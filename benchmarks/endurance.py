"""The memory of every process over 200,000 micro-batches, through the whole product."""

import re
import statistics
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

import orchestrator
from benchmarks.harness import Figure, apart, one_thread_each
from testing import datasets_on_disk, models

MICRO_BATCHES = 200_000
EACH_STEP = 16
WARMING, WINDOW = 6_000, 4_000
"""Micro-batches: those in which buffers reach their size, and those over which a median is taken."""


def _kind(process: psutil.Process) -> str:
    """Ray names a worker's process after its actor or task, and the method that runs."""
    if process.pid == psutil.Process().pid:
        return "the driver"
    title = re.match(r"ray::([\w()]+)", " ".join(process.cmdline()))
    return title[1] if title else process.name()


def _megabytes() -> Counter[str]:
    """Of this process and all that it started, without the object store, whose pages are touched over time."""
    found = Counter[str]()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            memory = process.memory_info()
            found[_kind(process)] += (memory.rss - getattr(memory, "shared", 0)) / 2**20
    return found


def _early_and_late(job: orchestrator.Job) -> list[list[Counter[str]]]:
    """Samples from two windows that are `MICRO_BATCHES` apart."""
    windows: dict[int, list[Counter[str]]] = {WARMING: [], WARMING + MICRO_BATCHES: []}
    ended, metrics = threading.Event(), Path(job.output, "metrics.jsonl")

    def sample() -> None:
        while not ended.wait(1):
            with suppress(FileNotFoundError), metrics.open("rb") as lines:
                done = EACH_STEP * sum(1 for _ in lines)
                for first, samples in windows.items():
                    if first <= done < first + WINDOW:
                        samples.append(_megabytes())

    threading.Thread(target=sample, daemon=True).start()
    orchestrator.train(job, quiet=True)
    ended.set()
    return list(windows.values())


def run(scratch: Path) -> Iterator[Figure]:
    steps = (WARMING + MICRO_BATCHES + WINDOW) // EACH_STEP + 10  # the export is in neither window
    job = orchestrator.Job(
        model={"path": apart(_smallest_model, scratch / "ddpm")},
        data={"path": datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(32, 32)]) * 16)},
        train={"steps": steps, "batch_size": EACH_STEP, "micro_batch_size": 1},
        resources={"cpus_per_worker": 1},  # a pool that changed its size would pass for growth, or hide it
        output=scratch / "run",
    )
    with one_thread_each():
        windows = apart(_early_and_late, job)
    for kind in sorted({kind for samples in windows for sample in samples for kind in sample}):
        early, late = (statistics.median(sample[kind] for sample in samples) for samples in windows)
        yield Figure(f"Growth of {kind}, from {early:.0f} MB", late - early, "MB")
    early, late = (statistics.median(sample.total() for sample in samples) for samples in windows)
    name = f"Growth of all processes over {MICRO_BATCHES:,} micro-batches, from {early:,.0f} MB"
    yield Figure(name, 100 * (late / early - 1), "%", at_most=2)


def _smallest_model(folder: Path) -> Path:
    return models.one_block(folder, layers_per_block=0)
