"""Loss weights, noise, optimisers, a quantised base and a replacement VAE."""

import json
import shutil
from unittest import mock

import peft
import pytest
import sentencepiece
import torch
from diffusers import AutoencoderKL, DDPMScheduler
from diffusers.training_utils import compute_snr
from PIL import Image

from orchestrator import JobError
from orchestrator.job import Train
from orchestrator.models import catalog, sampling, trainable
from orchestrator.models.objectives import objective_of
from testing.helpers import assert_within_rounding, column, write, write_folder
from testing.in_process import Listener, train_here
from testing.inputs import CPU
from testing.pipelines import job_of, stock


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_min_snr_weights_follow_diffusers_ratios_and_survive_a_ratio_of_zero(sd, photos, tmp_path, prediction):
    family = catalog.identify(job_of(sd, photos, tmp_path, f"model.prediction={prediction}").model)
    family.scheduler_config["rescale_betas_zero_snr"] = True
    clean, noise = torch.randn(2, 4, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    timesteps = torch.tensor([0, 100, 600, 999])
    inputs = {"clean": clean, "noise": noise, "quantiles": (timesteps + 0.5) / 1000}
    weighted, plain = (
        objective_of(family, Train(min_snr_gamma=gamma), CPU).loss(lambda noisy, _: 0 * noisy, inputs)
        for gamma in (5, None)
    )
    ratios = compute_snr(DDPMScheduler.from_config(family.scheduler_config), timesteps)
    expected = ratios.clamp(max=5) / (ratios + (prediction == "v_prediction"))
    torch.testing.assert_close(weighted / plain, expected.nan_to_num(1))


def test_flow_levels_are_logit_normal_then_shifted_by_the_buckets_size(tiny, photos, tmp_path):
    family, quantiles = catalog.identify(job_of(tiny("flux"), photos, tmp_path).model), torch.linspace(0, 1, 20001)[:-1]
    small, large = torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 16, 12)
    logits = (
        objective_of(family, Train(logit_mean=0.5, logit_std=2, timestep_shift=1), CPU)
        .timesteps(quantiles, small)
        .logit()
    )
    assert (logits.mean().item(), logits.std().item()) == pytest.approx((0.5, 2), abs=0.01)
    flow = objective_of(family, Train(), CPU)
    assert (flow.timesteps(quantiles, large) > flow.timesteps(quantiles, small))[1:].all()
    for shape in ((1, 1, 2, 2), (1, 1, 3, 2, 2)):
        clean, noise = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
        inputs = {"clean": clean, "noise": noise, "quantiles": torch.tensor([0.3])}
        assert (
            flow.loss(lambda noisy, at, clean=clean: (noisy - clean) / at, inputs) < 1e-10
        )  # one Euler step reaches it


def test_a_noise_offset_adds_one_constant_to_each_channel(least_sd, photos, tmp_path, monkeypatch):
    from orchestrator.training.step import TrainStep

    seen, original = [], TrainStep.accumulate
    monkeypatch.setattr(TrainStep, "accumulate", lambda self, *given: seen.append(given[0]) or original(self, *given))
    for offset in (0, 0.1):
        train_here(job_of(least_sd, photos, tmp_path / str(offset), "train.steps=1", f"train.noise_offset={offset}"))
    added = seen[2]["noise"] - seen[0]["noise"]
    assert added.std((2, 3)).max() < 1e-6 and 0.03 < added.std() < 0.3


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw8bit", 2e-3), ("adafactor", 2e-3), ("prodigy", 1)])
def test_each_optimiser_lowers_the_loss_and_resumes_exactly(sd, photos, tmp_path, optimizer, rate):
    settings = (
        f"train.optimizer={optimizer}",
        f"train.learning_rate={rate}",
        "model.method=full",
        "train.ema_decay=0.5",
    )
    job = job_of(sd, photos, tmp_path / "whole", *settings, "validation={holdout: 4, every: 5}", "train.steps=10")
    whole = train_here(job)
    assert column(whole, "validation_loss")[-1] < column(whole, "validation_loss")[0]
    job = job.replace({"output": str(tmp_path / "run")})
    train_here(job.replace({"train.steps": 5}))
    with pytest.raises(JobError, match=r"train.optimizer was"):
        train_here(job.replace({"train.optimizer": "adamw"}))
    assert_within_rounding(train_here(job), whole)


