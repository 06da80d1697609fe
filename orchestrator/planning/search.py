"""The fastest settings under which a job fits a card."""

import itertools
import math
from collections.abc import Iterator

from orchestrator.job import Job
from orchestrator.job.files import flatten
from orchestrator.models.method import method_of
from orchestrator.planning.memory_model import MemoryModel
from orchestrator.planning.settings import usable

_AUTOMATIC = {"train.gradient_checkpointing": "auto", "model.offload": "auto"}
# A setting that changes the run's numbers must win by so much. The fewer its bits, the more.
_MARGINS = {"none": 1.0, "fp8": 1.1, "int8": 1.2, "nf4": 1.2}
_MARGIN = 1.1
_LARGEST_MICRO_BATCH = 64


def fastest(model: MemoryModel, card: float, host: float = math.inf) -> dict[str, object] | None:
    """The changes to the model's job, with a number for each `auto` that is not zero. None if nothing fits.

    `host` bounds what is offloaded.
    """
    best, least, given = None, math.inf, flatten(model.job.to_dict())
    for changes in _candidates(model):
        job = changed(model.job, changes | _AUTOMATIC)
        settings = model.fit(job, card)
        if model.gpu(job, settings, usable(card)).total > usable(card) or model.pinned(job, settings) > host:
            continue
        others = sum(given[key] != value for key, value in changes.items() if key != "model.quantize")
        cost = model.seconds(job, settings) * _MARGINS[job.model.quantize] * _MARGIN**others
        if cost < least:
            share = math.floor(settings.checkpointing * 1000) / 1000  # which `blocks.recomputes` rounds up again
            chosen = {"train.gradient_checkpointing": bool(share) if share in (0, 1) else share}
            best, least = changes | chosen | {"model.offload": settings.offloaded or "none"}, cost
    if best is None:
        return None
    best |= {"model.fp8_matmul": False} if best.get("model.quantize", "fp8") != "fp8" else {}
    needless = {key for key in _AUTOMATIC if given[key] == "auto" and best[key] in (False, "none")}
    return {key: one for key, one in best.items() if one != given[key] and key not in needless}


def last_resort(model: MemoryModel) -> str:
    """The advice where nothing fits."""
    frozen = method_of(model.family, model.job.model).freezes_base
    sizes = "data.frames or " * (model.family.longest_clip > 1) + "data.resolution"
    return f"Lower {sizes}, {'' if frozen else 'train a LoRA, shard over more workers, '}or use more memory"


def as_overrides(changes: dict[str, object]) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in changes.items()]


def _candidates(model: MemoryModel) -> Iterator[dict[str, object]]:
    job, method = model.job, method_of(model.family, model.job.model)
    train = job.train
    most = min(train.batch_size // model.workers, max(train.micro, _LARGEST_MICRO_BATCH))
    options: dict[str, list[object]] = {
        "train.micro_batch_size": [size for size in range(1, most + 1) if train.batch_size % size == 0]
    }
    if method.freezes_base and not train.shard:
        options["model.quantize"] = list(dict.fromkeys(["none", "fp8", job.model.quantize, "nf4"]))
    elif not train.shard:
        options["train.optimizer"] = list(dict.fromkeys([train.optimizer, "adamw8bit", "adafactor"]))
        options["train.optimizer"] = ["prodigy"] if train.optimizer == "prodigy" else options["train.optimizer"]
        options["train.shard"] = [False, True] if model.workers > 1 and method.can_shard else [False]
    for values in itertools.product(*options.values()):
        changes = dict(zip(options, values, strict=True))
        if not changes.get("train.shard") or changes["train.optimizer"] == "adamw":
            yield changes


def changed(job: Job, changes: dict[str, object]) -> Job:
    """As `Job.replace`, without checking every data set again."""
    sections = {
        name: getattr(job, name).model_copy(
            update={key.partition(".")[2]: one for key, one in changes.items() if key.startswith(f"{name}.")}
        )
        for name in ("model", "train")
    }
    return job.model_copy(update=sections)
