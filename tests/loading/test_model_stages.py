"""Stages that run once for each sample: what they are given, what is kept, and what a run makes of it."""

import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from orchestrator import Job, JobError, RunError, Unusable
from orchestrator.api.inspection import NO_MODEL, config_of
from orchestrator.job import Stage
from orchestrator.job.code import Code
from orchestrator.loading.local import local_stream
from orchestrator.loading.model_stages import lookahead, store, work
from orchestrator.schedule import Cursor
from orchestrator.sources.stage_calls import load_stage
from orchestrator.storage import Location
from testing.helpers import (
    assert_within_rounding,
    captions,
    column,
    command_here,
    difference,
    inspected,
    job_for,
    picture,
    report,
    write,
    write_folder,
)
from testing.in_process import Listener, train_here


def note(log, *words):
    with open(log, "a") as file:
        file.writelines(f"{word}\n" for word in words)


def noted(log):
    """Since it was last asked."""
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    Path(log).write_text("")
    return Counter(lines)


class Captioner:
    def __init__(self, log):
        note(log, "made")
        self.log = log

    def __call__(self, image, id):
        note(self.log, *id)
        return [f"{name}, wide {one.width}, high {one.height}" for one, name in zip(image, id, strict=True)]


class Score:
    min_score = 8

    def __call__(self, id):
        return int(id[:3])


class Signature:
    batch_size, max_similarity = 4, 0.999

    def __call__(self, images):
        return np.stack([np.asarray(one.resize((4, 4)), float).flatten() - 128 for one in images])


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


@pytest.fixture
def captioner(log):
    return {"caption": Captioner, "batch_size": 4, "args": {"log": log}}


@pytest.fixture
def rows(tmp_path):
    """A function from data and stages to each draw's id and fields, with one cache."""

    def rows(data, *stages, epochs=1, cache=tmp_path / "cache", seed=0, **options):
        settings = {"path": data, "resolution": 16, "stages": list(stages), **options}
        train = {"epochs": epochs, "batch_size": 4, "micro_batch_size": 2, "seed": seed}
        config = config_of(Job(model={"path": NO_MODEL}, data=settings, train=train, cache={"path": cache}), True)
        found = []
        for micro_step in local_stream(config, Cursor()):
            if micro_step.error:
                raise micro_step.error
            batch = micro_step.batch
            found += [batch.row(row) | {"id": name} for row, name in enumerate(batch.ids if batch else ()) if name]
        return found

    return rows


def ids(rows):
    return [row["id"] for row in rows]


NAMES = [f"{number:03d}.png" for number in range(23)]


def test_a_class_is_made_once_and_sees_each_whole_picture_once_over_epochs_and_runs(rows, photos, captioner, log):
    first = rows(photos, captioner, epochs=3, flip=True)
    assert noted(log) == Counter([*NAMES, "made"]) and len(first) == 3 * 23
    assert {row["caption"] for row in first if row["id"] == "001.png"} == {"001.png, wide 72, high 40"}
    again = rows(photos, captioner | {"batch_size": 7, "actors": 3}, seed=1, resolution=32)
    assert not noted(log) and {row["caption"] for row in again} == {row["caption"] for row in first}
    assert "001.png, wide 36, high 20" in [row["caption"] for row in rows(photos, captioner | {"max_side": 36})]


def test_a_class_is_known_by_the_globals_that_it_uses_and_is_left_as_it_was():
    notebook = {"__name__": "__main__", "LEAST": 1, "model": 1}
    exec("class Keeps:\n model = None\n def __call__(self, id): return self.model or LEAST", notebook)
    digests = []
    for size, changes in enumerate(({}, {"model": 2}, {"LEAST": 2})):
        notebook |= changes
        notebook["Keeps"].batch_size = size
        digests.append(Code.of(notebook["Keeps"]).digest)
    assert digests[0] == digests[1] != digests[2] and notebook["Keeps"]()("") == 2


