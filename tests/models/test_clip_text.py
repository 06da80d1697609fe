"""Clip skip and long captions, from the encoder to the export. Tiny CLIPs have chunks of 14 letters."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors import safe_open

from orchestrator import JobError
from orchestrator.driver import prepare
from orchestrator.driver.resolve import on_earlier_run
from orchestrator.job import Model
from orchestrator.models import catalog
from testing import models
from testing.helpers import command_here
from testing.in_process import train_here
from testing.pipelines import drawn, job_of, recorded, stock

LONG = "abcdefghijklmnopqrstuvwxyz" * 2
ZERO_SNR = ("model.zero_terminal_snr=true", "model.prediction=v_prediction")


@pytest.fixture(scope="module")
def deep_sd(least_sd, tmp_path_factory):
    """With three layers of CLIP, and Stable Diffusion 1.5's scheduler."""
    pipeline, folder = stock(least_sd), tmp_path_factory.mktemp("deep_sd")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    torch.manual_seed(0)
    pipeline.text_encoder = transformers.CLIPTextModel(models.clip_config(pipeline.tokenizer, **sizes))
    pipeline.scheduler = diffusers.PNDMScheduler.from_config(pipeline.scheduler.config, skip_prk_steps=True)
    pipeline.save_pretrained(folder)
    return folder


def family_of(path, **settings):
    return catalog.identify(Model(path=str(path), **settings))


@torch.no_grad()
def encoded(family, captions):
    return family.encode_captions(
        family.load_encoder("text_encoder", torch.float32), captions, family.tokenize(captions)
    )


def test_clip_skip_2_is_diffusers_1(deep_sd):
    pipeline = stock(deep_sd)
    vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder  # where diffusers looks for the final norm
    for ours, theirs in ((1, None), (2, 1), (3, 2)):
        expected, _ = pipeline.encode_prompt(["a fox", ""], "cpu", 1, False, clip_skip=theirs)
        torch.testing.assert_close(encoded(family_of(deep_sd, clip_skip=ours), ["a fox", ""])["text"], expected)


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_each_chunk_is_encoded_as_the_pipeline_would_encode_it_alone(tiny, name):
    letters = [list(LONG[:length]) for length in (3, 14, 20, 42, 50)]
    family, pipeline = family_of(tiny(name), caption_tokens=225), stock(tiny(name))
    found = encoded(family, captions := [" ".join(one) for one in letters])
    assert found["text"][0].numel() == family.text_values and family.count_truncated(captions) == 1
    for row, own in enumerate(letters):
        pieces = [" ".join(own[at : at + 14]) for at in (0, 14, 28)]
        options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        text, _, *pooled = pipeline.encode_prompt(pieces, **options)
        torch.testing.assert_close(found["text"][row], torch.cat([text[0, :15], text[1, 1:15], text[2, 1:]]))
        if pooled:
            torch.testing.assert_close(found["pooled"][row], pooled[0][0])


def test_the_caches_identity_changes_only_with_the_outputs(deep_sd, tiny):
    def identities(path, *settings, name="text_encoder"):
        return {family_of(path, **one).encoder_identity(name) for one in ({}, *settings)}

    others = [{"clip_skip": 2}, {"clip_skip": 3}, {"caption_tokens": 150}, {"caption_tokens": 225}]
    assert len(identities(deep_sd, *others)) == 5 and len(identities(tiny("sdxl"), *others)) == 3
    assert len(identities(deep_sd, {"clip_skip": 1})) == len(identities(deep_sd, *others, name="vae")) == 1


@pytest.mark.parametrize("negative", [None, LONG[::-1]], ids=["plain", "negative"])
@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_pictures_are_drawn_from_the_embeddings_of_training(deep_sd, tiny, name, negative):
    path = deep_sd if name == "sd" else tiny(name)
    family = family_of(path, caption_tokens=150, clip_skip=2)
    pipeline = family.as_trained(stock(path))
    with recorded(pipeline.unet, "forward") as calls:
        options = {"negative_prompt": [negative] * 2} if negative else {}
        family.generate(pipeline, [LONG, "fox"], 16, 5, num_inference_steps=1, **options)
    expected, given = encoded(family, [negative or ""] * 2 + [LONG, "fox"]), calls[0][0]
    torch.testing.assert_close(given["encoder_hidden_states"], expected["text"])
    if name == "sdxl":
        torch.testing.assert_close(given["added_cond_kwargs"]["text_embeds"], expected["pooled"])


