"""From one group of workers to the next: who saves, who stays, and who loads meanwhile."""

import gc
import itertools
import os
import weakref
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import ray
import torch

from orchestrator import JobError, RunError
from orchestrator.cluster.event_queue import EventSender
from orchestrator.cluster.sizing import Request
from orchestrator.driver import prepare, train_worker
from orchestrator.events import Failed, FastPathUse, GroupTimed, Leave, RegularCheckpoint, StepTimed, Survived
from orchestrator.first_use import COMPILE, GRAPHS, FirstUse
from orchestrator.runfolder.checkpoints import Checkpoints
from orchestrator.telemetry.summary import RunStats
from orchestrator.telemetry.timings import row_of
from orchestrator.training import worker
from orchestrator.training.step import TrainStep
from testing import in_process
from testing.helpers import assert_within_rounding, job_for
from testing.in_process import READY, Listener, train_here
from tests.driver.simulated import Simulated, node


@pytest.fixture(scope="module")
def config(ddpm, photos, tmp_path_factory):
    job = job_for(ddpm, photos, tmp_path_factory.mktemp("handover") / "run")
    return prepare.prepare(job, prepare.output_of(job, False))


def training(run, *_):
    """Until it is stopped."""
    group, step = run.groups[-1], run.stored[-1]
    while group is run.groups[-1]:
        run.train(step := step + 1)
        yield 1


def losing(rank):
    def scene(run, *group):
        run.train(run.stored[-1] + 7)
        run.end(group[rank])

    return scene


@pytest.mark.parametrize(("lost", "survivor"), [(0, "1"), (1, "0")])
def test_a_survivor_saves_and_trains_on_while_the_replacement_loads(config, lost, survivor):
    run = Simulated([losing(lost), training], a=node(gpus=2))
    assert run.run(config, Request(2, 2, 1)) == "finished"
    assert (run.groups, run.saved_by) == ([["0", "1"], [survivor], [survivor, "2"]], [survivor])
    assert run.configs[1].cursor.step == 7 and run.configs[2].cursor.step > 7 + 15
    assert [one.restarts for one in run.configs] == [0, 1, 1] and not run.living


@pytest.mark.parametrize(("ahead", "saver"), [(2, "2"), (1, "1")])
def test_the_furthest_survivor_saves(config, ahead, saver):
    def scene(run, *group):
        run.train(7), run.train(8, ahead, 3), run.end(group[0])

    run = Simulated([scene], a=node(gpus=4))
    run.run(config, Request(4, 4, 1))
    assert (run.saved_by, run.configs[1].cursor.step) == ([saver], 8)


def test_the_timings_that_died_with_rank_0_come_from_the_survivor_and_count_once(config):
    step = np.array([row_of({"steps": 1, "compute": 0.5})] * 2)

    def scene(run, first, second):
        run.train(7), run.say(first, *[StepTimed(step, False)] * 5), run.end(first)
        run.say(second, GroupTimed(7 * step))

    run = Simulated([scene], a=node(gpus=2))
    run.run(config, Request(1, 2, 1))
    assert (run.timings.whole.steps, run.timings.phases["compute"]) == (7, 3.5)


def test_another_saves_if_the_one_that_was_chosen_dies(config):
    def scene(run, first, second, third):
        run.train(7), run.end(first)
        run.deaf.add(second), run.say(second, Survived(7, ""))
        yield 5
        assert not run.saved_by
        run.end(second)

    run = Simulated([scene], a=node(gpus=3))
    run.run(config, Request(1, 3, 1))
    assert (run.saved_by, run.groups[1]) == (["2"], ["2"])


def test_nobody_saves_before_a_worker_that_stays_in_its_step_is_ended(config):
    def scene(run, first, second, third):
        run.train(7), run.deaf.add(first), run.end(third)
        yield 50
        assert not run.saved_by and first in run.living

    run = Simulated([scene], a=node(gpus=3))
    run.run(config, Request(1, 3, 1))
    assert (run.saved_by, run.groups[1]) == (["1"], ["1"])


