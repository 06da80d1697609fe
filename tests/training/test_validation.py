"""The scores of the sample pictures, and the held-out loss by noise level."""

import io
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

from orchestrator import JobError, Run
from orchestrator.driver import launch
from orchestrator.models.clip import Clip
from orchestrator.runfolder.metric_names import NOISE_BANDS
from orchestrator.training.callbacks.validation import Validator
from orchestrator.training.own_code.scores import Scorer
from testing.clip import tiny_clip
from testing.helpers import column
from testing.in_process import Listener, train_here
from testing.pipelines import job_of

DRAWN = ("train.steps=2", "validation.every=1", "validation.images=2", "validation.inference_steps=1")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return str(tiny_clip(tmp_path_factory.mktemp("clip")))


@pytest.fixture
def job(least_ddpm, photos, tmp_path):
    return job_of(least_ddpm, photos, tmp_path / "run", *DRAWN)


def scored(job, *metrics):
    return job.replace({"validation.metrics": list(metrics)})


def training_images(job):
    with zipfile.ZipFile(Path(job.output, "training-images.zip")) as archive:
        return [Image.open(io.BytesIO(archive.read(name))) for name in archive.namelist()]


def test_clip_scores_and_own_ones_reach_the_metrics_and_the_summary(least_sd, photos, clip, tmp_path):
    class Counting:
        calls = 0

        def __call__(self, step, prompts):
            self.calls += 1
            return {"calls": self.calls, "at": step, "letters": torch.tensor([len(one) for one in prompts])}

    def wide(images):
        images[0].paste((0, 0, 0), (0, 0, 16, 16))  # which the others must not see
        return [one.width for one in images]

    job = job_of(least_sd, photos, tmp_path / "run", *DRAWN, "validation.prompts=[a, fox]")
    run = train_here(scored(job, wide, "clip_text", "clip_image", Counting).replace({"validation.clip_model": clip}))
    assert (column(run, "calls"), column(run, "at")) == ([1, 2, 3], [0, 1, 2])

    drawn = [run.grid().crop((x, y, x + 16, y + 16)) for y in (0, 18) for x in (0, 18)]
    ours = (model := Clip(clip)).images(drawn)
    expected = {"wide": 16, "calls": 3, "at": 2, "letters": 2}
    expected["clip_text"] = torch.cosine_similarity(ours, model.texts(["a", "a", "fox", "fox"])).mean().item()
    expected["clip_image"] = (ours @ model.images(training_images(job)).T).mean().item()
    assert run.summary["metrics"] == pytest.approx(expected, abs=1e-5)


def test_the_training_pictures_are_a_fixed_few_that_train(least_ddpm, tmp_path):
    def reds(training_images):
        return sum(one.getpixel((0, 0))[0] for one in training_images)

    def bright(image):
        return image.getpixel((0, 0))[0] >= 4

    (data := tmp_path / "data").mkdir()
    for number in range(48):
        Image.new("RGB", (16, 16), (number, 0, 0)).save(data / f"{number}.png")
    job = scored(job_of(least_ddpm, data, tmp_path / "run", *DRAWN, "validation.holdout=8"), reds)
    job = job.replace({"data.stages": [{"filter": bright}], "train.batch_size": 40, "train.steps": 1})
    trained = column(train_here(job), "samples")[0]
    chosen = [f"{one.getpixel((0, 0))[0]}.png" for one in training_images(job)]
    assert len(set(chosen)) == 32 and set(chosen) <= set(trained)

    Path(job.output, "training-images.zip").write_text("damaged")
    assert "chosen again" in train_here(job.replace({"train.steps": 2})).warnings[0]
    (data / chosen[0]).unlink()
    assert column(train_here(job.replace({"train.steps": 3})), "reds") == [sum(int(one[:-4]) for one in chosen)] * 4


