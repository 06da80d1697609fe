"""What is particular to Krea 2, Qwen-Image 2.1, FLUX.3 klein, Chroma and ERNIE-Image."""

import json
import re
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import JobError
from orchestrator.cache import policy
from orchestrator.job import Model
from orchestrator.models import catalog, export, sampling, tensors
from orchestrator.models.family import Guidance
from orchestrator.runfolder import card
from testing import families, hub, models
from testing.helpers import picture, write
from testing.in_process import train_here
from testing.pipelines import call, job_of, processors_without_torchvision, recorded, stock

MODULAR = "modular_model_index.json"
UPSAMPLER = {"pretrained_model_name_or_path": "some/upsampler", "subfolder": "", "type_hint": [None, None]}


def family_of(path):
    return catalog.identify(Model(path=str(path)))


def changed(model, folder, file, **settings):
    copy = shutil.copytree(model, folder / "model")
    write(copy / file, json.dumps(json.loads((copy / file).read_text()) | settings))
    return copy


@pytest.mark.parametrize(
    ("name", "file", "settings", "message"),
    [
        ("flux3-klein", "transformer/config.json", {"flow_map": True}, r"distilled FLUX.3 klein .* Train the base"),
        ("flux3-klein", MODULAR, {"_class_name": "Flux3DistilledModularPipeline"}, "is a distilled"),
        ("flux3-klein", MODULAR, {"vae": [None, None, UPSAMPLER]}, "no vae of its own, and names some/upsampler"),
        ("ernie-image", "transformer/config.json", {"patch_size": 2}, "patch_size of 2"),
        ("krea2", "model_index.json", {"patch_size": 1}, "patch_size of 1"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(tiny, tmp_path, name, file, settings, message):
    with pytest.raises(JobError, match=message):
        family_of(changed(tiny(name), tmp_path, file, **settings))


def test_krea_2_turbo_has_its_pipelines_shift(tiny, tmp_path):
    model = changed(tiny("krea2"), tmp_path, "model_index.json", is_distilled=True)
    call(pipeline := stock(model), guidance_scale=0, height=8, width=8, output_type="latent")
    shift = family_of(model).shift(4, 4)
    assert shift / (shift + 1) == pytest.approx(pipeline.scheduler.sigmas[1].item())
    assert shift != pytest.approx(family_of(tiny("krea2")).shift(4, 4))


def test_krea_2_with_other_layers_of_its_text_encoder_shares_only_its_latents(tiny, tmp_path):
    layers = family_of(tiny("krea2")).parts.index["text_encoder_select_layers"][::-1]
    other = changed(tiny("krea2"), tmp_path, "model_index.json", text_encoder_select_layers=layers)
    first, second = (policy.namespaces(family_of(one), ["fp32"]) for one in (tiny("krea2"), other))
    assert first["latents"] == second["latents"] and first["text"] != second["text"]


@pytest.mark.parametrize("name", ["krea2", "qwen-image21", "flux3-klein"])
@torch.no_grad()
def test_the_captions_that_are_counted_as_cut_are_those_that_lose_their_end(tiny, name):
    family = family_of(tiny(name))
    fits = max(size for size in range(470, 640) if not family.count_truncated(["x" * size]))
    encoders = family.load_encoder("text_encoder", torch.float32)
    if name == "flux3-klein":  # it loses the template's end, as in the pipeline
        assert family.encode_captions(encoders, ["x" * fits], {})["mask"].all()
        assert len(family.tokenizer("text_encoder").tokenizer(family.templated("x" * fits)).input_ids) == 640
        return
    shorter, whole, longer = family.encode_captions(encoders, ["x" * (fits + more) for more in (-1, 0, 900)], {})[
        "text"
    ]
    assert whole.equal(longer) and whole[-1].any() and not shorter[-1].any()


@torch.no_grad()
def test_qwen_image_21_encodes_opaque_pictures_as_its_pipeline_does_at_the_published_reduction(tmp_path):
    torch.manual_seed(0)
    (pipeline := families.qwen_image21(halvings=4)).save_pretrained(tmp_path)
    family = family_of(models.name_as_published(tmp_path))
    write(tmp_path / "a.png", picture(0, (64, 32)))
    image = Image.open(tmp_path / "a.png").convert("RGB")
    theirs = pipeline._encode_vae_image(pipeline.image_processor.preprocess(image.convert("RGBA"))[:, :, None], None)
    ours = family.encode_references(pipeline.vae, tensors.normalized(torch.from_numpy(np.array(image))[None]))
    torch.testing.assert_close(ours, theirs[:, :, 0])
    assert family.multiple == 32 and ours.shape[1:] == family.latent_shape(32, 64)


def test_qwen_image_21_draws_each_prompt_as_alone_on_white_and_with_the_steps_asked_for(tiny, tmp_path):
    model = changed(tiny("qwen-image21"), tmp_path, "model_index.json", sample_sigmas=[1.0, 0.9])
    family, pipeline = family_of(model), stock(model)
    prompts = ("a fox", "a <|image_pad|> dog, far longer", "a fox")
    requests = [
        sampling.SampleRequest(one, 0, (16, 16), Guidance(1), steps)
        for one, steps in zip(prompts, (2, 2, 1), strict=True)
    ]
    with recorded(pipeline.scheduler, "step") as steps:
        ours = sampling.generate(family, pipeline, requests)[0]
    assert len(steps) == 2 + 2 + 1
    (theirs,) = call(pipeline, "a fox", height=16, width=16)
    on_white = theirs[..., :3] * theirs[..., 3:] + 1 - theirs[..., 3:]
    assert (
        ours.mode == "RGB" and np.abs(np.asarray(ours) / 255 - on_white).max() < 2 / 255 and theirs[..., 3].min() < 0.9
    )


def test_chroma_draws_with_the_mask_that_it_trains_with(tiny):
    family, plain = family_of(tiny("chroma")), diffusers.ChromaPipeline.from_pretrained(tiny("chroma"))
    ours = family.pipeline({name: one for name, one in plain.components.items() if isinstance(one, torch.nn.Module)})
    options = {"height": 8, "width": 8, "num_inference_steps": 1, "guidance_scale": 1, "output_type": "latent"}
    torch.testing.assert_close(*(call(ours, max_sequence_length=length, **options) for length in (32, 64)))


def test_a_modular_export_names_its_own_parts_and_the_bases_others(tiny, tmp_path):
    model = changed(tiny("flux3-klein"), tmp_path, MODULAR, prompt_upsampler=[None, None, UPSAMPLER])
    (tmp_path / "export").mkdir()
    export.write_pipeline(family_of(model), {}, 16, tmp_path / "export")
    index = (tmp_path / "export" / MODULAR).read_text()
    assert json.loads(index)["prompt_upsampler"][2] == UPSAMPLER and str(tiny("flux3-klein")) not in index
    assert family_of(tmp_path / "export").shift(4, 4) == 6.93


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_code_on_a_modular_models_card_draws_what_the_run_does(tiny, photos, tmp_path, monkeypatch, method):
    base, settings = tiny("flux3-klein"), ("train.steps=1", "train.batch_size=2", "train.learning_rate=0.1")
    job = job_of(base, photos, tmp_path / "run", f"model.method={method}", "validation.inference_steps=1", *settings)
    run = train_here(job.replace({"validation.guidance_scale": 2}))
    code = re.search("```python(.*)```", (tmp_path / "run/model" / card.FILE).read_text(), re.DOTALL)[1]
    code = code.replace("path/to/this/model", str(tmp_path / "run/model")).replace(f"path/to/{base.name}", str(base))
    monkeypatch.chdir(tmp_path)
    with processors_without_torchvision():
        exec(code.replace("image = pipeline(", "image = pipeline(generator=torch.Generator().manual_seed(0),"), {})
    ours = run.sample(tmp_path / "pictures", ["a photograph"], count=1, seed=[0])[0]
    assert np.array_equal(Image.open(ours), Image.open(tmp_path / "sample.png"))


def test_a_modular_model_is_found_on_the_hub(tiny, tmp_path):
    with hub.server(tmp_path) as server:
        server.repositories["owner/modular"] = tiny("flux3-klein")
        family = family_of("owner/modular")
        assert family.templated("a fox") == family_of(tiny("flux3-klein")).templated("a fox")
        assert family.files.revision == hub.COMMIT
