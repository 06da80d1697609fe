"""Warm epochs through the whole product, against the usual practice and against replaying batches on the device."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import orchestrator
from benchmarks import datasets_on_disk, families, models, replay, timed, usual
from benchmarks.harness import Figure, apart
from orchestrator import Job

IMAGES = 96
# Of three megapixels each, in twelve buckets.
SHAPES = [(round(1732 * 1.14**power), round(1732 / 1.14**power)) for power in range(-5, 7)]


def _warm(job: Job, steps: int) -> tuple[float, dict[str, Any]]:
    """The rate of a run whose cache an earlier one filled, after its first epoch has met every bucket."""
    orchestrator.train(
        job.replace({"train.epochs": 2, "train.compile": False, "output": f"{job.output}-cold"}), quiet=True
    )
    epoch = IMAGES // job.train.batch_size
    run = orchestrator.train(job.replace({"train.steps": 2 * epoch + steps}), quiet=True)
    assert run.summary["images_encoded"] == 0
    return timed.rate(run.metrics[-steps:]), run.summary


def _busy(summary: dict[str, Any]) -> float:
    """In percent, without the start, the checkpoint and the export, in which the GPU is taken to be idle."""
    (rank,) = summary["ranks"]
    whole, seconds = sum(rank["seconds"].values()), rank["seconds"]
    return min(100, 100 * (rank["gpu_utilisation"] or 0) * whole / (whole - seconds["startup"] - seconds["checkpoint"]))


def run(scratch: Path) -> Iterator[Figure]:
    cuda, cpus = torch.cuda.is_available(), os.cpu_count() or 1
    side, steps, loaders = (
        (512, 1000, sorted({max(1, cpus * n // 4) for n in (1, 2, 3)})) if cuda else (128, 120, [0, 1, 2])
    )
    model = apart(models.stable_diffusion, scratch / "model", "sd15" if cuda else "small")
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(IMAGES))

    def target(value: float) -> float | None:
        return value if cuda else None

    def job_of(name: str, path: Path, method: str, batch: int, resolution: int = side) -> Job:
        return Job(
            model={"path": path, "method": method},
            data={"path": data, "resolution": resolution, "max_aspect": 1},
            train={"batch_size": batch, "compile": cuda, "checkpoint_every": 10**6},
            resources={"workers": 1},
            output=scratch / name,
        )

    def figures(name: str, job: Job, baseline: float, over: float) -> Iterator[Figure]:
        rate, summary = outcomes[name] = _warm(job, steps)
        replayed = apart(replay.images_per_second, job.replace({"output": str(scratch / "replay")}), 60)["encoded"]
        yield Figure(
            f"{name}: {rate:.1f} images/s over the baseline's {baseline:.1f}", rate / baseline, "x", target(over)
        )
        yield Figure(f"{name}: over replaying batches", rate / replayed, "x", target(0.97))
        if cuda:
            yield Figure(f"{name}: GPU utilisation", _busy(summary), "%", at_least=95)

    outcomes: dict[str, tuple[float, dict[str, Any]]] = {}
    for method, batch, over in (("lora", 8, 2.5), ("lora", 1, 6), ("full", 8, 3)):
        baseline = max(apart(usual.images_per_second, model, data, side, batch, 40, loaders, method).values())
        yield from figures(
            f"{method}, batch {batch}", job_of(f"{method}-{batch}", model, method, batch), baseline, over
        )

    shaped = datasets_on_disk.folder(scratch / "shaped", datasets_on_disk.photographs(IMAGES, SHAPES))
    rate, summary = _warm(
        job_of("buckets", model, "full", 8).replace({"data.path": str(shaped), "data.max_aspect": 5}), steps
    )
    single, single_summary = outcomes["full, batch 8"]
    yield Figure("Buckets", len(summary["buckets"]), "", at_least=10)
    yield Figure("full, batch 8, in those buckets: over one bucket", rate / single, "x", target(0.9))
    if cuda:
        peaks: Sequence[int] = [one["ranks"][0]["gpu_memory_peak"] for one in (summary, single_summary)]
        yield Figure("Its peak memory over one bucket's", peaks[0] / peaks[1], "x", at_most=1.2)

    sdxl, resolution = (
        apart(families.full_size if cuda else families.tiny, "sdxl", scratch / "sdxl"),
        1024 if cuda else 32,
    )
    ends = apart(usual.encode_first, sdxl, data, resolution, 4, 3, loaders[-1])[4:]
    baseline = 4 * (len(ends) - 1) / (ends[-1] - ends[0])
    steps //= 4
    yield from figures("SDXL lora, batch 4", job_of("sdxl-lora", sdxl, "lora", 4, resolution), baseline, 1.3)
