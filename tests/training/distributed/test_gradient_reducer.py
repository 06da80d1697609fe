"""The overlapped and the compressed exchange on two ranks, against one rank that exchanges nothing."""

import numpy as np
import pytest

from orchestrator import Run
from orchestrator.errors import Stopped
from orchestrator.telemetry.timings import RankTimings, row_of
from orchestrator.training.speedups.fast_paths import OverlapTrial
from testing.helpers import assert_within_rounding, column, starting_weights, weights_of
from testing.pipelines import job_of, reference_for

OVERLAPPED = ("train.overlap=true", "train.epsilon=1e-6")


def alone(job):
    """Without the settings that one rank ignores, so that cases share it."""
    return reference_for(job.replace({"train.overlap": False, "train.shard": False}))


@pytest.mark.parametrize(
    "more",
    [
        ("model.method=full", "train.batch_size=8"),
        ("model.method=full", "train.batch_size=6"),  # the second rank has no last micro-batch
        ("model.lora.text_encoder=true", "model.lora.dropout=0.1", "train.gradient_checkpointing=true"),
    ],
    ids=["even", "uneven", "lora"],
)
def test_gradients_leave_during_the_backward_pass_and_the_model_is_the_same(on_two_ranks, sd, photos, tmp_path, more):
    job = job_of(sd, photos, tmp_path / "run", *OVERLAPPED, *more)
    first, second = on_two_ranks(job)
    assert first.weights == second.weights and min(first.sent_early[1:]) > 0.8
    assert Run(job.output).summary["exchange"] == "overlapped"
    assert_within_rounding(Run(job.output), alone(job))


def test_an_error_on_one_rank_while_the_other_is_sending_loses_no_step(on_two_ranks, least_sd, photos, tmp_path):
    job = job_of(least_sd, photos, tmp_path / "run", *OVERLAPPED, "model.method=full", "train.batch_size=8")
    with pytest.raises(Stopped):
        on_two_ranks(job, (4, 1))
    assert Run(job.output).saved_steps == [3]
    on_two_ranks(job.replace({"train.overlap": False}))
    assert_within_rounding(Run(job.output), alone(job))


@pytest.mark.parametrize("way", ["train.overlap=false", "train.overlap=true", "train.shard=true"])
def test_bf16_rounds_the_gradient_and_leaves_the_ranks_alike(on_two_ranks, sd, photos, tmp_path, way):
    job = job_of(sd, photos, tmp_path / "run", "model.method=full", "train.compress_gradients=bf16", way)
    first, second = on_two_ranks(job)
    run, exact = Run(job.output), alone(job)
    assert job.train.shard or first.weights == second.weights
    assert job.train.shard or 2 * run.summary["gradient_bytes"] == exact.summary["gradient_bytes"]
    assert column(run, "loss")[0] == pytest.approx(column(exact, "loss")[0], rel=1e-6)
    assert column(run, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.01)
    error = (weights_of(run) - weights_of(exact)).norm() / (weights_of(exact) - starting_weights(exact)).norm()
    assert 1e-3 < error < 0.1


def tried(plain, overlapped, room=True):
    """Each way is a step's seconds of compute and of exchange. Returns whether each of 40 steps overlapped."""
    trial, ways = OverlapTrial(lambda: room), []
    for step in range(40):
        ways.append(trial.overlaps)
        compute, sync = overlapped if ways[max(0, step - 2)] else plain  # timings come two steps late
        row = row_of({"steps": 1, "compute": compute, "sync": sync, "data_wait": 5 * trial.overlaps})
        trial.note(RankTimings.of_step(np.array([row, row], float)))
    return ways


def test_overlapping_is_tried_where_the_exchange_is_slow_and_kept_where_it_wins():
    assert tried((1, 0.5), (1.1, 0.1))[-20:] == [True] * 20
    lost = tried((1, 0.5), (2, 0.1))  # as when the pass can no longer be a graph
    assert 0 < sum(lost) <= 11 and not any(lost[-15:])
    assert not any(tried((1, 0.01), (0.5, 0))) and not any(tried((1, 0.5), (1, 0), room=False))
