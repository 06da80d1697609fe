"""A job's modules and a micro-batch for them, on the `meta` device."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from orchestrator import registry
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job, Train
from orchestrator.job.loss import BUILT_IN, digest_of
from orchestrator.models.family import Family
from orchestrator.models.method import method_of
from orchestrator.models.objectives import objective_of
from orchestrator.models.objectives.user_loss import UserLoss
from orchestrator.models.trainable import TrainableModel
from orchestrator.models.types import Tensors
from orchestrator.planning.meta import META, Tally
from orchestrator.planning.meta_loss import on_meta_device
from orchestrator.planning.trace import Trace, trace

T = TypeVar("T")
_TRACED: dict[str, tuple[TrainableModel, Trace]] = {}
_MOST_TRACED = 32


def attempt(work: Callable[[], T]) -> T | None:
    """Another package's family may read values, or inputs that its configs do not show. Its runs go unplanned."""
    try:
        return work()
    except (JobError, RunError):
        raise
    except Exception as error:
        print(f"The model cannot run on the meta device: {error!r}", file=sys.stderr)  # to the log
        return None


def largest_bucket(family: Family, job: Job) -> tuple[int, int]:
    """The side and the frames of the square bucket with the most tokens. Stills may be larger than the clips."""
    if not family.frame_multiple:
        return max(job.data.resolutions), 1
    buckets = ((max(one.sides), max(one.frames or [1])) for one in job.data.sets)
    return max(buckets, key=lambda one: family.denoiser_tokens(one[0], *one))


def traced(
    family: Family, job: Job, dtype: torch.dtype, side: int, tokens: int | None = None, frames: int = 1
) -> tuple[TrainableModel, Trace] | None:
    """The model and its pass, which the memory model and the count of FLOPs share. Of experts, the last runs."""
    loss = digest_of(job.train.loss) or job.train.loss
    settings = (job.model.path, job.model.method, job.model.lora, job.model.task, job.train.micro, loss)
    sizes = (side, frames, family.reference_sizes(side), tokens, family.text_values, job.model.clip_skip)
    if (key := repr((type(family), family.denoisers, family.denoiser_config, settings, dtype, sizes))) not in _TRACED:

        def work() -> tuple[TrainableModel, Trace]:
            model, inputs = model_of(family, job, dtype), inputs_of(family, job, side, dtype, tokens, frames)
            return model, _trace_with_loss(model, job.train, inputs, dtype)

        if not (found := attempt(work)):
            return None
        _TRACED[key] = found
        if len(_TRACED) > _MOST_TRACED:
            del _TRACED[next(iter(_TRACED))]
    return _TRACED[key]


def _trace_with_loss(model: TrainableModel, train: Train, inputs: Tensors, dtype: torch.dtype) -> Trace:
    """A user's loss that cannot run here counts as `mse`, with its weights."""
    held = 0
    if train.loss not in BUILT_IN:
        try:
            loss = UserLoss.of(train, None)
            held = sum(one.nbytes for one in loss.tensors)
            loss = on_meta_device(loss)
            found = trace(model, train, inputs, dtype, loss)
            if not loss.error:
                return replace(found, loss_bytes=held)
            reason = loss.cause
        except Exception as error:  # if the loss is at fault, the step says so
            reason = repr(error)
        print(f"The loss cannot run on the meta device, and is planned as mse: {reason}", file=sys.stderr)
    return replace(trace(model, train, inputs, dtype), loss_bytes=held)


def can_offload(family: Family, job: Job, dtype: torch.dtype) -> bool:
    side, frames = largest_bucket(family, job)
    found = traced(family, job, dtype, side, frames=frames)
    return bool(found and found[1].offloadable)


def part_of(family: Family, part: str, dtype: torch.dtype) -> nn.Module:
    with META, Tally():  # which skips the initialisation
        if part in family.denoisers:
            module = family.denoiser_class().from_config(family.denoiser_config)
        elif part == "vae":
            module = family.parts.class_of(part).from_config(family.vae_config)
        else:
            cls = family.parts.class_of(part)
            module = cls(cls.config_class.from_dict(dict(family.parts.config(part))))
        return nn.Module.to(module, dtype)


def model_of(family: Family, job: Job, frozen: torch.dtype) -> TrainableModel:
    """As `trainable.load` makes it, but not quantised."""
    lora = job.model.lora.model_copy(update={"init": None})
    method = method_of(family, job.model.model_copy(update={"lora": lora, "controlnet_init": None}))
    frozen = frozen if family.halves_frozen_weights else torch.float32
    parts = (*family.denoisers, *(family.clip_parts if family.trains_clips else ()))
    modules = {part: part_of(family, part, torch.float32) for part in parts}
    with META, Tally():
        method.build(modules, frozen)
        model = TrainableModel(method, modules).train()
        for parameter in model.parameters():
            parameter.data = parameter.data if parameter.requires_grad else parameter.data.to(frozen)
    return model


def inputs_of(
    family: Family, job: Job, side: int, dtype: torch.dtype, tokens: int | None = None, frames: int = 1
) -> Tensors:
    """What `InputEncoder` gives, and more than some models read.

    They are of the square bucket, which is the largest, and their captions have `tokens` or else as many as they can.
    """
    rows, config = job.train.micro, family.denoiser_config
    shape = (rows, *family.clip_shape(side, side, frames))
    drawn = objective_of(family, job.train, torch.device("cpu")).draw((1, *shape[1:]), torch.Generator())
    inputs = {name: torch.empty(rows, *one.shape[1:], dtype=one.dtype, device=META) for name, one in drawn.items()}
    inputs.pop("latent_noise", None)
    with META:
        inputs |= {"clean": torch.empty(shape), "weights": torch.empty(rows), "frames": torch.empty(rows, 4)}
        for name, own in family.conditions(side, side, frames).items():
            inputs[name] = torch.empty(rows, *own, dtype=dtype)
        if family.control:
            pixels = (rows, 3, side, side)
            inputs["control"] = torch.empty(pixels) if family.control == "pixels" else torch.empty(shape, dtype=dtype)
        references = family.reference_sizes(side)
        for name, size in zip(registry.REFERENCES, references, strict=False):
            inputs[name] = torch.empty(rows, *family.latent_shape(*size[::-1]), dtype=dtype)
        if family.captioned:
            width = config.get("joint_attention_dim") or family.text_values // family.caption_tokens
            tokens = tokens or family.text_values_with(references) // width
            inputs["text"] = torch.empty(rows, tokens, width, dtype=dtype)
            inputs["mask"] = torch.empty(rows, tokens, dtype=torch.bool)
        for part in family.clip_parts:
            clip = family.parts.config(part)
            pooled = config.get("pooled_projection_dim") or clip.get("projection_dim", 512)
            inputs["pooled"] = torch.empty(rows, pooled, dtype=dtype)
            length = family.clip_chunks * clip.get("max_position_embeddings", 77)
            inputs[f"tokens.{part}"] = torch.empty(rows, length, dtype=torch.int64)
            inputs["tokens.kept"] = torch.empty(rows, dtype=torch.bool)
    return inputs
