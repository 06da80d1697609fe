"""`orchestrator plan`: a job's memory, and its fastest settings for a card, before anything is downloaded."""

import math
from dataclasses import dataclass
from typing import Any

from orchestrator.driver import prepare
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.files import flatten
from orchestrator.lazy import torch
from orchestrator.models import catalog
from orchestrator.text import size

_ASSUMED_GB = 24
_TITLES = {
    "weights": "Weights on the GPU",
    "optimizer": "Gradients and optimiser",
    "activations": "Saved activations",
    "workspace": "The pass's other tensors",
    "encoders": "Added by the encoders",
    "total": "Total",
}


@dataclass(frozen=True)
class Plan:
    """All is predicted, for one worker. It is of the job as given, where its name does not say otherwise."""

    fits: bool
    overrides: list[str]
    """The fastest settings that fit. Empty if the job states them, or if none do."""
    fits_with_overrides: bool
    host_gb: float
    host_gb_with_overrides: float
    gpu_gb: dict[str, float]
    gpu_memory_gb: float
    """The card's."""
    usable_gb: float
    """That without CUDA's own share, and the allocator's."""
    settings: dict[str, Any]
    """What the job comes to on this card, with each `auto` decided."""
    description: str
    advice: str

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("description", "advice")}

    def __str__(self) -> str:
        lines = [self.description, "", *(f"{_TITLES[name]:<26}{_size(gb):>9}" for name, gb in self.gpu_gb.items())]
        lines += [f"{'The host':<26}{_size(self.host_gb):>9}", ""]
        card = f"{self.gpu_memory_gb:g} GB, of which tensors can use {_size(self.usable_gb)}"
        on_gpu = self.fits or self.gpu_gb["total"] <= self.usable_gb
        lines.append(f"The job {'fits' if on_gpu else 'does not fit'} in {card}.")
        lines += ["What it offloads does not fit in the host's memory."] if on_gpu and not self.fits else []
        return "\n".join([*lines, self.advice]).rstrip()


def _size(gb: float) -> str:
    return size(gb * 1e9)


def _gb(amount: float) -> float:
    return float(f"{amount / 1e9:.5g}")


def plan(job: Job, gpu_memory: float | None = None, host_memory: float | None = None) -> Plan:
    """For a card of `gpu_memory` GB. Unset, that is `resources.gpu_memory_gb`, this machine's GPU, or else 24 GB.

    What is offloaded must fit in `host_memory` GB, if that is given.
    """
    for whose, given in (("GPU", gpu_memory), ("host", host_memory)):
        if given is not None and not 0 < given < math.inf:
            raise JobError(f"The {whose}'s memory must be a number of GB above 0, not {given:g}. Correct it.")
    job, family = prepare.identify(job, configs_only=True)
    catalog.quiet_libraries()
    from orchestrator.models.io.precisions import DTYPES
    from orchestrator.planning import empty, search
    from orchestrator.planning.memory_model import MemoryModel
    from orchestrator.planning.settings import GB, usable
    from orchestrator.training.precision import Precision

    wanted, workers, precision = job.resources.gpu_memory_gb, job.resources.workers, str(job.train.precision)
    gb = gpu_memory or (None if wanted == "auto" else wanted)
    is_local = gb is None and torch.cuda.is_available()
    whose = "a GPU" if gb else "this machine's GPU" if is_local else "an assumed GPU (see --gpu-memory)"
    if is_local:
        share = 1 if job.resources.gpus_per_worker == "auto" else job.resources.gpus_per_worker or 1
        gb = round(share * torch.cuda.get_device_properties(0).total_memory / GB, 1)
        precision = Precision.choose(precision, torch.device("cuda", 0), family.survives_fp16).name
    gb, precision = gb or _ASSUMED_GB, "bf16" if precision == "auto" else precision
    encoders = job.model.encoder_precision.replace("auto", "bf16" if precision == "bf16" else "fp32")
    if workers == "auto":
        workers = min(job.train.micro_batches, torch.cuda.device_count()) if is_local else 1
    workers = workers if isinstance(workers, int) else workers[0]
    if not (model := MemoryModel.of(job, family, DTYPES[precision], DTYPES[encoders], workers)):
        raise JobError(f"{family.title} cannot run on the meta device, as planning needs. Use 'orchestrator tune'.")

    settings, room, host = model.fit(job, gb * GB), usable(gb * GB), (host_memory or math.inf) * GB
    gpu, changes = model.gpu(job, settings, room), search.fastest(model, gb * GB, host)
    best = search.changed(job, changes or {})
    best_host, advice = model.host(best, model.fit(best, gb * GB)), ""
    if changes is None:
        advice = f"No setting fits. {search.last_resort(model)}."
    elif changes:
        advice = f"The fastest settings that fit: {' '.join(search.as_overrides(changes))}\n"
        is_automatic = all(flatten(job.to_dict())[key] == "auto" for key in changes)
        advice += "The run takes those by itself." if is_automatic else f"With those the host needs {size(best_host)}."
    side, frames = empty.largest_bucket(family, job)
    sizes = f"{side} px{f' and {frames} frames' * (frames > 1)}, {precision}, micro-batches of {job.train.micro}"
    return Plan(
        fits=gpu.total <= room and model.pinned(job, settings) <= host,
        overrides=search.as_overrides(changes or {}),
        fits_with_overrides=changes is not None,
        host_gb=_gb(model.host(job, settings)),
        host_gb_with_overrides=_gb(best_host),
        gpu_gb={name: _gb(amount) for name, amount in (*gpu._asdict().items(), ("total", gpu.total))},
        gpu_memory_gb=gb,
        usable_gb=_gb(room),
        settings={
            "precision": precision,
            "workers": workers,
            "gradient_checkpointing": round(settings.checkpointing, 3),
            "offloaded_blocks": settings.offloaded,
            "encoders_offloaded": settings.encoders_offloaded,
        },
        description=f"{family.title} on {whose}: {sizes}, with {model.describe(settings)}. Predicted for a worker:",
        advice=advice,
    )
