"""Going without a fast path that failed: what a worker announces, and what the run keeps. tests/gpu has a whole run."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from orchestrator import JobError, Run
from orchestrator.driver.failures import DIED, Cause, failed_ranks
from orchestrator.driver.fallbacks import Fallbacks, Uses, fallback_remarks
from orchestrator.events import FastPathFailed, FastPathUse, RegularCheckpoint, WorkerEnded
from orchestrator.first_use import COMPILE, FAST_PATHS, GRAPHS, NCCL, OVERLAP, PINNED, FirstUse
from orchestrator.job import Train
from orchestrator.models import compiling
from orchestrator.models.family import Family
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.folder import Fallback
from orchestrator.storage import Location
from orchestrator.training import transfer
from orchestrator.training.speedups import graphs
from orchestrator.training.step import TrainStep
from testing.helpers import assert_within_rounding, job_for, write
from testing.in_process import Listener, train_here
from testing.stand_in import StandIn, compiling_pays, doubles, no_compiler, refuses, runs_out

ONE_BUCKET = ("data.max_aspect=1", "train.steps=3")
ILLEGAL = Cause("CUDA error: an illegal memory access was encountered.", False)


class Died(BaseException):
    """Nothing in the worker catches it."""


def dies(*_):
    raise Died


def uses_of(listener):
    uses = Uses()
    for event in listener.of(FastPathUse):
        uses.note(event.rank, event.path, event.began)
    return uses


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Location.parse(tmp_path / "run"))


@pytest.mark.parametrize("path", FAST_PATHS)
def test_each_path_has_a_setting_that_disables_it(path):
    assert getattr(Train(), path.key) != path.off == getattr(Train(**{path.key: path.off}), path.key)


@pytest.mark.parametrize(
    ("recorder", "compiler", "blamed"),
    [
        (StandIn(dies), None, GRAPHS),
        (StandIn(lambda run: dies), None, GRAPHS),
        (StandIn(), dies, COMPILE),
        (StandIn(dies), lambda forward: forward, COMPILE),
    ],
    ids=["capturing", "replaying", "compiling", "capturing compiled blocks"],
)
def test_a_death_leaves_the_first_use_open(ddpm, photos, tmp_path, monkeypatch, recorder, compiler, blamed):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: recorder)
    monkeypatch.setattr(compiling, "_compiled", compiler)
    listener = Listener()
    with pytest.raises(Died):
        train_here(job_for(ddpm, photos, tmp_path / "run", f"train.compile={compiler is not None}"), listener)
    assert (uses_of(listener).open_on([0]), uses_of(listener).open_on([1])) == (blamed, None)


def test_a_capture_that_spoils_the_process_is_blamed_for_the_eager_pass_after_it(ddpm, photos, tmp_path, monkeypatch):
    def spoils(run):
        monkeypatch.setattr(TrainStep, "loss_sum", lambda *_: refuses(run))
        refuses(run)

    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn(spoils))
    with pytest.raises(RuntimeError, match="not permitted"):
        train_here(job_for(ddpm, photos, tmp_path / "run"), listener := Listener())
    assert uses_of(listener).open_on([0]) == GRAPHS


def test_a_later_death_is_no_first_use(ddpm, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    monkeypatch.setattr(TrainStep, "update", dies)
    with pytest.raises(Died):
        train_here(job_for(ddpm, photos, tmp_path / "run"), listener := Listener())
    assert listener.of(FastPathUse) == [FastPathUse(0, GRAPHS, True), FastPathUse(0, GRAPHS, False)]


@pytest.mark.parametrize(("error", "kept"), [(refuses, "capture failed"), (doubles, "differed"), (runs_out, None)])
def test_a_survived_capture_is_kept_unless_memory_was_short(ddpm, photos, tmp_path, monkeypatch, error, kept):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn(error))
    train_here(job_for(ddpm, photos, tmp_path / "run", *ONE_BUCKET), listener := Listener())
    assert [(one.path, kept in one.reason) for one in listener.of(FastPathFailed)] == ([(GRAPHS, True)] if kept else [])
    assert uses_of(listener).open_on([0]) is None


def test_compiled_blocks_that_cannot_be_captured_cost_compiling_and_not_graphs(ddpm, photos, tmp_path, monkeypatch):
    recorder = StandIn(lambda run: refuses(run) if recorder.captures == 1 else run)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: recorder)
    monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
    job = job_for(ddpm, photos, tmp_path / "run", *ONE_BUCKET, "train.compile=true")
    run = train_here(job, listener := Listener())
    assert [one.path for one in listener.of(FastPathFailed)] == [COMPILE]
    assert (run.summary["compiled_shapes"], run.summary["eager_reason"]) == (0, None)
    assert run.summary["graphed_share"] > 0.6
    plain = {"train.compile": False, "train.cuda_graphs": False, "output": str(tmp_path / "plain")}
    assert_within_rounding(run, train_here(job.replace(plain)))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_plain_pass_that_never_fits_is_a_job_error_and_no_fault_of_compiling(
    ddpm, photos, tmp_path, monkeypatch, compiles
):
    monkeypatch.setattr(TrainStep, "loss_sum", lambda *_: runs_out(None))
    with pytest.raises(JobError, match="ran out of memory"):
        train_here(job_for(ddpm, photos, tmp_path / "run", f"train.compile={compiles}"), listener := Listener())
    assert uses_of(listener).open_on([0]) is None


def test_a_survived_compiler_is_kept(ddpm, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_compiled", no_compiler)
    train_here(job_for(ddpm, photos, tmp_path / "run", *ONE_BUCKET, "train.compile=true"), listener := Listener())
    assert listener.of(FastPathFailed) == [FastPathFailed(COMPILE, "the compiler failed (Failed to find C compiler.)")]


def test_compiling_in_the_middle_of_a_run_follows_a_checkpoint(ddpm, photos, tmp_path, folder, monkeypatch):
    job = job_for(ddpm, photos, tmp_path / "run", "train.steps=5")
    reference = train_here(job.replace({"output": str(tmp_path / "reference")}))
    monkeypatch.setattr(compiling, "_compiled", lambda forward: dies(saved.extend(Run(job.output).saved_steps)))
    compiling_pays(monkeypatch, tmp_path, after_step=3)
    saved = []
    with pytest.raises(Died):
        train_here(job, listener := Listener())
    assert saved == [3] and not listener.of(RegularCheckpoint)
    assert_within_rounding(train_here(job), reference)


def test_a_model_that_is_never_compiled_takes_no_checkpoint_for_it(ddpm, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(Family, "eager_reason", "its shapes vary")
    compiling_pays(monkeypatch, tmp_path, after_step=1)
    assert train_here(job_for(ddpm, photos, tmp_path / "run", *ONE_BUCKET)).saved_steps == [3]


def test_a_kept_fallback_holds_until_its_file_is_deleted(ddpm, photos, tmp_path, folder, monkeypatch):
    job = job_for(ddpm, photos, tmp_path / "run", "train.compile=true")
    monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
    train_here(job.replace({"train.steps": 1}))
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    folder.write_fallbacks({GRAPHS: Fallback("it broke", 1), COMPILE: Fallback("so did this", 1)})

    summary = train_here(job.replace({"train.steps": 2}), listener := Listener()).summary
    assert (summary["graphed_share"], summary["compiled_shapes"], summary["eager_reason"]) == (0, 0, "it broke")
    assert not listener.of(FastPathUse) and not listener.messages
    assert "without CUDA graphs (train.cuda_graphs=false), because it broke" in fallback_remarks(folder)[1]

    folder.fallbacks.remove()
    summary = train_here(job.replace({"train.steps": 3})).summary
    assert summary["graphed_share"] > 0 and summary["compiled_shapes"] == 1


@pytest.mark.parametrize("content", ["{", "[1]x", '{"train.compile": 3}', '{"train.compile": {"step": 1}}'])
def test_a_damaged_record_names_the_remedy(folder, tmp_path, content):
    write(tmp_path / "run/fallbacks.json", content)
    with pytest.raises(JobError, match=r"fallbacks.json is damaged .* Delete it"):
        folder.read_fallbacks()


def test_a_path_without_which_the_run_got_no_further_is_not_kept(folder, tmp_path):
    fallbacks = Fallbacks(folder, {NCCL: Fallback("an earlier launch's", 90)})
    fallbacks.add(GRAPHS, "first", 10)
    fallbacks.add(GRAPHS, "second", 20)
    fallbacks.add(COMPILE, "at https://user:secret@host/", 40)
    assert "secret" not in (tmp_path / "run/fallbacks.json").read_text()
    fallbacks.withdraw(reached=40)
    assert json.loads((tmp_path / "run/fallbacks.json").read_text()) == {
        "train.distributed_backend": {"reason": "an earlier launch's", "step": 90},
        "train.cuda_graphs": {"reason": "first", "step": 10},
    }


def test_only_the_rank_that_failed_first_is_asked():
    uses, raised = Uses(), {0: WorkerEnded("a", "The hook failed")}
    uses.note(0, OVERLAP, True)
    assert uses.open_on(failed_ranks(raised, 2)) == OVERLAP
    assert uses.open_on(failed_ranks(raised | {1: WorkerEnded("b", "It died.", "gone")}, 2)) is None


def test_a_cuda_error_that_keeps_coming_back_costs_the_cheapest_path_in_use():
    uses = Uses()
    uses.note(0, NCCL, True)
    assert uses.suspect(ILLEGAL) is None
    for path in (PINNED, GRAPHS, COMPILE):
        uses.note(0, path, True)
        assert uses.suspect(ILLEGAL) == path
    assert uses.suspect(DIED) is uses.suspect(Cause("division by zero.", False), on_gpu=True) is None
    assert uses.suspect(DIED, on_gpu=True) == COMPILE


@pytest.fixture
def cuda_streams(monkeypatch):
    """Lets the CUDA branch of a transfer run on a CPU, with the meta device as the GPU."""
    for name in ("Stream", "device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    moved = torch.Tensor.to
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, **options: moved(self, "meta"))


def test_memory_that_cannot_be_pinned_costs_a_message(cuda_streams, monkeypatch, logged):
    def pinned(value):
        tried.append(value)
        raise RuntimeError("CUDA error: out of memory\nmore")

    monkeypatch.setattr(transfer, "pinned", pinned)
    tried, listener = [], Listener()
    copies = transfer.Transfer(torch.device("cuda", 0), True, FirstUse(listener.emit))
    for _ in range(2):
        tensors, _ = copies.send({"image": np.zeros((2, 3), np.uint8), "noise": torch.zeros(2)})
        assert [(one.shape, one.is_meta) for one in tensors.values()] == [((2, 3), True), ((2,), True)]
    reason = "pinning memory failed (CUDA error: out of memory)"
    assert (len(tried), logged) == (1, [f"Going on without pinned copies, because {reason}."])
    assert listener.events == [
        FastPathUse(0, PINNED, True),
        FastPathFailed(PINNED, reason),
        FastPathUse(0, PINNED, False),
    ]
