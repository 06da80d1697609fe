"""Actor pools, with a stage that waits 50 ms an image: their scaling, `auto`, and what `tune` predicts."""

import math
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import orchestrator
from benchmarks import timed
from benchmarks.harness import Figure, apart, one_thread_each
from orchestrator.cluster.connection import embedded
from testing import datasets_on_disk, models

PAUSE, SECONDS, AUTO_SECONDS = 0.05, 30, 100
STAGE = {"image": timed.pause, "args": {"seconds": PAUSE}}


def _rate(job: orchestrator.Job, actors: int) -> float:
    run = timed.train_for(job.replace({"resources.cpus_per_worker": actors}), SECONDS + 8)
    return timed.rate(timed.last(run, SECONDS))


def _settling(name: str, lines: list[dict], need: float) -> Iterator[Figure]:
    changes = [line for before, line in pairwise(lines) if line["actors"] != before["actors"]]
    sizes, settled = [line["actors"] for line in [lines[0], *changes]], (changes or lines)[-1 if changes else 0]
    after, least = [line for line in lines if line["time"] > settled["time"]], math.ceil(need)
    title = f"{name}, through {' → '.join(map(str, sizes))} actors: settled after"
    yield Figure(title, settled["time"] - lines[0]["time"], "s", at_most=60)
    yield Figure(f"{name}: waiting for data from then on", timed.waiting(after), "%", at_most=2)
    yield Figure(f"{name}: actors, where {need:.2f} are busy", sizes[-1], "", at_most=max(least + 1, 1.25 * least))


def _need(run: orchestrator.Run) -> float:
    """The actors that workers who never wait keep busy."""
    lines = timed.last(run, 30)
    return PAUSE * timed.rate(lines) / (1 - timed.waiting(lines) / 100)


def _scaling(job: orchestrator.Job, scratch: Path) -> Iterator[Figure]:
    light = job.replace({"model.path": str(apart(models.one_block, scratch / "light"))})
    rates = {actors: _rate(light, actors) for actors in (8, 4, 2, 1)}
    yield Figure("One actor", rates[1], "images/s")
    for actors in (2, 4, 8):
        yield Figure(f"{actors} actors, of linear", 100 * rates[actors] / rates[1] / actors, "%", at_least=90)


def _auto(job: orchestrator.Job, _: Path) -> Iterator[Figure]:
    grown = timed.train_for(job, AUTO_SECONDS)
    yield from _settling("auto", grown.metrics, _need(grown))


def _tune(job: orchestrator.Job, _: Path) -> Iterator[Figure]:
    tuning = orchestrator.tune(job, quiet=True)
    for actors in sorted({1, tuning.cpus_per_worker}):
        title = f"tune's {tuning.rate(actors):.1f} images/s at {actors} (it advises {tuning.cpus_per_worker})"
        yield Figure(f"{title}, over the measured", tuning.rate(actors) / _rate(job, actors), "x", 0.85, 1.15)


def _warm(job: orchestrator.Job, scratch: Path) -> Iterator[Figure]:
    """Once every latent is cached, the stage is no longer called."""
    model = apart(models.stable_diffusion, scratch / "sd")
    cached = job.replace({"model.path": str(model), "data.resolution": 32, "data.stages": [STAGE | {"variants": 1}]})
    warm = [line for line in timed.train_for(cached, AUTO_SECONDS).metrics if line["epoch"] > 1]
    yield from _settling("auto, from the second epoch", [one for one in warm if one["actors"]], 1e-9)
    idle = next((one["time"] for one in warm if not one["actors"]), math.inf)
    yield Figure("auto, from the second epoch: no actors after", idle - warm[0]["time"], "s")


PARTS = {"scaling": _scaling, "auto": _auto, "tune": _tune, "warm": _warm}


def run(scratch: Path, *parts: str) -> Iterator[Figure]:
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(64, 64)]) * 16)
    job = orchestrator.Job(
        # It needs two to four actors, by the machine's speed. With a dozen, their own overhead fills two cores.
        model={"path": apart(models.one_block, scratch / "model", 48, 32)},
        data={"path": data, "stages": [STAGE]},
        resources={"workers": 1},
        output=scratch / "run",
    )
    with one_thread_each(), embedded(num_cpus=17, num_gpus=0):
        for part in parts or PARTS:
            yield from PARTS[part](job, scratch)
