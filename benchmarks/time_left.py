"""The time left, on a small UNet behind Stable Diffusion's real VAE, against the last half minute's pace."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from diffusers import AutoencoderKL

import orchestrator
from benchmarks.harness import Figure, apart, one_thread_each
from orchestrator.driver import prepare
from orchestrator.driver.launch import launch
from orchestrator.telemetry.progress import Console, Progress, RecentSteps
from testing import datasets_on_disk, models, weights

IMAGES, BATCH, EPOCHS = 40, 2, 15
EPOCH = IMAGES // BATCH


class _Recorder(Console):
    def __init__(self) -> None:
        super().__init__(quiet=True)
        self.steps: list[tuple[float, Progress]] = []

    def step(self, progress: Progress) -> None:
        self.steps.append((time.monotonic(), progress))


def _model(folder: Path) -> Path:
    pipeline = models.stable_diffusion_pipeline("small")
    pipeline.vae = AutoencoderKL.from_pretrained(weights.folder_of(weights.VAE))
    pipeline.save_pretrained(folder)
    return folder


def run(scratch: Path) -> Iterator[Figure]:
    job = orchestrator.Job(
        model={"path": apart(_model, scratch / "model"), "method": "lora"},
        data={
            "path": datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(IMAGES, [(200, 200)])),
            "resolution": 64,
            "flip": True,
        },
        train={"steps": EPOCHS * EPOCH, "batch_size": BATCH},
        resources={"workers": 1},
        output=scratch / "run",
    )
    with one_thread_each():
        launch(job, prepare.output_of(job, fresh=False), recorder := _Recorder())
    assert recorder.steps[-1][1].last, "the run was stopped"
    seconds = [progress.seconds for _, progress in recorder.steps]
    cold, warm = statistics.mean(seconds[1:EPOCH]), statistics.mean(seconds[-5 * EPOCH :])
    yield Figure("A step of the first epoch over one of the last five", cold / warm, "x")
    recent = RecentSteps()
    for at, progress in recorder.steps:
        recent.add(progress)
        if (step := progress.step) in (5, EPOCH, 2 * EPOCH, 4 * EPOCH, 8 * EPOCH):
            pace = statistics.mean(one.seconds for one in recent.timed)
            yield Figure(f"After step {step}: the time that was left", recorder.steps[-1][0] - at, "s")
            yield Figure("The estimate", progress.seconds_left or 0, "s")
            yield Figure("At the last half minute's pace", pace * (EPOCHS * EPOCH - step), "s")