def test_validation_with_its_grids_and_average_leaves_the_training_as_it_was(tiny, photos, tmp_path):
    job = job_of(tiny("flux"), photos, tmp_path / "quiet", "model.lora.dropout=0.2", "train.steps=3")
    watched = {
        "validation.every": 1,
        "validation.prompts": ["a"],
        "validation.inference_steps": 1,
        "train.ema_decay": 0.5,
    }
    assert_within_rounding(train_here(job.replace(watched | {"output": str(tmp_path / "watched")})), train_here(job))


@pytest.mark.parametrize(("kind", "bits"), [("nf4", 4), ("int8", 8)])
def test_a_quantised_base_is_smaller_close_and_trains_a_lora_for_the_whole_one(tiny, photos, tmp_path, kind, bits):
    base = tiny("flux")
    job = job_of(
        base, photos, tmp_path / "run", f"model.quantize={kind}", "validation.holdout=4", "train.learning_rate=1e-2"
    )
    run = train_here(job.replace({"validation.prompts": ["a"], "validation.inference_steps": 1}))
    before, after = column(run, "validation_loss")
    whole = train_here(job.replace({"model.quantize": "none", "train.steps": 1, "output": str(tmp_path / "whole")}))
    assert after < before == pytest.approx(column(whole, "validation_loss")[0], rel=0.03)
    layer = trainable.load(catalog.identify(job.model), run.job.model, torch.float32, 0).to("cpu").denoiser
    layer = layer.transformer_blocks[0].attn.to_q.base_layer
    assert layer.weight.data.nbytes * 8 == layer.in_features * layer.out_features * bits
    stock(base).load_lora_weights(tmp_path / "run/model", weight_name="pytorch_lora_weights.safetensors")


def test_a_replacement_vae_is_used_keyed_apart_and_exported(least_sd, photos, tmp_path):
    torch.manual_seed(1)
    (other := AutoencoderKL.from_config(AutoencoderKL.load_config(least_sd / "vae"))).save_pretrained(tmp_path / "vae")
    job = job_of(least_sd, photos, tmp_path / "own", "model.method=full", "cache.enabled=true", "train.epochs=2")
    own, replaced = (
        train_here(job),
        train_here(job.replace({"model.vae": str(tmp_path / "vae"), "output": str(tmp_path / "run")})),
    )
    assert (replaced.summary["images_encoded"], replaced.summary["captions_encoded"]) == (23, 0)
    assert column(replaced, "loss")[0] != column(own, "loss")[0]
    torch.testing.assert_close(stock(tmp_path / "run/model").vae.state_dict(), other.state_dict())


