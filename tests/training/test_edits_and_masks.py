"""Runs with references and masks, through the real launch."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel
from PIL import Image

from orchestrator import JobError, Run
from orchestrator.loading.encode import Encoder
from orchestrator.models.families.flux_kontext import FluxKontext
from orchestrator.models.objectives import objective_of
from orchestrator.models.tensors import normalized, packed
from orchestrator.sources.reader import Reader
from testing.edit_data import INSTRUCTION, left_half, one_colour, swapped, write_pairs
from testing.helpers import assert_within_rounding, column, counting, picture, weights_of, write, write_folder
from testing.in_process import Listener, train_here
from testing.inputs import CPU, inputs_of
from testing.pipelines import call, job_of, stock


@contextmanager
def work_done():
    """The rows that were encoded, by kind, and the files that the decoder read."""
    rows, files = {}, []
    with counting(Encoder, "_encode") as encodes, counting(Reader, "read_all") as reads:
        yield rows, files
    for (_, spec, encoded, *_), _ in encodes.call_args_list:
        rows[spec.kind] = rows.get(spec.kind, 0) + len(encoded)
    files += [ref.path for one in reads.call_args_list for _, ref in one.args[1]]


@pytest.fixture
def edits(tmp_path):
    """Six pairs with masks. Each also has a second reference, which is one of two."""
    sizes = [(48, 48), (60, 40)] * 3
    write_pairs(tmp_path, sizes)
    for number, size in enumerate(sizes):
        write(tmp_path / f"style/{number:03d}.png", picture(50 + number % 2, (30, 70)))
        write(tmp_path / f"masks/{number:03d}.png", picture(60 + number, size))
    return tmp_path / "after"


def test_any_cache_and_any_workers_train_an_edit_with_masks_alike(tiny, edits, tmp_path, on_two_ranks):
    options = ("data.references=[before,style]", "data.mask=masks", "data.mask_floor=0.1", "data.crop=random")
    options += ("data.crop_variants=2", "data.flip=true", "data.caption_dropout=0.3", "validation.holdout=1")
    job = job_of(tiny("qwen-image-edit-plus"), edits, tmp_path / "off", *options, "train.steps=4")
    off = train_here(job)
    cached = job.replace({"cache.enabled": True, "cache.write": "always"})
    with work_done() as (rows, files):
        assert_within_rounding(train_here(cached.replace({"output": str(tmp_path / "cold")})), off)
    assert rows.keys() == {"latents", "text", "references", "masks"} and any("masks/" in name for name in files)
    with work_done() as (rows, files):
        assert_within_rounding(train_here(cached.replace({"output": str(tmp_path / "warm")})), off)
    assert (rows, files) == ({}, [])
    on_two_ranks(cached.replace({"output": str(tmp_path / "two"), "cache.path": str(tmp_path / "another")}))
    assert_within_rounding(Run(tmp_path / "two"), off)
    with pytest.raises(AssertionError):
        assert_within_rounding(train_here(cached.replace({"output": str(tmp_path / "x"), "data.mask_floor": 1})), off)


@pytest.mark.parametrize(("name", "sees"), [("flux-kontext", False), ("qwen-image-edit", True)])
def test_each_file_is_encoded_once_and_a_changed_one_costs_only_what_depends_on_it(tiny, edits, tmp_path, name, sees):
    options = ("data.references=before", "data.mask=masks", "cache.enabled=true", "train.steps=null", "train.epochs=2")
    job = job_of(tiny(name), edits, tmp_path / "first", *options)
    with work_done() as (rows, _):
        train_here(job)
    assert rows == {"latents": 6, "references": 6, "masks": 6, "text": 6 if sees else 1}
    write(tmp_path / "before/000.png", picture(70))
    write(tmp_path / "masks/001.png", left_half((60, 40)))
    with work_done() as (rows, _):
        train_here(job.replace({"output": str(tmp_path / "second")}))
    assert rows == {"references": 1, "masks": 1} | ({"text": 1} if sees else {})


def test_latents_are_encoded_again_once_a_stage_is_given_the_alpha_channel(least_sd, tmp_path):
    write(tmp_path / "data/a.png", picture(0).convert("RGBA"))
    file = write(tmp_path / "mine.py", "def cut(image, mask):\n    return mask or image, mask\n")
    options = (f"data.stages=[{{image: '{file}:cut', variants: 1}}]", "cache.enabled=true", "data.default_caption=a")
    train_here(job := job_of(least_sd, tmp_path / "data", tmp_path / "first", *options, "train.steps=2"))
    with work_done() as (rows, _):
        train_here(job.replace({"data.mask": "alpha", "output": str(tmp_path / "second")}))
    assert rows == {"latents": 1, "masks": 1}


def test_a_stopped_edit_run_carries_on_exactly_beside_samples_without_references(tiny, edits, tmp_path):
    plain = write_folder(tmp_path / "plain", 3)
    sets = [
        {"path": str(edits), "references": ["before", "style"], "mask": "masks"},
        {"path": str(plain), "resolution": 24},
    ]
    job = job_of(tiny("flux2-klein"), sets, tmp_path / "stopped", "cache.enabled=true", "train.steps=4")
    train_here(job, Listener(stop_after=1))
    whole = train_here(job.replace({"output": str(tmp_path / "whole")}))
    assert torch.equal(weights_of(train_here(job)), weights_of(whole))
    assert {name.split("/")[0] for step in column(whole, "samples") for name in step} == {"after", "plain"}


@pytest.fixture
def able_kontext(tiny, tmp_path):
    """Wide enough to pass its input through. Its VAE has unit means, and no noise to drown them."""
    model = shutil.copytree(tiny("flux-kontext"), tmp_path / "model")
    config = FluxTransformer2DModel.load_config(model / "transformer")
    torch.manual_seed(0)
    wider = FluxTransformer2DModel.from_config(config, attention_head_dim=24, axes_dims_rope=(8, 8, 8))
    wider.save_pretrained(model / "transformer")
    vae = AutoencoderKL.from_pretrained(model / "vae").requires_grad_(False)
    pixels = torch.tensor(np.stack([one_colour(seed, (8, 8)) for seed in range(32)]))
    means = vae.encode(normalized(pixels)).latent_dist.mean
    centre, spread = means.mean((0, 2, 3)), means.std((0, 2, 3)) * vae.config.scaling_factor
    vae.quant_conv.weight[:4] /= spread[:, None, None, None]
    vae.quant_conv.bias.copy_(torch.cat([(vae.quant_conv.bias[:4] - centre) / spread, torch.full((4,), -30)]))
    vae.save_pretrained(model / "vae")
    return model


def error_of_edits(model, references, originals):
    """In stock diffusers, over the variance of the wanted latents. One answer for all references gets at least 1."""
    pipeline, sizes = stock(model), {"width": 8, "height": 8, "max_area": 64, "_auto_resize": False}
    wanted = pipeline._encode_vae_image(pipeline.image_processor.preprocess(list(map(swapped, originals))), None)
    prompts, options = [INSTRUCTION] * len(references), {"max_sequence_length": 4, "guidance_scale": 1}
    got = call(pipeline, prompts, image=references, output_type="latent", **options, **sizes)
    return ((got - packed(wanted)).square().mean() / wanted.var(0).mean()).item()


def test_a_tiny_model_learns_to_swap_colours_only_from_the_right_references(able_kontext, tmp_path, monkeypatch):
    monkeypatch.setattr(FluxKontext, "caption_tokens", 4)
    options = ("data.references=before", "data.resolution=8", "cache.enabled=true", "model.method=full")
    options += ("train.batch_size=16", "train.micro_batch_size=16", "train.logit_mean=2", "train.steps=120")
    options += ("train.learning_rate=0.006", "train.lr_schedule=linear", "train.warmup_steps=10")

    def trained(shift):
        data = write_pairs(tmp_path / f"data-{shift}", [(8, 8)] * 64, shifted_by=shift, draw=one_colour) / "after"
        train_here(job_of(able_kontext, data, tmp_path / f"run-{shift}", *options))
        return tmp_path / f"run-{shift}/model"

    paired, shuffled, given = trained(0), trained(1), [one_colour(1000 + seed, (8, 8)) for seed in range(32)]
    assert error_of_edits(paired, given, given) < 0.6
    assert error_of_edits(paired, given[::-1], given) > 1
    assert error_of_edits(shuffled, given, given) > 1


def masked(tmp_path, mask, count=4):
    data = write_folder(tmp_path / "data", count)
    for file in data.glob("*.png"):
        write(tmp_path / "masks" / file.name, mask(Image.open(file).size))
    return data


@pytest.mark.parametrize("model", ["least_sd", "ddpm"])
def test_a_white_mask_equals_no_mask(model, request, tmp_path):
    data = masked(tmp_path, lambda size: Image.new("L", size, 255))
    job = job_of(request.getfixturevalue(model), data, tmp_path / "plain", "train.steps=2")
    white = train_here(job.replace({"data.mask": "masks", "output": str(tmp_path / "white")}))
    assert torch.equal(weights_of(white), weights_of(train_here(job)))


@pytest.mark.parametrize("floor", [0, 0.1])
@pytest.mark.parametrize("name", ["sd", "flux2-klein"])
def test_what_lies_under_a_black_mask_counts_only_as_much_as_the_floor(tiny, name, floor, tmp_path):
    write(tmp_path / "data/a.png", picture(0, (32, 32)))
    write(tmp_path / "masks/a.png", left_half((32, 32)))
    options = ("data.mask=masks", f"data.mask_floor={floor}", "data.default_caption=a", "data.resolution=32")
    config, _, inputs = inputs_of(job := job_of(tiny(name), tmp_path / "data", tmp_path / "run", *options))
    objective, clean = objective_of(config.family, job.train, CPU), inputs["clean"]
    half = clean.shape[-1] // 2

    def loss_of_errors_in(columns):
        prediction = clean.clone()
        prediction[..., columns] += 1
        return objective.compare(prediction, clean, clean, torch.zeros(len(clean)), inputs)[0].item()

    assert loss_of_errors_in(slice(half)) == pytest.approx(0.5)
    assert loss_of_errors_in(slice(half, None)) == pytest.approx(0.5 * floor)


def test_samples_without_a_mask_count_whole_beside_those_with_one(least_sd, tmp_path):
    data = masked(tmp_path, lambda size: Image.new("L", size, 0), count=2)
    sets = [{"path": str(data)}, {"path": str(write_folder(tmp_path / "plain", 2)), "mask": None}]
    job = job_of(least_sd, sets, tmp_path / "run", "data.mask=masks", "data.max_aspect=1", "train.micro_batch_size=4")
    _, micro_step, inputs = inputs_of(job)
    means = zip(micro_step.batch.ids, inputs["loss_mask"].flatten(1).mean(1).tolist(), strict=True)
    assert {(name.split("/")[0], mean) for name, mean in means} == {("data", 0), ("plain", 1)}


def test_missing_references_and_masks_are_named_in_the_run_and_never_trained_on(tiny, edits, tmp_path):
    (tmp_path / "before/001.png").rename(tmp_path / "before/stray.png")
    (tmp_path / "masks/002.png").unlink()
    (tmp_path / "before/003.png").rename(tmp_path / "before/003_0.png")
    write(tmp_path / "before/003_1.png", picture(0))
    options = ("data.references=before", "data.mask=masks", "train.steps=null", "train.epochs=1")
    run = train_here(job_of(tiny("flux-kontext"), edits, tmp_path / "run", *options), listener := Listener())
    assert sorted(name for step in column(run, "samples") for name in step) == ["000.png", "004.png", "005.png"]
    assert run.summary["skipped"] == 3
    told = "\n".join(map(str, [*listener.shown, *run.summary["warnings"]]))
    assert all(name in told for name in ("001.png", "002.png", "003.png", "stray.png", "and the model takes 1"))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("flux", ["data.references=before"], "FLUX.1 takes no references"),
        ("flux-kontext", ["data.references=[before,style]"], "names 2 for each sample, and FLUX.1 Kontext takes 1"),
        ("qwen-image-edit", [], "each sample needs its reference. Set data.references"),
        ("flux-kontext", ["data.references=before", "data.reference_resolution=18"], "must be a multiple of 4"),
    ],
)
def test_references_that_do_not_suit_the_model_are_refused(tiny, edits, tmp_path, name, overrides, message):
    with pytest.raises(JobError, match=message):
        train_here(job_of(tiny(name), edits, tmp_path / "run", *overrides))
