"""A sharded worker's host memory and reading, with 4 ranks on CPU, against a worker that holds the whole model."""

import ctypes
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import psutil
import torch

from benchmarks.harness import Figure
from orchestrator.job import Model, Train
from orchestrator.models import catalog, trainable
from orchestrator.models.method import method_of
from orchestrator.runfolder import Checkpoint, Checkpoints
from orchestrator.schedule import Cursor
from orchestrator.storage import Location
from orchestrator.training import state_dict
from orchestrator.training.distributed.sharding import ShardedTrainStep
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from testing.groups import group

RANKS = 4


class _Meter:
    """From its making on."""

    def __init__(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used again unseen
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        self._memory, self._read = self._peak(), psutil.Process().io_counters().read_chars

    @staticmethod
    def _peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def figures(self) -> tuple[int, int]:
        """Bytes of memory at the peak, and bytes read by any means but mapping a file."""
        return self._peak() - self._memory, psutil.Process().io_counters().read_chars - self._read


def _step(world: Any, path: Path) -> TrainStep:
    settings = Model(path=str(path), method="full")
    train = Train(batch_size=RANKS, micro_batch_size=1, learning_rate=1e-4, cuda_graphs=False, overlap=False)
    model = trainable.load(catalog.identify(settings), settings, torch.float32, 0, sharded=world.size > 1)
    kind = ShardedTrainStep if world.size > 1 else TrainStep
    return kind(model, train, Precision("fp32", world.device), world)


def _save(step: TrainStep, saved: Checkpoints) -> None:
    checkpoint, writers = Checkpoint(Cursor(1, 0, 0, 0), {}, "", {}, (0, 0)), state_dict.writers(step)
    with ThreadPoolExecutor(1) as thread:
        state_dict.submit(step, thread, lambda: saved.write(checkpoint, writers, keep=1)).result()


def _measure(world: Any, scratch: Path) -> dict[str, tuple[int, int]]:
    catalog.quiet_libraries()
    saved = Checkpoints(Location.parse(scratch / "checkpoints"))
    _step(world, scratch / "small")  # so that imports do not count
    meter, figures = _Meter(), {}
    step = _step(world, scratch / "base")
    if saved.steps():
        state_dict.restore(step, saved, saved.manifest(1))
    step.update(1, 1e-4)
    figures["resume"], meter = meter.figures(), _Meter()
    _save(step, saved)
    figures["checkpoint"], meter = meter.figures(), _Meter()
    method = method_of(step.model.family, step.model.method.model)
    state_dict.export(step, lambda weights: method.export(weights, "diffusers", 32, scratch / "export"))
    return figures | {"export": meter.figures()}


def _write_base(folder: Path, width: int) -> int:
    blocks = {"down_block_types": ["DownBlock2D"] * 8, "up_block_types": ["UpBlock2D"] * 8}
    unet = diffusers.UNet2DModel(block_out_channels=[width] * 8, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return sum(one.nbytes for one in unet.parameters())


def _on(ranks: int, scratch: Path, name: str) -> list[dict[str, tuple[int, int]]]:
    with group(scratch / name, ranks) as call:
        outcomes = call(_measure, scratch)
    for error in (one for one in outcomes if isinstance(one, BaseException)):
        raise error
    return list(outcomes)


def run(scratch: Path) -> Iterator[Figure]:
    _write_base(scratch / "small", 32)
    size = _write_base(scratch / "base", 256)
    _on(1, scratch, "first")
    sharded, (whole,) = _on(RANKS, scratch, "sharded"), _on(1, scratch, "whole")
    yield Figure("The denoiser", size / 1e6, "MB")
    # Unsharded, diffusers maps the base, which no counter shows. So both are set against the files: 4 times the base.
    read = max(one["resume"][1] for one in sharded)
    yield Figure("Resuming, the most that a rank reads", read / 1e6, "MB")
    yield Figure("the same, of the base and the checkpoint", read / (4 * size), "", at_most=1.1 / RANKS)
    for phase, title, bound in (
        ("resume", "Resuming and one update", 0.4),
        ("checkpoint", "Added by a checkpoint", 0.4),
    ):
        peak = max(one[phase][0] for one in sharded)
        yield Figure(f"{title}, peak memory unsharded", whole[phase][0] / 1e6, "MB")
        yield Figure(f"{title}, the highest rank's", peak / 1e6, "MB")
        yield Figure("the same, of unsharded", peak / whole[phase][0], "", at_most=bound)
    for title, figures in (("unsharded", [whole]), ("the highest rank's", sharded)):
        peak = max(one["export"][0] for one in figures)
        yield Figure(f"Added by an export, {title}: {peak / 1e6:.0f} MB, of the denoiser", peak / size, "", at_most=0.2)
