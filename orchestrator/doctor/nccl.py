"""The exchange of gradients between this machine's GPUs, or between the nodes of a cluster."""

import datetime
import os
import socket
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from orchestrator.doctor.checks import Skipped
from orchestrator.doctor.steps import require
from orchestrator.first_use import NCCL
from orchestrator.job import Job
from orchestrator.text import size
from orchestrator.training.distributed.context import DistributedContext, avoid_unsupported_links
from orchestrator.training.distributed.gradient_reducer import GradientReducer

_PARAMETERS, _FLOATS_EACH = 4, 1 << 22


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
        store = dist.FileStore(str(folder / "store"), ranks)
        speed = _timed_steps(_joined(backend, store, rank, ranks, rank, datetime.timedelta(minutes=10)))
        if rank == 0:
            (folder / "speed").write_text(str(speed))
        dist.destroy_process_group()
    except Exception as error:
        (folder / f"error-{rank}").write_text(str(error))
        raise


def rank_in_cluster(
    job: Job | None, backend: str, meeting: tuple[str, int], rank: int, ranks: int, gpu: int, seconds: float
) -> str:
    """Returns the speed. It waits `seconds` for the others, so that it can say what failed before its time is up."""
    timeout = datetime.timedelta(seconds=seconds)
    host, family = meeting[0], socket.AF_INET6 if ":" in meeting[0] else socket.AF_INET
    descriptor = socket.create_server(meeting, family=family).detach() if rank == 0 else None  # as a run's rank 0 does
    store = dist.TCPStore(host, meeting[1], ranks, rank == 0, timeout, master_listen_fd=descriptor)
    world = _joined(backend, store, rank, ranks, gpu, timeout)
    speed = _timed_steps(world)
    world.totals([0])  # the store ends with rank 0's process
    return f"{size(speed)}/s"


def _joined(
    backend: str, store: dist.Store, rank: int, ranks: int, gpu: int, timeout: datetime.timedelta
) -> DistributedContext:
    device = torch.device("cuda", gpu) if backend == "nccl" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        avoid_unsupported_links()
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    return DistributedContext(device, rank, ranks, dist.new_group(backend="gloo", timeout=timeout))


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
