"""A LoRA for Wan 2.1 1.3B with random weights, from 200 videos and a cold cache, against caching them first."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import orchestrator
from benchmarks import timed
from benchmarks.harness import Figure, not_run, rehearsing
from benchmarks.large import JOBS
from orchestrator.api import caching
from testing import families, video_families, videos
from testing.helpers import picture, write

CLIPS, FRAMES, SIZE, STEPS = (6, 5, (64, 48), 3) if rehearsing() else (200, 81, (1280, 720), 20)


def _write_clip(folder: Path, number: int) -> None:
    """A pan over a picture with some grain, in H.264. No two are alike, so each is encoded."""
    grain = np.random.default_rng(number).integers(-12, 12, (*SIZE[::-1], 3))
    still = (np.asarray(picture(number, SIZE)) + grain).clip(0, 255).astype(np.uint8)
    frames = [np.roll(still, 4 * frame, axis=1) for frame in range(FRAMES)]
    write(folder / f"{number:03d}.mp4", videos.encoded(frames, preset="veryfast"))
    write(folder / f"{number:03d}.txt", f"a slow pan over picture {number}")


def run(scratch: Path) -> Iterator[Figure]:
    if not (cuda := torch.cuda.is_available()) and not rehearsing():
        not_run("this case needs a GPU")
        return
    build, name = (video_families.tiny, "wan-t2v") if rehearsing() else (families.full_size, "wan-1.3b")
    model, data = timed.undisturbed(build, name, scratch / "model"), scratch / "clips"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_write_clip, [data] * CLIPS, range(CLIPS)))
    settings = [f"model.path={model}", f"data.path={data}", f"data.frames={FRAMES}", "resources.workers=1"]
    settings += [f"train.steps={STEPS}", "cache.write=always", *["data.resolution=32"] * rehearsing()]
    job = orchestrator.Job.load(JOBS / "wan-1.3b-lora.yaml", settings)

    # Both times begin with the call, and so include starting Ray and loading the models.
    began = time.time()
    trained = orchestrator.train(job.replace({"output": scratch / "run", "cache.path": scratch / "cold"}), quiet=True)
    first_step, later = trained.metrics[0]["time"] - began, trained.metrics[1:]
    began = time.time()
    cached = caching.fill(job.replace({"output": scratch / "later", "cache.path": scratch / "first"}), quiet=True)
    caching_seconds, summary = time.time() - began, trained.summary

    yield Figure("Clips that training encoded", summary["images_encoded"], "", at_least=STEPS * job.train.batch_size)
    yield Figure("Clips that caching first encoded", cached["images_encoded"], "", at_least=CLIPS)
    yield Figure("Training", 60 * timed.rate(later), "clips a minute")
    yield Figure("Waiting for data, after the first step", timed.waiting(later), "%", at_most=2 if cuda else None)
    encoding = sum(line["encode_seconds"] for line in later) / sum(line["seconds"] for line in later)
    yield Figure("Encoding on the worker's GPU", 100 * encoding, "%")
    yield Figure("Model FLOP utilisation", 100 * summary["mfu"], "%")
    yield Figure("To the end of the first step", first_step, "s")
    yield Figure("Caching first, with `orchestrator cache`", caching_seconds, "s")
    yield Figure("The first step over that", first_step / caching_seconds, "x", at_most=0.2 if cuda else None)
