"""A model that costs less than its input: 512 px from 3-megapixel JPEGs, cache off, on the same CPUs."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from benchmarks import datasets_on_disk, models, timed, usual
from benchmarks.harness import Figure, apart

SIDE, BATCH, SECONDS = 512, 8, 40


def run(scratch: Path) -> Iterator[Figure]:
    cpus = os.cpu_count() or 1
    model = apart(models.stable_diffusion, scratch / "model", "light")
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64) * 4)
    job = orchestrator.Job(
        model={"path": model, "method": "lora"},
        data={"path": data, "resolution": SIDE, "max_aspect": 1},
        resources={"workers": 1},
        cache={"enabled": False},
        output=scratch / "run",
    )
    by_loaders = apart(usual.images_per_second, model, data, SIDE, BATCH, 60, sorted({0, cpus // 2, cpus, cpus + 1}))
    best = max(by_loaders, key=by_loaders.__getitem__)
    yield Figure(f"Usual practice, {best} loader workers (best of {list(by_loaders)})", by_loaders[best], "images/s")
    for ratio in ("auto", cpus):
        product = timed.train_for(job.replace({"resources.cpus_per_worker": ratio}), SECONDS)
        rate, stages = timed.rate(timed.last(product, SECONDS - 5)), product.summary["stages"]
        title = (
            f"orchestrator, cpus_per_worker={ratio} ({rate:.0f}/s; {stages['decode']['ms_per_image']:.0f} ms to decode)"
        )
        yield Figure(f"{title}, over that", rate / by_loaders[best], "x", at_least=2)

    began = time.time()
    first = apart(usual.first_step, model, data, SIDE, BATCH, best) - began
    (file := scratch / "job.yaml").write_text(job.replace({"output": str(scratch / "first")}).model_dump_json())
    began = time.time()
    subprocess.run(
        [sys.executable, "-m", "orchestrator", "train", file, "train.steps=1"], capture_output=True, check=True
    )
    later = orchestrator.Run(scratch / "first").metrics[0]["time"] - began - first
    yield Figure("Usual practice, from the command to the first step", first, "s")
    yield Figure("orchestrator's first step, later by", later, "s", at_most=15)