def test_the_card_and_the_exports_draw_as_the_run_does(deep_sd, photos, tmp_path, monkeypatch):
    own = ("model.clip_skip=2", "model.lora.text_encoder=true", "train.learning_rate=0.05", "train.steps=2")
    run = train_here(job_of(deep_sd, photos, tmp_path / "run", *own, *ZERO_SNR, "validation.inference_steps=1"))
    pipeline = run.pipeline()
    assert type(pipeline.scheduler) is diffusers.DDIMScheduler and pipeline.scheduler.alphas_cumprod[-1] == 0
    expected = drawn(pipeline)
    assert np.isfinite(expected).all() and pipeline.scheduler.timesteps[0] == 999
    later = job_of(run.path, photos, tmp_path / "later").replace({"train.steps": 1})
    assert (model := on_earlier_run(later).model).zero_terminal_snr and model.clip_skip == 2
    assert on_earlier_run(later.replace({"model.clip_skip": 1})).model.clip_skip == 1

    code = re.search(r"```python\n(.*?)```", Path(run.path, "model/README.md").read_text(), re.DOTALL)[1]
    assert "guidance_rescale=0.7" in code
    code = code.replace("path/to/this/model", f"{run.path}/model").replace(f"path/to/{deep_sd.name}", str(deep_sd))
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    np.testing.assert_allclose(drawn(names["pipeline"]), expected, atol=1e-3)

    for format in ("kohya", "merged"):
        assert command_here("export", run.path, "--format", format, "--to", tmp_path / format) == 0
    with safe_open(next((tmp_path / "kohya").glob("*.safetensors")), "pt") as file:
        notes = {"ss_clip_skip": "2", "ss_zero_terminal_snr": "True", "ss_v_parameterization": "True"}
        assert notes.items() <= file.metadata().items()
    assert json.loads((tmp_path / "merged/model_index.json").read_text())["scheduler"][1] == "DDIMScheduler"
    merged = family_of(deep_sd, clip_skip=2).as_trained(stock(tmp_path / "merged"))
    np.testing.assert_allclose(drawn(merged), expected, atol=1e-3)


def test_a_full_fine_tune_reads_long_prompts_in_validation_and_afterwards(deep_sd, photos, tmp_path):
    prompts = json.dumps([{"prompt": LONG[:20] + ending, "seed": 1} for ending in ("a", "zz")])
    own = ("model.method=full", "model.caption_tokens=150", "train.steps=1", "validation.inference_steps=1")
    run = train_here(job_of(deep_sd, photos, tmp_path / "run", *own, f"validation.prompts={prompts}"))
    first, second = (np.asarray(Image.open(one)) for one in sorted(Path(run.path).glob("samples/step-*1/*.png")))
    assert not np.array_equal(first, second)
    assert run.pipeline().encode_prompt(LONG, "cpu", 1, False)[0].shape[1] == 30
    assert on_earlier_run(job_of(run.path, photos, tmp_path / "later")).model.caption_tokens == 150


TRAINED = "model.lora.text_encoder=true"
REFUSED = [
    ("sd", "one CLIP", TRAINED, "train.text_encoder_learning_rate=[1e-5,1e-5]"),
    (
        "sd",
        "one rate",
        TRAINED,
        "train.optimizer=prodigy",
        "train.learning_rate=1",
        "train.text_encoder_learning_rate=2",
    ),
    ("sd", "Set model.prediction=v_prediction", ZERO_SNR[0]),
    ("sd3", "flow model", ZERO_SNR[0]),
    ("sd", "has only 1 layers", "model.clip_skip=2"),
    ("sd3", "next to no noise levels", "train.timestep_range=[0,0.1]", "train.logit_std=0.1"),
]
WARNED = [
    ("sd", "train.text_encoder_learning_rate has no effect", "train.text_encoder_learning_rate=1e-5"),
    ("sd", "train.lr_cycles has no effect", "train.lr_cycles=2", "train.lr_schedule=cosine"),
    ("sd", "train.lr_floor has no effect", "train.lr_floor=0.1"),
    ("sdxl", "model.clip_skip has no effect", "model.clip_skip=2"),
    ("sd3", "model.caption_tokens has no effect", "model.caption_tokens=150"),
    ("sd", "the last timestep no weight", *ZERO_SNR, "train.min_snr_gamma=5"),
]


@pytest.mark.parametrize("case", REFUSED + WARNED, ids=lambda case: case[1])
def test_a_recipe_that_does_not_suit_the_model_is_named(tiny, photos, tmp_path, logged, case):
    job = job_of(tiny(case[0]), photos, tmp_path / "run", *case[2:])
    if case in REFUSED:
        with pytest.raises(JobError, match=case[1]):
            prepare.prepare(job, prepare.output_of(job, False))
    else:
        prepare.prepare(job, prepare.output_of(job, False))
        assert any(case[1] in one for one in logged)