def test_a_class_attribute_that_is_no_setting_of_its_stage_counts_as_its_code():
    def version(kind, score):
        model = type("Model", (), {"min_score": score, "__call__": lambda self, image: 1})
        return load_stage(Stage(**{kind: model}))["version"]

    assert version("filter", 1) == version("filter", 2) and version("mask", 1) != version("mask", 2)


def test_only_a_changed_picture_or_a_damaged_file_is_done_again(rows, tmp_path, captioner, log):
    rows(data := write_folder(tmp_path / "data", 8), captioner)
    noted(log)
    write(data / "002.png", picture(99, (20, 30)))
    write(data / "003.txt", "a caption that the stage does not take")
    assert "002.png, wide 20, high 30" in [row["caption"] for row in rows(data, captioner)]
    assert noted(log) == {"002.png": 1}
    write(max((tmp_path / "cache/stages").glob("*/*.json.gz")), b"damaged")
    assert len(rows(data, captioner)) == 8 and noted(log) == {"002.png": 1}


def test_a_new_caption_gets_the_data_sets_options_and_its_dropout(rows, photos, captioner):
    options = {"trigger_word": "sks", "shuffle_tags": True, "keep_tags": 1, "caption_dropout": 0.2}
    found = [row for row in rows(photos, captioner, epochs=12, **options) if row["id"] == "001.png"]
    orders = {"sks, 001.png, wide 72, high 40", "sks, 001.png, high 40, wide 72"}
    assert {row["caption"] for row in found} == {"", *orders}


def test_the_order_of_the_list_holds_and_a_refused_sample_reaches_no_later_stage(rows, photos, captioner, log):
    stages = [
        {"filter": lambda image: image.width > image.height},
        captioner,
        {"filter": lambda caption: caption < "01"},
    ]
    found = rows(photos, *stages, {"caption": lambda caption: caption.upper()})
    assert sorted(row["caption"] for row in found) == [f"00{number}.PNG, WIDE 72, HIGH 40" for number in (1, 4, 7)]
    assert noted(log) == Counter(["made", *NAMES[1::3]])


def test_a_stage_with_variants_has_so_many_outcomes_and_a_class_that_augments_runs_at_each_draw(rows, photos):
    class Tint:
        def __call__(self, image):
            return Image.new("RGB", image.size, tuple(np.random.randint(256, size=3)))

    random = {"caption": lambda image, rng: str(rng.random()), "variants": 2}
    found = rows(photos, random, {"image": Tint}, epochs=5)
    assert 23 < len({row["caption"] for row in found}) <= 46
    assert len({row["image"].tobytes() for row in found}) == 5 * 23


def test_pictures_get_their_images_crop_and_flip_and_weights_multiply(rows, photos, tmp_path):
    stages = [{"image": lambda image: [ImageOps.invert(one) for one in image], "batch_size": 2}]
    stages += [{"control": lambda image: np.asarray(ImageOps.invert(image))}, {"weight": lambda width: width / 8}]
    stages += [{"mask": lambda image: np.asarray(image.resize((20, 20)))[..., 0] / 255}]
    options = {"crop": "random", "flip": True, "max_aspect": 1, "weight": 2}
    for _ in range(2):  # the second time from the files
        for row, plain in zip(rows(photos, *stages, **options), rows(photos, **options), strict=True):
            assert difference(row["control"], plain["image"]) < 1 > difference(255 - row["image"], plain["image"])
            assert difference(row["loss_mask"][..., 0], row["image"][..., 0]) < 3
            assert row["weights"] == Image.open(photos / row["id"]).width / 4
    assert len(list((tmp_path / "cache/stages").glob("*/*.png"))) == 3 * 23
    next((tmp_path / "cache/stages").glob("*/*.png")).unlink()
    assert len(rows(photos, *stages)) == 23