@pytest.mark.parametrize(
    ("how", "message"), [("frozen", "its process stopped answering"), ("cut off", "A worker's node is gone")]
)
def test_a_loss_that_closes_no_socket_is_noticed(config, logged, how, message):
    def scene(run, first, second):
        run.train(7), run.silent.add(first)
        run.processes[first].is_frozen.return_value = how == "frozen"
        run.unreachable = {run.processes[first].bundle.node} if how == "cut off" else set()

    run = Simulated([scene], a=node(), b=node())
    run.run(config, Request(1, 2, 1))
    assert run.saved_by == ["1"] and run.joined_at[1] < 15 and any(message in line for line in logged)
    assert len(run.processes) == (3 if how == "frozen" else 2)


def test_a_worker_that_is_only_silent_stays(config):
    def scene(run, first, second):
        run.train(7), run.silent.add(first)
        run.processes[first].is_frozen.return_value = False
        yield 100
        run.silent.clear()
        run.stop_level = 1

    run = Simulated([scene], a=node(), b=node())
    assert (run.run(config, Request(2, 2, 1)), run.saved_by, run.stored[-1]) == ("interrupted", [], 7)


def test_workers_that_are_all_cut_off_for_a_while_stay(config):
    def scene(run, *group):
        run.train(7)
        run.silent, run.unreachable = set(group), {"a"}
        for name in group:
            run.processes[name].is_frozen.return_value = False
        yield 20
        run.silent, run.unreachable, run.stop_level = set(), set(), 1

    run = Simulated([scene], a=node(gpus=2))
    assert (run.run(config, Request(2, 2, 1)), len(run.groups), run.stored[-1]) == ("interrupted", 1, 7)


def test_after_a_failed_collective_one_saves_and_all_are_replaced(config, logged):
    def scene(run, first, second):
        run.train(7), run.say(second, Survived(7, "The link broke."))

    run = Simulated([scene], a=node(gpus=2))
    run.run(config, Request(2, 2, 1))
    assert (run.saved_by, run.groups[1], run.configs[1].cursor.step) == (["0"], ["2", "3"], 7)
    assert any("The link broke. Restart 1 of 3" in line for line in logged)


def test_a_death_while_loading_counts_though_a_peer_notices_it_first(config):
    def scene(run, first, second):
        run.deaf.add(first), run.say(second, Survived(0, "A collective failed."))
        yield 0.5
        run.end(first)

    with pytest.raises(RunError, match="its process died"):
        Simulated([scene] * 4, a=node(gpus=2)).run(config, Request(2, 2, 1))


def test_a_worker_that_stays_in_its_step_is_not_blamed_for_another(config, logged):
    def scene(run, first, second):
        run.train(7), run.deaf.add(first), run.end(second, "ValueError: a bug", None)

    Simulated([scene], a=node(gpus=2)).run(config, Request(2, 2, 1))
    assert any("ValueError: a bug. Restart 1" in line for line in logged)


def test_sharded_survivors_are_not_waited_for(config):
    def scene(run, first, second):
        run.train(7), run.deaf.add(first), run.end(second)

    run = Simulated([scene], a=node(gpus=2))
    run.run(replace(config, job=config.job.replace({"model.method": "full", "train.shard": True})), Request(2, 2, 1))
    assert run.joined_at[1] < 5


def test_sharded_workers_that_run_out_of_memory_restart_once_with_every_block_recomputed(config, logged):
    def scene(run, first, second):
        run.train(7), run.say(second, Failed(error())), run.end(second)

    def error():
        with pytest.raises(JobError) as raised, worker._explaining_memory(run.configs[-1], 2, FirstUse()):
            raise torch.OutOfMemoryError
        return raised.value

    run = Simulated([scene, scene], a=node(gpus=2))
    sharded = replace(config, job=config.job.replace({"model.method": "full", "train.shard": True}))
    with pytest.raises(JobError, match=r"To fit, lower train\.micro_batch_size"):
        run.run(sharded, Request(2, 2, 1))
    assert [one.train.gradient_checkpointing for one in run.configs] == ["auto", True]
    assert sum("Restarting with every block recomputed" in one for one in logged) == 1


def test_a_node_that_answers_again_is_used_again(config):
    def scene(run, first, second):
        run.train(7), run.silent.add(first)
        run.unreachable = {run.processes[first].bundle.node}
        yield 15
        run.unreachable = set()

    run = Simulated([scene, training], a=node(), b=node())
    run.run(config, Request(1, 2, 1))
    assert run.groups == [["0", "1"], ["1"], ["1", "2"]]


