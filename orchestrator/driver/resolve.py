"""A job against its model: the settings that do not fit it are refused, and every `auto` gets its value."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import TypeVar

from orchestrator import registry
from orchestrator.driver import clips, defaults, limits, recipes, unused
from orchestrator.errors import JobError, Outage, missing_extra
from orchestrator.job import Data, DataSet, Job, Model, shared_code
from orchestrator.job.code import Code
from orchestrator.job.files import flatten
from orchestrator.job.loss import parameters_of
from orchestrator.job.schema import RECIPE_KEYS
from orchestrator.logs import log
from orchestrator.models.family import Family
from orchestrator.models.io import expert_files
from orchestrator.models.io.lora_header import LoraHeader
from orchestrator.models.io.parts import lora_uri
from orchestrator.models.method import Method, method_of
from orchestrator.runfolder import Checkpoint, RunFolder
from orchestrator.runfolder.model import damage as model_damage
from orchestrator.runfolder.stored import Damaged
from orchestrator.sources import hub
from orchestrator.sources.stage_calls import load_stage
from orchestrator.sources.videos.limits import check_clip
from orchestrator.storage import Location
from orchestrator.training import sample_references, sample_requests

T = TypeVar("T")
DEFAULT_STEPS = 1000
_PRODIGY_LEAST_RATE = 0.01


def _with_recipe(job: Job, base: Model) -> Job:
    """What the base's weights were trained with and cannot say, where the job has the default."""
    unset = [key for key in RECIPE_KEYS if getattr(job.model, key) == Model.model_fields[key].default]
    taken = {f"model.{key}": getattr(base, key) for key in unset if getattr(base, key) != getattr(job.model, key)}
    if taken:
        named = ", ".join(f"{key}={str(one).lower()}" for key, one in taken.items())
        log.info(f"As the run in model.path was trained, this one has {named}.")
    return job.replace(taken)


def on_earlier_run(job: Job) -> Job:
    """Where `model.path` is a run, the job with that run's result as its base."""
    location = Location.parse(job.model.path, retry_seconds=20)
    try:
        if location.is_web or not location.exists() or location.stat() is not None:
            return job
        folders = map(RunFolder, (location, location.parent) if location.name == "model" else (location,))
        folder = next((one for one in folders if one.is_run()), None)
    except OSError:  # finding the model reports it
        return job
    if folder is None:
        return job
    if folder.model.exists() and (damage := model_damage(folder)):
        raise JobError(f"model.path: {damage} Run that run's train command, which exports it again.")
    if (folder.model / "model_index.json").exists():
        with suppress(JobError):  # the export stands alone
            job = _with_recipe(job, folder.read_job().model)
        return job.replace({"model.path": folder.model.uri})
    if not (adapters := [file.uri for name in expert_files.EVERY_NAME if (file := folder.model / name).exists()]):
        raise JobError(
            f"model.path {folder} is a run that has not finished, or that trained a ControlNet. Finish it, export one "
            "of its steps with --format merged, or give a ControlNet as model.controlnet_init."
        )
    base = folder.read_job().model
    changes = {f"model.{key}": getattr(base, key) for key in ("path", "revision", "config", "prediction")}
    merged = [*base.merge, *adapters, *job.model.merge]
    job = _with_recipe(job, base).replace(changes | {"model.merge": merged, "model.vae": job.model.vae or base.vae})
    for path in (base.path, *base.merge):
        if os.path.isabs(path) and not os.path.exists(path):
            raise JobError(
                f"model.path {folder} is a run that was trained on {path}, which does not exist. Restore it, or if it "
                f"was moved, correct its path in {folder.job}."
            )
    return job


def as_new_or_begun(job: Job, check: Callable[[Checkpoint | None], T]) -> T:
    """For commands that do not train. What a new run is refused passes if the job's run has begun, as in `train`."""
    try:
        return check(None)
    except JobError:
        if (checkpoint := _begun(job)) is None:
            raise
    return check(checkpoint)


def _begun(job: Job) -> Checkpoint | None:
    """The newest manifest in the job's output, unless that holds a run on another model. No tensor is read."""

    def names(model: Model) -> list[str]:
        """As they are before and after a job is resolved, which adds the folder or the commit."""
        return [Location.parse(path).name.partition("@")[0] for path in (model.path, model.vae) if path]

    with suppress(JobError, OSError, Outage):
        checkpoints = RunFolder(Location.parse(job.output, retry_seconds=0).lasting).checkpoints
        for step in reversed(checkpoints.steps()):
            with suppress(Damaged):
                earlier = Job.from_dict((checkpoint := checkpoints.manifest(step)).settings)
                return checkpoint if names(earlier.model) == names(on_earlier_run(job).model) else None
    return None


