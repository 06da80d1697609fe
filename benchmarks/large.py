"""The ready jobs for SDXL and quantised FLUX.1, at their real sizes with random weights, under a cap of 24 GB."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import Figure, not_run, rehearsing, summary_of
from benchmarks.timed import undisturbed
from orchestrator import Job
from testing import datasets_on_disk, families

CAP_BYTES = 23 * 10**9  # a 24 GB card keeps about one for CUDA itself
JOBS = Path(__file__).parent.parent / "jobs"


def _train(job: Job) -> tuple[dict, float]:
    """In this process, where the cap holds and the peak can be read."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(min(1.0, CAP_BYTES / torch.cuda.mem_get_info()[1]))
    return summary_of(job), torch.cuda.max_memory_reserved()


def run(scratch: Path, *parts: str) -> Iterator[Figure]:
    if not torch.cuda.is_available() and not rehearsing():
        not_run("this case needs a GPU")
        return
    build, size = (families.tiny, (64, 48)) if rehearsing() else (families.full_size, (2000, 1500))
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(16, [size]))
    for name in parts or ("sdxl", "flux"):
        places = [f"model.path={undisturbed(build, name, scratch / name)}", f"data.path={data}"]
        short = ["train.steps=12", "validation.prompts=[a fox]", "validation.inference_steps=4"]
        if rehearsing():
            short += ["train.steps=2", "data.resolution=16"]
        job = Job.load(JOBS / f"{name}-lora.yaml", [*places, *short, f"output={scratch / f'run-{name}'}"])
        summary, peak = undisturbed(_train, job)
        yield Figure(f"{name} LoRA, decoding in the same process", summary["samples_per_second"], "images/s")
        yield Figure(f"{name} LoRA, peak memory reserved, sampling included", peak / 1e9, "GB")
        yield Figure(f"{name} LoRA, micro-batches replayed as graphs", 100 * summary["graphed_share"], "%")
