"""The fast step. Its bookkeeping runs anywhere against a stand-in recorder; real captures need a GPU."""

import pytest
import torch

from orchestrator.models import catalog, trainee
from orchestrator.training import stepper as stepper_module
from orchestrator.training.graphs import GraphedPass
from orchestrator.training.precision import Precision
from orchestrator.training.stepper import Stepper
from orchestrator.training.team import Team
from orchestrator.training.validation import Validator
from tests.helpers import Listener, assert_within_rounding, column, job_for, train_here

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
BUCKETS = ("data.resolution=32", "train.batch_size=6", "train.steps=8", "model.lora.dropout=0.1")


class StandIn:
    """Like a graph, it runs nothing when it captures, and its replay sees only the tensors that it was given."""

    def __init__(self, fault=None, from_capture=1):
        self.fault, self.from_capture, self.captures = fault, from_capture, 0

    def rehearse(self, run):
        run()

    def capture(self, run):
        self.captures += 1
        return self.fault(run) if self.fault and self.captures >= self.from_capture else run

    def reset(self):
        pass


def refuses(run):
    raise RuntimeError("operation not permitted when stream is capturing\nmore text")


def runs_out(run):
    raise torch.OutOfMemoryError


def doubles(run):
    return lambda: (run(), run())


def train_with(recorder, job, monkeypatch):
    original, listener = Stepper.__init__, Listener()

    def with_graphs(self, *arguments):
        original(self, *arguments)
        self.graphs = GraphedPass(self.add_gradients, self.sums, recorder, 1e-3, arguments[-1])

    monkeypatch.setattr(stepper_module.Stepper, "__init__", with_graphs)
    return train_here(job, listener), listener.of("say")


@pytest.fixture(scope="module")
def eager(sd, photos, tmp_path_factory):
    return train_here(job_for(sd, photos, tmp_path_factory.mktemp("eager") / "run", *BUCKETS))


def test_each_bucket_is_captured_once_and_mid_step_gradients_survive(sd, photos, tmp_path, eager, monkeypatch):
    recorder = StandIn()
    run, said = train_with(recorder, job_for(sd, photos, tmp_path / "run", *BUCKETS), monkeypatch)
    assert (recorder.captures, run.summary["graphed_share"], said) == (3, 1, [])
    assert_within_rounding(run, eager)
    assert column(run, "loss") == pytest.approx(column(eager, "loss"))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (refuses, "capture failed (operation not permitted when stream is capturing)"),
        (runs_out, "ran out of memory"),
        (doubles, "gradient differed from the eager one"),
    ],
)
def test_a_bad_capture_is_explained_and_changes_no_result(sd, photos, tmp_path, eager, monkeypatch, fault, reason):
    run, said = train_with(StandIn(fault, from_capture=2), job_for(sd, photos, tmp_path / "run", *BUCKETS), monkeypatch)
    assert len(said) == 1 and reason in said[0] and reason in run.summary["eager_reason"]
    assert 0 < run.summary["graphed_share"] < 0.5
    assert_within_rounding(run, eager)


@pytest.mark.parametrize("overrides", [(), ("model.method=full", "train.gradient_checkpointing=true")])
def test_the_captured_pass_reads_no_value_on_the_host(sd, photos, tmp_path, overrides):
    """Meta tensors have no values, so any `.item()` or branch on one, which would break a capture, raises."""
    job = job_for(sd, photos, tmp_path, "model.method=lora", *overrides)
    family, meta = catalog.identify(job.model), torch.device("meta")
    model = trainee.load(family, job.model, torch.float32, 0)
    stepper = Stepper(model, job.train, Precision("fp32", torch.device("cpu")), Team(meta), print)
    shapes = {"clean": (2, 4, 8, 8), "noise": (2, 4, 8, 8), "quantiles": (2,), "weights": (2,), "text": (2, 16, 32)}
    before = stepper.sums._version
    stepper.add_gradients({name: torch.empty(shape, device=meta) for name, shape in shapes.items()})
    assert stepper.sums._version - before == len(stepper.parameters) + 1  # each gradient went into the buffer, in place


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("more", [(), ("model.method=full", "train.gradient_checkpointing=true")])
def test_real_graphs_follow_the_eager_step(sd, photos, tmp_path, precision, more):
    team, common = Team(torch.device("cuda", 0)), (*BUCKETS, f"train.precision={precision}", *more)
    plain = train_here(job_for(sd, photos, tmp_path / "plain", *common, "train.cuda_graphs=false"), team=team)
    fast = train_here(job_for(sd, photos, tmp_path / "fast", *common), team=team)
    assert (plain.summary["graphed_share"], fast.summary["eager_reason"]) == (0, None)
    assert fast.summary["graphed_share"] > 0.8
    assert column(fast, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)
    assert column(fast, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.05)