def test_a_controlnet_trains_on_a_stages_pictures_as_on_files(sd, tmp_path):
    data = write_folder(tmp_path / "data", 6)
    for file in data.glob("*.png"):
        write(tmp_path / "control" / file.name, ImageOps.invert(Image.open(file)))
    job = job_for(sd, data, tmp_path / "staged", "train.steps=2", "model.method=controlnet", "data.flip=true")
    paired = train_here(job.replace({"data.control": tmp_path / "control", "output": tmp_path / "paired"}))
    staged = job.replace({"data.stages": [{"control": ImageOps.invert}]})
    assert_within_rounding(train_here(staged), paired)
    with pytest.raises(JobError, match=r"control stage needs model\.method=controlnet"):
        train_here(staged.replace({"model.method": "lora", "output": tmp_path / "lora"}))


def test_refusals_shape_later_runs_and_never_the_one_under_way(ddpm, photos, tmp_path):
    def job(name, *overrides):
        plain = job_for(ddpm, photos, tmp_path / name, "train.epochs=2", *overrides)
        return plain.replace({"data.stages": [{"filter": Score}]})

    def sizes(run):
        return [len(step) for step in column(run, "samples")]

    train_here(job("stopped"), Listener(stop_after=2))
    whole = train_here(job("whole", f"cache.path={tmp_path / 'apart'}"))
    assert_within_rounding(train_here(job("stopped")), whole)  # though the cache now has refusals
    assert sum(sizes(whole)) == 2 * 15 and len(sizes(whole)) == 12

    later = train_here(job("later"))
    early = train_here(job("early").replace({"data.stages": [{"filter": lambda id: id >= "008"}]}))
    assert column(later, "samples") == column(early, "samples") and len(sizes(later)) < 12
    assert later.summary["filtered"] == whole.summary["filtered"] == 16
    train_here(job("uncached"), Listener(stop_after=2))
    shutil.rmtree(tmp_path / ".orchestrator-cache")
    assert_within_rounding(train_here(job("uncached")), later)


def test_a_run_keeps_its_refusals_through_a_mended_filter_and_a_move_and_holds_out_the_same(ddpm, tmp_path):
    def job(name, data, stage=Score):
        plain = job_for(ddpm, data, tmp_path / name, "train.epochs=2", "validation.holdout=8")
        return plain.replace({"data.stages": [{"filter": stage, "version": "auto" if data.name == "data" else "2"}]})

    data = write_folder(tmp_path / "data", 23)
    first, later = train_here(job("first", data)), train_here(job("later", data))
    assert first.metrics[0] == later.metrics[0] and "validation_loss" in first.metrics[0]
    assert ["smaller than train.batch_size" in str(run.summary["warnings"]) for run in (first, later)] == [True, False]
    train_here(job("mended", data), Listener(stop_after=1))
    mended = train_here(job("mended", data.rename(tmp_path / "moved")))
    assert_within_rounding(mended, later)
    assert any("Score has changed" in one for one in mended.summary["warnings"])
    with pytest.raises(JobError, match="refuse 8 of the 8 held-out samples"):
        train_here(job("none", tmp_path / "moved").replace({"data.stages.0.min_score": 99}))


def test_the_first_step_needs_few_captions_and_a_stream_that_is_dropped_loses_none(rows, tmp_path, captioner, log):
    for number in range(800):
        write(tmp_path / f"data/{number}.png", picture(0, (8, 8)))
    data = {"path": tmp_path / "data", "resolution": 8, "stages": [captioner]}
    job = Job(
        model={"path": NO_MODEL}, data=data, train={"steps": 999, "batch_size": 4}, cache={"path": tmp_path / "cache"}
    )
    next(one for one in local_stream(config_of(job, True), Cursor()) if one.has_samples)
    early = noted(log)
    rows(tmp_path / "data", captioner)
    assert len(early) < 80 and len(whole := early + noted(log)) == 801 and set(whole.values()) == {1}


