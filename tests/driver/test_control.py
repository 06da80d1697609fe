"""`status` and `control`: from the command to the controller, and from rank 0 to the weights."""

import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import orchestrator
from orchestrator import JobError, RunError
from orchestrator.cluster.event_queue import EventSender
from orchestrator.cluster.sizing import Request
from orchestrator.driver import controller, prepare
from orchestrator.driver.control import RunControl
from orchestrator.events import Join, RegularCheckpoint, Serve, Served, TrainingStarted
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.control import ControlClient, ControlServer
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord, Trial
from orchestrator.storage import Location
from testing.groups import group
from testing.helpers import column, command_here, job_for, weights_of, write
from testing.in_process import Listener, train_here
from tests.driver.simulated import Simulated, node
from tests.runfolder.test_control import eventually, quick  # noqa: F401

VALIDATED = ("validation.holdout=3", "validation.images=1", "validation.inference_steps=1", "validation.every=4")
COUNTER = """
class Counter:
    def on_validation_end(self, context):
        with open(context.folder / "told", "a") as file:
            file.write(f"{context.step} ")
"""


def train_asking(world, job, requests):
    train_here(job, Listener(requests=requests), world)


@pytest.fixture(scope="module")
def finished(least_ddpm, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    callbacks = f"train.callbacks=[{write(folder / 'mine.py', COUNTER)}:Counter]"
    return train_here(job_for(least_ddpm, photos, folder / "run", *VALIDATED, callbacks, "train.keep_checkpoints=5"))


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished.path, tmp_path / "runs/fox"))


def test_requests_change_neither_the_weights_nor_what_is_due_later(finished, tmp_path):
    asking = Listener(requests={2: ["validate", "checkpoint"], 3: ["checkpoint"], 4: ["validate"]})
    run = train_here(finished.job.replace({"output": str(tmp_path / "run")}), asking)
    assert (weights_of(run) == weights_of(finished)).all() and column(run, "loss") == column(finished, "loss")
    assert run.saved_steps == [2, 3, 6] and RunFolder(Location.parse(run.path)).grid_steps() == [0, 2, 4, 6]
    assert (tmp_path / "run/told").read_text() == Path(finished.path, "told").read_text() == "0 4 6 "
    losses = {line["step"]: line.get("validation_loss") for line in run.metrics}
    served = [(one.step, one.metrics.get("validation_loss")) for one in asking.of(Served)]
    assert served == [(2, losses[2]), (2, losses[2]), (3, None), (4, losses[4])] and losses[2]
    assert [one.step for one in asking.of(RegularCheckpoint)] == [2, 3]


def test_requests_that_come_before_the_first_step_are_served_after_it(finished, tmp_path):
    class Early(Listener):
        def take_requests(self):
            return [orders.pop() for _ in range(len(orders))] if self.of(TrainingStarted) else []

    orders, asking = [Serve("b", "checkpoint"), Serve("a", "validate")], Early()
    run = train_here(finished.job.replace({"output": str(tmp_path / "run"), "train.steps": 2}), asking)
    assert [(one.request, one.step) for one in asking.of(Served)] == [("a", 1), ("b", 1)] and run.saved_steps == [1, 2]
    assert asking.of(Served)[0].metrics["validation_loss"] == column(run, "validation_loss")[1]


def test_all_ranks_act_at_the_step_at_which_rank_0_was_asked(least_ddpm, photos, tmp_path):
    with group(tmp_path / "store", 2) as on_each:
        for shard in (False, True):
            job = job_for(
                least_ddpm, photos, tmp_path / f"{shard}", *VALIDATED, "train.steps=3", f"train.shard={shard}"
            )
            assert on_each(train_asking, job, {2: ["validate", "checkpoint"]}) == [None, None]
            run = orchestrator.Run(job.output)
            assert [line["step"] for line in run.metrics if "validation_loss" in line] == [0, 2, 3]
            assert run.saved_steps == [2, 3]


def test_a_worker_takes_each_request_once_and_none_of_an_earlier_group():
    earlier, own, join = Serve("a", "validate"), Serve("b", "checkpoint"), Join(None, 0, 1, 0, 1, ("", 0))
    orders = iter([[earlier, join, own]])
    with closing(EventSender(mock.Mock(report=lambda _: next(orders, [])), "worker")) as sender:
        assert sender.next_order() == join
        assert [sender.take_requests(), sender.take_requests()] == [[own], []]


class Serving(Simulated):
    """Its workers serve a request at once, from the second group on if `first_is_deaf`."""

    first_is_deaf = False

    def _obey(self, worker, order):
        if not isinstance(order, Serve):
            super()._obey(worker, order)
        elif worker == self.groups[-1][0] and len(self.groups) > self.first_is_deaf:
            self.say(worker, Served(order.request, step := self.steps[worker], {"validation_loss": 0.5}))
            if order.action == "checkpoint":
                self.stored.append(step)
                self.say(worker, RegularCheckpoint(step))


