"""Sample pictures that are drawn from references: in validation, in `sample`, on its sheet and on the pages."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orchestrator
from orchestrator import Job, JobError
from orchestrator.models import catalog, sampling
from orchestrator.runfolder import RunFolder, origin, pictures
from orchestrator.runfolder.folder import stored_settings
from orchestrator.storage import Location
from orchestrator.training import sample_requests
from testing.helpers import command_here, picture, write
from testing.in_process import train_here
from testing.pipelines import job_of

PROMPTS = ["all", {"prompt": "two", "references": ["red.png", "wide.png"]}, {"prompt": "none", "references": []}]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    write(folder / "wide.png", picture(1, (400, 100)))
    write(folder / "cut.png", (folder / "wide.png").read_bytes()[:200])
    Image.new("RGB", (50, 50), "red").save(folder / "red.png")
    return folder


@pytest.fixture(scope="module")
def run(tiny, photos, files):
    more = ("train.steps=1", "train.batch_size=2", "validation.inference_steps=1", "validation.guidance_scale=1")
    job = job_of(tiny("flux2-klein"), photos, files / "run", *more, "validation.references=wide.png")
    with chdir(files):
        return train_here(job.replace({"validation.prompts": PROMPTS}))


def test_a_picture_takes_its_first_references_shape_and_the_run_keeps_what_the_pipeline_got(run, files):
    folder = RunFolder(Location.parse(run.path))
    kept = pictures.read(folder, 1)
    sizes = [[Image.open(pictures.reference(folder, name).path).size for name in one.references] for one in kept]
    assert [(one.width, one.height) for one in kept] == [(32, 8), (16, 16), (16, 16)]
    assert sizes == [[(32, 8)], [(16, 16), (32, 8)], []] and len(list(files.glob("run/samples/references/*"))) == 2
    assert run.job.validation.references == [str(files / "wide.png")]
    assert run.job.validation.prompts[1].references == [str(files / "red.png"), str(files / "wide.png")]


def test_sample_draws_a_picture_again_from_its_notes_and_another_from_other_references(run, files, tmp_path):
    notes = (kept := Image.open(files / "run/samples/step-00000001/001.png")).text
    arguments = ("sample", run.path, "--to", tmp_path, "--count=1", "--prompt=two", "--exact-seed", notes["seed"])
    assert command_here(*arguments, *(f"--reference={one}" for one in json.loads(notes["references"]))) == 0
    assert np.array_equal(Image.open(tmp_path / "sample-000.png"), kept)
    each = [[files / "red.png"], [files / "wide.png"]]
    *drawn, _ = run.sample(tmp_path, ["two", "two"], count=1, seed=[int(notes["seed"])], references=each)
    assert [Image.open(one).size for one in drawn] == [(16, 16), (32, 8)]
    assert not np.array_equal(Image.open(drawn[0]), kept)


def test_a_branch_has_the_references_of_the_pictures_that_it_copies(run, tmp_path):
    origin.copy_history(
        RunFolder(Location.parse(run.path)), branch := RunFolder(Location.parse(str(tmp_path))), 1, True
    )
    assert [pictures.reference(branch, name).exists() for name in pictures.read(branch, 1)[1].references] == [True] * 2


def test_the_sheet_has_a_column_of_references(run, files, tmp_path):
    options = {"count": 1, "step": [1]}
    red, plain = (
        Image.open(run.sample(tmp_path, "a", references=one, **options)[-1]) for one in (files / "red.png", [])
    )
    assert red.width > plain.width + 128 and (np.asarray(red) == (255, 0, 0)).all(2).sum() == 128 * 128


def test_the_pages_show_the_references_and_pair_pictures_by_their_pixels(run, files, tmp_path):
    def shown(page):
        return re.findall(r'<img [^>]*width="(\d+)"[^>]*alt="(Reference[^"]*)"', page)

    expected = [("32", "Reference"), ("16", "Reference 1"), ("32", "Reference 2")]
    assert shown(Path(run.report()).read_text()) == expected
    other = shutil.copytree(run.path, tmp_path / "other")
    shutil.rmtree(other / "samples/references")
    comparison = orchestrator.compare(other, run.path)
    assert shown(page := Path(comparison.report(tmp_path)).read_text()) == expected and "Not drawn by" not in page
    assert len(shown(comparison._repr_html_())) == 3
    assert "Missing or damaged" in Path(orchestrator.Run(other).report()).read_text()


@pytest.mark.parametrize(
    ("settings", "own", "size", "reference"),
    [
        ({}, {}, (64, 16), (64, 16)),
        ({"data.reference_resolution": 16}, {}, (64, 16), (32, 8)),
        ({}, {"width": 160, "height": 40}, (160, 40), (160, 40)),
        ({}, {"width": 64, "height": 64}, (64, 64), (128, 32)),
    ],
)
def test_a_reference_has_the_size_that_training_gives_it_beside_that_picture(run, settings, own, size, reference):
    job = run.job.replace({"data.resolution": 32} | settings)
    wanted = [job.validation.pictures[0] | own]
    [request] = sample_requests.build(job, catalog.identify(job.model), wanted, (), 1, lambda *_: 0)
    assert (request.size, request.reference_images[0].size) == (size, reference)


def test_sharded_ranks_make_the_same_passes_for_pictures_with_references(run):
    requests = sample_requests.build(
        run.job, catalog.identify(run.job.model), run.job.validation.pictures[1:], (), 1, max
    )
    assert sampling.shares(requests, 2, sharded=True) == [[0, 1], [0, 1]]


@pytest.mark.parametrize(
    ("name", "references", "message"),
    [
        ("flux-kontext", ["absent.png"], r"The reference .*absent\.png cannot be used"),
        ("flux-kontext", ["cut.png"], r"The reference .*cut\.png cannot be used"),
        ("flux-kontext", ["."], "cannot be used"),
        ("flux-kontext", ["red.png"] * 2, "takes 1 reference for a picture, and the prompt has 2"),
        ("flux2-klein", ["red.png"] * 11, "11 references are over the limit of 10"),
        ("flux", ["red.png"], r"FLUX\.1 takes no references"),
        ("qwen-image-edit", [], "the prompt has no reference"),
    ],
)
def test_references_that_cannot_be_used_are_refused_before_training(
    tiny, photos, files, tmp_path, name, references, message
):
    job = job_of(tiny(name), photos, tmp_path / "run", *[f"data.references={files}"] * (name == "qwen-image-edit"))
    with chdir(files), pytest.raises(JobError, match=message):
        train_here(job.replace({"validation.prompts": [{"prompt": "a", "references": references}]}))
    assert not list(tmp_path.iterdir())


def test_stored_settings_have_no_credentials_of_references():
    address = "https://user:secret@example.com/a.png?token=secret"
    validation = {"references": address, "prompts": {"prompt": "a", "references": [address]}}
    job = Job.from_dict({"model": {"path": "m"}, "data": {"path": "d"}, "validation": validation})
    stored = json.dumps(stored_settings(job))
    assert "secret" not in stored and stored.count("example.com/a.png") == 2
