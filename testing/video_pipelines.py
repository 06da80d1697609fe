"""Stock diffusers' Wan pipelines as the oracle, and jobs on small clips."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import diffusers
import numpy as np
import torch
from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v
from PIL import Image

from orchestrator.models import experts, trainable
from testing import videos
from testing.helpers import picture, write
from testing.inputs import inputs_of
from testing.pipelines import job_of, recorded, stock

CAPTION = " A  red &amp;amp; blue\tFox"
"""Which the pipelines clean."""
SIZE = (64, 16)
"""The width and the height of a bucket at a resolution of 32."""


def write_clips(folder, lengths, size=SIZE, caption=CAPTION):
    """A video of each length, at 16 frames a second, or for 1 a still. No two frames are alike."""
    for number, length in enumerate(lengths):
        frames = np.stack([np.roll(picture(number, size), 3 * frame, axis=1) for frame in range(length)])
        if length == 1:
            write(folder / f"{number}.png", Image.fromarray(frames[0]))
        else:
            write(folder / f"{number}.mp4", videos.encoded(frames))
        write(folder / f"{number}.txt", caption)
    return folder


def clip_job(model, data, output, *overrides):
    sizes = ("data.resolution=32", "data.frames=[5,9]", "data.fps=16", "train.micro_batch_size=1")
    return job_of(model, data, output, *sizes, "train.batch_size=1", "train.steps=2", *overrides)


@contextmanager
def stock_pipeline(path, from_image):
    """That for images cannot do without ftfy, so both get one that changes nothing."""
    cls = diffusers.WanImageToVideoPipeline if from_image else diffusers.WanPipeline
    with ExitStack() as stack:
        for module in (pipeline_wan, pipeline_wan_i2v):
            stack.enter_context(mock.patch.object(module, "ftfy", SimpleNamespace(fix_text=str), create=True))
        yield stock(path, cls)


def call(pipeline, first_frame=None, prompt=CAPTION, **options):
    options = {"width": SIZE[0], "height": SIZE[1], "num_frames": 9, "num_inference_steps": 2} | options
    options = {"output_type": "latent", "generator": torch.Generator().manual_seed(0)} | options
    return pipeline(prompt=prompt, **({"image": first_frame} if first_frame else {}), **options).frames


@contextmanager
def denoisers_calls(modules):
    """The part, the tensors given and the prediction of each call of a pipeline's or a model's denoisers."""
    calls = []

    def noting(part):
        return lambda _, __, named, output: calls.append(
            (part, {name: one for name, one in named.items() if torch.is_tensor(one)}, output[0])
        )

    with ExitStack() as stack:
        for part, module in modules.items():
            if part.startswith("transformer") and module is not None:
                stack.enter_context(module.register_forward_hook(noting(part), with_kwargs=True))
        yield calls


def compare_inputs(job, steps=2):
    """Asserts that training gives the denoiser what the pipeline does at each step, and returns the parts called.

    The job's first sample has `CAPTION`, or has had it dropped. Training's inputs come through the stream and the
    encoders, and the pipeline gets that clip's first frame.
    """
    config, micro_step, inputs = inputs_of(job)
    family, bucket, pixels = config.family, micro_step.batch.bucket, micro_step.inputs["image"][0].numpy()
    from_image = family.task == "image_to_video"
    first_frame = Image.fromarray(pixels[0] if bucket.frames > 1 else pixels) if from_image else None
    sizes = {"width": bucket.width, "height": bucket.height, "num_frames": bucket.frames}
    with (
        stock_pipeline(job.model.path, from_image) as pipeline,
        denoisers_calls(pipeline.components) as calls,
        recorded(pipeline.scheduler, "step") as stepped,
    ):
        call(pipeline, first_frame, num_inference_steps=steps, **sizes)

    model = trainable.load(family, config.job.model, torch.float32, 0).eval()
    calls = calls[job.data.caption_dropout == 1 :: 2]  # each step has the prompt's pass, and then the negative's
    for (part, theirs, prediction), (given, _) in zip(calls, stepped, strict=True):
        expert = next((one for one in family.experts if one.part == part), None)
        with denoisers_calls(model) as own, torch.no_grad():
            model(given["sample"], given["timestep"][None] / 1000, experts.naming(expert, inputs))
        ((own_part, ours, own_prediction),) = own
        if family.first_frame == "optional" and not from_image:  # the pipeline repeats it for each token
            ours["timestep"] = ours["timestep"][:, None].expand_as(theirs["timestep"])
        assert own_part == part
        torch.testing.assert_close(ours, theirs | {"timestep": theirs["timestep"].float()})
        torch.testing.assert_close(own_prediction, prediction, atol=1e-4, rtol=1e-4)
    return [part for part, *_ in calls]