@pytest.mark.parametrize(
    "later", [{"filter": lambda image: 1, "min_score": 0}, {"filter": lambda caption: caption.islower(), "actors": 1}]
)
def test_a_later_model_filter_leaves_a_caption_function_all_of_the_captions(rows, tmp_path, later):
    write(write_folder(tmp_path / "data", 1) / "000.txt", "One\nTwo\nThree")
    unchanged = {"caption": lambda caption, image: caption}
    for stages in ([{"caption": lambda caption: caption.lower()}, later], [unchanged]):
        found = {row["caption"] for row in rows(tmp_path / "data", *stages, epochs=20, caption_lines=True)}
        assert found == ({"One", "Two", "Three"} if stages == [unchanged] else {"one", "two", "three"})


def test_another_threshold_runs_no_model(rows, photos, log):
    def score(id):
        note(log, id)
        return np.float32(id[:3])

    assert [len(rows(photos, {"filter": score, "min_score": least})) for least in (20, 3)] == [3, 20]
    assert noted(log) == Counter(NAMES)


def test_of_duplicates_one_stays_and_only_that_is_captioned(rows, tmp_path, captioner, log):
    data = write_folder(tmp_path / "data", 12)
    for number in range(4):
        shutil.copy(data / f"{number:03d}.png", data / f"copy {number}.png")
    kept = Counter(ids(rows(data, {"filter": Signature}, captioner, epochs=2)))
    assert len(kept) == 12 and set(kept.values()) == {2} and noted(log) == Counter([*kept, "made"])
    assert all((f"{number:03d}.png" in kept) != (f"copy {number}.png" in kept) for number in range(4))
    assert set(ids(rows(data, {"filter": Signature}, seed=5))) == set(kept)
    # Neither a copy of the data nor a picture whose twin is gone loses out to what the cache remembers.
    assert len(rows(shutil.copytree(data, tmp_path / "copied"), {"filter": Signature})) == 12
    (data / next(name for name in ("000.png", "copy 0.png") if name in kept)).unlink()
    assert len(rows(data, {"filter": Signature})) == 12


def test_a_run_that_is_carried_on_remembers_which_duplicates_it_kept(ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 40)
    for number in range(40):
        shutil.copy(data / f"{number:03d}.png", data / f"copy {number}.png")
    job = job_for(ddpm, data, tmp_path / "run", "train.batch_size=8", "train.micro_batch_size=8", "train.steps=2")
    job = job.replace({"data.stages": [{"filter": Signature}]})
    train_here(job)
    write(data / "999.png", picture(999))
    seen = [name for step in column(train_here(job.replace({"train.epochs": 1})), "samples") for name in step]
    assert sorted(int(name.removeprefix("copy ")[:-4]) for name in seen if name != "999.png") == list(range(40))


def failing(how):
    def stage(id):
        if "013.png" not in id:
            return id
        return how(id)

    return {"caption": stage, "batch_size": 4}


def raising(error):
    def how(id):
        raise error

    return how


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (failing(lambda id: 1 / 0), r"raised ZeroDivisionError.* on 013.png\. "),
        (failing(raising(MemoryError())), "ran out of memory on 013.png. Lower its batch_size"),
        (failing(lambda id: id[1:]), "returned 0 results for 013.png"),
        (failing(lambda id: id[:1]), "returned 1 results for the batch of .*013.png.*here 4"),
        (failing(lambda id: "text"), "returned str for 013.png"),
        (failing(lambda id: [None] * len(id)), "returned NoneType for 013.png.*text"),
        ({"caption": Captioner}, "cannot be made.*'log'"),
        ({"caption": Captioner, "args": {"log": "/"}}, "raised IsADirectoryError.*on being made"),
        ({"filter": lambda id: [0.3] * len(id), "batch_size": 2}, "True or False, or give it a min_score"),
        ({"filter": lambda id: float("nan"), "min_score": 1}, "a finite number"),
        ({"filter": lambda id: [1.0] * (1 + (id < "01")), "max_similarity": 1}, "vectors of one length"),
        ({"filter": lambda id: True, "min_score": 5}, "a score, or remove its min_score"),
        ({"filter": type("Plural", (), {"__call__": lambda self, images: 1})}, "takes images, and has no batch_size"),
        ({"weight": lambda id: -1}, "from 0 up"),
        ({"mask": lambda image: np.asarray(image) * 2.0}, "of uint8 or from 0 to 1"),
        ({"image": lambda image: image.rotate(90, expand=True), "actors": 1}, "of the same shape"),
        ({"caption": str.upper, "min_score": 1}, "are for filters"),
        ({"image": ImageOps.mirror, "max_side": 64}, "is no model stage"),
    ],
)
def test_a_broken_model_stage_is_named_with_its_sample(rows, photos, stage, message):
    with pytest.raises(JobError, match=message):
        rows(photos, stage)


