"""Stock diffusers as the oracle: what its pipelines give the denoiser, and what they draw."""

import inspect
from contextlib import contextmanager

import diffusers
import numpy as np
import torch

from testing.families import BUILDERS
from testing.helpers import job_for
from testing.in_process import train_here

FAMILIES = ["sd", *BUILDERS]
PROMPT, HEIGHT, WIDTH = "A red Fox", 32, 64
_REFERENCES = {}


def untracked(model, data, output, *overrides):
    return job_for(model, data, output, "tracking.to=[]", *overrides)


def job_of(model, data, output, *overrides):
    return untracked(model, data, output, "data.resolution=16", "cache.enabled=false", *overrides)


def reference_for(job):
    """The job's run, beside its output. Tests with the same settings share one, and must not change it."""
    key = repr(job.to_dict() | {"output": None})
    if key not in _REFERENCES:
        _REFERENCES[key] = train_here(job.replace({"output": f"{job.output}-reference"}))
    return _REFERENCES[key]


def stock(path, cls=diffusers.DiffusionPipeline, **parts):
    pipeline = cls.from_pretrained(path, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def denoiser_of(pipeline):
    return pipeline.components.get("unet") or pipeline.transformer


def call(pipeline, prompt=PROMPT, **options):
    """With the pipeline's own defaults, but for the size and the steps."""
    options = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": 2, "output_type": "np"} | options
    if "use_resolution_binning" in inspect.signature(pipeline.__call__).parameters:
        options["use_resolution_binning"] = False
    return pipeline(prompt=prompt, generator=torch.Generator().manual_seed(0), **options).images


def drawn(pipeline, **options):
    """Latents, since a random VAE hides much of a difference."""
    return np.asarray(call(pipeline, output_type="latent", **options))


@contextmanager
def recorded(owner, name):
    """The arguments, by name, and the result of each call of a method."""
    original, calls = getattr(owner, name), []

    def record(*arguments, **options):
        given = inspect.signature(original).bind(*arguments, **options)
        given.apply_defaults()
        calls.append((dict(given.arguments), result := original(*arguments, **options)))
        return result

    record.__signature__ = inspect.signature(original)
    setattr(owner, name, record)
    try:
        yield calls
    finally:
        delattr(owner, name)
