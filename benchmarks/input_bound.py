"""A model that costs far less than its input: 512 px from JPEGs, cache off. The median of the pairs of runs."""

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from benchmarks import strided, timed, usual
from benchmarks.harness import Figure, apart, one_thread_each
from testing import datasets_on_disk, models

SIDE, BATCH, SECONDS = 512, 16, 25
CASES = (("3 megapixels", (2000, 1500), 36, 3, 1.6), ("12 megapixels", (4000, 3000), 12, 1, 2))


def run(scratch: Path) -> Iterator[Figure]:
    cpus = os.cpu_count() or 1
    model, loaders = apart(models.stable_diffusion, scratch / "model", "light"), sorted({cpus // 2, cpus, cpus + 1})
    with one_thread_each(), strided.installed(model, scratch) as ours:
        for name, size, steps, pairs, target in CASES:
            data = datasets_on_disk.folder(scratch / name, datasets_on_disk.photographs(16, [size]) * 16)
            job = orchestrator.Job(
                model={"path": ours, "method": "lora"},
                data={"path": data, "resolution": SIDE, "max_aspect": 1},
                train={"batch_size": BATCH},
                resources={"workers": 1, "cpus_per_worker": cpus},
                cache={"enabled": False},
                output=scratch / "run",
            )
            theirs, ratios = [], []
            for _ in range(pairs):
                rates = apart(usual.images_per_second, model, data, SIDE, BATCH, steps, loaders, "lora", strided.STRIDE)
                theirs.append(max(rates.values()))
                ratios.append(timed.rate(timed.last(timed.train_for(job, SECONDS), SECONDS - 5)) / theirs[-1])
            yield Figure(f"{name}, usual practice, best of {loaders} workers", statistics.median(theirs), "images/s")
            title = f"{name}, orchestrator over that ({min(ratios):.2f}x to {max(ratios):.2f}x)"
            yield Figure(title, statistics.median(ratios), "x", at_least=target)
