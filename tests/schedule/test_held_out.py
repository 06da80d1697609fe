"""`validation.data`: it reaches the workers as a holdout does, and leaves the training as it is."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from orchestrator import JobError
from orchestrator.api.caching import drain
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager
from orchestrator.driver import held_out, prepare
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.schedule import Cursor
from testing import datasets_on_disk
from testing.helpers import SHAPES, column, encoded, picture, weights_of, write, write_folder
from testing.in_process import train_here
from testing.pipelines import untracked
from tests.models.fixtures import least_sd  # noqa: F401

ITEMS = [(encoded(picture(100 + at, SHAPES[at % 3]), "JPEG"), f"unseen {at}") for at in range(5)]


@pytest.fixture
def job(least_sd, tmp_path):  # noqa: F811
    """Eight pictures in `data`, and five others in `held`."""
    write_folder(tmp_path / "data", 8)
    datasets_on_disk.folder(tmp_path / "held", ITEMS)

    def make(*overrides, held=tmp_path / "held", data=tmp_path / "data", output="run"):
        return untracked(
            least_sd, data, tmp_path / output, "data.resolution=16", f"validation.data={held or ''}", *overrides
        )

    return make


def prepared(job):
    return prepare.prepare(job, prepare.output_of(job, fresh=False))


def streamed(job):
    """The held-out ids with their captions, the training's ids in order, and its remarks."""
    held, trained, remarks = {}, [], {}
    for one in local_stream(prepared(job).stream, Cursor()):
        if one.error:
            raise one.error
        pairs = [pair for pair in zip(one.batch.ids, one.batch.captions, strict=True) if pair[0]] if one.batch else []
        if one.step:
            trained += [name for name, _ in pairs]
            remarks |= one.step.findings.remarks
        else:
            assert not trained and not held.keys() & dict(pairs)
            held |= pairs
    return held, trained, remarks


@pytest.mark.parametrize("format", ["folder", "table", "parquet", "compressed_tars", "lmdb"])
def test_each_sample_of_any_format_comes_once_before_the_same_steps(job, tmp_path, format):
    path = datasets_on_disk.WRITERS[format](tmp_path / "own", ITEMS, 2)
    options = ("data.trigger_word=sks", "data.repeats=2", "data.caption_dropout=0.5", "data.window_samples=3")
    held, trained, remarks = streamed(job(*options, held=path))
    assert sorted(held.values()) == [f"sks, {caption}" for _, caption in ITEMS] and not remarks
    assert all(name.startswith("validation.data/") for name in held)
    assert trained == streamed(job(*options, held=None))[1]


def test_it_is_captioned_as_the_subject_is_unless_it_says_otherwise(job, tmp_path):
    others = write_folder(tmp_path / "class", 2)
    sets = [{"path": tmp_path / "data", "caption_prefix": "A"}, {"path": others, "regularization": True}]
    held, trained, _ = streamed(job(data=sets))
    assert set(held.values()) == {f"A {caption}" for _, caption in ITEMS}
    assert trained == streamed(job(data=sets, held=None))[1]
    held, *_ = streamed(job(data=sets, held=f"{{path: {tmp_path / 'held'}, caption_prefix: ''}}"))
    assert set(held.values()) == {caption for _, caption in ITEMS}


def test_it_takes_no_split_from_the_training_data(job, tmp_path):
    write_folder(tmp_path / "both/train", 2)
    datasets_on_disk.folder(tmp_path / "both/test", ITEMS[:3])
    assert len(streamed(job("data.split=train", data=tmp_path / "both"))[0]) == 5
    other_split = f"{{path: {tmp_path / 'both'}, split: test}}"
    assert len(streamed(job("data.split=train", data=tmp_path / "both", held=other_split))[0]) == 3


def test_it_can_be_added_changed_and_removed_and_the_weights_are_those_without_it(job, tmp_path):
    other = datasets_on_disk.compressed_tars(tmp_path / "other", ITEMS[:2], 2)
    uncached = "cache.enabled=false"
    reference = train_here(job(uncached, "train.steps=4", held=None, output="reference"))
    for steps, held in enumerate([tmp_path / "held", other, None, tmp_path / "held"], start=1):
        run = train_here(job(uncached, f"train.steps={steps}", held=held))
        if steps == 1:
            assert len(column(run, "validation_loss")) == 2
    assert torch.equal(weights_of(run), weights_of(reference)) and column(run, "samples") == column(
        reference, "samples"
    )
    folders = [tmp_path / "run", tmp_path / "reference"]
    assert len({(folder / "listing.json.gz").read_bytes() for folder in folders}) == 1
    own, theirs = (json.loads(next(folder.glob("checkpoints/*4/data.json")).read_text()) for folder in folders)
    assert own | {"warnings": []} == theirs and run.summary["listed"] == 8


def test_an_edit_in_place_is_warned_of_when_the_run_is_carried_on(job, tmp_path):
    train_here(job("train.steps=1"))
    assert not prepared(job("train.steps=2")).stream.state.warnings
    (tmp_path / "held/000000.jpg").unlink()
    assert "validation.data has other samples" in prepared(job("train.steps=2")).stream.state.warnings[0]


