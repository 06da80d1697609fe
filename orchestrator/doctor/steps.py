"""The fast paths: a few real steps of a tiny model down each, against plain ones."""

from collections.abc import Mapping
from importlib.util import find_spec

import torch

from orchestrator.doctor.checks import Skipped
from orchestrator.errors import missing_extra
from orchestrator.first_use import COMPILE, GRAPHS, PINNED, FastPath
from orchestrator.job import Job

_QUANTISING_TOLERANCE = 0.25  # four bits change the model, so this finds only a broken kernel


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
    kinds = [job.model.quantize] if job else ["nf4", "int8", "fp8"]
    if not (kinds := [kind for kind in kinds if kind == "fp8" or find_spec("bitsandbytes")]):
        raise Skipped(f"{missing_extra('model.quantize', 'bitsandbytes')}.")
    return " ".join(f"In {kind}, {_compare(job, {'model.quantize': kind}, _QUANTISING_TOLERANCE)}." for kind in kinds)
