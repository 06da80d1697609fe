"""The ready stages on tiny random models, against transformers' own way to use each."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from orchestrator import JobError
from testing import stage_models
from testing.clip import tiny_clip
from testing.helpers import difference, inspected, write_folder


@pytest.fixture
def data(tmp_path):
    return write_folder(tmp_path / "data", 5)


def through(data, kind, name, model, keys="", args="", **options):
    stage = f"{{{kind}: 'orchestrator.stages:{name}', args: {{model: '{model}', {args}}}, {keys}}}"
    return inspected(data, f"data.stages=[{stage}]", **options)


def test_the_captioner_writes_what_the_model_generates_and_can_keep_a_written_caption(data, tmp_path):
    folder = stage_models.tiny_blip(tmp_path / "blip")
    model = transformers.BlipForConditionalGeneration.from_pretrained(folder)
    processor, expected = transformers.BlipProcessor.from_pretrained(folder), {}
    for file in data.glob("*.png"):
        (tokens,) = model.generate(**processor(Image.open(file), return_tensors="pt"), max_new_tokens=6)
        expected[file.name] = " ".join(processor.decode(tokens, skip_special_tokens=True).split())
    assert len(set(expected.values())) > 1
    for name in ("001.txt", "004.txt"):
        (data / name).unlink()
    written = {f"00{number}.png": f"picture {number}" for number in (0, 2, 3)}
    for args, wanted in (("", expected), ("keep_existing: true", expected | written)):
        rows = through(data, "caption", "Captioner", folder, args=f"max_new_tokens: 6, {args}")
        assert {name: row["caption"] for name, row in rows.items()} == wanted


def test_the_clip_score_is_the_models_cosine_similarity(data, tmp_path):
    folder, names = tiny_clip(tmp_path / "clip"), [f"00{number}.png" for number in range(5)]
    pixels = transformers.CLIPImageProcessorPil.from_pretrained(folder)([Image.open(data / name) for name in names])
    tokens = transformers.AutoTokenizer.from_pretrained(folder)([f"picture {number}" for number in range(5)])
    inputs = {name: torch.tensor(np.array(one)) for name, one in {**pixels, **tokens}.items()}
    outputs = transformers.CLIPModel.from_pretrained(folder)(**inputs)
    scores = (outputs.image_embeds * outputs.text_embeds).sum(-1).tolist()
    least = sum(sorted(scores)[1:3]) / 2
    rows = through(data, "filter", "ClipScore", folder, f"min_score: {least}")
    assert [rows[name]["stages"][0]["output"] for name in names] == pytest.approx(scores, abs=1e-4)
    assert [bool(rows[name]["skipped"]) for name in names] == [score < least for score in scores]


def test_a_near_duplicate_is_refused_and_its_original_named(data, tmp_path):
    Image.open(data / "000.png").resize((96, 96)).save(data / "larger.jpg", quality=98)
    rows = through(
        data, "filter", "NearDuplicates", stage_models.tiny_dinov2(tmp_path / "dino"), "max_similarity: 0.995"
    )
    assert [{name, row["stages"][0]["output"]} for name, row in rows.items() if row["skipped"]] == [
        {"000.png", "larger.jpg"}
    ]


def test_the_depth_map_is_the_pipelines(data, tmp_path):
    folder = stage_models.tiny_depth_anything(tmp_path / "depth")
    rows = through(data, "control", "Depth", folder, preview=tmp_path / "preview")
    depth = transformers.pipeline("depth-estimation", folder)(Image.open(data / "001.png"))["depth"]
    made = Image.open(rows["001.png"]["stages"][0]["output"])
    assert np.corrcoef(np.ravel(made), np.ravel(depth))[0, 1] > 0.95
    control = Image.open(rows["000.png"]["control_preview"]).convert("L")
    assert difference(control, Image.open(rows["000.png"]["stages"][0]["output"]).resize(control.size)) < 5


def test_a_model_that_cannot_be_had_is_named(data, tmp_path):
    shutil.copytree(data, tmp_path / "no-model")
    with pytest.raises(JobError, match=r"orchestrator.stages:Captioner raised .*no-model.* on being made"):
        through(data, "caption", "Captioner", tmp_path / "no-model")