def test_unusable_skips_one_sample_of_a_batch_and_is_not_kept(rows, tmp_path, log):
    def stage(image, id):
        if "003.png" in id and Path(log).exists():
            raise Unusable("not yet")
        return id

    data = write_folder(tmp_path / "data", 8)
    write(data / "005.png", (data / "005.png").read_bytes()[:200])
    note(log)
    assert sorted(ids(rows(data, {"caption": stage, "batch_size": 4}))) == [NAMES[at] for at in (0, 1, 2, 4, 6, 7)]
    Path(log).unlink()
    assert "003.png" in ids(rows(data, {"caption": stage, "batch_size": 4}))


def test_the_steps_before_a_failing_sample_are_trained_and_saved(sd, photos, tmp_path):
    def job(name, how):
        return job_for(sd, photos, tmp_path / name, "train.epochs=1").replace({"data.stages": [failing(how)]})

    reference = train_here(job("reference", list))
    fatal = next(number for number, step in enumerate(column(reference, "samples")) if "013.png" in step)
    with pytest.raises(JobError, match=r"013\.png"):
        train_here(job("run", lambda id: 1 / 0))
    assert fatal > 0 and [int(one.name[-8:]) for one in (tmp_path / "run/checkpoints").iterdir()] == [fatal]
    assert_within_rounding(train_here(job("run", list).replace({"data.stages.0.batch_size": 2})), reference)


class Died(BaseException):
    """Stands for the end of an actor's process."""


class Remembering(work.Watchdog):
    def __init__(self):
        self.unfinished = {}

    @contextmanager
    def attempt(self, name, seconds):
        earlier = self.unfinished.pop(name, work.Attempts())
        try:
            yield earlier
        except Died as death:
            self.unfinished[name] = work.Attempts(earlier.number + 1, *death.args)
            raise


@pytest.mark.parametrize(
    ("dies", "timed_out", "message"),
    [
        (lambda id, _: "013.png" in id, True, r"did not return within 120 s on 013.png\. "),
        (lambda id, _: "013.png" in id, False, "crashed its process again and again on 013.png, "),
        (lambda id, _: len(id) > 1, False, "crashed its process again and again on the batch of"),
        (lambda id, deaths: len(id) > 1 and not deaths, True, None),
        (lambda id, deaths: "013.png" in id and not deaths, False, None),
    ],
    ids=["hangs", "crashes", "the batch crashes", "a batch is slow", "killed once"],
)
def test_a_restarted_actor_finds_the_sample_that_ended_it(rows, photos, monkeypatch, log, dies, timed_out, message):
    def stage(id):
        if dies(id, Path(log).exists()):
            note(log, "died")
            raise SystemError(timed_out)
        return id

    def dying(self, at, batch):
        try:
            call(self, at, batch)
        except JobError as error:
            raise Died(timed_out) from error

    def restarting(config, reader, pool):
        def run(chunk):
            for _ in range(5):
                try:
                    return work.StageWorker(config, reader, pool, watchdog)(chunk)
                except Died:
                    pass
            raise AssertionError("it never got through")

        return run

    watchdog, call = Remembering(), work.StageWorker._call
    monkeypatch.setattr(work.StageWorker, "_call", dying)
    monkeypatch.setattr(lookahead, "StageWorker", restarting)
    if message is None:
        assert len(rows(photos, {"caption": stage, "batch_size": 4})) == 23 and noted(log) == {"died": 1}
        return
    with pytest.raises(JobError, match=message):
        rows(photos, {"caption": stage, "batch_size": 4})


