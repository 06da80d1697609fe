"""The loop, the models and the run folder, with the stream in this process."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, StableDiffusionPipeline
from PIL import Image
from safetensors.torch import load_file

from orchestrator import JobError, Run, RunError
from orchestrator.job import Train
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import CacheEntry, MicroBatch, MicroStep
from orchestrator.models import catalog, trainable
from orchestrator.models.objectives.diffusion import Diffusion
from orchestrator.runfolder import Checkpoints
from orchestrator.schedule import BucketKey
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.step import TrainStep
from testing import models
from testing.helpers import (
    assert_within_rounding,
    column,
    command_here,
    counting,
    encoded,
    job_for,
    picture,
    weights_of,
    write,
    write_folder,
)
from testing.in_process import Listener, train_here
from testing.pipelines import reference_for, untracked

VARIED = (
    "data.crop=random",
    "data.flip=true",
    "train.lr_schedule=cosine",
    "train.warmup_steps=2",
    "validation.holdout=3",
)


def test_the_run_folder_has_what_it_promises(sd, photos, tmp_path):
    overrides = (
        "validation.holdout=3",
        "validation.every=4",
        "validation.prompts=[a, b]",
        "validation.inference_steps=2",
    )
    run = train_here(job_for(sd, photos, tmp_path / "run", *overrides))
    assert column(run, "step") == list(range(7))
    assert [line["step"] for line in run.metrics if "validation_loss" in line] == [0, 4, 6]
    assert {"epoch", "loss", "grad_norm", "learning_rate", "workers", "samples", "seconds"} <= run.metrics[1].keys()
    summary = run.summary
    assert (summary["status"], summary["steps"], summary["skipped"], summary["restarts"]) == ("finished", 6, 0, 0)
    assert summary["samples"] == sum(map(len, column(run, "samples")))
    assert (run.job.model.method, run.job.data.resolution, run.job.model.lora.alpha) == ("lora", 16, 16)
    grids = sorted(path.name for path in (tmp_path / "run/samples").iterdir() if path.is_file())
    assert [path.parent.name for path in sorted(tmp_path.glob("run/samples/*/pictures.json"))] == [
        name.removesuffix(".png") for name in grids[1:]
    ]
    assert grids == ["before-after.png", "step-00000000.png", "step-00000004.png", "step-00000006.png"]


def test_a_step_equals_plain_pytorch_on_the_real_samples(tmp_path):
    """Accumulation, padding, loss weights, clipping and AdamW against one unpadded batch through diffusers."""
    model = models.ddpm(tmp_path / "model")
    job = untracked(model, write_folder(tmp_path / "data", 5), tmp_path / "run", "train.steps=3", "train.batch_size=6")
    job = job.replace({"train.max_grad_norm": 0.5, "data.weight": 2})
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        original = TrainStep.accumulate
        patch.setattr(
            TrainStep, "accumulate", lambda self, inputs, *more: seen.append(inputs) or original(self, inputs, *more)
        )
        run = train_here(job)

    pipeline = DDPMPipeline.from_pretrained(model)
    unet = pipeline.unet.train()
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-3)
    for number, line in enumerate(run.metrics):
        step = {name: torch.cat([one[name] for one in seen[3 * number : 3 * number + 3]]) for name in seen[0]}
        real = step["weights"] > 0
        assert real.tolist().count(False) == 1
        clean, noise, timesteps = step["clean"][real], step["noise"][real], (step["quantiles"][real] * 1000).long()
        prediction = unet(pipeline.scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        loss = 2 * torch.nn.functional.mse_loss(prediction, noise)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(unet.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    expected = torch.cat([tensor.detach().flatten() for _, tensor in sorted(unet.named_parameters())])
    assert (weights_of(run) - expected).norm() < 1e-3 * math.sqrt(len(expected)) * 3e-3
    noises = [tuple(one["noise"].flatten()[:4].tolist()) for one in seen]
    assert len(set(noises)) == len(noises)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_objectives_agree_with_diffusers_scheduler(prediction):
    scheduler = DDPMScheduler(prediction_type=prediction, beta_schedule="scaled_linear")
    clean, noise, output = torch.randn(3, 4, 2, 5, 5, generator=torch.Generator().manual_seed(0))
    timesteps, given = torch.tensor([0, 10, 500, 999]), []
    family = SimpleNamespace(scheduler_config=scheduler.config, flow=False, given_frames=lambda _: 0)
    objective = Diffusion(family, Train(), torch.device("cpu"))
    inputs = {"clean": clean, "noise": noise, "quantiles": (timesteps + 0.5) / 1000}
    losses = objective.loss(lambda noisy, _: given.append(noisy) or output, inputs)
    target = {"epsilon": noise, "sample": clean, "v_prediction": scheduler.get_velocity(clean, noise, timesteps)}
    torch.testing.assert_close(given[0], scheduler.add_noise(clean, noise, timesteps))
    torch.testing.assert_close(losses, (output - target[prediction]).square().mean((1, 2, 3)))


def test_the_denoiser_gets_the_text_and_latents_that_the_pipeline_uses(sd, photos, tmp_path):
    family = catalog.identify(untracked(sd, photos, tmp_path).model)
    image, pipeline = picture(0, (16, 16)), StableDiffusionPipeline.from_pretrained(sd)
    inputs = dict.fromkeys(("weights", "noise", "quantiles"), torch.ones(1)) | family.tokenize(["a red fox, " * 9])
    inputs["latent_noise"] = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    inputs["image"] = torch.tensor(np.array(image))[None]
    batch = MicroBatch(
        {"caption": [""]}, ["a"], BucketKey(16, 16), {kind: [CacheEntry(b"key", None)] for kind in ("latents", "text")}
    )
    ours = InputEncoder(Encoder(family, ["fp32"], torch.device("cpu"), None), torch.float32)(
        MicroStep(batch=batch, inputs=inputs)
    )
    posterior = pipeline.vae.encode(pipeline.image_processor.preprocess(image)).latent_dist
    latents = posterior.sample(torch.Generator().manual_seed(0)) * pipeline.vae.config.scaling_factor
    torch.testing.assert_close(ours["clean"], latents)
    torch.testing.assert_close(ours["text"], pipeline.encode_prompt("a red fox, " * 9, "cpu", 1, False)[0])


@pytest.mark.parametrize("length", ["train.steps=14", "train.epochs=3"])
def test_a_run_stopped_again_and_again_equals_an_undisturbed_one(least_ddpm, photos, tmp_path, length):
    reference = train_here(untracked(least_ddpm, photos, tmp_path / "whole", length, *VARIED))
    job, stops = untracked(least_ddpm, photos, tmp_path / "pieces", length, *VARIED), []
    for after in (3, 6, 10):  # a stop is heard two steps later; step 5 ends the first epoch
        run = train_here(job, Listener(stop_after=after))
        stops.append((run.summary["status"], run.summary["steps"]))
    assert stops == [("interrupted", step) for step in (5, 8, 12)]
    run = train_here(job)
    assert_within_rounding(run, reference)
    assert torch.equal(weights_of(run), weights_of(reference))
    assert (run.summary["restarts"], run.summary["samples"]) == (3, reference.summary["samples"])


def test_a_killed_run_carries_on_from_a_whole_checkpoint_with_one_line_a_step(least_sd, photos, tmp_path):
    overrides = ("train.steps=9", "train.checkpoint_every=2", "model.lora.dropout=0.2", *VARIED)
    reference = train_here(untracked(least_sd, photos, tmp_path / "run", *overrides))
    checkpoints = tmp_path / "killed/checkpoints"
    shutil.copytree(tmp_path / "run", tmp_path / "killed")
    assert sorted(path.name for path in checkpoints.iterdir()) == [f"step-{step:08d}" for step in (6, 8, 9)]
    (checkpoints / "step-00000009/manifest.json").unlink()  # killed while writing
    write(checkpoints / "step-00000008/weights.safetensors", b"rot")
    with (tmp_path / "killed/metrics.jsonl").open("a") as file:
        file.write('{"step": 10, "lo')
    listener = Listener()
    run = train_here(untracked(least_sd, photos, tmp_path / "killed", *overrides), listener)
    assert listener.steps == [7, 8, 9]
    assert any("step-00000008 is damaged" in text for text in listener.shown)
    assert_within_rounding(run, reference)


def test_a_run_whose_export_failed_is_exported_by_the_same_command(least_ddpm, photos, tmp_path):
    job = untracked(least_ddpm, photos, tmp_path / "run", "train.steps=2")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError):
        patch.setattr(DDPMPipeline, "save_pretrained", lambda *_: open(tmp_path / "no/such"))  # noqa: SIM115
        train_here(job)
    run = train_here(job)
    assert (run.summary["status"], column(run, "step")) == ("finished", [1, 2])
    assert (tmp_path / "run/model/model_index.json").exists()


def test_a_checkpoint_that_cannot_be_written_stops_the_run_and_keeps_the_one_before(
    least_ddpm, photos, tmp_path, monkeypatch
):
    job = untracked(least_ddpm, photos, tmp_path / "run", "train.checkpoint_every=2")
    original = Checkpoints.write

    def full_disk(self, checkpoint, *rest):
        if checkpoint.cursor.step > 2:
            raise OSError(28, "No space left on device")
        original(self, checkpoint, *rest)

    monkeypatch.setattr(Checkpoints, "write", full_disk)
    with pytest.raises(RunError, match="No space left"):
        train_here(job)
    monkeypatch.undo()
    assert_within_rounding(train_here(job), train_here(job.replace({"output": str(tmp_path / "whole")})))


def test_checkpoints_also_come_by_the_clock(least_ddpm, photos, tmp_path):
    train_here(untracked(least_ddpm, photos, tmp_path / "run", "train.steps=3", "train.checkpoint_minutes=1e-9"))
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 3


@pytest.mark.parametrize("change", ["train.seed=1", "data.resolution=32", "train.batch_size=8", "model.method=lora"])
def test_a_setting_that_would_corrupt_the_run_is_refused_by_name(ddpm, photos, tmp_path, change):
    shutil.copytree(reference_for(untracked(ddpm, photos, tmp_path / "run", "train.steps=1")).path, tmp_path / "run")
    with pytest.raises(JobError, match=f"{change.partition('=')[0]} was .* --fresh"):
        train_here(untracked(ddpm, photos, tmp_path / "run", change))


def test_the_rounding_check_catches_a_missing_exchange_and_a_halved_gradient(
    on_two_ranks, least_ddpm, photos, tmp_path, monkeypatch
):
    reference = train_here(untracked(least_ddpm, photos, tmp_path / "right", "train.log_samples=false"))
    on_two_ranks(untracked(least_ddpm, photos, tmp_path / "alone", "train.log_samples=false"), all_reduce=False)
    run = Run(tmp_path / "alone")
    assert column(run, "step") == column(reference, "step")
    with pytest.raises(AssertionError):
        assert_within_rounding(run, reference)
    monkeypatch.setattr(TrainStep, "reduce_gradients", lambda self: self.flat_grads[:-1].mul_(0.5))
    run = train_here(untracked(least_ddpm, photos, tmp_path / "halved", "train.log_samples=false"))
    with pytest.raises(AssertionError):
        assert_within_rounding(run, reference)


def test_gradients_are_exchanged_once_a_step(least_ddpm, photos, tmp_path):
    with counting(DistributedContext, "all_reduce") as exchanges:
        train_here(untracked(least_ddpm, photos, tmp_path / "run", "train.steps=3", "train.batch_size=8"))
    assert exchanges.call_count == 3


def test_checkpointed_gradients_and_validation_change_nothing(ddpm, photos, tmp_path):
    """The model has dropout, which a recomputed block must repeat."""
    reference = train_here(untracked(ddpm, photos, tmp_path / "plain"))
    overrides = ("train.gradient_checkpointing=true", "validation.every=2", "validation.inference_steps=2")
    with counting(torch.utils.checkpoint, "checkpoint") as recomputed:
        assert_within_rounding(train_here(untracked(ddpm, photos, tmp_path / "other", *overrides)), reference)
    assert recomputed.called


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [0.5, 1, 1, 1]), ("linear", [0.5, 0.75, 0.5, 0.25]), ("cosine", [0.5, 0.853553, 0.5, 0.146447])],
)
def test_learning_rate_schedules(least_ddpm, photos, tmp_path, schedule, expected):
    overrides = ("train.steps=4", "train.warmup_steps=2", f"train.lr_schedule={schedule}")
    run = train_here(untracked(least_ddpm, photos, tmp_path / "run", *overrides))
    assert column(run, "learning_rate") == pytest.approx([1e-3 * one for one in expected], rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_half_precision_follows_fp32_and_keeps_fp32_weights(sd, photos, tmp_path, precision, method):
    common = (f"model.method={method}", "train.steps=3", "validation.prompts=a", "validation.inference_steps=1")
    reference = reference_for(untracked(sd, photos, tmp_path / "fp32", *common))
    job = untracked(sd, photos, tmp_path / "half", *common, f"train.precision={precision}")
    train_here(job.replace({"train.steps": 2}))
    run = train_here(job)
    assert column(run, "loss") == pytest.approx(column(reference, "loss"), rel=0.03)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=0.1)
    assert column(run, "loss") != column(reference, "loss")
    weights = load_file(tmp_path / "half/checkpoints/step-00000003/weights.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}


def test_an_fp16_overflow_uses_up_its_step_and_the_scale_is_kept(ddpm, photos, tmp_path):
    job = untracked(ddpm, photos, tmp_path / "run", "train.precision=fp16", "data.weight=3000", "train.steps=2")
    run = train_here(job)
    assert column(run, "grad_norm") == [None, None]
    assert torch.equal(weights_of(run).float(), torch.cat([t.flatten() for _, t in sorted(base_weights(ddpm).items())]))
    manifest = json.loads((tmp_path / "run/checkpoints/step-00000002/manifest.json").read_text())
    assert manifest["loss_scale"] == [2.0**11, 0]
    resumed = train_here(job.replace({"train.steps": 12}))
    whole = train_here(job.replace({"train.steps": 12, "output": str(tmp_path / "whole")}))
    assert column(resumed, "grad_norm") == column(whole, "grad_norm")
    assert column(resumed, "grad_norm")[-1] is not None


def base_weights(model):
    return load_file(Path(model) / "unet/diffusion_pytorch_model.safetensors")


def test_a_loss_that_is_not_finite_stops_the_run_without_an_export(ddpm, photos, tmp_path):
    with pytest.raises(RunError, match=r"not finite at step \d. Lower train.learning_rate"):
        train_here(untracked(ddpm, photos, tmp_path / "run", "train.learning_rate=1e30"))
    assert not (tmp_path / "run/model").exists()


def trained_denoiser(run):
    job = run.job
    denoiser = trainable.load(catalog.identify(job.model), job.model, torch.float32, 0).eval()
    newest = sorted(Path(run.path, "checkpoints").iterdir())[-1]
    assert not denoiser.load_state_dict(load_file(newest / "weights.safetensors"), strict=False).unexpected_keys
    return denoiser.denoiser


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", ["sd", "ddpm"])
def test_stock_diffusers_loads_the_export_and_gives_the_trained_output(request, photos, tmp_path, family, method):
    base = request.getfixturevalue(family)
    overrides = (f"model.method={method}", "model.lora={rank: 2, alpha: 8}", "train.learning_rate=1e-2")
    run = train_here(untracked(base, photos, tmp_path / "run", *overrides))
    cls = StableDiffusionPipeline if family == "sd" else DDPMPipeline
    if (family, method) == ("sd", "lora"):
        stock = cls.from_pretrained(base)
        stock.load_lora_weights(tmp_path / "run/model", weight_name="pytorch_lora_weights.safetensors")
    else:
        stock = cls.from_pretrained(tmp_path / "run/model")
    inputs = (
        (torch.randn(1, 4, 8, 8), 300, torch.randn(1, 16, 32)) if family == "sd" else (torch.randn(1, 3, 16, 16), 300)
    )
    expected = trained_denoiser(run)(*inputs).sample
    assert (expected - cls.from_pretrained(base).unet(*inputs).sample).abs().max() > 0.01
    for pipeline in (stock, run.pipeline()):
        torch.testing.assert_close(pipeline.unet(*inputs).sample, expected, atol=1e-4, rtol=1e-4)


def test_ddpm_trains_from_a_config_alone(photos, tmp_path):
    config = models.ddpm(tmp_path / "base", in_channels=1, out_channels=1) / "unet/config.json"
    overrides = ("train.steps=30", "validation.holdout=4")
    run = train_here(untracked(config, photos, tmp_path / "run", *overrides))
    before, after = column(run, "validation_loss")
    assert after < 0.6 * before
    shutil.rmtree(tmp_path / "base")
    assert run.pipeline()(num_inference_steps=2).images[0].size == (16, 16)


def test_a_tiny_model_learns_to_tell_two_captions_apart(sd, tmp_path):
    colours = {"red": (230, 20, 20), "blue": (20, 20, 230)}
    for name, colour in colours.items():
        for number in range(4):
            write(tmp_path / f"data/{name}{number}.png", Image.new("RGB", (16, 16), colour))
            write(tmp_path / f"data/{name}{number}.txt", name)
    # A random VAE drowns the picture in its own deviation, so this one is made sharp, as trained ones are.
    base = StableDiffusionPipeline.from_pretrained(sd)
    base.vae.quant_conv.bias.data[4:] = -20
    base.save_pretrained(tmp_path / "base")
    overrides = ("model.method=full", "train.steps=150", "train.batch_size=8", "train.micro_batch_size=8")
    run = train_here(
        untracked(tmp_path / "base", tmp_path / "data", tmp_path / "run", *overrides, "train.learning_rate=4e-3")
    )

    pipeline = StableDiffusionPipeline.from_pretrained(tmp_path / "run/model")
    pixels = pipeline.image_processor.preprocess([Image.new("RGB", (16, 16), colour) for colour in colours.values()])
    targets = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
    for expected, name in enumerate(colours):
        generator = torch.Generator().manual_seed(0)
        drawn = pipeline(
            [name] * 8, num_inference_steps=10, guidance_scale=1, generator=generator, output_type="latent"
        )
        assert torch.cdist(drawn.images.flatten(1), targets.flatten(1)).argmin(1).tolist() == [expected] * 8
    assert run.summary["status"] == "finished"


def test_broken_images_are_skipped_and_named_and_the_rest_train(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 6)
    write(data / "empty.png", b"")
    write(data / "page.jpg", "<html>")
    write(data / "cut.jpg", encoded(picture(0, (256, 256)), "JPEG")[:1500])
    listener = Listener()
    run = train_here(untracked(least_ddpm, data, tmp_path / "run", "train.epochs=2"), listener)
    reasons = {line["id"]: line["reason"] for line in run.skipped}
    assert len(run.skipped) == run.summary["skipped"] == 3
    assert (reasons["empty.png"], reasons["page.jpg"]) == ("the file is empty", "not an image")
    assert "cut off" in reasons["cut.jpg"]
    assert sum("Skipped" in text for text in listener.messages) == 3
    assert sorted(one for step in column(run, "samples") for one in step) == sorted(
        [f"00{n}.png" for n in range(6)] * 2
    )


def test_too_many_skips_stop_the_run_with_a_checkpoint(least_ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 12)
    for number in range(12):
        write(data / f"bad{number}.png", "no")
    job = untracked(least_ddpm, data, tmp_path / "run")
    with pytest.raises(JobError, match=r"50% of the samples .* data.max_skipped"):
        train_here(job)
    assert (tmp_path / "run/checkpoints/step-00000001/manifest.json").exists()
    run = train_here(job.replace({"data.max_skipped": 0.6}))
    assert (column(run, "step"), run.summary["skipped"], len(run.skipped)) == ([1, 2, 3, 4, 5, 6], 12, 12)


def test_a_run_in_which_nothing_decodes_exports_nothing(least_ddpm, tmp_path):
    write(tmp_path / "data/cut.jpg", encoded(picture(0, (256, 256)), "JPEG")[:1500])
    with pytest.raises(JobError, match=r"No sample could be used \(cut.jpg"):
        train_here(untracked(least_ddpm, tmp_path / "data", tmp_path / "run"))
    assert not (tmp_path / "run/model").exists()


def test_sample_draws_from_a_finished_or_a_stopped_run_and_overwrites_nothing(least_sd, photos, tmp_path, capsys):
    job = untracked(least_sd, photos, tmp_path / "run", "train.learning_rate=1e-2")
    arguments = ("sample", tmp_path / "run", "--prompt", "a", "--to", tmp_path / "out", "--count", 1, "--steps", 2)
    train_here(job, Listener(stop_after=1))
    assert command_here(*arguments) == 0
    train_here(job)
    assert command_here(*arguments) == command_here(*arguments) == 0
    stopped, finished, again = (np.array(Image.open(tmp_path / f"out/sample-00{n}.png")) for n in range(3))
    assert stopped.shape == (16, 16, 3)
    assert (finished == again).all() and (finished != stopped).any()
    assert command_here("sample", tmp_path / "run", "--to", tmp_path / "out") == 2
    assert "needs a prompt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("ddpm", ("train.precision=bf16", "validation.images=1")),
        ("sd", ("model.encoder_precision=bf16", "validation.prompts=a")),
    ],
)
def test_grids_are_drawn_under_mixed_precisions(request, photos, tmp_path, family, overrides):
    common = ("model.method=lora", "train.steps=1", "validation.inference_steps=2")
    train_here(untracked(request.getfixturevalue(family), photos, tmp_path / "run", *common, *overrides))
    assert np.array(Image.open(tmp_path / "run/samples/step-00000001.png")).std() > 1
