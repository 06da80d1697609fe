"""The bookkeeping of CUDA graphs, against a stand-in recorder.

It replays the eager function, so it cannot show a value that a capture would freeze. The capture audit looks for those,
and real captures are in tests/gpu.
"""

import gc
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from orchestrator.driver import prepare
from orchestrator.loading.local import local_stream
from orchestrator.models import catalog, trainable
from orchestrator.schedule import Cursor
from orchestrator.training.callbacks.validation import Validator
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.precision import Precision
from orchestrator.training.speedups import graphs
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer
from testing.helpers import assert_within_rounding, column
from testing.in_process import train_here
from testing.pipelines import untracked
from testing.stand_in import BUCKETS, StandIn, doubles, refuses, runs_out, train_with


@pytest.fixture(scope="module")
def eager(least_sd, photos, tmp_path_factory):
    return train_here(untracked(least_sd, photos, tmp_path_factory.mktemp("eager") / "run", *BUCKETS))


def test_each_bucket_is_captured_once_and_mid_step_gradients_survive(least_sd, photos, tmp_path, eager, monkeypatch):
    recorder = StandIn()
    run, messages = train_with(recorder, untracked(least_sd, photos, tmp_path / "run", *BUCKETS), monkeypatch)
    assert (recorder.captures, run.summary["graphed_share"], messages) == (3, 1, [])
    assert_within_rounding(run, eager)
    assert column(run, "loss") == pytest.approx(column(eager, "loss"))


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (refuses, "capture failed (operation not permitted when stream is capturing)"),
        (runs_out, "ran out of memory"),
        (doubles, "gradient differed from the eager one"),
    ],
)
def test_a_bad_capture_is_explained_and_changes_no_result(
    least_sd, photos, tmp_path, eager, monkeypatch, error, reason
):
    run, messages = train_with(
        StandIn(error, from_capture=2), untracked(least_sd, photos, tmp_path / "run", *BUCKETS), monkeypatch
    )
    assert len(messages) == 1 and reason in messages[0] and reason in run.summary["eager_reason"]
    assert 0 < run.summary["graphed_share"] < 0.5
    assert_within_rounding(run, eager)


@pytest.mark.parametrize("overrides", [(), ("model.method=full", "train.gradient_checkpointing=true")])
def test_the_captured_pass_reads_no_value_on_the_host(sd, photos, tmp_path, overrides):
    """Meta tensors have no values, so any `.item()` or branch on one, which would break a capture, raises."""
    job = untracked(sd, photos, tmp_path, "model.method=lora", *overrides)
    family, meta = catalog.identify(job.model), torch.device("meta")
    model = trainable.load(family, job.model, torch.float32, 0)
    train_step = TrainStep(model, job.train, Precision("fp32", torch.device("cpu")), DistributedContext(meta))
    shapes = {"clean": (2, 4, 8, 8), "noise": (2, 4, 8, 8), "quantiles": (2,), "weights": (2,), "text": (2, 16, 32)}
    train_step.add_gradients({name: torch.empty(shape, device=meta) for name, shape in shapes.items()})
    # Each gradient went into the buffer, in place.
    gradients, buffer = [one.grad for one in train_step.parameters.values()], train_step.flat_grads.untyped_storage()
    assert all(one._version == 1 and one.untyped_storage() is buffer for one in gradients)


def test_buckets_that_fit_the_pool_but_not_beside_it_still_run_as_graphs(
    least_sd, photos, tmp_path, eager, monkeypatch
):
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
    run, messages = train_with(recorder, untracked(least_sd, photos, tmp_path / "run", *BUCKETS, *grids), monkeypatch)
    assert (run.summary["graphed_share"], messages) == (1, [])
    assert_within_rounding(run, eager)


@pytest.mark.parametrize(
    ("error", "raised"), [(RuntimeError, graphs.BrokenCapture), (torch.OutOfMemoryError, torch.OutOfMemoryError)]
)
def test_a_capture_runs_without_the_collector_and_only_a_lack_of_memory_is_survived(monkeypatch, error, raised):
    for name in ("Stream", "CUDAGraph", "graph", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    torch.cuda.graph.return_value = nullcontext()

    def run():
        assert not gc.isenabled() and graphs.CAPTURING.locked()
        raise error("no")

    with pytest.raises(raised, match="no"):
        graphs.CudaRecorder(torch.device("cuda", 0)).capture(run)
    assert gc.isenabled() and not graphs.CAPTURING.locked()


def test_int8_runs_eagerly(tiny, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    run = train_here(
        untracked(tiny("flux"), photos, tmp_path / "run", "data.resolution=16", "model.quantize=int8", "train.steps=1")
    )
    assert run.summary["graphed_share"] == 0 and "int8" in run.summary["eager_reason"]


def test_a_batchs_noise_ignores_the_default_type_that_a_loading_model_sets(least_sd, photos, tmp_path):
    job = untracked(least_sd, photos, tmp_path / "run", "train.steps=1", "train.noise_offset=0.1")
    config = prepare.prepare(job, prepare.output_of(job, False))

    def inputs():
        micro_steps = local_stream(config.stream, Cursor())
        return [
            micro_step.inputs
            for micro_step in DevicePrefetcher(micro_steps, config.family, job.train, Transfer(torch.device("cpu")))
        ]

    expected = inputs()
    torch.set_default_dtype(torch.bfloat16)
    try:
        torch.testing.assert_close(inputs(), expected, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
