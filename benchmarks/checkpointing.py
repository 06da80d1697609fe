"""What checkpoints cost at the defaults, through the whole product."""

from collections.abc import Iterator
from pathlib import Path

import torch

import orchestrator
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk, models


def run(scratch: Path) -> Iterator[Figure]:
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(128, 128)]) * 16)
    model = apart(models.stable_diffusion, scratch / "sd", "sd15" if torch.cuda.is_available() else "small")
    job = orchestrator.Job(
        model={"path": model, "method": "full"}, data={"path": data}, train={"steps": 1000}, output=scratch / "full"
    )
    seconds = orchestrator.train(job, quiet=True).summary["seconds"]
    share = seconds["checkpoint"] / (sum(seconds.values()) - seconds["startup"])
    name = "Full fine-tune, 1,000 steps: time in checkpoints, the last and the export included"
    yield Figure(name, 100 * share, "%", at_most=1)
