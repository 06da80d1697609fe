"""Users' functions as stages: what they see, what they change, and what the cache makes of them."""

import pickle
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from orchestrator import Job, JobError, Unusable
from orchestrator.api.inspection import NO_MODEL, config_of
from orchestrator.errors import Outage
from orchestrator.job.code import Code
from orchestrator.loading.local import local_stream
from orchestrator.models.methods.lora import LoRA
from orchestrator.schedule import Cursor
from orchestrator.sources.stage_calls import blamed
from orchestrator.storage import Location
from orchestrator.training.step import TrainStep
from testing.helpers import assert_within_rounding, column, inspected, job_for, report, write, write_folder
from testing.in_process import train_here

MINE = """
import random
from PIL import ImageEnhance
from helper_of_mine import LEAST

def jitter(image, strength=0.5):
    return ImageEnhance.Brightness(image).enhance(LEAST + strength * random.random())

def is_square(width, height):
    return width == height

def shout(caption):
    return caption.upper()
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "helper_of_mine", raising=False)
    write(tmp_path / "code/helper_of_mine.py", "LEAST = 0.5")
    return write(tmp_path / "code/mine.py", MINE)


def streamed(data, *stages, workers=1, **options):
    """Each draw's id, caption and pixels, in the order of training."""
    settings = {"path": data, "resolution": 16, "stages": list(stages), **options}
    train = {"epochs": 4, "batch_size": 4, "micro_batch_size": 2}
    config = config_of(Job(model={"path": NO_MODEL}, data=settings, train=train), keep_index=False)
    micro_steps = [
        micro_step for rank in range(workers) for micro_step in local_stream(config, Cursor(), rank, workers)
    ]
    for error in filter(None, (micro_step.error for micro_step in micro_steps)):
        raise error
    batches = [
        micro_step.batch
        for micro_step in sorted(micro_steps, key=lambda micro_step: micro_step.place)
        if micro_step.batch
    ]
    return [
        (name, batch.captions[row], batch.arrays["image"][row].tobytes())
        for batch in batches
        for row, name in enumerate(batch.ids)
        if name
    ]


def tint(image, rng):
    return Image.new("RGB", image.size, (random.randrange(256), np.random.randint(256), int(rng.integers(256))))


def test_randomness_depends_on_the_draw_and_not_on_the_workers(photos):
    fresh, two = (streamed(photos, {"image": tint, "variants": variants}) for variants in (None, 2))
    assert fresh == streamed(photos, {"image": tint}, workers=2)
    assert len(set(fresh)) == 4 * 23 and 23 < len(set(two)) <= 2 * 23


@pytest.mark.parametrize("drawing", [(LoRA, "build"), (TrainStep, "loss_sum")], ids=["weights", "dropout"])
def test_a_stage_in_another_thread_does_not_change_what_the_model_draws(ddpm, photos, tmp_path, monkeypatch, drawing):
    def run(name):
        overrides = "train.steps=1", "model.method=lora", "model.lora.dropout=0.5"
        return train_here(job_for(ddpm, photos, tmp_path / name, *overrides))

    def stage():
        with blamed("A stage", "a sample", seed=1):
            pass

    def interrupted(*arguments):
        (thread := threading.Thread(target=stage)).start()
        thread.join(0.2)
        return draw(*arguments)

    alone, draw = run("alone"), getattr(*drawing)
    monkeypatch.setattr(*drawing, interrupted)
    assert column(run("interrupted"), "grad_norm") == column(alone, "grad_norm")


def test_a_retried_read_leaves_the_generator_of_a_running_stage_alone(s3):
    s3.control(status=503)
    with blamed("A stage", "a sample", seed=1):
        with pytest.raises(Outage):
            Location.parse("s3://bucket/a", retry_seconds=0.3).read()
        drawn = random.random()
    assert drawn == random.Random(1).random()


def test_filters_leave_samples_out_without_counting_as_errors(ddpm, photos, tmp_path):
    stages = [{"filter": lambda width, height: width == height}, {"filter": lambda image, id: id != "003.png"}]
    job = job_for(ddpm, photos, tmp_path / "run", "train.epochs=2").replace({"data.stages": stages})
    run = train_here(job)
    seen = sorted(name for step in column(run, "samples") for name in step)
    assert seen == sorted([f"{number:03d}.png" for number in range(0, 23, 3) if number != 3] * 2)
    assert (run.summary["filtered"], run.skipped) == (2 * 16, [])
    with pytest.raises(JobError, match="leave no sample"):
        streamed(photos, {"filter": lambda: False})


def test_a_caption_stage_may_write_all_captions_but_no_dropped_one(sd, tmp_path):
    data = write_folder(tmp_path / "data", 12)
    for file in data.glob("*.txt"):
        file.unlink()
    stage = {"caption": lambda caption, id: f"file {id}"}
    draws = streamed(data, stage, caption_dropout=0.5)
    assert {caption.replace(name, "") for name, caption, _ in draws} == {"", "file "}
    run = train_here(job_for(sd, data, tmp_path / "run", "train.epochs=2").replace({"data.stages": [stage]}))
    assert run.summary["captions_encoded"] == 12


