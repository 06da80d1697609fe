"""The fast paths: a few real steps of a tiny model down each, against plain ones, and the exchange between GPUs."""

import datetime
import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist

from orchestrator.doctor.checks import Skipped
from orchestrator.errors import missing_extra
from orchestrator.first_use import COMPILE, GRAPHS, NCCL, PINNED, FastPath
from orchestrator.job import Job
from orchestrator.text import size
from orchestrator.training.distributed.context import DistributedContext, avoid_unsupported_links
from orchestrator.training.distributed.gradient_reducer import GradientReducer

_QUANTISING_TOLERANCE = 0.25  # four bits change the model, so this finds only a broken kernel
_PARAMETERS, _FLOATS_EACH = 4, 1 << 22


def device_for(job: Job | None) -> torch.device:
    on_gpu = torch.cuda.is_available() and not (job and job.resources.gpus_per_worker == 0)
    return torch.device("cuda", 0) if on_gpu else torch.device("cpu")


def require(path: FastPath, job: Job | None, needs_gpu: bool = True) -> None:
    if job and getattr(job.train, path.key) == path.off:
        raise Skipped(f"The job has {path.override}.")
    if needs_gpu and device_for(job).type != "cuda":
        raise Skipped("It needs a GPU.")


def _precision_of(job: Job | None) -> dict[str, object]:
    return {"train.precision": job.train.precision if job else "auto"}


def _compare(job: Job | None, changes: Mapping[str, object], tolerance: float | None = None) -> str:
    from orchestrator.doctor.tiny import train

    device, common = device_for(job), _precision_of(job)
    common |= {"model.method": "lora"} if "model.quantize" in changes else {}
    plain, fast = train(device, common), train(device, common | dict(changes))
    difference = ((fast.results - plain.results).abs() / plain.results.abs()).max().item()
    if not difference <= (tolerance or plain.tolerance):
        raise RuntimeError(f"The losses and gradients differ from the plain ones by {difference:.1%}")
    return f"{len(fast.results)} steps match the plain ones to {difference:.2%}"


def precision(job: Job | None) -> str:
    from orchestrator.doctor.tiny import train

    device = device_for(job)
    plain = train(device, _precision_of(job))
    if not plain.results.isfinite().all():
        raise RuntimeError(f"A step in {plain.precision} gave values that are not finite")
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"Steps run in {plain.precision} on {name}."


def cuda_graphs(job: Job | None) -> str:
    require(GRAPHS, job)
    return f"Replayed as a graph, {_compare(job, {'train.cuda_graphs': True})}."


def compiled(job: Job | None) -> str:
    require(COMPILE, job, needs_gpu=False)
    if device_for(job).type != "cuda" and not (job and job.train.compile is True):
        raise Skipped("On CPU, only a job with train.compile=true is compiled.")
    return f"Compiled, {_compare(job, {'train.compile': True})}."


def pinned_copy(job: Job | None) -> str:
    require(PINNED, job)
    return f"Copied from pinned memory, {_compare(job, {'train.pin_memory': True})}."


def quantize(job: Job | None) -> str:
    if job and job.model.quantize == "none":
        raise Skipped("The job has model.quantize=none.")
    if not find_spec("bitsandbytes"):
        raise Skipped(f"{missing_extra('model.quantize', 'bitsandbytes')}.")
    kinds = [job.model.quantize] if job else ["nf4", "int8"]
    return " ".join(f"In {kind}, {_compare(job, {'model.quantize': kind}, _QUANTISING_TOLERANCE)}." for kind in kinds)


def nccl(job: Job | None) -> str:
    require(NCCL, job)
    if (gpus := torch.cuda.device_count()) < 2:
        raise Skipped("It needs two GPUs.")
    return f"{gpus} GPUs sum their gradients correctly, at {size(exchange_speed('nccl', gpus))}/s."


def exchange_speed(backend: str, ranks: int) -> float:
    """Bytes of gradients a second."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            torch.multiprocessing.spawn(_rank, (ranks, backend, Path(scratch)), ranks)
        except torch.multiprocessing.ProcessRaisedException:
            raise RuntimeError(next(Path(scratch).glob("error-*")).read_text()) from None
        return float(Path(scratch, "speed").read_text())


def _rank(rank: int, ranks: int, backend: str, folder: Path) -> None:
    try:
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")  # as in a run on one machine
        device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
        if device.type == "cuda":
            torch.cuda.set_device(device)
            avoid_unsupported_links()
        dist.init_process_group(backend, (folder / "store").as_uri(), datetime.timedelta(minutes=10), ranks, rank)
        speed = _timed_steps(DistributedContext(device, rank, ranks, dist.new_group(backend="gloo")))
        if rank == 0:
            (folder / "speed").write_text(str(speed))
        dist.destroy_process_group()
    except Exception as error:
        (folder / f"error-{rank}").write_text(str(error))
        raise


def _timed_steps(world: DistributedContext) -> float:
    """An overlapped exchange, then plain ones, of which the last is timed."""
    flat_grads = torch.zeros(_PARAMETERS * _FLOATS_EACH + 1, device=world.device)
    parameters = [torch.zeros(_FLOATS_EACH, device=world.device, requires_grad=True) for _ in range(_PARAMETERS)]
    for parameter, gradient in zip(parameters, flat_grads[:-1].split(_FLOATS_EACH), strict=True):
        parameter.grad = gradient
    exchange = GradientReducer(flat_grads, parameters, [_FLOATS_EACH] * _PARAMETERS, world, compress=False)
    for overlaps in (True, False, False):
        exchange.overlaps = overlaps
        flat_grads.zero_()
        with exchange.overlapping() if overlaps else nullcontext():
            (torch.stack([one.sum() for one in parameters]).sum() * (world.rank + 1)).backward()
        world.synchronize()
        world.totals([0])
        began = time.perf_counter()
        exchange.finish()
        world.synchronize()
        seconds = time.perf_counter() - began
        if not flat_grads[:-1].eq(world.size * (world.size + 1) / 2).all():
            raise RuntimeError(f"Rank {world.rank} got a wrong sum")
    return flat_grads.nbytes / seconds
