"""Whole sweeps, with each trial in this process in place of Ray Tune's. tests/faults kills one on a real Ray."""

import json
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest

import orchestrator
from orchestrator import JobError, Run, Sweep
from orchestrator.api.sweeps import running, tuner
from orchestrator.api.sweeps.record import take_up
from orchestrator.api.sweeps.space import candidates
from orchestrator.api.sweeps.tuner import News
from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
from orchestrator.driver import prepare
from orchestrator.events import Measured
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord
from orchestrator.storage import Location
from testing.helpers import (
    assert_within_rounding,
    column,
    command_here,
    counting,
    job_for,
    wait_until,
    write,
    write_folder,
)
from testing.in_process import Listener, train_here

RATE = "train.learning_rate"


class _Trial(Listener):
    def __init__(self, tell, stop_level):
        super().__init__()
        self._tell, self._stop_level = tell, stop_level

    def emit(self, event):
        super().emit(event)
        if isinstance(event, Measured):
            self._tell(News([], [(event.step, event.values)]))

    @property
    def stop_requested(self):
        return bool(self._stop_level())


@pytest.fixture
def launched(monkeypatch):
    """The names of the trials that were started, in order."""
    names, resources = [], {"CPU": 2}

    def run_trials(requests, at_once, on_news, stop_levels):
        for name, (request, options) in requests.items():
            if not stop_levels().get(name):
                names.append(name)
                listener = _Trial(lambda news, n=name: on_news(n, news), lambda n=name: stop_levels().get(n))
                try:
                    run = train_here(pickle.loads(request)[0], listener, **pickle.loads(options))
                    on_news(name, News([], [], outcome=run.summary["status"]))
                except (JobError, orchestrator.RunError) as error:
                    on_news(name, News([], [], outcome="failed", error=str(error), is_job_error=True))

    snapshot = ClusterSnapshot({"here": Nodes.of(1, resources)}, {"here": resources})
    monkeypatch.setattr(tuner, "run_trials", run_trials)
    monkeypatch.setattr(running, "connected", nullcontext)
    monkeypatch.setattr(ClusterSnapshot, "first", lambda: snapshot)
    monkeypatch.setattr("orchestrator.api.comparison.compare", mock.Mock())  # its charts take longer than the trials
    return names


@pytest.fixture
def job(least_ddpm, photos, tmp_path):
    return job_for(least_ddpm, photos, tmp_path / "runs/fox", "validation.holdout=4", "train.steps=2", "tracking.to=[]")


def statuses(result):
    return [one.status for one in result.trials]


def test_trials_in_turn_list_and_encode_once_and_equal_the_job_alone(sd, photos, tmp_path, launched):
    job = job_for(sd, photos, tmp_path / "runs/fox", "validation.holdout=3", "train.steps=2", "tracking.to=[]")
    with counting(prepare, "list_data") as listed:
        result = orchestrator.sweep(job, {RATE: [1e-4, 1e-2]}, quiet=True)
    runs = [Run(one.run) for one in result.trials]
    assert listed.call_count == 1
    drawn = {name for names in column(runs[0], "samples") for name in names}
    assert [run.summary["images_encoded"] for run in runs] == [len(drawn) + 3, 0]
    alone = train_here(job.replace({RATE: 1e-2, "output": str(tmp_path / "alone")}))
    assert_within_rounding(runs[1], alone)
    assert column(runs[0], "samples") == column(alone, "samples")
    assert column(runs[0], "loss")[0] == pytest.approx(column(alone, "loss")[0])
    record = json.loads((tmp_path / "runs/fox/sweep.json").read_text())
    losses = [column(run, "validation_loss")[-1] for run in runs]
    assert [(one["overrides"], one["run"], one["validation_loss"]) for one in record["trials"]] == [
        ([f"{RATE}={rate}"], run.path, loss) for rate, run, loss in zip((1e-4, 1e-2), runs, losses, strict=True)
    ]
    assert record["best"] == result.best.path == runs[losses.index(min(losses))].path
    assert (tmp_path / "runs/.orchestrator-cache/latents").exists()


