import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from orchestrator.models.catalog import identify
from orchestrator.models.io.parts import LORA_FILE
from orchestrator.models.method import method_of
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.card import write_card
from orchestrator.runfolder.model import damage
from orchestrator.storage import Location
from testing.helpers import picture, write
from testing.in_process import train_here
from testing.pipelines import job_of

ODD = 'sks: "it\'s" `a` <img src=x> [b](c)\n```\n---\n# d'
SHORT = ("train.steps=1", "train.learning_rate=0.1", "validation.inference_steps=2")


def card_of(run):
    return Path(run.path, "model/README.md")


def run_snippet(run, base, folder, monkeypatch, drawn="sample.png"):
    """As it is written, in a folder that has the paths that it names."""
    (folder / "path/to/this").mkdir(parents=True)
    (folder / "path/to/this/model").symlink_to(card_of(run).parent)
    (folder / "path/to" / base.name).symlink_to(base)
    for name in ("control.png", "first-frame.png"):
        write(folder / name, picture(0))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (code,) = [
        token.content for token in MarkdownIt().parse(ModelCard.load(card_of(run)).text) if token.type == "fence"
    ]
    torch.manual_seed(0)
    exec(code, names := {})
    assert (folder / drawn).exists()
    return names


@pytest.fixture(scope="module")
def lora(sd, photos, tmp_path_factory):
    job = job_of(sd, photos, tmp_path_factory.mktemp("private") / "run", *SHORT, "model.lora.rank=2")
    return train_here(job.replace({"data.trigger_word": ODD, "model.prediction": "v_prediction"}))


def test_a_loras_snippet_draws_what_the_run_does(lora, sd, tmp_path, monkeypatch):
    loaded, options = run_snippet(lora, sd, tmp_path, monkeypatch)["pipeline"], {"num_inference_steps": 2}
    options |= {"width": 16, "height": 16, "output_type": "latent"}
    drawn = [
        one("a", generator=torch.Generator().manual_seed(0), **options).images for one in (loaded, lora.pipeline())
    ]
    np.testing.assert_allclose(*drawn, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("base", "settings", "pipeline"),
    [
        ("ddpm", [], "DDPMPipeline"),
        ("sd", ["model.method=controlnet", "data.conditioning=gray"], "StableDiffusionControlNetPipeline"),
    ],
)
def test_the_snippets_of_other_methods_run(request, photos, tmp_path, monkeypatch, base, settings, pipeline):
    run = train_here(job_of(base := request.getfixturevalue(base), photos, tmp_path / "run", *SHORT, *settings))
    assert type(run_snippet(run, base, tmp_path, monkeypatch)["pipeline"]).__name__ == pipeline


def test_it_tells_what_was_trained_with_text_as_text_and_no_path(lora, sd, photos):
    card, trigger = ModelCard.load(card_of(lora)), " ".join(ODD.split())
    assert (card.data.instance_prompt, card.data.library_name, card.data.base_model) == (trigger, "diffusers", None)
    assert "lora" in card.data.tags and "rank 2, alpha 2" in card.text and "for 1 step." in card.text
    spans = [one for token in MarkdownIt().parse(card.text) for one in token.children or ()]
    assert {one.type for one in spans} == {"text", "code_inline"} and trigger in [one.content for one in spans]
    assert not any(str(path) in card.content for path in (sd.parent, photos.name, Path(lora.path).parent.name))


def test_a_hub_model_is_named_and_an_address_is_not(lora, tmp_path):
    job = lora.job.replace({"model.vae": "s3://key:secret@bucket/team/vae?token=secret"})
    family = identify(lora.job.model)
    family.files = replace(family.files, path="owner/name", revision="abc123")
    write(tmp_path / LORA_FILE, "")
    write_card(job, method_of(family, job.model), 1, tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "owner/name" and "revision='abc123'" in card.text
    assert "`vae`" in card.text and not re.search("secret|bucket|team", card.content)


def test_the_card_is_the_users_to_edit_or_delete(ddpm, photos, tmp_path):
    job = job_of(ddpm, photos, tmp_path / "run", *SHORT)
    card, folder = card_of(train_here(job)), RunFolder(Location.parse(tmp_path / "run"))
    train_here(job.replace({"train.steps": 2}))
    assert "for 2 steps" in card.read_text()
    card.write_text(edited := card.read_text() + "Mine.")
    assert damage(folder) is None
    train_here(job.replace({"train.steps": 3}))
    assert card.read_text() == edited
    card.unlink()
    assert damage(folder) is None


@pytest.mark.parametrize("source", ["other", "other/vae", "other/vae/diffusion_pytorch_model.safetensors"])
def test_it_has_the_vae_the_starting_lora_and_the_trigger_in_its_place(lora, sd, tmp_path, monkeypatch, source):
    shutil.copytree(sd / "vae", tmp_path / "other/vae")
    shutil.copy(sd / "model_index.json", tmp_path / "other")
    vae = AutoencoderKL.from_pretrained(sd / "vae")
    torch.nn.init.constant_(vae.decoder.conv_out.bias, 0.25)
    vae.save_pretrained(tmp_path / "other/vae")
    given = {"model.vae": str(tmp_path / source), "model.lora.init": "/private/start.safetensors"}
    job = lora.job.replace(given | {"data.trigger_word": "sks", "data.default_caption": "[trigger] photo"})
    write(tmp_path / "model" / LORA_FILE, card_of(lora).with_name(LORA_FILE).read_bytes())
    write_card(job, method_of(identify(job.model), job.model), 1, tmp_path / "model")
    card = card_of(run := SimpleNamespace(path=tmp_path)).read_text()
    assert "- `sks`\n- `sks photo`" in card and "LoRA: `start.safetensors`" in card and "private" not in card

    (tmp_path / "user/path/to").mkdir(parents=True)
    (tmp_path / "user/path/to" / Path(source).name).symlink_to(tmp_path / source)
    loaded = run_snippet(run, sd, tmp_path / "user", monkeypatch)["pipeline"]
    assert loaded.vae.decoder.conv_out.bias.tolist() == [0.25] * 3