def resolve(
    job: Job, family: Family, folder: RunFolder, checkpoint: Checkpoint | None = None, configs_only: bool = False
) -> Job:
    """The job with a value for every `auto` that does not depend on the cluster, and with absolute paths.

    With a `checkpoint`, settings that have no effect are only warned of, since its run cannot change them.
    With `configs_only`, the weights, the tokenizers and the extras may be missing.
    """
    named, init = job.model.lora.init, checkpoint and checkpoint.settings["model"]["lora"]["init"]
    if named and init:  # the checkpoint has all that it gave
        if not f"{init}/".startswith(f"{Location.parse(named)}/"):
            init = lora_uri(named, "model.lora.init")
        without = job.replace({"model.lora.init": None})
        return resolve(without, family, folder, checkpoint, configs_only).replace({"model.lora.init": init})
    job = clips.with_defaults(job, family)
    model, data, train, validation, parts = job.model, job.data, job.train, job.validation, family.parts
    scratch = model.from_scratch or family.files.is_config
    cache = Location.parse(job.cache.path).lasting if job.cache.path else folder.location.parent / unused.DEFAULT_CACHE
    changes: dict[str, object] = {
        "model.path": parts.single.location.uri if parts.single else family.files.path,
        "model.config": family.files.path if parts.single else None,
        "model.revision": family.files.revision or family.files.stamp,
        "model.merge": [file.location.uri for file in parts.merged],
        "model.from_scratch": scratch,
        "train.micro_batch_size": train.micro,
        "validation.controls": [Location.parse(path).uri for path in validation.controls],
        **sample_references.absolute(validation),
        "cache.path": cache.uri,
        "output": folder.location.uri,
    }
    if model.vae:
        vae = parts.replaced["vae"]
        pinned = "@".join(filter(None, (vae[0].path, vae[0].revision))) if isinstance(vae, tuple) else vae.location.uri
        changes["model.vae"] = pinned
    for method in _methods(family, model):
        changes |= method.resolve()
    data = (job := with_resolutions(job, family.resolution)).data
    if isinstance(data.path, str):
        changes["data.path"] = _absolute(data.path)
    else:
        changes["data.path"] = [one.model_dump(exclude_unset=True) | {"path": _absolute(one.path)} for one in data.path]
    family.adapt_to([*data.sets, *([validation.data] if isinstance(validation.data, DataSet) else ())])
    changes["data.stages"] = [load_stage(stage) for stage in data.stages]
    job = shared_code.joined(job)
    if isinstance(job.train.loss, Code):
        parameters_of(job.train.loss)
    largest = max(data.resolutions)
    automatic = {
        "model.method": "lora" if family.captioned and not scratch else "full",
        "data.max_aspect": max(1, min(family.max_aspect, _widest(family, largest))),
        "validation.images": 1 if family.captioned else 4 if validation.every else 0,
        "validation.guidance_scale": family.guidance,
    }
    given = flatten(job.to_dict())
    changes |= {key: value for key, value in automatic.items() if given[key] == "auto"}
    if train.steps is None and train.epochs is None:
        changes["train.steps"] = DEFAULT_STEPS
    if not configs_only:
        parts.check_tokenizer_files()
    resolved = defaults.settle(job.replace(changes), family, checkpoint)
    missing = () if configs_only else _missing(resolved, family)
    if message := next(itertools.chain(_check(resolved, family), missing), None):
        raise JobError(message)
    for path in resolved.validation.controls:
        sample_requests.control_image(path, (family.multiple, family.multiple), None)
    sample_references.check_files(resolved.validation.pictures)
    check_clip((largest, largest), family.longest_clip)
    unused.check(job, resolved, family, resumed=bool(checkpoint))
    return resolved


def with_resolutions(job: Job, usual: int) -> Job:
    """With the model's `usual` one for each `auto`. Where all data sets have their own, the section gets the first."""
    items = [] if isinstance(job.data.path, str) else [one.model_dump(exclude_unset=True) for one in job.data.path]
    own = [usual if (side := item.get("resolution")) == "auto" else side for item in items]
    changes: dict[str, object] = {}
    if any(item.get("resolution") == "auto" for item in items):
        changes["data.path"] = [item | {"resolution": side} for item, side in zip(items, own, strict=True)]
    if job.data.resolution == "auto":
        changes["data.resolution"] = own[0] if own and all(own) else usual
    return job.replace(changes) if changes else job


def _absolute(path: str) -> str:
    return path if hub.is_name(path) else Location.parse(path).uri


def _widest(family: Family, side: int) -> float:
    """The aspect ratio whose buckets, with their sides rounded up, still fit the model."""
    return math.floor(100 * min(16, ((family.max_side - family.multiple) / side) ** 2)) / 100


