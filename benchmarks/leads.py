"""Where an uncompiled LoRA step's time goes, and what the changes that are not made yet could gain."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import Figure, rehearsing
from benchmarks.replay import Replay
from orchestrator import Job
from testing import datasets_on_disk, models

_ROWS = 20


def _seconds(replay: Replay, work: Callable[[], object], times: int) -> float:
    for count in (2, times):  # the first two warm up
        replay.world.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            work()
        replay.world.synchronize()
    return (time.perf_counter() - began) / times


def _profiled(replay: Replay, name: str) -> Iterator[Figure]:
    """One eager pass, which runs the kernels that the graph replays, and knows their operators."""
    inputs, own = next(iter(replay.encoded.values())), f"self_{'device' if replay.cuda else 'cpu'}_time_total"
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * replay.cuda], record_shapes=True) as one:
        replay.train_step.add_gradients(inputs)
        replay.world.synchronize()
    replay.train_step.flat_grads.zero_()
    print(one.key_averages().table(sort_by=own, row_limit=_ROWS))
    operators = [event for event in one.key_averages(group_by_input_shape=True) if event.key.startswith("aten::")]
    rank = next(iter(replay.train_step.parameters.values())).shape[0]
    kinds = {
        "casts and copies": lambda event: event.key == "aten::copy_",
        "LoRA's products": lambda event: event.key == "aten::mm" and any(rank in one for one in event.input_shapes),
    }
    for kind, belongs in kinds.items():
        part = sum(getattr(event, own) for event in operators if belongs(event))
        yield Figure(f"{name}: {kind}, of a pass", 100 * part / sum(getattr(event, own) for event in operators), "%")


def _step(replay: Replay, name: str, steps: int) -> Iterator[Figure]:
    train_step, batch, plain = replay.train_step, replay.train.batch_size, replay.rate(steps)
    yield Figure(f"{name}: replaying batches", plain, "images/s")
    update = _seconds(replay, lambda: train_step.update(batch, rate=0), steps)
    yield Figure(f"{name}: the optimiser alone, of a step", 100 * update * plain / batch, "%")
    yield from _profiled(replay, name)
    if train_step.graphs:
        train_step.graphs.forget()
    train_step.use_channels_last()
    yield Figure(f"{name}: channels-last without compiling", replay.rate(steps) / plain, "x")


@torch.no_grad()
def _vae(replay: Replay, side: int, times: int) -> Iterator[Figure]:
    encoder = replay.encoders.encoder
    for batch in (1, 2, 4, 8, 16):
        pixels = torch.rand(batch, 3, side, side, device=replay.world.device)
        seconds = _seconds(replay, partial(encoder.family.encode_images, encoder.module("vae"), pixels), times)
        yield Figure(f"The VAE at batch {batch}", batch / seconds, "images/s")


def run(scratch: Path) -> Iterator[Figure]:
    size, side = ("sd15", 512) if torch.cuda.is_available() else ("small", 128)
    steps = 2 if rehearsing() else 50
    job = Job(
        model={"path": models.stable_diffusion(scratch / "model", size), "method": "lora"},
        data={"path": datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(32, [(side, side)]))},
        train={"compile": False},
        output=scratch / "run",
    )
    for batch in (1, 8):
        replay = Replay(job.replace({"train.batch_size": batch}))
        yield from _step(replay, f"Batch {batch}", steps)
    yield from _vae(replay, side, max(1, steps // 5))