def ask(path, *actions):
    """Returns the callers' futures, once the run has their requests."""
    received, receive = threading.Semaphore(0), ControlServer._receive
    with mock.patch.object(ControlServer, "_receive", lambda *given: (receive(*given), received.release())):
        threads, futures = ThreadPoolExecutor(), []
        for action in actions:
            futures.append(threads.submit(orchestrator.control, path, action))
            assert received.acquire(timeout=60)
    return futures


def simulate(finished, path, run, *overrides):
    """With the folder served as `launch` does, and its summary written at the end."""
    job = finished.job.replace(dict(overrides))
    folder = RunFolder(Location.parse(path))
    config = replace(prepare.prepare(job, folder, resume=False), folder=folder)
    summary, served = json.loads(folder.summary.read()), RunControl(folder, ["Mind this."])
    folder.summary.remove()
    with mock.patch.object(controller, "Controller", partial(controller.Controller, control=served)), served.serving():
        status = run.run(config, Request(2, 2, 1))
        folder.summary.write(json.dumps(summary | {"status": status, "steps": run.stored[-1]}).encode())
    return status


def test_requests_survive_a_restart_and_all_count(finished, copy, logged):
    def lost(run, *workers):
        run.train(7)
        yield 1
        futures.extend(ask(copy, "validate"))
        yield 1
        run.end(workers[1])

    def going_on(run, *_):
        run.train(8)
        yield 1
        futures.extend(ask(copy, "checkpoint", "checkpoint"))
        yield 1
        run.train(9)
        yield 1
        seen.append(eventually(lambda: (found := orchestrator.status(copy))["step"] == 9 and found))
        futures.extend(ask(copy, "validate", "stop", "stop"))

    run, futures, seen = Serving([lost, going_on], a=node(gpus=2)), [], []
    run.first_is_deaf = True
    assert simulate(finished, copy, run) == "interrupted"
    results = [one.result(60) for one in futures]
    assert [one["step"] for one in results] == [8, 8, 8, 9, 9, 9] and all(one["done"] for one in results)
    assert results[0]["metrics"] == {"validation_loss": 0.5} and results[0]["grid"] is None
    assert results[1]["checkpoint"] == f"{copy}/checkpoints/step-00000008"
    assert results[4]["status"] == "interrupted" and run.stored[-1] == 9
    assert sum("@" in line and "asked the run to stop" in line for line in logged) == 1
    shown = {"status": "running", "loss": 1, "validation_loss": 0.5, "warnings": ["Mind this."], "checkpoint_step": 8}
    assert seen[0].items() >= shown.items() and seen[0]["seconds_left"] == 10**6 - 9
    assert not list((copy / ".control").glob("*"))


def test_a_stop_before_the_first_step_ends_the_wait_and_nothing_to_validate_is_refused(finished, copy):
    def loading(run, *_):
        yield 1
        eventually(lambda: ControlClient(Location.parse(copy)).read().refusals)
        assert orchestrator.status(copy)["status"] == "starting"
        with pytest.raises(JobError, match=r"nothing to validate.*validation\.images or validation\.data"):
            orchestrator.control(copy, "validate", wait=False)
        futures.extend(ask(copy, "stop"))

    run, futures = Serving([loading], a=node(gpus=2)), []
    nothing = [("validation.holdout", 0), ("validation.images", 0), ("validation.every", None)]
    assert simulate(finished, copy, run, *nothing) == "interrupted"
    assert futures[0].result(60)["status"] == "interrupted"


def test_a_request_that_a_run_ends_without_serving_is_an_error(copy):
    with ControlServer(Location.parse(copy)):
        (future,) = ask(copy, "validate")
    with pytest.raises(RunError, match=r"ended \(finished at step 6\) before it could validate"):
        future.result(60)


def test_a_run_that_is_not_live_refuses_and_status_writes_nothing(finished, copy, capsys):
    def files():
        return {path: path.stat().st_mtime_ns for path in (copy, *copy.rglob("*"))}

    before = files()
    with mock.patch("fcntl.flock", side_effect=AssertionError):
        assert command_here("status", copy, "--json") == 0
        found = json.loads(capsys.readouterr().out)
        assert command_here("control", copy, "stop", "--no-wait") == command_here("control", copy, "pause") == 2
    assert "is not running (finished at step 6)" in capsys.readouterr().err and files() == before
    assert found == orchestrator.status(copy)
    expected = {"status": "finished", "step": 6, "steps": 6, "checkpoint": f"{copy}/checkpoints/step-00000006"}
    assert found.items() >= (expected | {"validation_loss": column(finished, "validation_loss")[-1]}).items()
    assert found["loss"] == pytest.approx(sum(column(finished, "loss")) / 6)


