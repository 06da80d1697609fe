"""Each fast path against the plain one, over 200 steps of a full fine-tune of a small Stable Diffusion."""

import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import Figure, apart, summary_of
from orchestrator import Job, Run
from testing import datasets_on_disk, models

STEPS = 200


def _train(job: Job) -> str:
    summary_of(job)
    return job.output


def _losses(run: Run) -> np.ndarray:
    return np.array([line["loss"] for line in run.metrics])


def _decoded(data: bytes) -> bytes:
    """The same picture in a format that has no reduced decoding."""
    Image.open(io.BytesIO(data)).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def run(scratch: Path) -> Iterator[Figure]:
    from testing import ranks

    cuda, items = torch.cuda.is_available(), datasets_on_disk.photographs(64, [(600, 450)])
    job = Job(
        model={"path": apart(models.stable_diffusion, scratch / "model", "small"), "method": "full"},
        data={"path": datasets_on_disk.folder(scratch / "data", items), "resolution": 128, "max_aspect": 1},
        train={"steps": STEPS, "micro_batch_size": 4, "cuda_graphs": False, "compile": False, "overlap": False},
        cache={"enabled": False},
    ).replace({"train.precision": "fp32"})

    def with_(changes: dict[str, Any], name: str) -> Job:
        return job.replace(changes | {"output": str(scratch / name)})

    plain = Run(apart(_train, with_({}, "plain")))
    expected = _losses(plain)
    yield Figure(
        "Plain: the last 20 steps' loss over the first 20's", expected[-20:].mean() / expected[:20].mean(), "x"
    )

    def compared(name: str, run: Run) -> Figure:
        return Figure(
            f"{name}: the largest difference of a step's loss",
            100 * abs(_losses(run) / expected - 1).max(),
            "%",
            at_most=1,
        )

    whole = datasets_on_disk.folder(scratch / "whole", [(_decoded(data), caption) for data, caption in items])
    ways = {"The cache": {"cache.enabled": True}, "Full decoding in place of reduced": {"data.path": str(whole)}}
    for number, (name, changes) in enumerate(
        (ways | ({"CUDA graphs": {"train.cuda_graphs": True}} if cuda else {})).items()
    ):
        yield compared(name, Run(apart(_train, with_(changes, f"way-{number}"))))

    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(scratch)):
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        fast = {"train.compile": True, "train.cuda_graphs": True}
        compiled = Run(apart(_train, with_(fast, "compiled")))
        again = Run(apart(_train, with_(fast | {"train.steps": 1}, "again")))
    yield Figure("Shapes that ran compiled", compiled.summary["compiled_shapes"], "", at_least=1)
    yield compared("Compiled, in channels-last layout", compiled)
    yield Figure(
        "Its speed over the plain one's",
        compiled.summary["samples_per_second"] / plain.summary["samples_per_second"],
        "x",
    )
    for name, one in (("Its start", compiled), ("Its next start, from the kept compile cache", again)):
        yield Figure(name, one.summary["seconds"]["startup"] + one.metrics[0]["seconds"], "s")

    with ranks.pair(scratch / "store") as on_two_ranks:
        for name, changes in (("overlapped", {"train.overlap": True}), ("bf16", {"train.compress_gradients": "bf16"})):
            on_two_ranks(with_(changes, name))
            yield compared(f"Two CPU ranks, {name}", Run(scratch / name))
