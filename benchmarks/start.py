"""From the command to the end of the first step: a small Stable Diffusion, the median of three pairs of starts."""

import compileall
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from benchmarks import usual
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk, models

SIDE, BATCH = 128, 8


def run(scratch: Path) -> Iterator[Figure]:
    model = apart(models.stable_diffusion, scratch / "model", "small")
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64))
    job = orchestrator.Job(
        model={"path": model, "method": "lora"},
        data={"path": data, "resolution": SIDE, "max_aspect": 1},
        train={"batch_size": BATCH, "steps": 1},
        resources={"workers": 1},
        cache={"enabled": False},
    )
    (file := scratch / "job.yaml").write_text(job.model_dump_json())
    compileall.compile_dir(orchestrator.__path__[0], quiet=1)  # as pip does, and has done for the libraries
    theirs, later = [], []
    for output in (scratch / f"run-{number}" for number in range(3)):
        began = time.time()
        theirs.append(apart(usual.first_step, model, data, SIDE, BATCH, 1) - began)
        command, began = [sys.executable, "-m", "orchestrator", "train", file, f"output={output}"], time.time()
        subprocess.run(command, capture_output=True, check=True)
        later.append(orchestrator.Run(output).metrics[0]["time"] - began - theirs[-1])
    yield Figure("Usual practice", statistics.median(theirs), "s")
    yield Figure("orchestrator, later by", statistics.median(later), "s", at_most=10)