def test_the_same_sweep_repeats_nothing_and_takes_more_values_or_steps(job, launched, tmp_path):
    orchestrator.sweep(job, [f"{RATE}=1e-3,1e-2"], quiet=True)
    shutil.move(tmp_path / "runs/fox", tmp_path / "runs/moved")
    job = job.replace({"output": str(tmp_path / "runs/moved"), "train.checkpoint_every": 7})
    assert Sweep(job.output).best.path.startswith(job.output)
    result = orchestrator.sweep(job, {RATE: [0.01, 0.02]}, quiet=True)
    assert launched == ["trial-1", "trial-2", "trial-3"] and statuses(result) == ["finished"] * 3
    result = orchestrator.sweep(job.replace({"train.steps": 3}), {RATE: [0.01]}, quiet=True)
    assert [(one.status, one.step) for one in result.trials] == [
        ("interrupted", 2),
        ("finished", 3),
        ("interrupted", 2),
    ]
    assert result.best.path.endswith("trial-2")
    with pytest.raises(JobError, match=r"other settings: train\.weight_decay was 0\.01, and is now 0\.1.* --fresh"):
        orchestrator.sweep(job.replace({"train.steps": 3, "train.weight_decay": 0.1}), {RATE: [0.01]}, quiet=True)
    with pytest.raises(JobError, match="holds a sweep with no --from"):
        orchestrator.sweep(job.replace({"train.steps": 3}), {RATE: [0.01]}, from_run=result.best, quiet=True)


def test_trials_are_known_by_their_settings_whatever_the_job_has_for_a_varied_key(job, tmp_path):
    folder, record = SweepFolder(Location.parse(job.output)), SweepRecord()

    def names(job, vary):
        return list(take_up(folder, record, job, candidates(job, vary, None)))

    vary = {"train.steps": [2, 4], RATE: [1e-3]}
    assert names(job, vary) == ["trial-1", "trial-2"]
    write(tmp_path / "runs/fox/trial-1/model/weights", "")
    for changes in {"train.steps": 4}, {RATE: 0.5}, {"train.epochs": 1}:
        assert names(job.replace(changes), vary) == ["trial-1", "trial-2"] and record.warnings == []

    def scaled(factor):
        return lambda prediction: factor * prediction.mean((1, 2, 3))

    for losses in [scaled(1), scaled(2)], ["a/mine.py:loss", "b/mine.py:loss"]:
        assert len(set(first := names(job, {"train.loss": losses}))) == 2
        assert names(job, {"train.loss": losses[::-1]}) == first[::-1]
        assert len({one.overrides[0] for one in record.trials if one.name in first}) == 2


def test_failed_trials_leave_the_others_and_are_tried_again(job, launched, tmp_path, capsys):
    code = write(tmp_path / "mine.py", "def loss(prediction):\n    raise KeyError('broken')\n")
    vary = {"train.loss": [f"{code}:absent", f"{code}:loss", "mse"]}
    result = orchestrator.sweep(job, vary)
    assert (statuses(result), result.status, launched) == (
        ["failed", "failed", "finished"],
        "finished",
        ["trial-2", "trial-3"],
    )
    assert "absent" in result.trials[0].error and "broken" in result.trials[1].error
    assert "Warning: trial-2 has failed" in capsys.readouterr().out
    assert result.warnings == [
        "train.loss changes what the held-out loss measures, so the lowest need not be the best model."
    ]
    write(code, "def loss(prediction, target):\n    return (prediction - target).abs().mean((1, 2, 3))\n")
    assert statuses(orchestrator.sweep(job, vary, quiet=True)) == ["failed", "finished", "finished"]
    assert launched[2:] == ["trial-2"]
    write(code, "def loss(prediction):\n    return 0 * prediction.mean((1, 2, 3))\n")
    result = orchestrator.sweep(job, {"train.loss": vary["train.loss"][1:2], RATE: [0.1]}, quiet=True)
    assert "The code of mine.py:loss has changed" in result.warnings[-1]


def test_a_poor_trial_is_stopped_also_by_an_earlier_commands_results_and_can_go_on(job, launched):
    job = job.replace({"train.steps": 8, "validation.every": 2, "validation.images": 0})
    orchestrator.sweep(job, {RATE: [1e-3]}, quiet=True)
    for _ in range(2):
        result = orchestrator.sweep(job, {RATE: [1e-3, 1e-9]}, stop_early=True, quiet=True)
        assert [(one.status, one.step) for one in result.trials] == [("finished", 8), ("stopped_early", 3)]
    assert (launched, result.status) == (["trial-1", "trial-2"], "finished")
    assert statuses(orchestrator.sweep(job, {RATE: [1e-3, 1e-9]}, quiet=True)) == ["finished"] * 2


