"""Wan's tasks against diffusers' pipelines, and through the loop."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan

from orchestrator import JobError
from orchestrator.driver import prepare
from orchestrator.job import Model, Train
from orchestrator.logs import collected_warnings
from orchestrator.models import catalog, trainable
from orchestrator.models.blocks import blocks_in
from orchestrator.models.encoders import specs_of
from orchestrator.models.io.casting import cast
from orchestrator.models.objectives import objective_of
from orchestrator.training.speedups.batch_size_finder import _at_full_length
from testing import motion
from testing.edit_data import left_half
from testing.helpers import job_for, picture, write
from testing.in_process import train_here
from testing.inputs import CPU, inputs_of
from testing.pipelines import recorded
from testing.video_pipelines import CAPTION, SIZE, call, clip_job, compare_inputs, stock_pipeline, write_clips

FROM_IMAGE = "model.task=image_to_video"


@pytest.fixture(scope="module")
def job_on(tiny, tmp_path_factory):
    """A function from a tiny Wan's name, and the frames of the one sample, to a job."""
    data = {length: write_clips(tmp_path_factory.mktemp("clip"), [length]) for length in (1, 9)}
    return lambda name, *more, frames=9: clip_job(tiny(name), data[frames], tmp_path_factory.mktemp("run"), *more)


def family_of(folder, **settings):
    return catalog.identify(Model(path=str(folder), **settings))


def edited(model, folder, name, **settings):
    file = shutil.copytree(model, folder) / name
    write(file, json.dumps(json.loads(file.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("case", "frames"),
    [
        (["wan-t2v"], 9),
        (["wan-t2v", "data.caption_dropout=1"], 1),
        (["wan-i2v"], 9),
        (["wan-i2v"], 1),
        (["wan22-i2v"], 9),
        (["wan-5b"], 9),
        (["wan-5b", FROM_IMAGE], 9),
    ],
    ids=str,
)
def test_the_denoiser_gets_what_the_pipeline_gives_it(job_on, case, frames):
    assert len(compare_inputs(job_on(*case, frames=frames))) == 2


def test_the_latents_and_the_shift_are_the_pipelines(job_on):
    config, micro_step, inputs = inputs_of(job := job_on("wan-5b", "train.timesteps=uniform"))
    pixels = micro_step.inputs["image"].permute(0, 4, 1, 2, 3) / 127.5 - 1
    with stock_pipeline(job.model.path, False) as pipeline, recorded(pipeline.vae, "decode") as decodes:
        # If training's latents were its last, the pipeline would decode the clip's own.
        call(pipeline, output_type="pt", callback_on_step_end=lambda *_: {"latents": inputs["clean"]})
    torch.testing.assert_close(decodes[0][0]["z"], pipeline.vae.encode(pixels).latent_dist.mode())
    halfway = objective_of(config.family, config.train, CPU).timesteps(torch.tensor([0.5]), inputs["clean"])
    assert float(halfway) == pytest.approx(float(pipeline.scheduler.sigmas[1]), abs=1e-3) == 5 / 6


@pytest.mark.parametrize(
    ("task", "frames", "with_loss"), [("image_to_video", 3, [1, 2]), ("image_to_video", 1, [0]), ("auto", 3, [0, 1, 2])]
)
def test_the_5bs_clean_first_frame_has_no_loss_and_a_still_has(tiny, task, frames, with_loss):
    objective = objective_of(family_of(tiny("wan-5b"), task=task), Train(steps=1), CPU)
    zeros = torch.zeros(1, 4, frames, 2, 2)
    prediction = torch.full_like(zeros, 2, requires_grad=True)
    loss = objective.loss(lambda *_: prediction, {"clean": zeros, "noise": zeros, "quantiles": torch.tensor([0.5])})
    loss.backward()
    assert loss == 4 and prediction.grad.sum((0, 1, 3, 4)).nonzero().flatten().tolist() == with_loss


def test_a_mask_holds_for_every_frame_and_entries_have_the_forecast_size(job_on, tmp_path):
    write(tmp_path / "0.png", left_half(SIZE))
    config, _, inputs = inputs_of(job_on("wan-i2v", f"data.mask={tmp_path}"))
    family, prediction = config.family, torch.ones_like(inputs["clean"], requires_grad=True)
    objective_of(family, config.train, CPU).loss(lambda *_: prediction, inputs).backward()
    assert (
        prediction.shape == (1, 4, 3, 4, 16) and prediction.grad[..., :8].all() and not prediction.grad[..., 8:].any()
    )

    assert family.conditions(16, 64, 9) == {name: inputs[name].shape[1:] for name in ("condition", "image_states")}
    sizes = {name: one.numel() for name, one in inputs.items()}
    found = {
        "latents": sizes["clean"] + sizes["condition"],
        "first_frames": sizes["image_states"],
        "text": sizes["text"],
    }
    assert found == {kind: spec.values(32) for kind, spec in specs_of(family).items() if kind != "masks"}
    # What `tune` measures, if its first sample is short.
    short = {name: one[:, :, :1] if one.ndim == 5 else one for name, one in inputs.items()}
    assert {name: one.numel() for name, one in _at_full_length(family, short).items()} == sizes


@pytest.mark.parametrize(
    ("name", "frames", "warns"), [("wan-i2v", 1, True), ("wan-i2v", 9, False), ("wan-5b", 1, False)]
)
def test_stills_are_warned_of_where_the_model_is_given_all_of_them(job_on, name, frames, warns):
    with collected_warnings() as warnings:
        inputs_of(job_on(name, FROM_IMAGE, frames=frames))
    assert any("The data has stills" in one for one in warnings) == warns


def test_only_models_that_take_the_same_latents_share_cache_entries(tiny):
    def identity(name, **settings):
        return family_of(tiny(name), **settings).encoder_identity("vae")

    assert len({family_of(tiny(name)).parts.identity(["vae"]) for name in ("wan-t2v", "wan-i2v")}) == 1
    assert identity("wan-t2v") != identity("wan-i2v")
    assert identity("wan-5b") == identity("wan-5b", task="image_to_video")


def sampler(folder, **settings):
    family = family_of(folder, **settings)
    encoders = {name: family.load_encoder(name, torch.float32) for name in family.encoders}
    return family, trainable.load(family, Model(path=str(folder), method="full"), torch.float32, 0).pipeline(encoders)


@pytest.mark.parametrize(("name", "from_image"), [("wan-i2v", True), ("wan-5b", True), ("wan-5b", False)])
def test_our_videos_are_the_stock_pipelines_with_or_without_ftfy(tiny, monkeypatch, name, from_image):
    # The 5B also draws for the task that it did not train.
    family, pipeline = sampler(tiny(name), task="auto" if from_image else "image_to_video")
    images, prompts = [picture(seed, SIZE) if from_image else None for seed in (0, 1)], ["dull", CAPTION]
    options = {"width": SIZE[0], "height": SIZE[1], "num_frames": 5, "num_inference_steps": 1}
    with stock_pipeline(tiny(name), from_image) as theirs:
        wanted = call(theirs, images[1], negative_prompt="b", guidance_scale=3, output_type="pil", **options)[0]
    monkeypatch.setattr(pipeline_wan, "is_ftfy_available", lambda: True)  # any use of it would now fail
    options |= {"generator": [torch.Generator().manual_seed(seed) for seed in (1, 0)], "negative_prompt": ["a", "b"]}
    other, ours = family.generate(pipeline, prompts, 16, 3, **options | ({"image": images} if from_image else {}))
    assert np.shape(ours) == (5, 16, 64, 3)
    assert abs(np.array(ours, int) - wanted).max() <= 1 < abs(np.array(other, int) - wanted).max()


def test_a_failed_decoding_leaves_nothing_in_the_vae(tiny):
    family, pipeline = sampler(tiny("wan-t2v"))

    def run_out(*_):
        assert any(map(torch.is_tensor, pipeline.vae._feat_map))
        raise torch.OutOfMemoryError

    pipeline.vae.decoder.register_forward_hook(run_out)
    with pytest.raises(torch.OutOfMemoryError):
        family.generate(pipeline, ["a"], 16, 1, num_frames=5, num_inference_steps=1)
    assert not any(map(torch.is_tensor, pipeline.vae._feat_map))
    with pytest.raises(JobError, match="takes no first frame"):
        family.generate(pipeline, ["a"], 16, 1, image=[picture(0)])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (["wan-t2v", FROM_IMAGE], "takes no first frame. Remove model.task"),
        (["wan-i2v", "model.task=text_to_video"], "needs a first frame. Remove model.task"),
        (["wan-5b", FROM_IMAGE, "data.frames=1"], "data.frames is 1"),
    ],
)
def test_a_task_that_cannot_be_learnt_is_refused(job_on, case, words):
    with pytest.raises(JobError, match=words):
        prepare.prepare(job := job_on(*case), prepare.output_of(job, False))


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        ("transformer/config.json", {"pos_embed_seq_len": 514}, "first and last frames"),
        ("transformer/config.json", {"in_channels": 16}, "does not take its VAE's 4 channels"),
        ("model_index.json", {"image_encoder": [None, None]}, "lacks its image_encoder"),
        ("model_index.json", {"_class_name": "WanVACEPipeline"}, "WanVACEPipeline, which cannot be trained"),
    ],
)
def test_other_wans_are_refused(tiny, tmp_path, file, settings, words):
    with pytest.raises(JobError, match=words):
        family_of(edited(tiny("wan-i2v"), tmp_path / "model", file, **settings))