@needs_gpu
def test_a_real_failed_capture_leaves_cuda_usable(sd, photos, tmp_path, monkeypatch):
    team, original = Team(torch.device("cuda", 0)), Stepper.loss_sum
    plain = train_here(job_for(sd, photos, tmp_path / "plain", *BUCKETS, "train.cuda_graphs=false"), team=team)
    monkeypatch.setattr(
        Stepper, "loss_sum", lambda self, inputs: (inputs["weights"].sum().item(), original(self, inputs))[1]
    )
    run = train_here(job_for(sd, photos, tmp_path / "run", *BUCKETS), team=team)
    assert "capture failed" in run.summary["eager_reason"]
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=0.01)


@needs_gpu
@pytest.mark.parametrize("way", ["train.overlap=false", "train.overlap=true", "train.compress_gradients=bf16"])
def test_two_workers_replay_graphs_on_one_gpu(sd, photos, tmp_path, way):
    import orchestrator

    common = (*BUCKETS, "train.precision=fp32")
    alone = train_here(job_for(sd, photos, tmp_path / "one", *common), team=Team(torch.device("cuda", 0)))
    shared = ("resources.workers=2", "resources.gpus_per_worker=0.5")
    run = orchestrator.train(job_for(sd, photos, tmp_path / "two", *common, *shared, way))
    assert column(run, "samples") == column(alone, "samples")
    assert (run.summary["graphed_share"] == 1) == (way != "train.overlap=true")  # whose last pass is eager
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=0.01)


def test_buckets_that_fit_the_pool_but_not_beside_it_still_run_as_graphs(sd, photos, tmp_path, eager, monkeypatch):
    class Tight(StandIn):
        holding = False

        def rehearse(self, run):
            if self.holding:
                raise torch.OutOfMemoryError
            run()

        def capture(self, run):
            self.holding = True
            return run

        def reset(self):
            self.holding = False

    recorder, original = Tight(), Validator._draw
    monkeypatch.setattr(
        Validator, "_draw", lambda *arguments: (recorder.rehearse(lambda: None), original(*arguments))[1]
    )
    grids = ("validation.prompts=a", "validation.inference_steps=1", "validation.every=4")
    run, said = train_with(recorder, job_for(sd, photos, tmp_path / "run", *BUCKETS, *grids), monkeypatch)
    assert (run.summary["graphed_share"], said) == (1, [])
    assert_within_rounding(run, eager)


@needs_gpu
def test_an_encoder_pool_shares_the_workers_gpu(sd, photos, tmp_path):
    import orchestrator

    common = (*BUCKETS, "train.precision=fp32")
    alone = train_here(
        job_for(sd, photos, tmp_path / "one", *common, "cache.enabled=false"), team=Team(torch.device("cuda", 0))
    )
    shared = ("resources.workers=1", "resources.gpus_per_worker=0.75", "resources.encoders.gpus=0.25")
    run = orchestrator.train(job_for(sd, photos, tmp_path / "two", *common, *shared))
    assert run.summary["encoders_in_workers"] is False
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=0.01)
