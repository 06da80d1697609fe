"""A picture's own settings in every family, against diffusers' own pipeline."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.driver.resolve import resolve
from orchestrator.models import catalog, sampling
from orchestrator.runfolder import RunFolder
from orchestrator.storage import Location
from orchestrator.training import sample_requests
from testing.pipelines import FAMILIES, HEIGHT, PROMPT, WIDTH, call, job_of, stock


def resolved(model, tmp_path, *overrides):
    job = job_of(model, tmp_path, tmp_path / "run", "validation.inference_steps=2", *overrides)
    family = catalog.identify(job.model)
    return resolve(job, family, RunFolder(Location.parse(job.output))), family


def requests_of(job, family):
    return sample_requests.build(job, family, job.validation.pictures, (), 1, lambda *_: 99)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "wan-t2v"])  # test_wan.py has its videos
def test_the_size_the_seed_and_the_negative_prompt_are_those_of_the_pipeline(tiny, tmp_path, name):
    own = f"prompt: {PROMPT}, seed: 0, width: {WIDTH}, height: {HEIGHT}, inference_steps: 1, guidance_scale: 9"
    job, family = resolved(tiny(name), tmp_path, f"validation.prompts={{{own}, negative_prompt: dull}}")
    pipeline, seen = stock(tiny(name)), []
    # A random VAE hides much of a difference, so the latents are compared.
    decode = pipeline.vae.decode
    pipeline.vae.decode = lambda latents, **options: seen.append(latents) or decode(latents, **options)
    (ours,) = sampling.generate(family, pipeline, requests_of(job, family))
    options = {"flux": {"guidance_scale": 9, "true_cfg_scale": 4}, "qwen-image": {"true_cfg_scale": 9}}
    options["qwen-image21"] = options["qwen-image"]
    for negative in ("dull", "other"):
        given = {"negative_prompt": negative}
        if name == "flux2-klein":
            given = {"negative_prompt_embeds": pipeline.encode_prompt(negative)[0]}
        call(pipeline, num_inference_steps=1, **given, **options.get(name, {"guidance_scale": 9}))
    assert ours.size == (WIDTH, HEIGHT)
    assert seen[0].equal(seen[1]) and not seen[0].equal(seen[2])


@pytest.mark.parametrize(
    ("name", "settings", "warning"),
    [
        ("sd", "guidance_scale: 1", "needs a guidance_scale above 1"),
        ("sd", "true_cfg_scale: 2", "prompts[0].true_cfg_scale has no effect"),
        ("flux", "true_cfg_scale: 1", "needs a true_cfg_scale above 1"),
        ("flux", "guidance_scale: 1", None),
        ("qwen-image", "guidance_scale: 1", "above 1"),
        ("z-image", "guidance_scale: 0", "above 0"),
        ("z-image", "guidance_scale: 1", None),
        ("distilled", "guidance_scale: 4", "draws without guidance"),
    ],
)
def test_what_the_pipeline_would_ignore_is_warned_of_and_not_recorded(tiny, tmp_path, logged, name, settings, warning):
    model = shutil.copytree(tiny("flux2-klein"), tmp_path / "model") if name == "distilled" else tiny(name)
    if name == "distilled":
        index = model / "model_index.json"
        index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": True}))
    prompts = f"validation.prompts={{prompt: a, {settings}}}"
    (request,) = requests_of(*resolved(model, tmp_path, prompts, "validation.negative_prompt=dull"))
    warnings = [one for one in logged if "no effect" in one]
    assert [warning in one for one in warnings] == [True] * bool(warning)
    assert (request.settings["negative_prompt"] is None) == any("negative_prompt" in one for one in warnings)


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("sd", ["validation.prompts={prompt: a, size: 30x17}"], "multiples of 8. Try 32x16"),
        ("sana", ["validation.height=56"], "multiples of 32. Try 32x64"),
        ("sd3", ["validation.size=128x32"], "at most 64. Try 64x32"),
        ("sd", ["model.method=full", "validation.prompts={prompt: a, lora_strength: 1}"], "is for a LoRA"),
        ("sd", ["validation.prompts=a", "validation.size=8192", "validation.images=99"], "at 8192 px is over"),
    ],
)
def test_a_picture_that_cannot_be_drawn_is_refused_with_the_job(tiny, tmp_path, name, overrides, message):
    with pytest.raises(JobError, match=message):
        resolved(tiny(name), tmp_path, *overrides)


def test_sharded_ranks_make_the_same_calls_and_draw_every_picture(sd, tmp_path):
    prompts = "[a, {prompt: b, inference_steps: 5}, c, {prompt: d, guidance_scale: 1}, e, f]"
    requests = requests_of(*resolved(sd, tmp_path, f"validation.prompts={prompts}"))
    shares = sampling.shares(requests, 3, sharded=True)
    assert len({tuple(requests[number][2:] for number in share) for share in shares}) == 1
    assert {number for share in shares for number in share} == set(range(6))


def test_a_grid_keeps_each_size():
    images = [Image.new("RGB", size) for size in ((8, 4), (2, 6), (4, 2))]
    black = np.asarray(sampling.grid(images, 2))[..., 0] == 0
    assert black.shape == (10, 12) and black.sum() == 52
    assert black[:4, :8].all() and black[:6, 10:].all() and black[8:, :4].all()