def test_what_diffusers_keeps_in_fp32_stays_so_under_bf16(tiny):
    family = family_of(tiny("wan-t2v"))

    def in_fp32(module):
        tensors = (*module.named_parameters(), *module.named_buffers())
        return {name: one for name, one in tensors if one.dtype == torch.float32 and "lora" not in name}

    wanted = in_fp32(family.denoiser_class().from_pretrained(tiny("wan-t2v") / "transformer", dtype=torch.bfloat16))
    assert {"rope.freqs_cos", "blocks.0.scale_shift_table"} < set(wanted) and "proj_out.weight" not in wanted
    model = trainable.load(family, Model(path=str(tiny("wan-t2v")), method="lora"), torch.bfloat16, 0)
    for module in (model.denoiser, cast(family.load("transformer", torch.float32), torch.bfloat16)):
        torch.testing.assert_close(in_fp32(module), wanted, rtol=0, atol=0)


def test_the_layers_for_the_image_states_are_no_block(tiny):
    denoiser = family_of(tiny("wan-i2v")).load("transformer", torch.float32)
    assert blocks_in(denoiser) == list(denoiser.blocks)


def test_it_learns_from_video_files_which_way_a_caption_asks_for(tmp_path):
    base, clips = motion.model(tmp_path / "base"), motion.write_clips(tmp_path / "clips")
    train_here(job_for(base, clips, tmp_path / "run", "tracking.to=[]").replace(motion.SETTINGS))
    assert min(motion.share_as_asked(tmp_path / "run/model").values()) >= 0.75
    assert max(motion.share_as_asked(base).values()) <= 0.25