@pytest.mark.parametrize(("name", "fits"), [("sd", 14), ("z-image", 495), ("flux", 511)])
def test_captions_beyond_the_models_length_are_counted_once(tiny, tmp_path, name, fits):
    data = write_folder(tmp_path / "data", 4)
    for number, letters in enumerate((fits - 1, fits + 1, fits + 50)):
        write(data / f"00{number}.txt", "x" * letters)
    assert train_here(job_of(tiny(name), data, tmp_path / "run", "train.epochs=2")).summary["captions_truncated"] == 2


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("flux", ["model.method=controlnet"], "FLUX.1 has no ControlNet"),
        ("sd", ["model.method=controlnet"], "needs control images"),
        ("sd", ["data.conditioning=canny"], "need model.method=controlnet"),
        ("sd", ["model.method=controlnet", "data.conditioning=gray", "validation.prompts=a"], "one image each"),
        ("sana", ["model.lora.text_encoder=true"], "Sana has no CLIP"),
        ("sd", ["model.method=full", "model.quantize=nf4"], "is for a frozen base"),
        ("sd", ["model.method=full", "model.lora.targets=to_q"], "need model.method=lora"),
        ("sd", ["model.lora.targets=to_(q"], "no valid pattern"),
        ("sd", ["model.lora.init=nowhere.safetensors"], "model.lora.init does not exist"),
        ("sd", ["model.vae=./nowhere"], "model.vae does not exist"),
        ("sd3", ["train.min_snr_gamma=5"], "is a flow model"),
        ("sana", ["train.precision=fp16"], "overflows in fp16"),
        ("sd", ["train.timestep_shift=3"], "no flow model"),
        ("sd", ["train.optimizer=prodigy"], "Set that to 1"),
        ("sd", ["train.shard=true", "train.optimizer=adafactor"], "train.shard works with AdamW"),
        ("flux", ["data.resolution=18"], "multiple of 4"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused_before_anything_is_written(
    tiny, photos, tmp_path, name, overrides, message
):
    with pytest.raises(JobError, match=message):
        train_here(job_of(tiny(name), photos, tmp_path / "run", *overrides))
    assert not list(tmp_path.iterdir())


def test_a_models_files_cannot_name_a_module_to_import(sd, photos, tmp_path):
    index = shutil.copytree(sd, tmp_path / "model") / "model_index.json"
    write(index, index.read_text().replace('"transformers"', '"this"'))
    with pytest.raises(JobError, match="which is unknown"):
        train_here(job_of(index.parent, photos, tmp_path / "run"))


def test_a_model_with_only_fp16_files_trains_and_exports_whole(least_sd, photos, tmp_path):
    stock(least_sd).save_pretrained(tmp_path / "model", variant="fp16")
    index = tmp_path / "model/model_index.json"
    checker = {"safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"]}  # named, and never downloaded
    write(index, json.dumps(json.loads(index.read_text()) | checker))
    train_here(job_of(tmp_path / "model", photos, tmp_path / "run", "model.method=full", "train.steps=1"))
    exported = stock(tmp_path / "run/model")
    torch.testing.assert_close(exported.text_encoder.state_dict(), stock(least_sd).text_encoder.state_dict())


def test_a_tokenizer_that_is_a_sentencepiece_model_alone_loads(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("pixart-sigma"), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer"))
    write(model / "tokenizer/tokenizer_config.json", json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
    special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentences = iter(f"picture {number}" for number in range(30))
    options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2, **special}
    with (model / "tokenizer/spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
    index = json.loads((model / "model_index.json").read_text()) | {"tokenizer": ["transformers", "T5Tokenizer"]}
    write(model / "model_index.json", json.dumps(index))
    train_here(job_of(model, photos, tmp_path / "run", "train.steps=1"))
    tokenizer = stock(tmp_path / "run/model").tokenizer
    assert tokenizer.decode(tokenizer("picture 7").input_ids, skip_special_tokens=True) == "picture 7"


def test_under_fp16_a_grids_vae_keeps_its_own_precision(least_sd, photos, tmp_path):
    model = shutil.copytree(least_sd, tmp_path / "model")
    vae = AutoencoderKL.from_pretrained(least_sd / "vae")
    vae.decoder.conv_in.weight.data *= 1e7  # beyond fp16, as SDXL's is; the normalisation after it undoes this
    vae.save_pretrained(model / "vae")
    grid = ("validation.prompts=a", "validation.inference_steps=1", "train.precision=fp16", "train.steps=1")
    train_here(job_of(model, photos, tmp_path / "run", *grid))
    assert len(Image.open(tmp_path / "run/samples/step-00000001.png").getcolors()) > 10


def test_a_grid_that_does_not_fit_costs_a_message_and_not_the_run(least_sd, photos, tmp_path, monkeypatch):
    job = job_of(least_sd, photos, tmp_path / "run", "model.lora.dropout=0.3", "validation={prompts: a, every: 2}")
    reference = train_here(job.replace({"validation.images": 0, "output": str(tmp_path / "reference")}))
    monkeypatch.setattr(sampling, "generate", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert_within_rounding(train_here(job, listener := Listener()), reference)
    assert "does not fit in the GPU's memory" in listener.messages[-1]


def test_a_peft_adapter_keeps_the_alpha_of_its_config(sd, photos, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q"], init_lora_weights=False)
    (adapted := peft.get_peft_model(stock(sd).unet, config)).save_pretrained(tmp_path / "peft")
    model = job_of(sd, photos, tmp_path, f"model.merge={tmp_path / 'peft/adapter_model.safetensors'}").model
    ours = catalog.identify(model).load("unet", torch.float32)
    torch.testing.assert_close(ours.state_dict(), adapted.merge_and_unload().state_dict())