def _check(job: Job, family: Family) -> Iterator[str]:
    model, data, train, title = job.model, job.data, job.train, family.title
    method, quantized, largest = method_of(family, model), model.quantize != "none", max(data.resolutions)
    if model.from_scratch and method.freezes_base:
        yield "LoRA and ControlNet adapt a trained model, and this one starts from scratch. Set model.method=full."
    for file in family.parts.merged:
        LoraHeader.checked(family, file)
    if job.validation.prompts and not family.captioned:
        yield f"{title} takes no prompts. Remove validation.prompts, and set validation.images instead."
    if job.resources.encoders != "trainer" and not family.encoders:
        yield f"{title} has no frozen encoders for a pool to run. Remove resources.encoders."
    if train.precision == "fp16" and not family.survives_fp16:
        yield f"{title} overflows in fp16. Use bf16 or fp32."
    if model.vae and not family.encoders:
        yield f"{title} has no VAE. Remove model.vae."
    for key, sides in ("resolution", data.resolutions), ("reference_resolution", _reference_sides(job)):
        if side := next((side for side in sides if side % family.multiple), 0):
            near = max(1, round(side / family.multiple)) * family.multiple
            yield f"data.{key} must be a multiple of {family.multiple} for this model. Try {near}."
    yield from _reference_refusals(data, family)
    if largest > family.max_side or float(data.max_aspect) > max(1, _widest(family, largest)):
        yield f"This model takes sides of at most {family.max_side:g} px. Lower data.resolution or data.max_aspect."
    yield from (f"validation: {one}" for one in sample_requests.refusals(job, family, job.validation.pictures))
    yield from clips.refusals(data, family)
    yield from limits.exceeded(job)
    yield from family.check(job)
    yield from recipes.refusals(job, family)
    yield from method.check(job)
    if any("control" in one.paired and one.conditioning for one in data.sets):
        yield "Set data.control or data.conditioning, not both."
    for other in _methods(family, model):
        if type(other) is not type(method):
            yield from other.check_unused(job)
    if quantized and not method.freezes_base:
        yield "model.quantize is for a frozen base. Remove it, or set model.method=lora."
    if family.flow and (train.min_snr_gamma or model.prediction != "auto"):
        yield f"{title} is a flow model. Remove train.min_snr_gamma and model.prediction."
    if not family.flow and train.timestep_shift != "auto":
        yield f"{title} is no flow model. Remove train.timestep_shift."
    if train.optimizer == "prodigy" and train.learning_rate < _PRODIGY_LEAST_RATE:
        yield "Prodigy finds the rate itself, and multiplies it by train.learning_rate. Set that to 1."
    if train.shard and (not method.can_shard or family.trains_clips or quantized or train.optimizer != "adamw"):
        yield "train.shard works with AdamW, on a full or LoRA denoiser that is not quantised. Remove it, or the other."
    if train.shard and True in (train.compile, train.overlap):
        yield "A sharded model is not compiled, and overlaps by itself. Remove train.compile and train.overlap."
    if model.fp8_matmul and model.quantize != "fp8":
        yield "model.fp8_matmul needs weights in fp8. Set model.quantize=fp8, or remove it."
    if model.offload not in ("auto", "none", 0) and (train.shard or not method.freezes_base):
        yield "model.offload is for a frozen base that is not sharded. Remove it."
    if train.compile is True and family.eager_reason:
        yield f"{family.eager_reason}, so it is not compiled. Remove train.compile."


def _reference_sides(job: Job) -> list[int]:
    return [one.reference_resolution for one in job.data.sets if one.reference_resolution]


def _reference_refusals(data: Data, family: Family) -> Iterator[str]:
    counts, most, title = [len(one.references) for one in data.sets], family.max_references, family.title
    if max(counts) and not most:
        single = " For a single-file edit model, set model.config to its diffusers model." * bool(family.parts.single)
        yield f"{title} takes no references. Remove data.references, or train an edit model.{single}"
    if max(counts) > most:
        yield f"data.references names {max(counts)} for each sample, and {title} takes {most}. Give no more."
    if family.needs_references and not min(counts):
        which = f", and data.path[{counts.index(0)}] has none" if max(counts) else ""
        yield f"{title} edits pictures, so each sample needs its reference{which}. Set data.references."


def _missing(job: Job, family: Family) -> Iterator[str]:
    model, data, train = job.model, job.data, job.train
    if not (model.from_scratch or family.has_weights()):
        yield f"The model {family.parts} has no weights. For random ones, set model.from_scratch=true."
    for key, extra, module, wanted in (
        ("model.quantize", "bitsandbytes", "bitsandbytes", model.quantize in ("int8", "nf4")),
        ("train.optimizer=adamw8bit", "bitsandbytes", "bitsandbytes", train.optimizer == "adamw8bit"),
        ("train.optimizer=prodigy", "prodigy", "prodigyopt", train.optimizer == "prodigy"),
        ("tracking.to=wandb", "wandb", "wandb", "wandb" in job.tracking.to),
        ("tracking.to=mlflow", "mlflow", "mlflow", "mlflow" in job.tracking.to),
        ("Video", "video", "av", bool(data.frame_counts)),
        ("data.conditioning=canny", "edges", "cv2", any(one.conditioning == "canny" for one in data.sets)),
    ):
        if wanted and not find_spec(module):
            yield missing_extra(key, extra)


def _methods(family: Family, model: Model) -> list[Method]:
    return [registry.load(name)(family, model) for name in registry.METHODS.values()]
