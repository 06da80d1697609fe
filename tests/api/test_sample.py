"""Sample pictures with their own settings: in validation, in `sample`, and on its sheet."""

import html
import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from PIL import Image

from orchestrator import JobError, Run
from orchestrator.api import sheet
from orchestrator.models import catalog, sampling, trainable
from orchestrator.models.family import Guidance
from orchestrator.runfolder import RunFolder, pictures
from orchestrator.storage import Location
from orchestrator.training import sample_requests
from testing.helpers import command_here, counting
from testing.in_process import train_here
from testing.pipelines import job_of, stock
from tests.models.fixtures import least_ddpm, least_sd  # noqa: F401

SHORT = ("train.steps=2", "train.snapshot_every=1", "train.learning_rate=0.05", "validation.inference_steps=1")
FOX = {"prompt": "a fox 狐", "negative_prompt": "dull", "size": "32x16", "seed": 7}
PROMPTS = ["a", FOX | {"lora_strength": 0.5}, FOX | {"lora_strength": 0}]


@pytest.fixture(scope="module")
def lora(least_sd, photos, tmp_path_factory):  # noqa: F811
    more = ("model.lora.text_encoder=true", "validation.every=1")
    job = job_of(least_sd, photos, tmp_path_factory.mktemp("lora") / "run", *SHORT, *more)
    return train_here(job.replace({"validation.prompts": PROMPTS}))


def pixels(image):
    return np.asarray(image if isinstance(image, Image.Image) else Image.open(image), float)


def same(one, other):
    """A batch's rounding may move a value by one."""
    return np.abs(pixels(one) - pixels(other)).max() <= 1


def by_diffusers(pipeline, file, **options):
    """From nothing but the file's text chunks."""
    notes = {key: str(one) for key, one in Image.open(file).text.items()}
    options |= {key: int(notes[key]) for key in ("width", "height")} | {"negative_prompt": notes.get("negative_prompt")}
    options |= {"num_inference_steps": int(notes["inference_steps"]), "guidance_scale": float(notes["guidance_scale"])}
    return pipeline(notes["prompt"], generator=torch.Generator().manual_seed(int(notes["seed"])), **options).images[0]


def test_a_validation_keeps_each_picture_with_the_settings_that_draw_it_again(lora, tmp_path):
    folder, place = RunFolder(Location.parse(lora.path)), Path(lora.path, "samples/step-00000002")
    kept, pipeline = pictures.read(folder, 2), stock(lora.job.model.path)
    assert pictures.steps(folder) == [0, 1, 2] and lora.grid().size == (16 + 2 * 34, 16)
    assert [(one.lora_strength, one.width) for one in kept] == [(1, 16), (0.5, 32), (0, 32)]
    assert same(place / "002.png", by_diffusers(pipeline, place / "002.png"))
    assert not same(place / "001.png", place / "002.png")
    pipeline.load_lora_weights(Path(lora.path, "model"), adapter_name="ours")
    settings = [{key: value for key, value in asdict(one).items() if key not in ("file", "fps")} for one in kept]
    for one, again in zip(kept, lora.sample(tmp_path, settings, count=1), strict=False):
        pipeline.set_adapters("ours", one.lora_strength)
        assert same(place / one.file, by_diffusers(pipeline, place / one.file)) and same(place / one.file, again)


def test_step_0_is_the_base(lora, tmp_path):
    drawn, _ = lora.sample(tmp_path, FOX, count=1, step="0")
    assert Image.open(drawn).text["step"] == "base" and same(drawn, by_diffusers(stock(lora.job.model.path), drawn))
    assert not same(drawn, lora.sample(tmp_path, FOX, count=1)[0])


def test_text_that_was_not_decoded_is_refused_before_anything_is_made(lora, tmp_path):
    bad = "a \udcff"
    for given in ({"prompts": [bad]}, {"prompts": {"prompt": bad}}, {"negative_prompt": [bad]}):
        with pytest.raises(JobError, match=r"'a \\udcff' is not valid text: character 3.*UTF-8"):
            lora.sample(tmp_path / "new", **given)
    assert not (tmp_path / "new").exists()


