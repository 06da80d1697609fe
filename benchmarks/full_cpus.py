"""A tiny DDPM on crops of photographs, where the model and the decoders together fill the CPUs."""

import io
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
import torch
from diffusers import DDPMPipeline
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler

import orchestrator
from benchmarks import timed, usual
from benchmarks.harness import Figure, apart
from testing import datasets_on_disk, models

SIDES = (16, 32)  # at 16 px the model takes a fraction of the plain loader's time, and at 32 px about as long
BATCH, STEPS, CROPS, SETTLING_SECONDS, SECONDS = 16, 60, 240, 10, 20


def crops() -> datasets_on_disk.Items:
    """Of 60% to 100% of a real photograph's sides where those are at hand, and otherwise of a drawn one's."""
    real = [file.read_bytes() for file in datasets_on_disk.real_photographs()]
    wholes = [Image.open(io.BytesIO(data)) for data in real or [one for one, _ in datasets_on_disk.photographs(4)]]
    chance, items = np.random.default_rng(0), []
    for number in range(CROPS):
        whole = wholes[number % len(wholes)]
        size = (chance.uniform(0.6, 1, 2) * whole.size).astype(int)
        corner = (chance.uniform(0, 1, 2) * (whole.size - size)).astype(int)
        whole.crop((*corner, *(corner + size))).save(file := io.BytesIO(), "JPEG", quality=90)
        items.append((file.getvalue(), ""))
    return items


class _Pictures(usual.Photos):
    def __getitem__(self, index: int) -> torch.Tensor:
        return self.pixels(self.files[index])


def _usual(model: Path, data: Path, loaders: int, threads: int) -> float:
    torch.set_num_threads(threads)
    pipeline, warming, ends = DDPMPipeline.from_pretrained(model), 6, []
    unet, photos = pipeline.unet.train(), _Pictures(data, pipeline.unet.config.sample_size, None)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-4)
    sampler = RandomSampler(photos, num_samples=(warming + STEPS + 2 * loaders) * BATCH)
    for clean, _ in zip(
        DataLoader(photos, BATCH, sampler=sampler, num_workers=loaders), range(warming + STEPS), strict=False
    ):
        noise, timesteps = torch.randn_like(clean), torch.randint(0, 1000, (BATCH,))
        prediction = unet(pipeline.scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        torch.nn.functional.mse_loss(prediction, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return STEPS * BATCH / (ends[-1] - ends[warming - 1])


def _best(model: Path, data: Path) -> tuple[float, int, int]:
    cpus = os.cpu_count() or 1
    return max((_usual(model, data, *one), *one) for one in itertools.product({max(1, cpus // 2), cpus}, {1, cpus}))


def run(scratch: Path) -> Iterator[Figure]:
    data = datasets_on_disk.folder(scratch / "data", crops())
    for side in SIDES:
        model = models.ddpm(scratch / f"model-{side}", sample_size=side)
        theirs, loaders, threads = apart(_best, model, data)
        yield Figure(f"{side} px, plain loader, at its best of {loaders} workers and {threads} threads", theirs, "/s")
        job = orchestrator.Job(
            model={"path": model},
            data={"path": data},
            train={"batch_size": BATCH, "micro_batch_size": BATCH},
            output=scratch / "run",
        )
        with timed.running(job) as started:
            time.sleep(SETTLING_SECONDS)
            busy = psutil.cpu_percent(SECONDS)
        rate = timed.rate(timed.last(started.wait(), SECONDS))
        title = f"{side} px, orchestrator at its defaults ({rate:.1f}/s, CPUs {busy:.0f}% busy), over that"
        yield Figure(title, rate / theirs, "x", at_least=1.25)
