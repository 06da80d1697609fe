"""Warm epochs through the whole product, against the usual practice and against replaying batches on the device."""

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import orchestrator
from benchmarks import large, replay, timed, usual
from benchmarks.harness import Figure, apart, rehearsing, summary_of
from orchestrator import Job, Run
from orchestrator.schedule.buckets import Buckets
from testing import datasets_on_disk, families, models

IMAGES = 16 if rehearsing() else 96
# Of three megapixels each, one for each of the eleven buckets at 576 px. There are only nine at 512.
_SCALE = 0.25 if rehearsing() else 3
SHAPES = [(int(_SCALE * width), int(_SCALE * height)) for width, height, *_ in Buckets(576, 64, 5).sizes]
# Starting Ray's processes is most of a rehearsed run. These two outputs cover a LoRA and a full model, both batch
# sizes, one bucket and many; the others train in this process.
_REHEARSED_ON_RAY = ("sdxl-lora", "many")


def _train(job: Job) -> Run:
    if rehearsing() and Path(job.output).name not in _REHEARSED_ON_RAY:
        summary_of(job)
        return Run(job.output)
    return orchestrator.train(job, quiet=True)


def _warm(job: Job, steps: int) -> tuple[list[dict], dict[str, Any]]:
    """The last `steps` lines of a run whose cache an earlier one filled, after its first epoch has met every bucket."""
    cold = job.replace({"train.epochs": 2, "train.compile": False, "output": f"{job.output}-cold"})
    timed.undisturbed(summary_of, cold)
    epoch = len(list(Path(job.data.path).glob("*.jpg"))) // job.train.batch_size
    run = _train(job.replace({"train.steps": 2 * epoch + steps}))
    assert run.summary["images_encoded"] == 0 and not run.summary["fallbacks"], run.summary
    return run.metrics[-steps:], run.summary


