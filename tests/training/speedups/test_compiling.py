"""Compiled blocks in channels-last layout. Inductor itself runs in tests/gpu and a benchmark."""

from collections import Counter

import pytest
import torch

from orchestrator import JobError
from orchestrator.models import compiling
from testing.helpers import assert_within_rounding, column
from testing.in_process import Listener, train_here
from testing.pipelines import FAMILIES, job_of, reference_for
from testing.stand_in import StandIn, compiling_pays, miscompiled, no_compiler, train_with

SHORT = ("train.steps=3", "train.epsilon=1e-6", "train.micro_batch_size=4")


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of 'compiled' blocks, which run as they are, by their class."""
    counted = Counter()

    def counting(forward):
        return lambda *given, **named: counted.update([type(forward.__self__).__name__]) or forward(*given, **named)

    monkeypatch.setattr(compiling, "_compiled", counting)
    return counted


def plain(job):
    return reference_for(job.replace({"train.compile": False}))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_blocks_and_trains_alike_in_the_other_layout(calls, tiny, photos, tmp_path, name):
    job, listener = job_of(tiny(name), photos, tmp_path / "run", *SHORT, "train.compile=true"), Listener()
    run = train_here(job, listener)
    assert run.summary["compiled_shapes"] and not any("without" in text for text in listener.messages)
    assert any(("AdaLN" if name == "ernie-image" else "Transformer") in block for block in calls)
    assert_within_rounding(run, plain(job))


def test_a_traced_model_with_dropout_trains_alike(ddpm, photos, tmp_path, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(torch, "compile", lambda forward, **_: real(forward, backend=backend, dynamic=False))
    job = job_of(ddpm, photos, tmp_path / "run", *SHORT, "train.compile=true", "validation.holdout=3")
    run = train_here(job.replace({"train.steps": 1}))
    traced, run = len(graphs), train_here(job)
    assert 0 < traced == len(graphs)
    assert column(run, "loss") == pytest.approx(column(plain(job), "loss"), rel=1e-4)


def test_compiling_can_begin_in_the_middle_of_a_full_run_with_graphs(calls, least_sd, photos, tmp_path, monkeypatch):
    more = ("model.method=full", "train.ema_decay=0.9", "train.epsilon=1e-6", "data.resolution=32")
    job = job_of(least_sd, photos, tmp_path / "run", *more, "validation.holdout=2")
    reference = plain(job)
    compiling_pays(monkeypatch, tmp_path, after_step=2)
    run, _ = train_with(StandIn(), job, monkeypatch)
    assert run.summary["compiled_shapes"] > 1 and run.summary["graphed_share"] == 1
    assert_within_rounding(run, reference)


@pytest.mark.parametrize(("compiler", "words"), [(no_compiler, "find C compiler.)"), (miscompiled, "differed")])
def test_a_failing_or_wrong_compiler_costs_a_message(compiler, words, sd, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "_compiled", compiler)
    job, listener = job_of(sd, photos, tmp_path / "run", *SHORT, "train.compile=true"), Listener()
    run = train_here(job, listener)
    failures = [text for text in listener.messages if "without compiling" in text]
    assert len(failures) == 2 and all(words in text for text in failures)  # the VAE's and the model's
    assert run.summary["compiled_shapes"] == 0
    assert_within_rounding(run, plain(job))


def test_what_cannot_be_compiled_is_refused(sd, photos, tmp_path):
    with pytest.raises(JobError, match="not compiled"):
        train_here(job_of(sd, photos, tmp_path / "run", "train.compile=true", "train.shard=true"))
