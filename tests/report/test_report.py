"""The report, in a real browser, and the trackers, read back with their own libraries."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

import orchestrator
from orchestrator import JobError, Run
from orchestrator.models import mp4
from orchestrator.training.trackers import Trackers
from testing.helpers import column, command_here, job_for, write, write_folder
from testing.in_process import Listener, train_here
from testing.reports import LAPTOP, PHONE, assert_sound, texts

MARKUP = "<img src=x onerror=\"document.title='run'\"> & $x^$ 狐"


class Logger:
    def on_step_end(self, context):
        context.log({MARKUP: context.step})


@pytest.fixture(scope="module")
def run(sd, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write(write_folder(folder / "data", 12) / f"{MARKUP}.png", "no picture")
    job = job_for(sd, folder / "data", folder / "<b>$fox^$", "validation.holdout=2", "validation.every=3")
    prompts = [MARKUP, "</li><script>document.title='run'</script>"]
    job = job.replace({"train.callbacks": [Logger], "validation.metrics": [lambda step: {"score": step / 2}]})
    return train_here(job.replace({"validation.prompts": prompts, "validation.inference_steps": 1}))


def test_the_page_stands_alone_leads_with_the_results_and_keeps_text_as_text(run, browser, tmp_path):
    assert command_here("report", run.path, "--to", tmp_path / "alone.html") == 0
    browser.get((tmp_path / "alone.html").as_uri())
    parts = browser.execute_script("return [...document.querySelectorAll('section, figure[id]')].map(one => one.id)")
    assert " ".join(parts) == (
        "samples results held-out noise loss metrics warnings speed throughput sizes buckets breakdown skipped"
    )
    assert "Skipped 1 sample" in browser.find_element("id", "warnings").text
    assert run.summary["advice"] in browser.find_element("id", "verdict").text
    assert len(browser.find_elements("tag name", "img")) == 7 + 2 * 4  # charts; each prompt at 3 steps, and its base
    for width in (PHONE, LAPTOP):
        assert_sound(browser, width)
    assert texts(browser, "#metrics figcaption") == ["score: 3", f"{MARKUP}: 6"]
    assert browser.title == "<b>$fox^$: run report" and not browser.find_elements("css selector", "b")
    assert texts(browser, ".prompt") == run.job.validation.prompts
    assert f"{MARKUP}.png not an image" in browser.find_element("id", "skipped").text


def test_the_grids_of_an_earlier_release_are_cut_into_the_same_pictures(run, tmp_path, undrawn):
    def pictures(folder):
        html = Path(Run(folder).report(tmp_path / "page.html")).read_text()
        return re.findall(r'src="(data:image/webp[^"]+)"', html), re.findall(r"seed \d+.*", html), html

    folder = shutil.copytree(run.path, tmp_path / "run")
    shown, settings, _ = pictures(folder)
    for step in (0, 3):  # it was carried on by this release
        shutil.rmtree(folder / f"samples/step-{step:08d}")
    assert pictures(folder)[:2] == (shown, settings) and len(settings) == 2

    Image.new("RGB", (300, 40)).save(folder / "samples/step-00000000.png")
    assert "The whole grid" in pictures(folder)[2]


@pytest.mark.parametrize(
    ("state", "words"), [("running", "running."), ("silent", "no sign of life"), ("starting", "before its first step")]
)
def test_a_run_in_progress_or_killed_has_a_report(run, tmp_path, undrawn, state, words):
    folder = shutil.copytree(run.path, tmp_path / "run")
    (folder / "summary.json").unlink()
    if state == "starting":
        (folder / "metrics.jsonl").unlink()
    else:
        write(
            folder / "live.json",
            json.dumps(run.summary | {"status": "running"} | ({"time": 0} if state == "silent" else {})),
        )
        write(folder / "metrics.jsonl", (folder / "metrics.jsonl").read_text()[:-20])
    write(folder / "samples/step-00000003.png", "damaged")
    assert Run(folder).report() == str(folder / "report.html")
    assert words in (folder / "report.html").read_text()


def test_a_report_overwrites_only_a_report(run, tmp_path, undrawn):
    assert run.report(tmp_path) == run.report(tmp_path / "report.html")
    with pytest.raises(JobError, match="is no report"):
        run.report(write(tmp_path / "notes.html", "mine"))
    assert (tmp_path / "notes.html").read_text() == "mine"


def test_comparing_shows_the_settings_that_differ(run, tmp_path):
    plain = {"validation.prompts": [], "validation.metrics": [], "train.callbacks": []}
    other = train_here(run.job.replace({"train.learning_rate": 0.01, "output": tmp_path / "b"} | plain))
    comparison = orchestrator.compare(run, other.path)
    assert [row["train.learning_rate"] for row in comparison.rows] == [0.001, 0.01]
    assert [row["metrics.score"] for row in comparison.rows] == [3, None]
    assert "train.seed" not in comparison.rows[0] and repr(comparison).splitlines()[3].startswith("Warning in")
    assert repr(comparison).splitlines()[2].endswith(" -") and "None" not in repr(comparison)
    with mock.patch.dict(comparison.rows[0], {"data wait": 0.125}):
        assert " 12.5% " in repr(comparison)
    assert set(re.findall(r"<(\w+)", comparison._repr_html_())) == {"table", "tr", "th", "td", "p", "img"}
    assert comparison._repr_html_().count("data:image/webp") == 2  # the latest of each prompt
    assert "<b>$fox" not in run._repr_html_()
    assert run.grid().tobytes() == Image.open(f"{run.path}/samples/step-00000006.png").tobytes()
    with pytest.raises(JobError, match="one of 0, 3, 6"):
        run.grid(4)


def tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload()


def test_tensorboard_is_on_by_default_and_forgets_the_steps_that_a_kill_undid(run, tmp_path):
    events = tensorboard(f"{run.path}/tensorboard")
    assert [one.value for one in events.Scalars("validation_loss")] == pytest.approx(column(run, "validation_loss"))
    assert [one.step for one in events.Images("samples")] == [0, 3, 6] and events.Scalars("images_per_second")
    for name in ("score", MARKUP, "validation_loss_noise_50_75"):
        assert [one.value for one in events.Scalars(name)] == pytest.approx(column(run, name))

    job = run.job.replace({"output": tmp_path / "run", "train.checkpoint_every": 4, "validation": None})
    job = job.replace({"train.callbacks": []})
    train_here(job)
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000006")
    again = train_here(job.replace({"train.steps": 8}))
    losses = tensorboard(tmp_path / "run/tensorboard").Scalars("loss")
    assert [one.step for one in losses] == column(again, "step")
    assert [one.value for one in losses] == pytest.approx(column(again, "loss"))


def test_wandb_and_mlflow_keep_one_run_across_a_restart(ddpm, photos, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb"))
    more = (
        "tracking.to=[wandb, mlflow]",
        "tracking.project=foxes",
        "validation.images=1",
        "validation.inference_steps=1",
    )
    job, listener = job_for(ddpm, photos, tmp_path / "run", *more), Listener()
    job = job.replace({"data.stages": [{"filter": lambda url: True, "args": {"url": "https://me:hunter2@a.example"}}]})
    job = job.replace({"train.callbacks": [Logger]})
    show, video = Trackers.show, mp4.encoded([Image.new("RGB", (8, 8))] * 2, 2, 8)
    with mock.patch.object(Trackers, "show", lambda self, grid, step, _: show(self, grid, step, {1: ("a", video)})):
        train_here(job.replace({"train.steps": 3}), listener)
    run = train_here(job, listener)
    assert listener.messages == [] and not (tmp_path / "run/tensorboard").exists()

    client = mlflow.MlflowClient()
    (logged,) = client.search_runs([client.get_experiment_by_name("foxes").experiment_id])
    assert [one.value for one in client.get_metric_history(logged.info.run_id, "loss")] == column(run, "loss")
    grids = [one for one in client.list_artifacts(logged.info.run_id, "samples") if not one.is_dir]
    assert logged.data.params["train.batch_size"] == "4" and len(grids) == 3
    for kept in ("mlruns/**/samples/step-*/001.mp4", "run/wandb/offline-run-*/files/media/videos/*.mp4"):
        assert [file.read_bytes() for file in tmp_path.glob(kept)] == [video] * 2
    assert [value for name, value in logged.data.metrics.items() if "onerror" in name] == [6]
    files = list((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    recorded = b"".join(file.read_bytes() for file in files)
    assert "a.example" in (stages := logged.data.params["data.stages"]) and "hunter2" not in stages
    assert b"hunter2" not in recorded
    assert len({file.name for file in files}) == 1 and all(
        repr(one).encode() in recorded for one in column(run, "loss")
    )


def test_a_tracker_that_fails_costs_only_a_message(ddpm, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://nowhere")
    listener = Listener()
    run = train_here(job_for(ddpm, photos, tmp_path / "run", "tracking.to=[tensorboard, mlflow]"), listener)
    (message,) = listener.messages
    assert message.startswith("Going on without mlflow") and run.summary["status"] == "finished"
    assert len(tensorboard(tmp_path / "run/tensorboard").Scalars("loss")) == 6