class _Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.cuda, cpus = scratch, torch.cuda.is_available(), os.cpu_count() or 1
        self.side, self.steps = (512, 500) if self.cuda else (128, 4 if rehearsing() else 120)
        self.baseline_steps = 2 if rehearsing() else 40
        self.loaders = sorted({max(1, cpus * part // 4) for part in (1, 2, 3)}) if self.cuda else [0, 1, 2]
        self.loaders = [1] if rehearsing() else self.loaders
        photographs = datasets_on_disk.photographs(IMAGES, [(200, 150) if rehearsing() else (2000, 1500)])
        self.data = datasets_on_disk.folder(scratch / "data", photographs)

    @functools.cached_property
    def model(self) -> Path:
        size = "sd15" if self.cuda else "light" if rehearsing() else "small"
        return models.stable_diffusion(self.scratch / "model", size)

    def target(self, value: float) -> float | None:
        return value if self.cuda else None

    def job(self, name: str, path: Path, method: str, batch: int) -> Job:
        return Job(
            model={"path": path, "method": method},
            data={"path": self.data, "resolution": self.side, "max_aspect": 1},
            train={"batch_size": batch, "compile": self.cuda, "checkpoint_every": 10**6},
            resources={"workers": 1},
            output=self.scratch / name,
        )

    def figures(self, name: str, job: Job, steps: int, baseline: float, over: float) -> Iterator[Figure]:
        yield Figure(f"{name}: the baseline", baseline, "images/s")
        lines, summary = _warm(job, steps)
        rate = timed.rate(lines)
        yield Figure(f"{name}: {rate:.1f} images/s, over the baseline", rate / baseline, "x", self.target(over))
        yield Figure(f"{name}: waiting for data", timed.waiting(lines), "%", at_most=self.target(1))
        yield Figure(f"{name}: replayed as graphs", 100 * summary["graphed_share"], "%", self.target(95))
        utilisation = summary["ranks"][0]["gpu_utilisation"] or 0
        yield Figure(f"{name}: GPU utilisation", 100 * utilisation, "%", self.target(95))
        again = job.replace({"output": self.scratch / "replay"})
        replayed = timed.undisturbed(replay.images_per_second, again, min(60, steps))
        yield Figure(f"{name}: over replaying batches", rate / replayed, "x", self.target(0.97))

    def against_the_usual(self, method: str, batch: int, over: float) -> Iterator[Figure]:
        recipe = (self.side, batch, self.baseline_steps, self.loaders, method)
        rates = timed.undisturbed(usual.images_per_second, self.model, self.data, *recipe)
        job = self.job(f"{method}-{batch}", self.model, method, batch)
        yield from self.figures(f"{method}, batch {batch}", job, self.steps, max(rates.values()), over)

    def buckets(self) -> Iterator[Figure]:
        """Neither is compiled, so that only the buckets differ."""
        shaped = datasets_on_disk.folder(self.scratch / "shaped", datasets_on_disk.photographs(8 * len(SHAPES), SHAPES))
        both = {"train.compile": False, "data.resolution": self.side * 9 // 8}
        job = self.job("one", self.model, "full", 8).replace(both)
        many = {"data.path": shaped, "data.max_aspect": 5, "output": self.scratch / "many"}
        (single, alone), (lines, summary) = (_warm(one, self.steps // 2) for one in (job, job.replace(many)))
        ratio = timed.rate(lines) / timed.rate(single)
        yield Figure("Buckets", len(summary["buckets"]), "", at_least=10)
        yield Figure("full, batch 8, in those buckets: over one bucket", ratio, "x", self.target(0.9))
        peak, least = (one["ranks"][0]["gpu_memory_peak"] for one in (summary, alone))
        if self.cuda:
            yield Figure("Its peak memory over one bucket's", peak / least, "x", at_most=1.2)

    def sdxl(self) -> Iterator[Figure]:
        build, side = (families.full_size, 1024) if self.cuda else (families.tiny, 32)
        model = apart(build, "sdxl", self.scratch / "sdxl")  # in a rehearsal too, so that one runs `apart` itself
        ends = timed.undisturbed(usual.encode_first, model, self.data, side, 1, 1, self.loaders[-1])[8:]
        job = self.job("sdxl-lora", model, "lora", 1).replace({"data.resolution": side})
        yield from self.figures("SDXL lora, batch 1", job, self.steps // 4, (len(ends) - 1) / (ends[-1] - ends[0]), 2)

    def flux(self) -> Iterator[Figure]:
        build, side = (families.full_size, 1024) if self.cuda else (families.tiny, 32)
        model, steps = timed.undisturbed(build, "flux", self.scratch / "flux"), 2 if rehearsing() else 20
        job = self.job("flux-lora", model, "lora", 1).replace({"data.resolution": side})
        eager = {"train.cuda_graphs": False, "train.compile": False, "train.attention_backend": "default"}
        peers = job.replace(eager | {"train.gradient_checkpointing": True, "output": self.scratch / "peers"})
        baseline = timed.undisturbed(replay.images_per_second, peers, steps)
        yield Figure("FLUX.1 lora, batch 1: eager and fully checkpointed, on cached inputs", baseline, "images/s")
        few = datasets_on_disk.folder(self.scratch / "few", datasets_on_disk.photographs(4, [(side, side)]))
        lines, summary = _warm(job := job.replace({"data.path": few}), steps)
        rate = timed.rate(lines)
        yield Figure(f"FLUX.1 lora: {rate:.2f} images/s, over that", rate / baseline, "x", self.target(1.6))
        yield Figure("FLUX.1 lora: model FLOP utilisation", 100 * summary["mfu"], "%")
        half = {"model.offload": 28 if self.cuda else 1, "output": self.scratch / "half"}
        cost = 100 * (rate / timed.rate(_warm(job.replace(half), steps)[0]) - 1)
        yield Figure("FLUX.1 lora: the time added by offloading half its blocks", cost, "%", at_most=self.target(10))
        if self.cuda:
            cold = job.replace({"train.steps": 4, "train.compile": False, "cache.path": self.scratch / "empty"})
            peak = timed.undisturbed(large.measured, cold.replace({"output": self.scratch / "peak"}))[1]
            ratio = orchestrator.plan(cold).gpu_gb["total"] / peak
            yield Figure("FLUX.1 lora: the plan over the peak allocated, uncapped", ratio, "x", 0.9, 1.1)


PARTS: dict[str, Callable[[_Bench], Iterator[Figure]]] = {
    "lora8": lambda bench: bench.against_the_usual("lora", 8, 2.5),
    "lora1": lambda bench: bench.against_the_usual("lora", 1, 6),
    "full8": lambda bench: bench.against_the_usual("full", 8, 3),
    "buckets": _Bench.buckets,
    "sdxl": _Bench.sdxl,
    "flux": _Bench.flux,
}


def run(scratch: Path, *parts: str) -> Iterator[Figure]:
    bench = _Bench(scratch)
    for part in parts or PARTS:
        yield from PARTS[part](bench)
