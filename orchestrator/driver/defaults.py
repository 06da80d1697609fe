"""Defaults and refusals that were corrected after a release. A new run gets them, and an earlier one keeps its own.

A new run stores each corrected value in place of `auto`. So a checkpoint that has `auto` there, or lacks the key, is of
a run from before the correction, and an export of that run, which reads its job.yaml, does as the run did.
`train.checkpoint_minutes` is the exception: there `auto` is the new value, and an earlier run has a number.
"""

import math
from collections.abc import Iterable, Iterator
from statistics import NormalDist

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.files import flatten
from orchestrator.logs import log
from orchestrator.models import suitability
from orchestrator.models.family import INT8_THRESHOLD, Family
from orchestrator.runfolder import Checkpoint

FREE = ("model.int8_threshold", "model.nf4_spared")
"""A run may take these up at any step, since its checkpoints hold no quantised tensor."""
_FEWEST_CLEAN_DRAWS = 0.05


def settle(job: Job, family: Family, checkpoint: Checkpoint | None) -> Job:
    """The job with the values in force, for a new run or for the checkpoint's. `family` is made to agree with it."""
    stored = flatten(checkpoint.settings) if checkpoint else None
    _refuse(suitability.in_configs(family, job.model), checkpoint)
    if checkpoint and (checkpoint.loss_scale[0] or checkpoint.settings["train"]["precision"] == "fp16"):
        _allow_fp16(job, family)
    changes = dict(_prediction(job, family, stored)) | dict(_shift(job, family, stored))
    changes |= _quantisation(job, family, stored)
    if "checkpoint_minutes" not in job.train.model_fields_set:
        changes["train.checkpoint_minutes"] = stored["train.checkpoint_minutes"] if stored else "auto"
    return job.replace(changes) if changes else job


def check_weights(job: Job, family: Family, checkpoint: Checkpoint | None) -> None:
    """Apart from `settle`, because it may import torch."""
    _refuse(suitability.in_weights(family, job.model), checkpoint)


def _refuse(faults: Iterable[tuple[str, str]], checkpoint: Checkpoint | None) -> None:
    """A run cannot change its model, so a refusal would strand one that has begun."""
    for cause, remedy in faults:
        if checkpoint is None:
            raise JobError(f"{cause}. {remedy}.")
        log.warning(f"{cause}. This run began so and carries on, but its result will be poor. {remedy}, in a new run.")


def _allow_fp16(job: Job, family: Family) -> None:
    """In fp32 the run might no longer fit its GPU."""
    if not family.survives_fp16 and job.train.precision in ("auto", "fp16"):
        family.survives_fp16 = True
        log.warning(
            f"This run has trained in fp16, in which {family.title} overflows. It may carry on so. "
            "To be safe from NaN, set train.precision=bf16, or fp32 on a GPU without it."
        )


def _prediction(job: Job, family: Family, stored: dict[str, object] | None) -> Iterator[tuple[str, object]]:
    file, config = family.parts.single, family.scheduler_config
    if family.flow or job.model.prediction != "auto" or not (file and (noted := file.prediction())):
        return
    assumed = config.get("prediction_type", "epsilon")
    if noted == "epsilon":  # which programs also note when they were not told otherwise
        if assumed != noted:
            log.warning(
                f"{file.location} notes that it predicts epsilon, but trains with {assumed}, as model.config says. "
                "Set model.prediction to the right one."
            )
    elif stored is None or stored["model.prediction"] != "auto":
        config["prediction_type"] = noted
        yield "model.prediction", noted
    elif assumed != noted:
        log.warning(
            f"{file.location} notes that it predicts velocity. This run began with {assumed} and carries on so, "
            "but its result will be poor. A new run trains with velocity."
        )


def _shift(job: Job, family: Family, stored: dict[str, object] | None) -> Iterator[tuple[str, object]]:
    train = job.train
    if not family.flow or train.timestep_shift != "auto":
        return
    if family.training_shift and (stored is None or stored["train.timestep_shift"] != "auto"):
        yield "train.timestep_shift", family.training_shift
    elif train.timesteps != "uniform":
        side = max(job.data.resolutions)
        shift = family.shift(*family.latent_shape(side, side)[1:])
        clean = NormalDist(train.logit_mean, train.logit_std).cdf(-math.log(shift))
        if family.training_shift and shift > family.training_shift:
            say, origin = log.warning, "This run began with the sampling shift, and carries on with it"
        elif clean < _FEWEST_CLEAN_DRAWS:
            say, origin = log.info, "train.timestep_shift=auto is the sampling shift"
        else:
            return
        say(
            f"{origin}. At {side} px that is {shift:.3g}, which leaves {clean:.1%} of the noise levels below 0.5, "
            f"where detail is learnt. For more, set train.timestep_shift={family.training_shift or 3:g}."
        )


def _quantisation(job: Job, family: Family, stored: dict[str, object] | None) -> Iterator[tuple[str, object]]:
    kind, given = job.model.quantize, flatten(job.to_dict())
    stored = stored if stored and stored["model.quantize"] == kind else None  # it is quantised so from now on
    for key, own_kind, corrected, released, harm in (
        ("model.int8_threshold", "int8", INT8_THRESHOLD, 0.0, "rounds outlying activations to 8 bits"),
        ("model.nf4_spared", "nf4", list(family.nf4_spared), [], "holds layers in 4 bits that need more"),
    ):
        if given[key] != "auto" and kind != own_kind:
            log.warning(f"{key} has no effect without model.quantize={own_kind}.")
        elif given[key] == "auto" and kind == own_kind:
            value = corrected if stored is None else released if stored.get(key, "auto") == "auto" else stored[key]
            yield key, value
            if value == released != corrected:
                remedy = f"To change that from here on, set {key}={corrected}"
                log.warning(f"This run began with {key}={released}, which {harm}, and carries on so. {remedy}.")
