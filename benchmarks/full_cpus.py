"""A tiny DDPM on crops of photographs, where the model and the decoders together fill the CPUs."""

import io
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMPipeline
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler

import orchestrator
from benchmarks import datasets_on_disk, models, timed, usual
from benchmarks.harness import Figure, apart

SIDE, BATCH, STEPS, SECONDS, CROPS = 32, 16, 40, 30, 240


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
    pipeline, photos, warming, ends = DDPMPipeline.from_pretrained(model), _Pictures(data, SIDE, None), 6, []
    unet = pipeline.unet.train()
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
    for width in (16, 48):
        model = models.ddpm(scratch / f"model-{width}", sample_size=SIDE, block_out_channels=(width, width))
        theirs, loaders, threads = apart(_best, model, data)
        name = f"{width} channels"
        yield Figure(
            f"{name}, plain loader, at its best of {loaders} workers and {threads} threads", theirs, "images/s"
        )
        job = orchestrator.Job(
            model={"path": model},
            data={"path": data},
            train={"batch_size": BATCH, "micro_batch_size": BATCH},
            output=scratch / "run",
        )
        rate = timed.rate(timed.last(timed.train_for(job, SECONDS), SECONDS - 10))
        yield Figure(
            f"{name}, orchestrator at its defaults ({rate:.1f}/s), over that", rate / theirs, "x", at_least=1.25
        )
