"""The ready jobs at their real sizes with random weights, under a cap, from a cold cache and with sample grids."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

import orchestrator
from benchmarks.harness import Figure, not_run, rehearsing, summary_of
from benchmarks.timed import undisturbed
from orchestrator import Job, Run
from testing import datasets_on_disk, families

JOBS = Path(__file__).parent.parent / "jobs"
CAPS_GB = {"sdxl": 10, "flux": 12, "qwen-image": 24}


def measured(job: Job) -> tuple[dict, float, float]:
    """A run's summary, and its peak of allocated and of reserved GB. Call it in a process of its own."""
    summary = summary_of(job)
    return summary, torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9


def _draw(job: Job) -> float:
    """`sample` under the same cap."""
    if torch.cuda.is_available():
        share = orchestrator.plan(job).usable_gb * 1e9 / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)
    Run(job.output).sample(f"{job.output}-drawn", count=1)
    return torch.cuda.max_memory_reserved() / 1e9


def run(scratch: Path, *parts: str) -> Iterator[Figure]:
    if not (cuda := torch.cuda.is_available()) and not rehearsing():
        not_run("this case needs a GPU")
        return
    build, size = (families.tiny, (64, 48)) if rehearsing() else (families.full_size, (2000, 1500))
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(8, [size]))
    for name in parts or CAPS_GB:
        model, cap = undisturbed(build, name, scratch / name), CAPS_GB[name]
        places = [f"model.path={model}", f"data.path={data}", f"output={scratch / f'run-{name}'}"]
        short = ["train.steps=4", "data.max_aspect=1", "validation.prompts=[a fox]", "validation.inference_steps=2"]
        short += ["train.steps=1", "data.resolution=16"] if rehearsing() else []
        fewer_bits = [] if name == "sdxl" else ["model.quantize=fp8"]
        job = Job.load(JOBS / f"{name}-lora.yaml", [*places, *short, *fewer_bits, f"resources.gpu_memory_gb={cap}"])
        plan, (summary, allocated, reserved) = orchestrator.plan(job), undisturbed(measured, job)
        title, grids = f"{name} LoRA in {cap} GB", len(list(Path(job.output, "samples").glob("step-*.png")))
        yield Figure(f"{title}, decoding in the same process", summary["samples_per_second"], "images/s")
        yield Figure(f"{title}: sample grids drawn", grids, "", at_least=2)
        yield Figure(f"{title}: peak memory reserved", reserved, "GB", at_most=cap)
        yield Figure(f"{title}: the same in `sample`", undisturbed(_draw, job), "GB", at_most=cap)
        if cuda:
            yield Figure(f"{title}: the plan over the peak allocated", plan.gpu_gb["total"] / allocated, "x", 0.9, 1.1)
        more = summary["gradient_checkpointing"] - plan.settings["gradient_checkpointing"]
        yield Figure(f"{title}: blocks recomputed beyond the plan's", 100 * more, "%")
        more = summary["offloaded_blocks"] - plan.settings["offloaded_blocks"]
        yield Figure(f"{title}: blocks offloaded beyond the plan's", more, "")
        shutil.rmtree(model)  # the next needs its room on the disk