def test_a_restart_keeps_it_and_a_new_listing_takes_it_as_it_is_now(job, tmp_path):
    prepare.begin(config := prepared(job()))
    (tmp_path / "held/000000.jpg").unlink()
    kept, anew = prepare.restarted(config).stream, prepare.restarted(config, relist=True).stream
    assert (kept.held_out.usable, anew.held_out.usable) == (5, 4)
    assert len(kept.data.sets) == len(anew.data.sets) == len(anew.listing.datasets) == 2
    assert anew.listing.key == prepared(job(held=None, output="other")).stream.listing.key


def test_filling_the_cache_schedules_it(job):
    stream = prepare.with_encoding(prepare.prepare_trial(job("cache.write=always")), False).stream
    cache = Cache(stream.cache, CacheManager(stream.cache))
    encoder = Encoder(stream.family, stream.precisions, torch.device("cpu"), cache)
    micro_steps = local_stream(replace(stream, filling=True), Cursor(), cache=cache)
    assert drain((encoder.complete(one, True) for one in micro_steps), cache)["captions_encoded"] == 8 + 5
    assert train_here(job()).summary["images_encoded"] == 0


def test_its_path_is_stored_absolute_and_without_credentials(job, tmp_path, web, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert prepared(job(held="held")).job.validation.data.path == str(tmp_path / "held")
    datasets_on_disk.tars(web.folder / "own", ITEMS, 5)
    address = web.url.replace("://", "://me:hunter2@") + "/own/00000.tar?signature=hunter2"
    prepare.begin(config := prepared(job(held=address)))
    stored = (tmp_path / "run/job.yaml").read_text()
    assert config.stream.held_out.usable == 5 and "own/00000.tar" in stored and "hunter2" not in stored


def test_its_unusable_samples_are_named(job, tmp_path, logged):
    write(tmp_path / "held/000003.jpg", "no picture")
    prepare.describe(prepared(job()))
    assert any(one.startswith("Warning: Skipped 1 sample of validation.data: 000003.jpg: ") for one in logged)
    assert len(streamed(job())[0]) == 4


@pytest.mark.parametrize("format", ["folder", "parquet", "tars"])
def test_a_copy_among_the_training_data_is_warned_of(job, tmp_path, format):
    items = [(encoded(picture(7), "JPEG"), "its own"), (ITEMS[2][0], "captioned anew")]
    ((remark, example),) = streamed(job(data=datasets_on_disk.WRITERS[format](tmp_path / "own", items, 2)))[2].items()
    assert "also in validation.data" in remark and example.partition(" in ")[0].removesuffix(".jpg").endswith("1")


def test_pictures_that_only_have_the_same_size_are_no_copies(job, tmp_path):
    for seed, folder in enumerate(("data", "held")):
        write(tmp_path / folder / "same.bmp", encoded(picture(seed), "BMP"))
    assert not streamed(job())[2]


def test_files_of_the_training_data_are_refused(job, tmp_path):
    inside = shutil.move(tmp_path / "held", tmp_path / "data/held")
    (link := tmp_path / "link").symlink_to(inside)
    table = write(tmp_path / "list.csv", f"path,caption\n{tmp_path / 'data/003.png'},three\n")
    tars = datasets_on_disk.tars(tmp_path / "tars", ITEMS, 2)
    for data, held, named in [
        (tmp_path / "data", inside, "5 files of it .held/000000.jpg"),
        (tmp_path / "data", link, "5 files"),
        (tmp_path / "data", table, "1 file of it .003.png"),
        (tars, tars / "00001.tar", "1 file of it .00001.tar"),
    ]:
        with pytest.raises(JobError, match=f"would be trained on: .* {named}"):
            prepared(job(data=data, held=held))
    assert len(streamed(job(data=tmp_path / "data/*.png", held=inside))[0]) == 5


def test_a_controlnet_does_not_give_it_the_training_samples_controls(job, tmp_path):
    edges, own = write_folder(tmp_path / "edges", 8), tmp_path / "own"
    write(own / "001.png", picture(50))
    options = ("model.method=controlnet", "data.default_caption=a")
    with pytest.raises(JobError, match=r"001.png have the same control image.*Set validation.data.control"):
        prepared(job(*options, f"data.control={edges}", held=own))
    computed = prepared(job(*options, f"data.control={edges}", held=f"{{path: {own}, conditioning: gray}}"))
    first = next(local_stream(computed.stream, Cursor()))
    assert first.step is None and first.batch.arrays["control"][0].any()


def test_what_cannot_be_used_is_refused_before_the_start(job, tmp_path, monkeypatch):
    held = tmp_path / "held"
    write(tmp_path / "bare/a.png", picture(50))
    write(tmp_path / "broken/a.png", "no picture")
    for refused, message in [
        (job("validation.holdout=2"), "not both"),
        (job(held=tmp_path / "nowhere"), "^validation.data does not exist"),
        (job(held=tmp_path / "bare"), "needs captions.*validation.data.default_caption"),
        (job(held=tmp_path / "broken"), "No sample in validation.data can be used .a.png"),
        (job(held=f"{{path: {held}, repeats: 2}}"), "validation.data.repeats has no effect"),
        (job(held=f"{{path: {held}, conditioning: gray}}"), "Only a ControlNet"),
    ]:
        with pytest.raises(JobError, match=message):
            prepared(refused)
    monkeypatch.setattr(held_out, "MAX_BYTES", 1000)
    with pytest.raises(JobError, match=r"has 5 samples.*the limit is 1"):
        prepared(job())
    assert not (tmp_path / "run").exists()