def test_actors_that_cannot_see_the_folder_leave_the_writing_to_the_scheduler(
    rows, photos, captioner, log, monkeypatch
):
    def elsewhere(config, reader, pool):
        return work.StageWorker(replace(config, outputs=[Location.parse(f"{log}-disk")]), reader, pool)

    monkeypatch.setattr(lookahead, "StageWorker", elsewhere)
    for _ in range(2):
        assert len(rows(photos, captioner, {"control": ImageOps.invert})) == 23
    assert noted(log) == Counter([*NAMES, "made"]) and not Path(f"{log}-disk").exists()


def test_outputs_are_kept_in_object_storage_and_small_files_are_joined(rows, photos, captioner, log, s3, monkeypatch):
    monkeypatch.setattr(store, "_JOINED_FILES", 4)
    stages = captioner | {"batch_size": 3}, {"mask": ImageOps.invert}
    first, again = (rows(photos, *stages, cache="s3://bucket/staged") for _ in range(2))
    assert noted(log) == Counter([*NAMES, "made"]) and difference(first[0]["loss_mask"], again[0]["loss_mask"]) == 0
    assert sum(one.path.endswith(".json.gz") for one in Location.parse("s3://bucket/staged/stages").walk()) == 2


def test_a_cache_that_cannot_be_written_costs_captions_only_time(rows, photos, captioner, monkeypatch, logged):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Location, "write", full)
    assert len(rows(photos, captioner)) == 23 and sum("cannot be kept" in line for line in logged) == 1
    with pytest.raises(RunError, match=r"No space left.*move cache\.path"):
        rows(photos, {"control": ImageOps.invert})


MINE = """
def describe(image, id):
    return f"größe {image.width} of {id}"

def score(width):
    return width
"""


def test_inspect_shows_what_each_stage_did(photos, tmp_path):
    mine = write(tmp_path / "mine.py", MINE)
    stages = f"data.stages=[{{caption: '{mine}:describe'}}, {{filter: '{mine}:score', min_score: 45}}]"
    found = inspected(photos, stages)
    assert found["001.png"]["caption"] == "größe 72 of 001.png" and "filter" in found["002.png"]["skipped"]
    assert found["002.png"]["stages"][1] == {"stage": f"{mine}:score", "kind": "filter", "output": 40, "refused": True}
    text = report(photos, stages)
    assert "mine.py:describe made 23 captions" in text and "score refused 7 of 23; from 40 to 72, median 48" in text


def test_captions_are_written_for_editing_and_an_edited_one_stays(tmp_path, capsys):
    data, mine = tmp_path / "data", write(tmp_path / "mine.py", MINE)
    names = ["a.png", "a.jpg", "deep/b.v2.png"]
    for name in names:
        write(data / name, picture(0))
    arguments = "inspect", data, f"data.stages=[{{caption: '{mine}:describe'}}]", "data.trigger_word=sks"
    assert command_here(*arguments, "--captions-to", data) == 0
    assert captions(data) == {name: f"größe 48 of {name}" for name in names}
    write(data / "deep/b.v2.txt", "edited")
    assert command_here(*arguments, "--captions-to", data) == 0
    assert captions(data)["deep/b.v2.png"] == "edited" and "Left 1 file there" in capsys.readouterr().out
    assert command_here("inspect", data, "--captions-to", data) == 2
