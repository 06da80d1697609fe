"""Long runs through the whole product: what checkpoints cost at the defaults, and memory over 200,000 micro-batches."""

import statistics
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import orchestrator
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk, models

STEPS, MICRO_BATCHES = 12_500, 16


def _megabytes() -> float:
    """Of this process and all that it started, without the object store, whose pages are touched over time."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total / 2**20


def _memory_by_step(job: orchestrator.Job) -> list[tuple[int, float]]:
    samples, ended, metrics = [], threading.Event(), Path(job.output, "metrics.jsonl")

    def sample() -> None:
        while not ended.wait(5):
            if metrics.exists():
                with metrics.open("rb") as lines:
                    samples.append((sum(1 for _ in lines), _megabytes()))

    threading.Thread(target=sample, daemon=True).start()
    orchestrator.train(job, quiet=True)
    ended.set()
    return samples


def run(scratch: Path) -> Iterator[Figure]:
    cuda = torch.cuda.is_available()
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(128, 128)]) * 16)
    model = apart(models.stable_diffusion, scratch / "sd", "sd15" if cuda else "small")
    job = orchestrator.Job(
        model={"path": model, "method": "full"}, data={"path": data}, train={"steps": 1000}, output=scratch / "full"
    )
    seconds = orchestrator.train(job, quiet=True).summary["seconds"]
    share = seconds["checkpoint"] / (sum(seconds.values()) - seconds["startup"])
    yield Figure(
        "Full fine-tune, 1,000 steps: time in checkpoints, the last and the export included",
        100 * share,
        "%",
        at_most=1,
    )

    job = orchestrator.Job(
        model={"path": apart(models.one_block, scratch / "ddpm")},
        data={"path": data},
        train={"steps": STEPS, "batch_size": MICRO_BATCHES, "micro_batch_size": 1},
        output=scratch / "long",
    )
    samples = apart(_memory_by_step, job)
    early, late = (
        statistics.median(megabytes for step, megabytes in samples if first <= step / STEPS < first + 0.15)
        for first in (0.15, 0.84)
    )
    yield Figure(f"Memory of all processes, 15 to 30% into {STEPS * MICRO_BATCHES:,} micro-batches", early, "MB")
    yield Figure("The same in the last 15%, over that", late / early, "x", at_most=1.05)