def test_a_survivors_checkpoint_does_not_show_that_a_suspected_path_was_at_fault(config, tmp_path):
    def using(*paths):
        def scene(run, first, second):
            run.say(first, *(FastPathUse(0, path, began) for path in paths for began in (True, False)))
            losing(1)(run, first, second)

        return scene

    scenes = [*[losing(1), training] * 3, using(COMPILE, GRAPHS), using(GRAPHS), using()]
    folder = mock.Mock(wraps=config.folder, write_fallbacks=mock.Mock())
    with pytest.raises(RunError, match="restarted 3 of"):
        Simulated(scenes, a=node(gpus=2)).run(replace(config, folder=folder), Request(2, 2, 1))
    assert folder.write_fallbacks.call_count == 3 and folder.write_fallbacks.call_args.args == ({},)


def test_a_fast_path_is_given_up_in_new_processes(config, tmp_path):
    def scene(run, first, second):
        run.train(7), run.say(second, FastPathUse(1, GRAPHS, True)), run.end(second)

    run = Simulated([scene], a=node(gpus=2))
    run.run(replace(config, folder=mock.Mock(wraps=config.folder, write_fallbacks=mock.Mock())), Request(2, 2, 1))
    assert (run.groups[1], run.configs[1].cursor.step, list(run.configs[1].fallbacks)) == (["2", "3"], 7, [GRAPHS])


def test_only_a_regular_checkpoint_renews_the_budget(config):
    def checkpointing(run, *group):
        run.stored.append(run.stored[-1] + 3)
        run.say(group[0], RegularCheckpoint(run.stored[-1]))
        losing(1)(run, *group)

    again = [losing(1), training] * 3
    assert Simulated([*again, checkpointing], a=node(gpus=2)).run(config, Request(2, 2, 1)) == "finished"
    run = Simulated([*again, losing(1)], a=node(gpus=2))
    with pytest.raises(RunError, match="restarted 3 of"):
        run.run(config, Request(2, 2, 1))
    assert len(run.saved_by) == 4 and not run.living


def test_the_checkpoints_of_a_worker_that_awaits_a_replacement_do_not_renew_the_budget(config):
    def alone(run, survivor):
        for seconds in training(run):
            run.say(survivor, RegularCheckpoint(run.steps[survivor]))
            if run.now > run.joined_at[-1] + 10:
                return
            yield seconds

    with pytest.raises(RunError, match="restarted 3 of"):
        Simulated([losing(1), alone] * 4, a=node(gpus=2)).run(config, Request(2, 2, 1))


def joined_by(**nodes):
    def scene(run, *_):
        run.nodes |= nodes
        return training(run)

    return scene


def test_new_workers_load_while_the_old_ones_train(config):
    run = Simulated([joined_by(b=node(gpus=2))], a=node())
    run.run(config, Request(1, 3, 1))
    assert run.groups == [["0"], ["0", "1", "2"]] and run.configs[1].restarts == 1
    assert run.configs[1].cursor.step > run.load_seconds > run.joined_at[1] - run.configs[1].cursor.step + 17


def test_sharded_workers_all_start_anew(config):
    run = Simulated([joined_by(b=node(gpus=2))], a=node(gpus=2))
    run.run(replace(config, job=config.job.replace({"model.method": "full", "train.shard": True})), Request(2, 4, 1))
    assert run.groups == [["0", "1"], ["2", "3", "4", "5"]] and run.configs[1].cursor.step > 0


@pytest.mark.parametrize(("error", "started"), [(None, 5), (JobError("It cannot see the output."), 2)])
def test_new_workers_that_cannot_start_stop_the_run_with_a_checkpoint(config, error, started):
    class Failing(Simulated):
        def started(self, worker, start):
            if start.loads_first:
                self.say(worker, *[Failed(error)] * bool(error)), self.end(worker)
            else:
                super().started(worker, start)

    run = Failing([joined_by(b=node())], a=node())
    with pytest.raises((JobError, RunError), match=str(error or "restarted 3 of")):
        run.run(config, Request(1, 2, 1))
    assert (run.groups, len(run.processes)) == ([["0"]], started) and run.stored[-1] == pytest.approx(run.now, abs=2)


def test_a_new_worker_that_fails_during_the_export_does_not_fail_the_run(config):
    def scene(run, first):
        run.nodes["b"] = node()
        while len(run.processes) < 2:
            run.train(run.steps[first] + 1)
            yield 1
        run.deaf.add(first), run.say("1", Failed(JobError("It cannot see the output."))), run.end("1")
        yield 1
        run.say(first, RunStats(status="finished"), READY)

    assert Simulated([scene], a=node()).run(config, Request(1, 2, 1)) == "finished"


