"""A slow captioner in the graph: against captioning first, through a kill, and with a pool that follows the need."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import orchestrator
from benchmarks.harness import Figure, apart, one_thread_each
from orchestrator.cluster.connection import embedded
from testing import models
from testing.clusters import Program
from testing.helpers import picture, write

IMAGES, SECONDS, BATCH = 1000, 0.1, 4


class Captioner:
    """It waits, as for a GPU of its own, and notes each picture with the time."""

    def __init__(self, log: str) -> None:
        self.log = log

    def __call__(self, image: list, id: list[str]) -> list[str]:
        time.sleep(SECONDS * len(image))
        with open(self.log, "a") as file:
            file.writelines(f"{name} {time.time()}\n" for name in id)
        return [f"picture {name}" for name in id]


def _job(scratch: Path, name: str, actors: object = 1) -> orchestrator.Job:
    log = str(scratch / f"{name}.log")
    stage = {"caption": "benchmarks.stages:Captioner", "batch_size": BATCH, "actors": actors, "args": {"log": log}}
    return orchestrator.Job(
        model={"path": scratch / "model"},
        data={"path": scratch / "data", "resolution": 16, "stages": [stage]},
        train={"epochs": 1, "batch_size": BATCH, "checkpoint_every": 25},
        output=scratch / name / "run",
    )


def _command(name: str, job: orchestrator.Job, *more: object) -> list[str]:
    file = write(Path(f"{Path(job.output).parent}.yaml"), job.model_dump_json())
    return [sys.executable, "-m", "orchestrator", name, str(file), *map(str, more)]


def _seconds(command: list[str]) -> float:
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - began


def _captioned(scratch: Path, name: str) -> list[tuple[str, float]]:
    lines = (scratch / f"{name}.log").read_text().splitlines() if (scratch / f"{name}.log").exists() else []
    return [(sample, float(when)) for sample, when in map(str.split, lines)]


def overlap(scratch: Path) -> Iterator[Figure]:
    job = _job(scratch, "overlap")
    together = _seconds(_command("train", job))
    first = orchestrator.Run(job.output).metrics[0]["time"]
    share = sum(when <= first for _, when in _captioned(scratch, "overlap")) / IMAGES
    yield Figure(f"Captioned at the first step, of {IMAGES:,}", 100 * share, "%", at_most=10)

    job = _job(scratch, "first")
    captioning = _seconds(_command("inspect", job, "--captions-to", scratch / "data"))
    training = _seconds(_command("train", job.replace({"data.stages": []})))
    for file in (scratch / "data").glob("*.txt"):
        file.unlink()
    yield Figure("Captioning first, with `inspect --captions-to`", captioning, "s")
    yield Figure("Training after that", training, "s")
    yield Figure("Both at once, over their sum", together / (captioning + training), "x", at_most=1)


def kill(scratch: Path) -> Iterator[Figure]:
    command = _command("train", job := _job(scratch, "kill"))
    killed = Program(command, scratch / "killed.txt", os.environ)
    killed.until(lambda: len(_captioned(scratch, "kill")) > IMAGES // 3)
    killed.kill()
    _seconds(command)
    _seconds([*command, "--fresh", "train.seed=1"])
    times = Counter(sample for sample, _ in _captioned(scratch, "kill"))
    yield Figure("Pictures captioned, over a killed run, its rest and another run", len(times), "", at_least=IMAGES)
    yield Figure("Of those, more than once", sum(one > 1 for one in times.values()), "", at_most=0)
    assert orchestrator.Run(job.output).summary["restarts"] == 1


def _on_eight_cpus(job: orchestrator.Job) -> tuple[dict, list[dict]]:
    with embedded(num_cpus=8, num_gpus=0):
        run = orchestrator.train(job, quiet=True)
    return run.summary, run.metrics


def auto(scratch: Path) -> Iterator[Figure]:
    summary, lines = apart(_on_eight_cpus, _job(scratch, "auto", "auto"))
    yield Figure("With `actors: auto`, the pool's last size", summary["stage_pools"][0]["actors"], "actors", at_least=2)
    part = lines[-len(lines) // 3 :]
    waited = sum(line["data_wait_seconds"] for line in part) / sum(line["seconds"] for line in part)
    yield Figure("Data wait in the last third", 100 * waited, "%", at_most=10)


def run(scratch: Path, *parts: str) -> Iterator[Figure]:
    apart(models.stable_diffusion, scratch / "model")
    for number in range(IMAGES):
        write(scratch / f"data/{number:04d}.png", picture(number))
    with one_thread_each():
        for part in parts or ("overlap", "kill", "auto"):
            yield from globals()[part](scratch)
