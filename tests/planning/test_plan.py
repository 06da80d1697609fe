"""`plan` on real sizes, and what a run makes of the same predictions."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator import Job, JobError
from orchestrator.driver import prepare
from orchestrator.events import StepFinished
from orchestrator.models.families.flux import Flux
from orchestrator.models.io.parts import Parts
from orchestrator.planning import empty
from orchestrator.telemetry.progress import Console
from orchestrator.training.speedups.batch_size_finder import largest_micro_batch
from orchestrator.training.worker import Loaded
from testing import sizes
from testing.helpers import ROOT, assert_within_rounding, command_here, counting
from testing.in_process import Listener, train_here
from testing.inputs import CPU
from testing.pipelines import job_of, reference_for


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """Configs alone."""
    folder = sizes.configs("flux", tmp_path_factory.mktemp("flux"))
    for tokenizer in folder.glob("tokenizer*"):
        shutil.rmtree(tokenizer)
    return Job.load(ROOT / "jobs/flux-lora.yaml", [f"model.path={folder}", "model.quantize=none"])


def test_the_command_prints_one_object_whose_parts_add_up(flux, capsys):
    arguments = ("plan", ROOT / "jobs/flux-lora.yaml", f"model.path={flux.model.path}", "--gpu-memory", 12)
    assert command_here(*arguments, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    total = found["gpu_gb"].pop("total")
    assert found["fits"] and total == pytest.approx(sum(found["gpu_gb"].values()), rel=1e-3) and 8 < total < 12
    assert set(found["gpu_gb"]) >= {"weights", "optimizer", "activations", "encoders"} and found["host_gb"] > 24
    assert command_here(*arguments) == 0 and "The job fits in 12 GB" in capsys.readouterr().out


def test_the_weights_are_the_published_ones(flux):
    gpu = orchestrator.plan(flux, 80).gpu_gb
    assert gpu["weights"] == pytest.approx(2 * 11.9, rel=0.01) and gpu["encoders"] == pytest.approx(9.9, rel=0.02)


def test_auto_recomputes_and_offloads_only_as_much_as_the_card_needs(flux):
    chosen = [orchestrator.plan(flux, gb).settings for gb in (80, 48, 24, 12)]
    shares, offloaded = ([one[key] for one in chosen] for key in ("gradient_checkpointing", "offloaded_blocks"))
    assert 0 == shares[0] < shares[1] < 0.9 < shares[2] and 0 == offloaded[1] < offloaded[2] < offloaded[3]
    assert not orchestrator.plan(
        flux.replace({"train.gradient_checkpointing": shares[1] - 0.02, "model.offload": 0}), 48
    ).fits
    assert not orchestrator.plan(flux.replace({"model.offload": offloaded[2] - 1}), 24).fits


def test_without_a_cache_the_encoders_stay_where_recomputing_makes_room_for_them(flux):
    cached, uncached = (orchestrator.plan(flux.replace({"cache.enabled": one}), 48).settings for one in (True, False))
    assert cached["encoders_offloaded"] and not uncached["encoders_offloaded"]
    assert cached["gradient_checkpointing"] < uncached["gradient_checkpointing"]


@pytest.mark.parametrize("gb", [8, 16, 48])
def test_the_overrides_fit_and_need_no_others(flux, gb):
    job = flux.replace({"train.gradient_checkpointing": False, "model.offload": "none", "train.micro_batch_size": 4})
    before = orchestrator.plan(job, gb)
    after = orchestrator.plan(Job.from_dict(job.to_dict(), before.overrides), gb)
    assert (before.fits, before.fits_with_overrides, after.fits, after.overrides) == (False, True, True, [])


def test_a_full_fine_tune_needs_sharding_or_fits_nowhere(flux):
    job = flux.replace({"model.method": "full", "model.lora": {}, "train.batch_size": 8})
    alone, together = (orchestrator.plan(job.replace({"resources.workers": one}), 80) for one in (1, 8))
    assert (alone.fits_with_overrides, alone.overrides) == (False, []) and "No setting fits" in str(alone)
    assert "train.shard=true" in together.overrides


def test_a_small_host_gets_fewer_bits_in_place_of_offloading(flux):
    large, small = (orchestrator.plan(flux, 16, host) for host in (64, 12))
    assert large.fits and not any("quantize" in one for one in large.overrides)
    assert not small.fits and "model.quantize=nf4" in small.overrides and "host's memory" in str(small)


@pytest.mark.parametrize("gb", ["0", "-3", "nan", "inf"])
def test_a_card_has_some_memory(flux, gb, capsys):
    assert command_here("plan", ROOT / "jobs/flux-lora.yaml", f"--gpu-memory={gb}") == 2
    assert "number of GB above 0" in capsys.readouterr().err


@pytest.fixture
def job(tiny, photos, tmp_path):
    return job_of(tiny("sdxl"), photos, tmp_path / "run", "train.steps=2", "train.epsilon=1e-6", "data.resolution=32")


def test_a_run_takes_the_plans_settings_and_trains_alike(job):
    most = orchestrator.plan(job := job.replace({"train.precision": "fp32"})).gpu_gb["total"]
    small = next(
        one
        for one in (job.replace({"resources.gpu_memory_gb": most * 0.97**times}) for times in range(99))
        if orchestrator.plan(one).settings["offloaded_blocks"]
    )
    settings, summary = orchestrator.plan(small).settings, (run := train_here(small, listener := Listener())).summary
    keys = ("gradient_checkpointing", "offloaded_blocks", "encoders_offloaded")
    assert [summary[key] for key in keys] == [settings[key] for key in keys] and all(summary[key] for key in keys)
    assert f"recomputed and {settings['offloaded_blocks']} offloaded" in listener.messages[0]
    assert_within_rounding(run, reference_for(job))


def test_a_job_that_cannot_fit_is_refused_before_any_weights_are_read_with_settings_that_do(job):
    job = job.replace({"train.gradient_checkpointing": False, "model.offload": "none", "train.precision": "fp32"})
    small = job.replace({"resources.gpu_memory_gb": orchestrator.plan(job).gpu_gb["total"] / 2})
    with counting(Parts, "load") as load, pytest.raises(JobError, match=r"need .* It fits with \S+=") as refusal:
        train_here(small)
    assert all(call.args[1].startswith("tokenizer") for call in load.call_args_list)
    overrides = str(refusal.value).partition("It fits with ")[2].partition(". ")[0].split()
    assert train_here(Job.from_dict(small.to_dict(), overrides)).summary["status"] == "finished"
    # A run that has begun is never refused on a prediction.
    tight = {"train.steps": 3, "resources.gpu_memory_gb": 1e-6}
    assert train_here(Job.from_dict(small.to_dict(), overrides).replace(tight)).summary["steps"] == 3


def test_neither_a_joining_worker_nor_tune_is_refused(job):
    job = job.replace({"resources.gpu_memory_gb": 1e-6})
    config = prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False)
    (loaded := Loaded()).prepare(config, CPU, False)
    assert loaded.placement(config, CPU, 2).checkpointing == 1 and largest_micro_batch(config, 0) > 0


@pytest.fixture
def flux_that(tiny, photos, tmp_path, monkeypatch):
    def with_predict(first):
        real = Flux.predict
        monkeypatch.setattr(empty, "_TRACED", {})
        monkeypatch.setattr(Flux, "predict", lambda self, *given: real(self, *given) + 0 * first(*given))
        return job_of(tiny("flux"), photos, tmp_path / "run", "train.steps=1", "resources.gpu_memory_gb=1")

    return with_predict


def test_a_family_that_cannot_be_traced_trains_unplanned(flux_that):
    job = flux_that(lambda denoiser, noisy, *_: noisy.sum().item())
    with pytest.raises(JobError, match="cannot run on the meta device"):
        orchestrator.plan(job)
    summary = train_here(job).summary
    assert (summary["status"], summary["mfu"]) == ("finished", None)


def test_a_family_that_reads_a_blocks_weights_outside_it_is_not_offloaded(flux_that):
    job = flux_that(lambda denoiser, *_: denoiser.single_transformer_blocks[0].proj_out.weight.sum())
    with pytest.raises(JobError, match="only in that block's own call"):
        train_here(job.replace({"model.offload": 2}))


def test_a_run_reports_its_flop_utilisation(job, capsys):
    run = train_here(job.replace({"train.steps": 5}), listener := Listener(), report=True)
    summary, last = run.summary, listener.of(StepFinished)[-1].progress
    assert summary["mfu"] == pytest.approx(summary["tflops_per_worker"] / summary["peak_tflops"], rel=0.01)
    assert summary["mfu"] > 0 and summary["peak_source"] == "measured"
    console = Console()
    console.step(last._replace(seconds=4 * last.at_peak))
    assert "MFU 25%" in capsys.readouterr().out
    assert "Model FLOP utilisation" in Path(run.path, "report.html").read_text()