def test_a_killed_run_and_damaged_files(finished, copy):
    def seen():
        found = orchestrator.status(copy)
        return found["status"], found["step"], found["steps"], found["validation_loss"]

    loss, summary = column(finished, "validation_loss")[-1], finished.summary
    write(copy / "summary.json", "{")
    assert seen() == ("finished", 6, 6, loss) and "is damaged" in orchestrator.status(copy)["warnings"][0]
    shutil.rmtree(copy / "model")
    assert seen()[0] == "unknown"
    (copy / "summary.json").unlink()
    write(copy / "live.json", json.dumps(summary | {"status": "running", "steps": 8, "time": 1}))
    assert seen() == ("killed", 8, 6, loss)
    for name in ("live.json", "job.yaml", "metrics.jsonl", ".control/process.json"):
        write(copy / name, b"\xff[{\0")
    assert seen() == ("killed", 6, 6, None)


def test_a_launch_that_fails_before_its_workers_is_failed_and_not_killed(finished, tmp_path):
    job = finished.job.replace({"output": str(tmp_path / "run")})
    with mock.patch.object(prepare, "_store_listing", side_effect=JobError("No.")), pytest.raises(JobError):
        train_here(job)
    assert orchestrator.status(job.output).items() >= {"status": "failed", "error": "No."}.items()


def test_folders_of_runs_and_sweeps_are_listed(copy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep = SweepFolder(Location.parse(tmp_path / "runs/rates"))
    trials = [Trial(name=f"trial-{at}", overrides=[f"a={at}\x1b"], run="") for at in range(3)]
    trials[0].status = "stopped_early"
    sweep.write(SweepRecord(trials=trials))
    for trial in trials[:2]:
        shutil.copytree(copy, sweep.run_of(trial).location.path)
    write(tmp_path / "runs/newer/.orchestrator-run", '{"format_version": 99}')
    write(tmp_path / "runs/notes/a.txt", "")

    fox, newer, rates = orchestrator.status()["runs"]
    assert (fox["status"], newer["status"], rates["status"]) == ("finished", "unknown", "killed")
    assert [one["status"] for one in rates["runs"]] == ["stopped_early", "finished", "pending"]
    assert command_here("status") == 0 and "a=2\\x1b" in capsys.readouterr().out
    with ControlServer(sweep.location) as server:
        assert orchestrator.status("runs/rates")["status"] == "running"
        with pytest.raises(JobError, match="takes only stop"):
            orchestrator.control("runs/rates", "checkpoint")
        (future,) = ask("runs/rates", "stop")
        sweep.write(SweepRecord(status="interrupted", trials=trials))
    assert server.stop and future.result(60)["status"] == "interrupted"
    for path in ("runs/notes", "runs/notes/a.txt", "runs/nothing"):
        assert command_here("status", path) == 2
    monkeypatch.chdir(copy)
    assert orchestrator.status() == {"runs": []}


def test_a_comparison_tells_killed_runs_and_sweeps_from_live_ones_all_at_once(finished, copy, tmp_path):
    (copy / "summary.json").unlink()
    write(copy / "live.json", json.dumps(finished.summary | {"status": "running", "time": 1}))
    sweep = SweepFolder(Location.parse(tmp_path / "rates"))
    trials = [Trial(name=f"trial-{at}", overrides=[], run="", status="running") for at in range(2)]
    sweep.write(SweepRecord(trials=trials))
    shutil.copytree(copy, sweep.run_of(trials[0]).location.path)

    def statuses():
        return [row["status"] for row in orchestrator.compare(finished, copy, sweep.location.path).rows]

    together, live = threading.Barrier(3, timeout=60), ControlClient.live
    with mock.patch.object(ControlClient, "live", lambda self: (together.wait(), live(self))[1]):
        assert statuses() == ["finished", "killed", "killed", "pending"]
    assert "The sweep was killed." in Path(orchestrator.compare(sweep.location.path).report()).read_text()
    with ControlServer(Location.parse(copy), lambda: {"status": "running"}):
        assert statuses()[1] == "running"


def test_runs_in_object_storage_are_listed(copy, s3):
    (found,) = orchestrator.status(s3.upload(copy.parent, "listed"))["runs"]
    on_disk = json.dumps(orchestrator.status(copy)).replace(str(copy), "s3://bucket/listed/fox")
    assert found == json.loads(on_disk)


def test_status_imports_neither_torch_nor_ray(copy):
    code = "import sys, orchestrator.cli; orchestrator.status(sys.argv[1]); print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, copy], text=True) == "set()\n"