def test_a_metric_that_fails_later_costs_only_its_score(job):
    def fragile(step):
        return 1 / (1 - step)

    run = train_here(scored(job, fragile, lambda: 5), listener := Listener())
    assert run.summary["status"] == "finished" and column(run, "fragile") == [1, -1]
    assert column(run, "<lambda>") == [5] * 3
    assert any(one.startswith("Warning") and "fragile failed at step 1: ZeroDiv" in one for one in listener.messages)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ([lambda: [1, 2, 3]], "returned list of 3, and must return a number, one for each of the 2 pictures"),
        ([lambda: None], "returned NoneType"),
        ([lambda: 1, lambda: 2], "another metric has the name <lambda>"),
    ],
)
def test_a_metric_that_fails_before_the_first_step_is_an_error(job, metrics, message):
    with pytest.raises(JobError, match=message):
        train_here(scored(job, *metrics))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation.metrics": [lambda pictures: 0]}, "cannot be called .* any of images, prompts"),
        ({"validation.metrics": [lambda: 0], "validation.images": 0}, "draws none. Set validation.images"),
        ({"validation.metrics": ["clip_text"]}, "takes no prompts for clip_text"),
        ({"validation.metrics": ["clip_image"], "validation.clip_model": "no/such"}, "clip_model no/such is unknown"),
    ],
)
def test_metrics_that_could_not_be_computed_are_refused_before_ray_starts(job, changes, message):
    with mock.patch.object(launch, "LogCapture", side_effect=AssertionError), pytest.raises(JobError, match=message):
        train_here(job.replace(changes))


def test_clip_scores_on_the_host_where_the_device_has_no_room(job, clip):
    job, places = scored(job, "clip_text").replace({"validation.clip_model": clip}), []

    def to(self, device):
        places.append(str(device))
        if places[-1] == "cuda":
            raise torch.OutOfMemoryError
        return self

    with mock.patch.object(Clip, "to", to):
        scores, failures = Scorer(job, None, torch.device("cuda"))([Image.new("RGB", (8, 8))], ["a"], 0)
    assert (list(scores), failures, places) == (["clip_text"], [], ["cpu", "cuda", "cpu"])


@pytest.mark.parametrize("family", ["ddpm", "sd3"])
def test_each_band_is_the_loss_of_its_noise_levels(family, least_ddpm, tiny, photos, tmp_path):
    """Against `loss_sum`, with the weights of all other samples set to zero."""
    model, original, expected = least_ddpm if family == "ddpm" else tiny(family), Validator._losses, {}

    def losses(self, inputs):
        step, quantiles = self._train_step, inputs["quantiles"]
        levels = quantiles if family == "ddpm" else 3 * quantiles / (1 + 2 * quantiles)
        chosen = {name: (levels >= at / 4) & (levels < (at + 1) / 4) for at, name in enumerate(NOISE_BANDS)}
        for name, mask in (chosen | {"validation_loss": True}).items() if not self.state.cursor.step else ():
            weights = inputs["weights"] * mask
            sums = torch.stack([step.loss_sum(inputs | {"weights": weights}), weights.sum()])
            expected[name] = expected.get(name, 0) + sums
        return original(self, inputs)

    job = job_of(model, photos, tmp_path / "run", "train.steps=1", "validation.holdout=9", "train.timesteps=uniform")
    with mock.patch.object(Validator, "_losses", losses):
        run = train_here(job.replace({"train.timestep_shift": 3} if family == "sd3" else {}))
    expected = {name: (total / weight).item() for name, (total, weight) in expected.items() if weight}
    assert len(expected) == 5
    assert {name: one for name, one in run.metrics[0].items() if "loss" in name} == pytest.approx(expected, rel=1e-5)


def test_bands_and_scores_are_the_same_on_two_ranks(job, clip, on_two_ranks, tmp_path):
    job = scored(job, "clip_image").replace({"validation.clip_model": clip, "validation.holdout": 7})
    on_two_ranks(job)
    alone = train_here(job.replace({"output": tmp_path / "alone"})).summary["metrics"]
    assert set(alone) == {"validation_loss", "clip_image", *NOISE_BANDS}
    assert Run(job.output).summary["metrics"] == pytest.approx(alone, rel=1e-3)