def test_a_worker_whose_report_was_lost_takes_no_further_order():
    answers = itertools.chain([ray.exceptions.RayActorError()], itertools.repeat([Leave(saving=True)]))
    with closing(EventSender(mock.Mock(report=mock.Mock(side_effect=answers)), "0")) as sender:
        sender.emit(READY)
        assert sender.stop_requested and sender.next_order() is None


@pytest.mark.parametrize(
    ("listed", "own", "visible", "device"),
    [
        ("", [2], "0,1,2,3", "cuda:2"),
        ("5,3", ["3"], "5,3", "cuda:1"),
        ("0,1", ["7"], "7", "cuda:0"),
        ("MIG-a,MIG-b", ["MIG-b"], "MIG-b", "cuda:0"),
        ("0,1", [], "", "cpu"),
    ],
)
def test_a_worker_sees_its_neighbours_gpus(monkeypatch, listed, own, visible, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: own)
    monkeypatch.setattr(train_worker, "_node_environment", lambda: {"CUDA_VISIBLE_DEVICES": listed})
    monkeypatch.setattr(train_worker, "_node_total", lambda _: 4)
    assert (train_worker._choose_device(), os.environ["CUDA_VISIBLE_DEVICES"]) == (device, visible)


def test_the_workers_that_stay_go_on_after_a_notice(config):
    def scene(run, first, _):
        run.leaving.add(run.processes[first].bundle.node)
        return training(run)

    run = Simulated([scene], a=node(), b=node())
    run.run(config, Request(1, 2, 1))
    assert run.groups == [["0", "1"], ["1"]] and run.configs[1].cursor.step > 0


def test_with_no_room_for_the_least_the_run_is_saved_and_holds_nothing(config):
    def scene(run, first, second):
        run.train(7)
        del run.nodes[run.processes[first].bundle.node]
        run.silent.add(first)
        yield 30
        assert run.saved_by == [second] and not run.living
        run.nodes["c"] = node()

    run = Simulated([scene], a=node(), b=node())
    run.run(config, Request(2, 2, 1))
    assert (run.groups[1], run.configs[1].cursor.step) == (["2", "3"], 7)


@pytest.mark.parametrize("init", [None, "start.safetensors"])
def test_a_new_worker_copes_with_a_checkpoint_that_the_others_delete(config, init):
    job = config.job.replace({"model.method": "lora", "model.lora.init": init})
    with (
        mock.patch.object(Checkpoints, "steps", lambda *_, **__: [7]),
        mock.patch.object(worker, "_load_model") as load,
    ):
        worker.Loaded().prepare(replace(config, job=job, checkpoint=mock.Mock()), torch.device("cpu"), False)
    assert load.called == (init is None)


def test_a_model_that_is_kept_trains_as_a_new_one_and_the_last_step_object_is_freed(ddpm, photos, tmp_path):
    job = job_for(ddpm, photos, tmp_path / "run", "train.steps=4", "train.ema_decay=0.5")
    reference, loaded, steps = train_here(job.replace({"output": str(tmp_path / "reference")})), worker.Loaded(), []
    made, work = TrainStep.__init__, in_process._work

    def make(self, model, *rest):
        assert not any(step() for step in steps) and all(one.is_contiguous() for one in model.parameters())
        made(self, model, *rest)
        steps.append(weakref.ref(self))

    with (
        mock.patch.object(in_process, "_work", lambda *given: work(*given[:3], loaded)),
        mock.patch.object(TrainStep, "__init__", make),
        mock.patch.object(worker, "_load_model", wraps=worker._load_model) as load,
    ):
        train_here(job.replace({"output": str(tmp_path / "unsaved"), "train.steps": 1}))
        gc.disable()
        try:
            train_here(job, Listener(stop_after=1))  # with no checkpoint, only loading gives the first weights back
            for parameter in loaded._placement.model.parameters():  # as after compiling, and a step that was not saved
                layout = torch.channels_last if parameter.ndim == 4 else torch.contiguous_format
                parameter.data = (parameter.data + 1).contiguous(memory_format=layout)
            run = train_here(job)
        finally:
            gc.enable()
    assert (load.call_count, len(steps)) == (2, 3)
    assert_within_rounding(run, reference)