def test_variants_enter_the_key_and_other_stages_bypass_the_cache(sd, photos, tmp_path, mine):
    def run(name, stage, *overrides):
        stages = f"data.stages=[{{image: '{mine}:jitter', {stage}}}]"
        return train_here(job_for(sd, photos, tmp_path / name, "train.epochs=2", stages, *overrides))

    def encoded(*arguments):
        return run(*arguments).summary["images_encoded"]

    train_here(job_for(sd, photos, tmp_path / "plain", "train.epochs=2"))
    cold, off = run("cold", "variants: 1"), run("off", "variants: 1", "cache.enabled=false")
    assert_within_rounding(cold, off)
    write(mine, f"# A remark.\n\n{MINE}\ndef unrelated(): pass")
    assert (cold.summary["images_encoded"], encoded("warm", "variants: 1", "train.seed=1")) == (23, 0)
    assert encoded("stronger", "variants: 1, args: {strength: 0.9}") == 23
    write(mine, MINE.replace("LEAST +", "LEAST + 0.1 +"))
    assert encoded("edited", "variants: 1") == 23
    assert [encoded(name, "variants: null") for name in ("fresh", "again")] == [46, 46]


def test_a_mended_function_carries_on_and_a_changed_filter_needs_a_version(ddpm, photos, tmp_path, mine):
    def job(steps, version="auto"):
        stages = f"data.stages=[{{image: '{mine}:jitter'}}, {{filter: '{mine}:is_square', version: {version}}}]"
        return job_for(ddpm, photos, tmp_path / "run", stages, f"train.steps={steps}")

    train_here(job(1))
    write(mine, MINE.replace("LEAST +", "LEAST + 0.1 +"))
    assert train_here(job(2)).summary["steps"] == 2
    write(mine, MINE.replace("width == height", "height == width"))
    with pytest.raises(JobError, match=r"is_square has changed.*set its version"):
        train_here(job(3))
    assert train_here(job(3, version=2)).summary["steps"] == 3
    with pytest.raises(JobError, match="version was 2, and is now 3"):
        train_here(job(4, version=3))
    mine = write(tmp_path / "unpacked again/mine.py", mine.read_text())
    assert train_here(job(4, version=2)).summary["steps"] == 4


def test_two_functions_with_one_version_do_not_share_latents(photos):
    def key(function):
        data = {"path": photos, "stages": [{"image": function, "variants": 1, "version": "1"}]}
        config = config_of(Job(model={"path": NO_MODEL}, data=data), keep_index=False)
        return config.stages.key(SimpleNamespace(id="a"), "", 0)

    assert key(ImageOps.mirror) == key(ImageOps.mirror) != key(ImageOps.flip)


def test_a_filter_that_draws_keeps_the_same_samples_on_every_rank_and_restart(photos):
    one, two = (streamed(photos, {"filter": lambda: random.random() < 0.5}, workers=workers) for workers in (1, 2))
    assert one == two and 0 < len({name for name, *_ in one}) < 23


@pytest.mark.parametrize(
    ("source", "helper"),
    [
        ("class A:\n _K = {}\n def __call__(self, image): return self._K\nf = A()", ""),
        ("class A:\n @classmethod\n def _k(cls): return {}\n def __call__(self, image): return self._k()\nf = A()", ""),
        ("class A:\n _k = property(lambda self: {})\n def __call__(self, image): return self._k\nf = A()", ""),
        ("import functools, helper_of_mine\nf = functools.partial(lambda m, image: m.K, helper_of_mine)", "K = {}"),
        ("def f(image):\n from helper_of_mine import K\n return K", "K = {}"),
    ],
)
def test_the_digest_follows_private_members_bound_modules_and_late_imports(source, helper, tmp_path):
    def digest(number, folder):
        sys.modules.pop("helper_of_mine", None)
        write(tmp_path / folder / "helper_of_mine.py", helper.format(number))
        return Code.named(f"{write(tmp_path / folder / 'mine.py', source.format(number))}:f").digest

    assert digest(1, "a") == digest(1, "b") != digest(2, "c")


def test_a_function_travels_with_the_modules_beside_it_and_keeps_its_digest(mine, tmp_path):
    code = Code.named(f"{mine}:jitter")
    script = "import sys, pickle, PIL.Image as I; function = pickle.load(sys.stdin.buffer)"
    script += "; print(function(I.new('L', (1, 1), 200), 0).getpixel((0, 0)))"
    assert subprocess.run([sys.executable, "-c", script], input=code.packed, capture_output=True).stdout == b"100\n"
    script = f"from orchestrator.job.code import Code; print(Code.named('{mine}:jitter').digest)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == code.digest
    assert pickle.loads(pickle.dumps(code)).packed == code.packed


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, image):
        return (np.asarray(image) * self.factor).astype(np.uint8)


