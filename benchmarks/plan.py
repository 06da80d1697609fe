"""`plan` against real passes of every tiny family on CPU, and the command's time at each real size."""

import time
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from benchmarks.harness import Figure
from testing import families, models, sizes, steps
from testing.helpers import command, write


def run(scratch: Path) -> Iterator[Figure]:
    tiny = [models.ddpm(scratch / "ddpm"), models.stable_diffusion(scratch / "sd")]
    tiny += [families.tiny(name, scratch / name) for name in families.BUILDERS]
    for share in (0, 0.5, 1):
        saved, peaks = [], []
        for model in tiny:
            job, family, inputs = steps.prepared(model)
            job = job.replace({"train.gradient_checkpointing": share})
            step, gpu = steps.step_of(job, family), orchestrator.plan(job).gpu_gb
            saved.append(1e9 * gpu["activations"] / steps.saved_bytes(step, inputs))
            peaks.append(1e9 * (gpu["activations"] + gpu["workspace"]) / steps.peak_bytes(step, inputs))
        for title, ratios in (("saved", saved), ("at the peak", peaks)):
            for end in (min, max):
                name = f"{share:.0%} recomputed: predicted over real bytes {title}, {end.__name__}"
                yield Figure(name, end(ratios), "x", 0.9, 1.1)
    for name in sizes.NAMES:
        model = sizes.configs(name, scratch / f"real-{name}")
        job, began = write(scratch / "job.yaml", f"model: {{path: {model}}}\ndata: {{path: .}}\n"), time.perf_counter()
        command("plan", job, "--gpu-memory", 24, check=True)
        yield Figure(f"The command for {name}", time.perf_counter() - began, "s", at_most=30)
