"""The controller's answer to a series of failed groups of workers, without Ray."""

import json

import pytest

from orchestrator import RunError
from orchestrator.cluster.sizing import Request
from orchestrator.driver import prepare
from orchestrator.events import Failed, FastPathUse, RegularCheckpoint
from orchestrator.first_use import COMPILE, GRAPHS, PINNED
from orchestrator.telemetry.summary import RunStats
from testing.helpers import job_for
from testing.in_process import READY
from tests.driver.simulated import Simulated, node

ILLEGAL = RuntimeError("CUDA error: an illegal memory access was encountered")
CUBLAS = RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
BUG = ValueError("a bug")
EXPLAINED = RunError("The loss is not finite.")
PEER_GONE = RuntimeError("[third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:6")
DEATH = RuntimeError("The actor died.")


def used(*paths):
    return [FastPathUse(0, path, began) for path in paths for began in (True, False)]


def crash(error, events=(), reached=10, checkpointed=0, regular=True):
    events = [*events, *[RegularCheckpoint(checkpointed)] * (regular and checkpointed > 0)]
    return error, events, reached, checkpointed


@pytest.fixture
def controlled(ddpm, photos, tmp_path):
    """A function from the groups' crashes, after which a group finishes, to the status and the paths that stay off."""

    def controlled(*crashes, gpus=1, workers=1, stored=2):
        def scene(error, events, reached, checkpointed):
            def play(run, first, *_):
                run.say(first, *events, RunStats(steps=reached))
                run.stored = [checkpointed]
                if isinstance(error, RunError):
                    run.stored = [checkpointed, reached][-stored:]  # the workers write a checkpoint as they stop
                    run.say(first, Failed(error), READY)
                else:
                    run.end(first, str(error), "the actor died." if error is DEATH else None)

            return play

        job = job_for(ddpm, photos, tmp_path / "run")
        run = Simulated([scene(*one) for one in crashes], here=node(gpus=gpus * workers))
        try:
            status = run.run(prepare.prepare(job, prepare.output_of(job, False)), Request(workers, workers, gpus))
        except RunError as error:
            assert error is EXPLAINED or "A worker failed" in str(error)
            status = "failed"
        assert not run.scenes
        file = tmp_path / "run/fallbacks.json"
        return status, list(json.loads(file.read_text())) if file.exists() else []

    return controlled


def test_first_uses_are_outside_the_budget(controlled):
    opened = [crash(DEATH, [FastPathUse(0, path, True)]) for path in (PINNED, GRAPHS)]
    assert controlled(*opened, *[crash(DEATH)] * 3) == ("finished", ["train.pin_memory", "train.cuda_graphs"])


def test_a_first_use_that_was_tried_again_is_over(controlled):
    assert controlled(crash(BUG, [FastPathUse(0, COMPILE, True), *used(COMPILE)])) == ("finished", [])


@pytest.mark.parametrize(
    ("errors", "gpus", "outcome"),
    [
        ([ILLEGAL], 1, ("finished", [])),
        ([ILLEGAL] * 2, 1, ("finished", ["train.cuda_graphs"])),
        ([DEATH] * 3, 1, ("finished", [])),
        ([DEATH] * 4, 1, ("finished", ["train.cuda_graphs"])),
        ([DEATH, ILLEGAL, DEATH, CUBLAS], 1, ("finished", ["train.cuda_graphs"])),
        ([DEATH] * 4, 0, ("failed", [])),
        ([BUG] * 2, 1, ("failed", [])),
    ],
)
def test_a_later_failure_costs_a_path_only_where_it_would_end_the_run(controlled, errors, gpus, outcome):
    assert controlled(*(crash(error, used(PINNED, GRAPHS)) for error in errors), gpus=gpus) == outcome


def test_broken_compiled_code_is_given_up_though_each_group_reaches_a_checkpoint(controlled):
    groups = [crash(ILLEGAL, used(GRAPHS, COMPILE), at + 5, at, regular=False) for at in (20, 40)]
    assert controlled(*groups) == ("finished", ["train.compile"])


def test_a_regular_checkpoint_renews_the_budget_also_before_compiling(controlled):
    later = crash(ILLEGAL, [RegularCheckpoint(500), *used(GRAPHS, COMPILE)], 700, 640, regular=False)
    assert controlled(crash(ILLEGAL, used(GRAPHS)), later) == ("finished", [])


@pytest.mark.parametrize(("checkpointed", "kept"), [(0, []), (500, ["train.cuda_graphs"])])
def test_a_suspected_path_stays_off_only_if_the_run_then_reached_a_checkpoint(controlled, checkpointed, kept):
    afterwards = [crash(BUG, (), checkpointed + 12, checkpointed)] * (2 if checkpointed else 1)
    assert controlled(*[crash(DEATH, used(GRAPHS))] * 4, *afterwards) == ("failed", kept)


@pytest.mark.parametrize(
    ("checkpointed", "stored", "kept"), [(0, 2, []), (130, 2, ["train.cuda_graphs"]), (500, 1, ["train.cuda_graphs"])]
)
def test_the_checkpoints_before_an_error_count_but_not_its_own(controlled, checkpointed, stored, kept):
    last = crash(EXPLAINED, (), checkpointed + 12, checkpointed)
    assert controlled(*[crash(DEATH, used(GRAPHS))] * 4, last, stored=stored) == ("failed", kept)


@pytest.mark.parametrize(("reached", "kept"), [(10, []), (11, ["train.cuda_graphs"])])
def test_a_death_comes_a_step_later_than_the_last_that_was_reported(controlled, reached, kept):
    died = crash(DEATH, [FastPathUse(0, GRAPHS, True)], reached=9)
    assert controlled(died, crash(EXPLAINED, (), reached)) == ("failed", kept)


def test_a_peer_that_is_gone_counts_as_a_death_before_ray_reports_it(controlled):
    opened = [FastPathUse(1, COMPILE, True), FastPathUse(0, GRAPHS, True)]
    groups = [crash(PEER_GONE, opened), *[crash(PEER_GONE)] * 3]
    assert controlled(*groups, workers=2) == ("finished", ["train.compile"])


@pytest.mark.parametrize(("compiling", "kept"), [([1], []), ([1, 2], ["train.compile"])])
def test_a_death_of_an_unknown_rank_costs_only_a_path_that_each_was_trying(controlled, compiling, kept):
    opened = [FastPathUse(rank, COMPILE, True) for rank in compiling]
    assert controlled(crash(PEER_GONE, opened), workers=3) == ("finished", kept)
