"""Before a worker loads any weights: the settings under which its job fits its GPU, or the refusal."""

import torch

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.loading.encode import precision_on
from orchestrator.models.io.precisions import DTYPES
from orchestrator.models.trainable import TrainableModel
from orchestrator.planning import empty, search
from orchestrator.planning.memory_model import MemoryModel
from orchestrator.planning.settings import CUDA_CONTEXT, GB, MemorySettings, outside_torch, usable
from orchestrator.text import size
from orchestrator.training.config import WorkerConfig
from orchestrator.training.distributed import host_memory
from orchestrator.training.placement import Placement

_DOUBT = 1.1  # a prediction may be too high by so much


def card_of(job: Job, device: torch.device) -> float | None:
    """The bytes to plan for. On CPU there are none, unless the job names them to try a card's settings."""
    given, share = job.resources.gpu_memory_gb, job.resources.gpus_per_worker
    if device.type != "cuda":
        return None if given == "auto" else given * GB
    free, total = torch.cuda.mem_get_info(device)
    if given != "auto":
        torch.cuda.set_per_process_memory_fraction(min(1.0, (given * GB - outside_torch(given * GB)) / total), device)
        return given * GB
    return min(free + torch.cuda.memory_reserved(device) + CUDA_CONTEXT, total * (1 if share == "auto" else share or 1))


def fit(
    config: WorkerConfig, device: torch.device, dtype: torch.dtype, workers: int, may_refuse: bool = False
) -> tuple[MemorySettings, str]:
    """Also what to tell the user, if anything."""
    job = config.job.model_copy(update={"train": config.train})
    given, card = MemorySettings.given(job.train, job.model), card_of(job, device)
    if given.offloaded and not empty.can_offload(config.family, job, dtype):
        cause = f"Nothing shows that {config.family.title} reads each block's weights only in that block's own call"
        raise JobError(f"{cause}, as offloading needs. Remove model.offload.")
    encoders = DTYPES[precision_on(device, config.stream.precisions)]
    if card is None or not (model := MemoryModel.of(job, config.family, dtype, encoders, workers)):
        return given, ""
    cache = config.stream.cache
    settings = model.fit(job, card, caches=bool(cache and "text" in cache.writes))
    needed = model.gpu(job, settings, usable(card)).total
    if may_refuse:
        _refuse(model, settings, needed, card)
    return settings, f"Memory: {size(needed)} of the GPU's {size(card)} are predicted, with {model.describe(settings)}."


def placement_of(
    model: TrainableModel, config: WorkerConfig, device: torch.device, dtype: torch.dtype, settings: MemorySettings
) -> Placement:
    def can_offload() -> bool:
        return not config.job.train.shard and empty.can_offload(config.family, config.job, dtype)

    return Placement(model, device, settings, config.train.pin_memory, can_offload)


def _refuse(model: MemoryModel, settings: MemorySettings, needed: float, card: float) -> None:
    pinned, host = model.pinned(model.job, settings), host_memory.free_bytes()
    if needed > _DOUBT * (card - outside_torch(card)):
        cause = f"The job is predicted to need {size(needed)} of GPU memory, and a worker has {size(card)}"
        anyway = " To try it anyway, set resources.gpu_memory_gb to more than that."
    elif pinned > host:
        cause, anyway = (
            f"What is offloaded would take {size(pinned)} of the host's memory, and {size(host)} are free",
            "",
        )
    else:
        return
    changes = search.fastest(model, card, host)
    remedy = f"It fits with {' '.join(search.as_overrides(changes))}" if changes else search.last_resort(model)
    raise JobError(f"{cause}. {remedy}. 'orchestrator plan' has the details.{anyway}")
