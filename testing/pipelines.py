"""Stock diffusers as the oracle: what its pipelines give the denoiser, and what they draw."""

import inspect
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import torch

from testing.families import BUILDERS
from testing.helpers import job_for
from testing.in_process import train_here

ALL_FAMILIES = ["sd", *BUILDERS]
FAMILIES = [*ALL_FAMILIES, "wan-t2v"] if os.environ.get("ORCHESTRATOR_TEST_ALL_FAMILIES") else ALL_FAMILIES[:10]
"""For tests of what all families share. The later ones would add minutes to those."""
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


def processors_without_torchvision():
    """Lets stock diffusers load Qwen3-VL's processor here. Nothing of the product's should run inside it."""
    from orchestrator.models.io.processors import WITHOUT_TORCHVISION

    library = sys.modules["transformers"]  # it replaces its module as it loads
    return mock.patch.object(library, "Qwen3VLProcessor", WITHOUT_TORCHVISION["Qwen3VLProcessor"])


def stock(path, cls=diffusers.DiffusionPipeline, **parts):
    with processors_without_torchvision():
        if Path(path, "modular_model_index.json").exists():
            blocks = diffusers.ModularPipeline.from_pretrained(path).blocks
            blocks.sub_blocks.pop("prompt_upsampler", None)
            (pipeline := blocks.init_pipeline(path)).load_components()
        else:
            pipeline = cls.from_pretrained(path, **parts)
    if type(pipeline).__name__ == "QwenImage21Pipeline":  # it takes the published VAE's for granted
        pipeline.vae_scale_factor = pipeline.vae.spatial_compression_ratio
    if type(pipeline).__name__ == "ChromaPipeline":  # as numbers, its mask would leave nothing out
        joined = pipeline._prepare_attention_mask
        pipeline._prepare_attention_mask = lambda **given: None if (mask := joined(**given)) is None else mask == 1
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def denoiser_of(pipeline):
    return pipeline.components.get("unet") or pipeline.transformer


def call(pipeline, prompt=PROMPT, **options):
    """With the pipeline's own defaults, but for the size and the steps."""
    options = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": 2, "output_type": "np"} | options
    if "use_resolution_binning" in inspect.signature(pipeline.__call__).parameters:
        options["use_resolution_binning"] = False
    if isinstance(pipeline, diffusers.ModularPipeline):
        pipeline.update_components(guider=pipeline.guider.new(guidance_scale=options.pop("guidance_scale", 3.5)))
        output = "latents" if options["output_type"] == "latent" else "images"
        options |= {"output_type": "np", "output": output}
        return pipeline(prompt=prompt, generator=torch.Generator().manual_seed(0), **options)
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