def test_the_command_that_a_report_without_pictures_suggests_draws_some(lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(lora.path, "a run", ignore=shutil.ignore_patterns("samples"))
    page = Path(Run("a run").report()).read_text()
    (command,) = re.findall(r"<code>orchestrator (.*?)</code>", page)
    assert command_here(*shlex.split(html.unescape(command))) == 0 and len(list(Path("samples").iterdir())) == 13


def test_a_strength_never_reaches_training(lora, tmp_path):
    plain = train_here(lora.job.replace({"validation.prompts": [], "output": str(tmp_path / "plain")}))
    assert [one.get("loss") for one in plain.metrics if one["step"]] == [one["loss"] for one in lora.metrics[-2:]]
    pipeline = lora.pipeline()
    family = catalog.identify(lora.job.model)
    layers = [one for one in pipeline.unet.modules() if hasattr(one, "lora_A")]
    with pytest.raises(ValueError, match="divisible by 8"):
        sampling.generate(family, pipeline, [sampling.SampleRequest("a", 0, (16, 17), Guidance(1), 1, 0.0)])
    assert {one.scaling["default"] for one in layers} == {1}


def test_options_are_for_all_prompts_or_for_each(lora, tmp_path, capsys):
    def notes(*options, keys=("prompt", "seed", "width", "negative_prompt", "lora_strength")):
        capsys.readouterr()
        assert command_here("sample", lora.path, "--to", tmp_path, "--count", 1, "--json", *options) == 0
        files = json.loads(capsys.readouterr().out)["files"][:-1]
        return [tuple(map(Image.open(file).text.get, keys)) for file in files]

    each = ("--prompt=a", "--prompt=b", "--seed=3", "--seed=4", "--negative-prompt=", "--negative-prompt=dull")
    assert notes(*each, "--size=24x8", "--lora-strength=-1") == [
        ("a", "3", "24", None, "-1.0"),
        ("b", "4", "24", "dull", "-1.0"),
    ]
    first, *own = notes("--size=16x16")
    assert own == [(FOX["prompt"], "7", "16", "dull", strength) for strength in ("0.5", "0.0")]
    assert notes("--prompt=a", "--exact-seed", first[1]) == [first]
    assert len({*notes("--seed=7", keys=["seed"]), ("7",), first[1:2]}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": ["16x16"] * 2}, "--size is given 2 times for 3 prompts"),
        ({"size": (20, 16)}, "cannot draw 20x16.*Try 24x16"),
        ({"size": "wide"}, "as in 768x512"),
        ({"seed": [-1]}, "^seed is -1"),
        ({"step": "last"}, "a list such as 500,1000, or all"),
        ({"step": "1,5"}, "no whole snapshot or checkpoint of step 5"),
        ({"step": "all", "count": 50}, "150 rows and 3 columns.*Lower --count"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_drawn(lora, tmp_path, options, message):
    with pytest.raises(JobError, match=message):
        lora.sample(tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["lora", "full", "controlnet"])
def test_a_sheet_has_the_base_and_each_step_from_one_loading(lora, sd, photos, tmp_path, method):
    base, controls = (sd, [str(photos / "000.png")]) if method == "controlnet" else (lora.job.model.path, [])
    more = (f"model.method={method}", *["data.conditioning=gray"] * len(controls))
    run = lora if method == "lora" else train_here(job_of(base, photos, tmp_path / "run", *SHORT, *more))
    with counting(trainable, "load") as loads:
        *files, last = run.sample(tmp_path / "out", FOX, count=1, step="all", controls=controls)
    assert [one.name for one in files] == ["base-000.png", "step-00000001-000.png", "step-00000002-000.png"]
    assert loads.call_count == 1 and not same(files[0], files[1]) and not same(files[1], files[2])
    assert same(files[0], by_diffusers(stock(base), files[0]))
    assert same(files[1], run.sample(tmp_path / "one", FOX, count=1, step=1, controls=controls)[0])
    page = pixels(last).astype(np.uint8)
    shown = [pixels(one).astype(np.uint8).repeat(4, 1)[0].tobytes() for one in files]
    assert 0 < page.tobytes().find(shown[0]) < page.tobytes().find(shown[1]) < page.tobytes().find(shown[2])
    if method == "controlnet":
        controlnet = diffusers.ControlNetModel.from_pretrained(tmp_path / "run/model")
        pipeline = stock(base, diffusers.StableDiffusionControlNetPipeline, controlnet=controlnet)
        hint = sample_requests.control_image(controls[0], (32, 16), "gray")
        assert hint.size == (32, 16) and same(files[2], by_diffusers(pipeline, files[2], image=hint))
    if method != "lora":
        with pytest.raises(JobError, match=f"is for a LoRA, and model.method is {method}"):
            run.sample(tmp_path / "one", "a", lora_strength=0.5, controls=controls)


def test_a_sheet_is_the_same_where_weights_are_offloaded(lora, tmp_path, monkeypatch, logged):
    plain, forward = lora.sample(tmp_path / "plain", FOX, count=1, step=[2]), BasicTransformerBlock.forward

    def failing(self, *given, **named):
        if not any("offloaded" in one for one in logged):
            raise torch.OutOfMemoryError
        return forward(self, *given, **named)

    monkeypatch.setattr(BasicTransformerBlock, "forward", failing)
    small = lora.sample(tmp_path / "small", FOX, count=1, step=[2])
    assert [one.read_bytes() for one in small] == [one.read_bytes() for one in plain]


def test_a_sheet_of_all_steps_leaves_a_damaged_one_out(lora, tmp_path, logged):
    copy = shutil.copytree(lora.path, tmp_path / "run")
    for file in copy.glob("*/*00001/*.safetensors"):
        file.write_bytes(b"")
    files = Run(copy).sample(tmp_path / "out", "a", count=1, step="all")
    assert [one.name for one in files] == ["base-000.png", "step-00000002-000.png", "sheet-000.png"]
    assert any("leaves out step 1" in one for one in logged)


def test_a_label_stays_beside_its_pictures_whatever_the_text():
    for text in ("W" * 5000, "狐の絵 " * 200, "ثعلب\n\t🦊 Лиса\x00"):
        page = sheet.Sheet([sampling.SampleRequest(text, 2**63, (1024, 64), Guidance(2, text), 1)] * 2, 1)
        page.add("base", [Image.new("RGB", (1024, 64), "red")] * 2)
        drawn = pixels(page.image())
        (top, *_), (left, *_) = np.nonzero((drawn == (255, 0, 0)).all(2))
        assert (drawn[top:, :left] < 100).all(2).sum() > 100
        assert (drawn[top:, left - 4 :, 0] == 255).all()


def test_a_merged_export_is_drawn_at_another_strength_and_size(least_ddpm, photos, tmp_path):  # noqa: F811
    more = ("model.method=lora", "model.lora.targets=conv1", "validation.images=1", "validation.size=32x16")
    run = train_here(job_of(least_ddpm, photos, tmp_path / "run", *SHORT, *more, "validation.seed=5"))
    base, trained = (run.sample(tmp_path / "out", count=1, lora_strength=one)[0] for one in (0, 1))
    assert run.grid().size == (32, 16) and same(base, run.grid(0))
    assert same(trained, run.grid(2)) and not same(base, trained)


def test_a_step_that_is_validated_again_replaces_its_pictures(s3):
    folder = RunFolder(Location.parse("s3://bucket/pictures"))
    settings = sampling.SampleRequest("a", 0, (8, 8), Guidance(1), 1).settings
    pictures.write(folder, 5, [settings] * 3, lambda _: b"old")
    with pytest.raises(ZeroDivisionError):
        pictures.write(folder, 5, [settings] * 2, lambda number: b"%d" % (1 // number))
    assert pictures.steps(folder) == []
    pictures.write(folder, 5, [settings | {"seed": 1}], lambda _: b"new")
    assert {one.path for one in pictures.location(folder, 5).walk()} == {"000.png", pictures.INDEX}
    assert [one.seed for one in pictures.read(folder, 5)] == [1]


def test_pictures_that_cannot_be_saved_stop_no_run(least_ddpm, photos, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(pictures, "INDEX", "x" * 300)
    run = train_here(job_of(least_ddpm, photos, tmp_path / "run", *SHORT, "validation.images=1"))
    assert run.summary["status"] == "finished" and (tmp_path / "run/samples/before-after.png").exists()
    assert any("single sample pictures could not be saved (File name too long)" in one for one in run.warnings)
