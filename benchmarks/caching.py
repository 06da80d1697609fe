"""The cache, on the same LoRA training: off, cold and warm, and against encoding everything before training."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

import orchestrator
from benchmarks import replay, usual
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk, models

BATCH, EPOCHS = 8, 3


def _train(job: orchestrator.Job) -> tuple[list[dict], float]:
    """The metrics, and the time of day at which the last step was written down."""
    return orchestrator.train(job, quiet=True).metrics, Path(job.output, "metrics.jsonl").stat().st_mtime


def _rate(lines: list[dict], *epochs: int) -> float:
    chosen = [line for line in lines[3:] if line["epoch"] in epochs]
    return sum(line["images"] for line in chosen) / sum(line["seconds"] for line in chosen)


def run(scratch: Path) -> Iterator[Figure]:
    cuda = torch.cuda.is_available()
    model = apart(models.stable_diffusion, scratch / "model", "sd15" if cuda else "small")
    side, images = (512, 2048) if cuda else (128, 1024)
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64) * (images // 64))
    job = orchestrator.Job(
        model={"path": model, "method": "lora"},
        data={"path": data, "resolution": side, "max_aspect": 1},
        train={"epochs": EPOCHS, "batch_size": BATCH},
        resources={"workers": 1},
        output=scratch / "cached",
    )
    for number, caption in enumerate(sorted(data.glob("*.txt"))):
        caption.write_text(f"picture number {number}")

    began = time.time()
    ends = apart(usual.encode_first, model, data, side, BATCH, EPOCHS, max(2, (os.cpu_count() or 1) * 3 // 4))
    first_usual, total_usual = ends[0] - began, ends[-1] - began
    began = time.time()
    lines, ended = apart(_train, job)
    total = ended - began
    first = total - sum(line["seconds"] for line in lines[1:])
    off, _ = apart(_train, job.replace({"cache.enabled": False, "train.epochs": 1, "output": str(scratch / "off")}))
    replayed = apart(replay.images_per_second, job, 100)

    cold, warm = _rate(lines, 1), _rate(lines, 2, 3)
    yield Figure(f"Cache off ({images:,} images)", _rate(off, 1), "images/s")
    yield Figure("Cold first epoch over cache off", cold / _rate(off, 1), "x", at_least=0.95 if cuda else None)
    yield Figure("Warm epochs", warm, "images/s")
    yield Figure(
        "Warm over replaying encoded batches on the device", warm / replayed, "x", at_least=0.97 if cuda else None
    )
    yield Figure("Encoding first: start to the first step", first_usual, "s")
    yield Figure("orchestrator over that", first / first_usual, "x", at_most=1 if cuda else None)
    yield Figure(f"Encoding first: start to the end of {EPOCHS} epochs", total_usual, "s")
    yield Figure("orchestrator over that", total / total_usual, "x", at_most=1 if cuda else None)
