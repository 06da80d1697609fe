"""Models that would train wrongly without an error are refused, and train once the advice is followed."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers
import yaml
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

from orchestrator import JobError
from orchestrator.driver import launch, prepare
from orchestrator.models import catalog
from orchestrator.models.io import tokenizers
from testing.helpers import command_here, write
from testing.in_process import train_here
from testing.pipelines import FAMILIES, job_of, stock
from tests.models.test_single_files import clip_of, configs_of, saved, unet_of, vae_of

SHORT = ("train.steps=1", "train.batch_size=2")
SDXL_NAMES = ("conditioner.embedders.1.model.ln_final.bias", "model.diffusion_model.input_blocks.0.0.bias")


def stand_in(path, names, notes=None):
    save_file({name: torch.zeros(4) for name in names}, path, notes)
    return path


def edited(file, **changes):
    """A value of None removes its key."""
    settings = json.loads(file.read_text()) | changes
    write(file, json.dumps({key: one for key, one in settings.items() if changes.get(key, 0) is not None}))


def prepared(job):
    return prepare.prepare(job, prepare.output_of(job, False))


@pytest.fixture
def refusal(tmp_path, capsys):
    """A function from a command and a job to the message, with status 2 and before Ray."""

    def message(name, job):
        file = write(tmp_path / "job.yaml", yaml.safe_dump(job.to_dict()))
        with mock.patch.object(launch, "connected", lambda: pytest.fail("Ray was started")):
            assert command_here(name, file) == 2
        return capsys.readouterr().err

    return message


@pytest.mark.parametrize("name", FAMILIES)
def test_each_tokenizer_without_a_vocabulary_is_refused_before_any_encoder_loads(tiny, photos, tmp_path, name):
    model = shutil.copytree(tiny(name), tmp_path / "model")
    folders = sorted([*model.glob("tokenizer*"), *model.glob("processor")])
    assert folders
    for file in (folder / "tokenizer.json" for folder in folders):
        whole = file.read_bytes()
        file.unlink()
        with pytest.raises(JobError, match=f"The {file.parent.name} of the model .* cannot read captions"):
            catalog.identify(job_of(model, photos, tmp_path).model).load_encoder("vae", torch.float32)
        write(file, whole)


def test_the_command_names_a_tokenizers_missing_file(tiny, photos, tmp_path, refusal):
    model = shutil.copytree(tiny("sdxl"), tmp_path / "model")
    job = job_of(model, photos, tmp_path / "run")
    write(model / "tokenizer_2/tokenizer_config.json", b"")
    assert "tokenizer_config.json is missing or empty" in refusal("inspect", job)
    (model / "tokenizer_2/tokenizer.json").rename(model / "tokenizer_2/vocab.json")
    assert "The tokenizer_2 of" in (message := refusal("train", job)) and "merges.txt" in message
    assert not (tmp_path / "run").exists()


def only_special_tokens(folder):
    transformers.CLIPTokenizer(model_max_length=16).save_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("sd", only_special_tokens, "get the same tokens"),
        ("sd", lambda folder: write(folder / "tokenizer.json", '{"version": "1'), "does not load"),
        ("sd", lambda folder: edited(folder / "tokenizer_config.json", model_max_length=None), "model_max_length"),
        ("z-image", lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
    ],
)
def test_a_damaged_tokenizer_caches_nothing_and_trains_once_restored(tiny, photos, tmp_path, name, damage, cause):
    model = shutil.copytree(tiny(name), tmp_path / "model")
    damage(model / "tokenizer")
    job = job_of(model, photos, tmp_path / "run", *SHORT, "cache.enabled=true", "cache.write=always")
    with pytest.raises(JobError, match=f"{cause}.*Restore the folder tokenizer"):
        train_here(job)
    assert not list(tmp_path.rglob("*.segment"))
    shutil.copytree(tiny(name) / "tokenizer", model / "tokenizer", dirs_exist_ok=True)
    assert train_here(job).summary["status"] == "finished" and list(tmp_path.rglob("*.segment"))


@pytest.mark.parametrize("kept", [0, 2, 4])
def test_merges_that_are_missing_or_cut_off_are_found(sd, kept):
    merges = [("r", "e"), ("re", "d</w>"), ("f", "o"), ("fo", "x</w>")]
    tokens = [*transformers.CLIPTokenizer.from_pretrained(sd / "tokenizer").get_vocab(), *map("".join, merges)]
    tokenizer = transformers.CLIPTokenizer({token: at for at, token in enumerate(tokens)}, merges[:kept])
    whole = tokenizer.tokenize("red fox") == ["red</w>", "fox</w>"]
    assert whole == (kept == 4) == (tokenizers.fault(tokenizer) is None)


@pytest.mark.parametrize("part", ["text_encoder", "vae", "unet"])
def test_weights_that_lack_a_tensor_are_refused_until_restored(least_sd, photos, tmp_path, part):
    model = shutil.copytree(least_sd, tmp_path / "model")
    [file] = (model / part).glob("*.safetensors")
    tensors = load_file(file)
    lost = max(tensors)
    save_file({name: one for name, one in tensors.items() if name != lost}, tmp_path / "less", {"format": "pt"})
    (tmp_path / "less").replace(file)
    with pytest.raises(JobError, match=f"the {part} of .* lack 1 tensor, such as {lost}"):
        train_here(job := job_of(model, photos, tmp_path / "run", *SHORT))
    shutil.copy(least_sd / part / file.name, file)
    assert train_here(job).summary["status"] == "finished"


def test_a_language_model_needs_no_head(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("z-image"), tmp_path / "model")
    tensors = load_file(tiny("z-image") / "text_encoder/model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, model / "text_encoder/model.safetensors", {"format": "pt"})
    loaded = catalog.identify(job_of(model, photos, tmp_path).model).load("text_encoder", torch.float32)
    torch.testing.assert_close({name: loaded.state_dict()[name] for name in tensors}, tensors)


@pytest.mark.parametrize(
    "marks", [("edm_mean", "edm_std"), ("edm_vpred.sigma_max",), ("edm_vpred.sigma_min", "v_pred")]
)
def test_a_file_with_edms_marks_is_refused(tiny, photos, tmp_path, refusal, marks):
    file = stand_in(tmp_path / "model.safetensors", (*SDXL_NAMES, *marks))
    job = job_of(file, photos, tmp_path / "run", f"model.config={tiny('sdxl')}")
    assert "EDM" in refusal("inspect", job) and "EDM" in refusal("train", job)


@pytest.mark.parametrize(
    ("name", "settings", "objective"),
    [
        ("sdxl", {"_class_name": "EDMDPMSolverMultistepScheduler"}, "EDM"),
        ("sd", {"_class_name": "EDMEulerScheduler"}, "EDM"),
        ("sd", {"_class_name": "EulerDiscreteScheduler", "timestep_type": "continuous"}, "EDM"),
        ("sdxl", {"_class_name": "FlowMatchEulerDiscreteScheduler"}, "flow matching"),
        ("pixart-sigma", {"use_flow_sigmas": True}, "flow matching"),
    ],
)
def test_a_folder_with_another_objective_is_refused(tiny, photos, tmp_path, refusal, name, settings, objective):
    model = shutil.copytree(tiny(name), tmp_path / "model")
    edited(model / "scheduler/scheduler_config.json", **settings)
    assert f"trained with {objective}" in refusal("train", job_of(model, photos, tmp_path / "run"))


@pytest.mark.parametrize(
    ("notes", "given", "prediction"),
    [
        ({"modelspec.prediction_type": "v"}, "auto", "v_prediction"),
        ({"modelspec.predict_key": "v"}, "auto", "v_prediction"),
        ({"modelspec.prediction_type": "V-zsnr", "modelspec.predict_key": "epsilon"}, "auto", "v_prediction"),
        ({"ss_v_parameterization": "True"}, "auto", "v_prediction"),
        ({"modelspec.predict_key": "v"}, "epsilon", "epsilon"),
        ({"modelspec.prediction_type": "epsilon", "modelspec.title": "v"}, "auto", "epsilon"),
        (None, "auto", "epsilon"),
    ],
)
def test_a_files_notes_say_what_it_predicts(tiny, photos, tmp_path, notes, given, prediction):
    file = stand_in(tmp_path / "model.safetensors", SDXL_NAMES, notes)
    config = prepared(
        job_of(file, photos, tmp_path / "run", f"model.config={tiny('sdxl')}", f"model.prediction={given}")
    )
    for family in (config.family, catalog.identify(config.job.model)):  # the second is an export's
        assert family.scheduler_config["prediction_type"] == prediction


def test_a_note_that_contradicts_the_config_is_told(tiny, photos, tmp_path, logged):
    configs = configs_of(tiny("sdxl"), tmp_path / "configs")
    edited(configs / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    file = stand_in(tmp_path / "model.safetensors", SDXL_NAMES, {"modelspec.predict_key": "epsilon"})
    prepared(job_of(file, photos, tmp_path / "run", f"model.config={configs}"))
    assert "notes that it predicts epsilon, but trains with v_prediction" in "".join(logged)


def test_a_distilled_flux_file_needs_a_config_with_guidance(tiny, photos, tmp_path, refusal):
    configs = configs_of(tiny("flux"), tmp_path / "configs")
    edited(configs / "transformer/config.json", guidance_embeds=False)
    file = stand_in(tmp_path / "dev.safetensors", ("guidance_in.in_layer.bias", "double_blocks.0.x"))
    job = job_of(file, photos, tmp_path / "run", f"model.config={configs}")
    assert "Set model.config to a guidance-distilled model" in refusal("train", job)
    assert prepared(job.replace({"model.config": str(tiny("flux"))})).family.denoiser_config["guidance_embeds"]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("sd", "scaling_factor", 0.13025),
        ("sd", "scaling_factor", None),
        ("flux", "shift_factor", 0.0609),
        ("sdxl", "latents_mean", None),
        ("qwen-image", "latents_std", [1, 1, 1, 1]),
        ("sana", "scaling_factor", 0.3189),
    ],
)
def test_a_vae_that_is_normalised_otherwise_is_refused(tiny, photos, tmp_path, refusal, name, key, value):
    vae = shutil.copytree(tiny(name) / "vae", tmp_path / "vae")
    job = job_of(tiny(name), photos, tmp_path / "run", f"model.vae={vae}")
    assert prepared(job).job.model.vae == str(vae)
    edited(vae / "config.json", **{key: value})
    assert f"its {key} is" in refusal("inspect", job)
    assert prepared(job.replace({"model.from_scratch": True})).job.model.vae == str(vae)


def test_a_vae_config_without_a_scaling_factor_has_stable_diffusions(sd, photos, tmp_path):
    model, vae = shutil.copytree(sd, tmp_path / "model"), shutil.copytree(sd / "vae", tmp_path / "vae")
    edited(model / "vae/config.json", scaling_factor=0.18215)
    edited(vae / "config.json", scaling_factor=None)
    assert prepared(job_of(model, photos, tmp_path / "run", f"model.vae={vae}")).job.model.vae == str(vae)


def single_sd(sd, path, notes=None, marks=(), vae=True):
    pipeline = stock(sd)
    tensors = unet_of(pipeline.unet) | clip_of(pipeline.text_encoder, "cond_stage_model")
    tensors |= (vae_of(pipeline.vae) if vae else {}) | {mark: torch.zeros(4) for mark in marks}
    save_file({name: one.contiguous() for name, one in tensors.items()}, path, notes)
    return path


def unrelated_vae(sd, path):
    torch.manual_seed(1)
    return saved(path, vae_of(AutoencoderKL.from_config(AutoencoderKL.load_config(sd / "vae")), ""))


def test_a_lone_vae_is_judged_by_its_latents(sd, photos, tmp_path, refusal, logged):
    rounded = saved(tmp_path / "rounded.safetensors", vae_of(AutoencoderKL.from_pretrained(sd / "vae").bfloat16(), ""))
    job = job_of(sd, photos, tmp_path / "run", *SHORT, f"model.vae={unrelated_vae(sd, tmp_path / 'xl.safetensors')}")
    single = {"model.config": str(configs_of(sd, tmp_path / "configs"))}
    whole, bare = (str(single_sd(sd, tmp_path / f"{vae}.safetensors", vae=vae)) for vae in (True, False))
    for changes in ({}, single | {"model.path": whole}):
        assert "its latents differ from those of the base's VAE" in refusal("train", job.replace(changes))
    prepared(job.replace(single | {"model.path": bare}))
    assert "not at hand to compare" in "".join(logged)
    assert train_here(job.replace({"model.vae": str(rounded)})).summary["status"] == "finished"


def test_the_tokenizer_of_an_absent_text_encoder_is_not_needed(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("sd3"), tmp_path / "model", ignore=shutil.ignore_patterns("*_3"))
    edited(model / "model_index.json", text_encoder_3=[None, None])
    assert prepared(job_of(model, photos, tmp_path / "run")).family.text_parts == ("text_encoder", "text_encoder_2")


def test_a_vae_of_another_architecture_is_refused(sd, tiny, photos, tmp_path):
    job = job_of(sd, photos, tmp_path / "run")
    with pytest.raises(JobError, match=r"not one for Stable Diffusion.* remove model\.vae"):
        prepared(job.replace({"model.vae": str(tiny("qwen-image") / "vae")}))
    prepared(job)


@pytest.mark.parametrize(("part", "key"), [("unet", "cross_attention_dim"), ("text_encoder", "intermediate_size")])
def test_a_config_that_does_not_fit_its_weights_is_refused_until_restored(sd, photos, tmp_path, part, key):
    job = job_of(model := shutil.copytree(sd, tmp_path / "model"), photos, tmp_path / "run")
    edited(model / part / "config.json", **{key: 24})
    with pytest.raises(JobError, match=f"Cannot load {part} .* other shapes .* Restore"):
        catalog.identify(job.model).load(part, torch.float32)
    shutil.copy(sd / part / "config.json", model / part)
    catalog.identify(job.model).load(part, torch.float32)