def test_the_digest_sees_every_value_that_a_function_holds():
    import functools

    import torch

    def holding(value):
        return lambda image: (image, value)

    def all_kinds(number):
        values = [number, {"a": [number]}, {number, "x"}, np.full(3, number), torch.full((3,), number), Scaled(number)]
        return [*map(holding, values), Scaled(number), functools.partial(ImageOps.posterize, bits=number)]

    first, again, other = ([Code.of(one).digest for one in all_kinds(number)] for number in (1, 1, 2))
    assert first == again and len({*first, *other}) == 2 * len(first)


def test_an_image_stage_can_move_a_control_image_along(tmp_path):
    def mirror(image, control):
        return ImageOps.mirror(image), ImageOps.mirror(control)

    data, control = write_folder(tmp_path / "data", 3), write_folder(tmp_path / "control", 3)
    settings = {"path": data, "control": control, "resolution": 16, "stages": [{"image": mirror}]}
    config = config_of(Job(model={"path": NO_MODEL}, data=settings, train={"steps": 1}), keep_index=False)
    arrays = next(micro_step.batch.arrays for micro_step in local_stream(config, Cursor()) if micro_step.batch)
    assert (arrays["image"] == arrays["control"]).all() and arrays["image"][0].tobytes() not in {
        pixels for *_, pixels in streamed(data)
    }


@pytest.mark.parametrize("name", ["mine.py", "MINE.PY"])
def test_inspect_shows_what_the_stages_do(photos, mine, name):
    mine = mine.rename(mine.with_name(name))
    rows = inspected(photos, f"data.stages=[{{caption: '{mine}:shout'}}, {{filter: '{mine}:is_square'}}]")
    assert rows["003.png"]["caption"] == "PICTURE 3" and "filter" in rows["001.png"]["skipped"]


def test_unusable_skips_one_sample(photos):
    def picky(image, id):
        if id == "004.png":
            raise Unusable("too dull")
        return image

    assert len({name for name, *_ in streamed(photos, {"image": picky})}) == 22


@pytest.mark.parametrize("takes", ["id", "id, image"])
@pytest.mark.parametrize("error", ["Unusable(id, heading='no mask')", "NoMask(id)"])
def test_inspect_counts_a_filters_reasons_under_their_heading(photos, tmp_path, takes, error):
    code = f"""
from orchestrator import Unusable

class NoMask(Unusable):
    heading = "no mask"

def masked({takes}):
    if id < "003":
        raise {error}
    return True
"""
    file = write(tmp_path / "masks.py", code)
    assert "  no mask: 3 (000.png, 001.png, 002.png)" in report(photos, f"data.stages=[{{filter: '{file}:masked'}}]")


def test_an_unusable_without_a_heading_has_no_attributes_to_change_a_stages_digest():
    assert Unusable("why").__reduce__() == (Unusable, ("why",))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"image": lambda image: 1 / 0}, r"raised ZeroDivisionError: .*line \d+, in <lambda>\) on \d+.png"),
        ({"caption": lambda caption: 1 / 0}, "raised ZeroDivisionError"),
        ({"filter": lambda id: 1 / 0}, "raised ZeroDivisionError"),
        ({"image": lambda image: image.resize((5, 5))}, r"returned Image \(5, 5\).*same size"),
        ({"image": lambda image: np.asarray(image) / 255}, "uint8 array"),
        ({"caption": lambda caption: None}, "returned NoneType.*text"),
        ({"filter": lambda id: None}, "True or False"),
        ({"filter": lambda sample: True}, "cannot be called.*any of image, caption, id"),
        ({"image": tint, "args": {"strenght": 1}}, "unexpected keyword argument 'strenght'"),
        ({"image": "nowhere.py:f"}, "nowhere.py, which does not exist"),
        ({"image": "no_such_module:f"}, "No module named"),
        ({"image": "PIL.ImageOps:mirorr"}, "has no function mirorr.*mirror"),
        ({"image": "jitter"}, "file.py:function"),
        ({"image": "python:tint"}, "passed from Python"),
        ({"image": tint, "filter": tint}, "one of the keys"),
        ({"imgae": tint}, "Did you mean data.stages.image"),
        ({"image": lambda image, source=(x for x in ()): image}, "cannot be sent"),
    ],
)
def test_a_broken_stage_is_named_with_its_remedy(photos, stage, message):
    with pytest.raises(JobError, match=message):
        streamed(photos, stage)


def test_args_keep_the_types_that_they_were_written_with():
    stages = "data.stages=[{image: 'a:b', args: {n: 2, x: 1e-3, on: true, word: no, quoted: '2', id: 007, all: [1]}}]"
    job = Job.from_dict({"model": {"path": "m"}, "data": {"path": "d"}}, [stages]).replace({"train.steps": 1})
    wanted = {"n": 2, "x": 0.001, "on": True, "word": "no", "quoted": "2", "id": "007", "all": [1]}
    assert job.data.stages[0].args == wanted
    changed = Job.from_dict(job.to_dict(), ["data.stages.0.args.n=3", "data.stages.0.args.id=008"])
    assert changed.data.stages[0].args == wanted | {"n": 3, "id": "008"}