def test_a_stop_through_the_folder_leaves_the_rest_to_the_same_command(job, launched, monkeypatch):
    on_news = running.Follower.on_news

    def stopping(self, name, news):
        on_news(self, name, news)
        if news.outcome and len(launched) == 1:
            assert orchestrator.status(job.output)["status"] == "running"
            orchestrator.control(job.output, "stop", wait=False)
            wait_until(self.stop_levels, mock.Mock(poll=lambda: None))

    monkeypatch.setattr(running.Follower, "on_news", stopping)
    result = orchestrator.sweep(job, {RATE: [1e-3, 1e-2]}, quiet=True)
    assert (result.status, statuses(result)) == ("interrupted", ["finished", "pending"])
    assert orchestrator.sweep(job, {RATE: [1e-3, 1e-2]}, quiet=True).status == "finished"
    assert launched == ["trial-1", "trial-2"]


def test_a_metric_of_ones_own_ranks_branches_of_one_step(job, launched, tmp_path):
    class Rate:
        def on_step_end(self, context):
            context.log({"rate": context.metrics["learning_rate"]})

    start = train_here(job.replace({"output": str(tmp_path / "start")}))
    job = job.replace({"train.steps": 3, "train.callbacks": [Rate]})
    result = orchestrator.sweep(job, {RATE: [1e-2, 1e-3]}, metric="rate", mode="max", from_run=start, quiet=True)
    assert result.best.path.endswith("trial-1") and result.best.summary["branch"]["step"] == 2
    assert column(result.best, "learning_rate") == [1e-3, 1e-3, 1e-2]
    shutil.rmtree(start.path)
    result = orchestrator.sweep(job, {RATE: [2e-2]}, metric="rate", mode="max", from_run=start.path, quiet=True)
    assert (result.best.path[-1], result.best.summary["branch"]["run"], result.best.warnings) == ("3", start.path, [])


def test_later_trials_have_the_first_ones_batches_though_the_cache_has_refusals_by_then(job, launched, tmp_path):
    class Even:
        def __call__(self, id):
            return int(id[:3]) % 2 == 0

    job = job.replace({"data.stages": [{"filter": Even}], "data.path": str(write_folder(tmp_path / "data", 23))})
    orchestrator.sweep(job, {RATE: [1e-3]}, quiet=True)
    write(tmp_path / "data/100.png", Path(tmp_path, "data/000.png").read_bytes())
    assert "The data has changed" in orchestrator.sweep(job, {RATE: [3e-3]}, quiet=True).warnings[0]
    (tmp_path / "data/100.png").unlink()
    first, _, last = (Run(one.run) for one in orchestrator.sweep(job, {RATE: [1e-2]}, quiet=True).trials)
    assert column(last, "samples") == column(first, "samples") and first.summary["filtered"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--stop-early"], "Set validation.holdout or validation.data"),
        (["--stop-early", "validation.holdout=2"], "Set validation.every"),
        (["--stop-early", "validation.holdout=2", "validation.every=1", "--vary", "train.seed=1,2"], "cannot tell"),
        (["--grace-steps", "3"], "no effect without --stop-early"),
        (["--metric", "sharpness"], "--mode min or --mode max"),
        (["--metric", "clip_text"], "Add it to validation.metrics"),
        (["data.path=/nowhere/at/all"], "nowhere"),
        (["output=."], "exists and is not a sweep. Give the sweep another"),
    ],
)
def test_the_command_refuses_before_it_writes(job_file, arguments, said, capsys, monkeypatch):
    monkeypatch.chdir(job_file.parent)
    assert command_here("sweep", job_file, "--vary", f"{RATE}=1e-4,1e-3", *arguments) == 2
    assert said in capsys.readouterr().err and not Path("runs/fox").exists()


def test_the_command_prints_one_object_and_fails_only_if_every_trial_does(job, launched, tmp_path, capsys):
    file = write(tmp_path / "fox.yaml", json.dumps(job.to_dict()))
    assert command_here("sweep", file, "--vary", "resources.workers=1,2", "resources.gpus_per_worker=1", "--json") == 2
    assert "Every trial has failed. resources.gpus_per_worker is 1" in capsys.readouterr().err
    assert command_here("sweep", file, "validation.holdout=0", "--vary", f"{RATE}=1e-3", "--json") == 0
    record = json.loads(capsys.readouterr().out)
    assert (record["best"], [one["validation_loss"] for one in record["trials"]]) == (None, [None])
    with pytest.raises(JobError, match="Choose by eye"):
        _ = Sweep(job.output).best
