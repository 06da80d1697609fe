"""The checks of `train.callbacks` and `validation.metrics`, before Ray starts."""

import os
from dataclasses import replace

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.models import clip
from orchestrator.training.config import WorkerConfig
from orchestrator.training.own_code import hooks, scores


def checked(config: WorkerConfig) -> WorkerConfig:
    """With the CLIP model's folder as an absolute path, since the workers run elsewhere."""
    job, family, validation = config.job, config.family, config.job.validation
    for callback in job.train.callbacks:
        hooks.check(callback)
    for metric in validation.metrics:
        scores.parameters(metric)
    draws = validation.images and (validation.prompts or not family.captioned)
    if validation.metrics and not draws:
        remedy = "Set validation.prompts" if validation.images else "Set validation.images to 1 or more"
        raise JobError(f"validation.metrics scores the sample pictures, and the job draws none. {remedy}.")
    if "clip_text" in validation.metrics and not family.captioned:
        raise JobError(f"{family.title} takes no prompts for clip_text to compare with. Use clip_image, or remove it.")
    if not any(metric in scores.CLIP_METRICS for metric in validation.metrics):
        return config
    clip.check(path := validation.clip_model, "validation.clip_model")
    if os.path.isdir(folder := os.path.expanduser(path)):
        return replace(config, job=job.replace({"validation.clip_model": os.path.abspath(folder)}))
    return config


def needs_training_images(job: Job) -> bool:
    return any("training_images" in scores.parameters(metric) for metric in job.validation.metrics)
