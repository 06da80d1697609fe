"""LoRA training from 3-megapixel JPEGs, cache off: the usual practice, the product, and its loop with no input."""

import os
import statistics
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch

import orchestrator
from benchmarks import replay, usual
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk, models

EPOCHS = 20
STEPS_AN_EPOCH = 11  # a prime, so that epochs do not keep time with the arrival of blocks


def _opening(lines: list[dict]) -> float:
    openers = [line["seconds"] for before, line in pairwise(lines) if line["epoch"] != before["epoch"]]
    return statistics.median(openers) / statistics.median(line["seconds"] for line in lines)


def run(scratch: Path) -> Iterator[Figure]:
    cuda, cpus = torch.cuda.is_available(), os.cpu_count() or 1
    model = apart(models.stable_diffusion, scratch / "model", "sd15" if cuda else "small")
    side, loaders = (512, sorted({max(1, cpus * n // 4) for n in (1, 2, 3)})) if cuda else (128, [0, 1, 2])
    for batch, over_usual in ((8, 1.2), (1, 3.0)) if cuda else ((8, None),):
        data = datasets_on_disk.folder(scratch / f"data-{batch}", datasets_on_disk.photographs(STEPS_AN_EPOCH * batch))
        job = orchestrator.Job(
            model={"path": model, "method": "lora"},
            data={"path": data, "resolution": side, "max_aspect": 1},
            train={"epochs": EPOCHS, "batch_size": batch},
            resources={"workers": 1},
            cache={"enabled": False},
            output=scratch / f"run-{batch}",
        )
        by_loaders = apart(usual.images_per_second, model, data, side, batch, 40 if cuda else 24, loaders)
        best = max(by_loaders, key=by_loaders.__getitem__)
        product = orchestrator.train(job, quiet=True)
        replayed = apart(replay.images_per_second, job, 40, True)

        rate, lines, case = product.summary["samples_per_second"], product.metrics[3:], f"Batch {batch}"
        yield Figure(
            f"{case}, (a) usual practice, {best} loader workers (best of {loaders})", by_loaders[best], "images/s"
        )
        yield Figure(f"{case}, (b) orchestrator", rate, "images/s")
        yield Figure(f"{case}, (c) replaying pixels on the device", replayed, "images/s")
        yield Figure(f"{case}, (b) over (a)", rate / by_loaders[best], "x", at_least=over_usual)
        waited = sum(line["data_wait_seconds"] for line in lines) / sum(line["seconds"] for line in lines)
        yield Figure(f"{case}, (b) time waiting for data", 100 * waited, "%", at_most=2 if cuda else None)
        if cuda:
            yield Figure(f"{case}, (b) micro-batches replayed as graphs", 100 * product.summary["graphed_share"], "%")
        yield Figure(
            f"{case}, median step after an epoch's end over the median step", _opening(lines), "x", at_most=1.1
        )
        if not cuda:  # there the decoder takes the trainer's cores, and the median of 19 steps swings by 15%
            small = datasets_on_disk.photographs(STEPS_AN_EPOCH * batch, [(400, 300)])
            places = {
                "data.path": str(datasets_on_disk.folder(scratch / "small", small)),
                "output": str(scratch / "light"),
            }
            ratio = _opening(orchestrator.train(job.replace(places), quiet=True).metrics[3:])
            yield Figure(f"{case}, the same from 400 × 300 JPEGs", ratio, "x", at_most=1.1)
        other = product.summary["seconds"]["other"] / product.summary["wall_seconds"]
        yield Figure(f"{case}, (b) wall time in `other`", 100 * other, "%", at_most=5)
