"""Timings to verdicts, advice and forecasts. benchmarks/diagnosis.py does the same with real, slow runs."""

import itertools
import pkgutil
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import Job
from orchestrator.api.tuning import Prices, Tuning
from orchestrator.cluster.sizing import Pool, ScalingPlan
from orchestrator.runfolder import RunFolder
from orchestrator.storage import Location
from orchestrator.stream.block_sizes import BlockAck, BlockSizer
from orchestrator.telemetry.diagnosis import RunContext, diagnose
from orchestrator.telemetry.live import Live
from orchestrator.telemetry.scaling import StepModel
from orchestrator.telemetry.summary import RunStats, RunTimings, summarise
from orchestrator.telemetry.timer import StepTimer
from orchestrator.telemetry.timings import RankTimings, row_of
from orchestrator.training.speedups.batch_size_finder import largest
from testing.helpers import job_for
from testing.in_process import train_here

JOB = Job(model={"path": "m"}, data={"path": "d"}, train={"batch_size": 16})
PLAN = ScalingPlan(2, 1, 4, 1)


def table(*ranks):
    usual = {"steps": 1, "images": 8, "micro_batches": 1, "graphed": 1, "compute": 1}
    return np.array([row_of(usual | rank) for rank in ranks], float)


def verdict(*ranks, plan=PLAN, changes=None):
    ranks = ranks * 2 if len(ranks) == 1 else ranks
    return diagnose(RankTimings.of_step(table(*ranks)), RunContext(JOB.replace(changes or {}), plan))


@pytest.mark.parametrize(
    ("rank", "bottleneck", "cause", "changes", "gain"),
    [
        ({"data_wait": 1, "decode": 4}, "input", "cpus", {"resources.cpus_per_worker": 4.5}, 2),
        ({"data_wait": 1, "fetch": 11.5, "decode": 0.5}, "input", "storage", {"resources.prefetch": 9}, 2),
        ({"data_wait": 1, "decode": 0.5}, "input", "index", {}, None),
        ({"data_wait": 1, "cache": 1.9, "decode": 0.5}, "input", "cache", {}, None),
        ({"data_wait": 1, "cache": 0.2}, "input", "index", {}, None),
        ({"copy": 1}, "input", "copy", {}, None),
        ({"encode": 0.5}, "encode", "encoders", {"resources.encoders": {"actors": "auto"}}, 1.5),
        ({"sync": 1}, "sync", "exchange", {"train.batch_size": 144}, 1.8),
        ({"checkpoint": 1}, "checkpoint", "checkpoint", {"train.checkpoint_every": 25000}, 1.96),
        ({"graphed": 0, "gpu_busy": 0.25}, "launch", "launch", {}, 4),
        ({"graphed": 0, "launch": 1}, "launch", "launch", {}, None),
        ({"graphed": 0, "gpu_busy": 0.97, "launch": 1}, "compute", "model", {}, None),
        ({"data_wait": 0.05, "sync": 0.05, "validation": 9}, "compute", "model", {}, None),
    ],
)
def test_each_cost_gets_its_verdict_setting_and_gain(rank, bottleneck, cause, changes, gain):
    found = verdict(rank)
    assert (found.bottleneck, found.cause, found.changes) == (bottleneck, cause, changes)
    assert found.gain == (gain and pytest.approx(gain, rel=0.01))
    assert all(key in found.advice for key in changes) and JOB.replace(changes)


def test_waiting_for_a_rank_that_waits_for_data_is_blamed_on_the_data():
    assert verdict({"sync": 1.01, "decode": 4}, {"data_wait": 1, "sync": 0.01, "decode": 4}).cause == "cpus"
    assert verdict({"sync": 3.01}, {"checkpoint": 3, "sync": 0.01}).cause == "checkpoint"


def test_a_slow_rank_and_uneven_work_are_told_from_a_slow_exchange():
    slow = verdict({"sync": 1.01}, {"compute": 2, "sync": 0.01})
    assert slow.cause == "slower_rank" and "rank 1" in slow.advice
    uneven = verdict({"compute": 2, "micro_batches": 2}, {"sync": 1}, changes={"train.batch_size": 24})
    assert (uneven.cause, uneven.changes) == ("uneven", {"train.batch_size": 32})


def test_the_wait_for_resized_pools_is_no_part_of_the_steady_steps():
    run_timings = RunTimings()
    for rank in [*[{"data_wait": 1}] * 4, {"data_wait": 12, "resized": 1}, *[{}] * 5]:
        run_timings.add(table(rank))
    assert (run_timings.steady.steps, run_timings.steady.cost("data_wait"), run_timings.whole.cost("data_wait")) == (
        3,
        0,
        16,
    )


def test_a_small_encoder_pool_is_told_from_too_few_cpus():
    found = verdict({"data_wait": 1, "pool": 2, "decode": 1}, plan=ScalingPlan(2, 1, 4, 1, Pool(2, 1)))
    assert (found.bottleneck, found.changes) == ("encode", {"resources.encoders.actors": 5})


def test_the_summary_accounts_for_each_rank_and_judges_only_the_present_pools():
    run_timings = RunTimings()
    for _ in range(20):
        run_timings.add(table({"data_wait": 3, "decode": 2}, {"sync": 3, "decode": 2}))
    run_timings.restart()
    for _ in range(5):
        run_timings.add(table({"sync": 0.05, "gpu_busy": 1}, {"sync": 0.03, "copy": 0.02, "gpu_busy": 1}))
    run_timings.add(
        table({"steps": 0, "compute": 0, "checkpoint": 9}, {"steps": 0, "compute": 0, "sync": 9}), last=True
    )
    summary = summarise(RunStats(), run_timings, RunContext(JOB, PLAN), wall=120)
    assert summary["bottleneck"] == "compute"
    measured = {"data_wait": 30.05, "compute": 25, "sync": 34.7, "checkpoint": 4.5}  # means over the two ranks
    assert {phase: one for phase, one in summary["seconds"].items() if one} == measured | {"startup": 120 - 94.25}
    first, second = (rank["seconds"] for rank in summary["ranks"])
    assert sum(first.values()) == pytest.approx(sum(second.values())) == pytest.approx(94.25)
    assert (first["exchange"], first["slower_rank"], second["slower_rank"], second["copy"]) == (0.15, 0.1, 69, 0.1)
    assert summary["stages"]["decode"]["seconds"] == 80


def test_a_real_run_fills_every_stage_that_it_has(sd, photos, tmp_path):
    run = train_here(job_for(sd, photos, tmp_path / "run"))
    summary, (rank,) = run.summary, run.summary["ranks"]
    assert rank["images"] == summary["samples"] == sum(summary["buckets"].values())
    assert {stage for stage, spent in summary["stages"].items() if spent["ms_per_image"]} == {"fetch", "decode", "copy"}
    stepping = sum(rank["seconds"][part] for part in ("data_wait", "copy", "encode", "compute"))
    parts = ("data_wait_seconds", "encode_seconds", "compute_seconds")
    assert stepping == pytest.approx(sum(line[part] for line in run.metrics for part in parts), abs=0.005)


@pytest.mark.parametrize(
    ("phase", "target"),
    [
        ("data_wait", "orchestrator.loading.decode.Decoder.__call__"),
        ("encode", "orchestrator.training.inputs.InputEncoder.__call__"),
        ("compute", "orchestrator.training.step.TrainStep.add_gradients"),
        ("sync", "orchestrator.training.step.TrainStep.reduce_gradients"),
        ("checkpoint", "orchestrator.training.state_dict.writers"),
        ("validation", "orchestrator.training.callbacks.validation.Validator.loss"),
    ],
)
def test_a_delay_is_charged_to_its_phase(ddpm, photos, tmp_path, monkeypatch, phase, target):
    """One call makes the timer's clock jump, so that no other phase can have taken as long."""
    original, ahead, calls = pkgutil.resolve_name(target), [0], itertools.count(1)
    steps, timers, switch = set(), [], StepTimer.switch

    def switched(timer, new):
        switch(timer, new)
        timers.append(timer)
        if new == "update":
            steps.add(len(timers))

    def delayed(*arguments, **options):
        if next(calls) == (3 if phase == "data_wait" else 1):
            while phase == "data_wait" and not (len(steps) == 1 and timers[-1].phase == phase):
                time.sleep(0.01)  # until the loop has used up what was prefetched
            ahead[0] = 1000
        return original(*arguments, **options)

    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + ahead[0])
    for module in ("telemetry.timer", "training.device_prefetcher"):
        monkeypatch.setattr(f"orchestrator.{module}.time", clock)
    monkeypatch.setattr(StepTimer, "switch", switched)
    monkeypatch.setattr(target, delayed)
    seconds = train_here(job_for(ddpm, photos, tmp_path / "run", "train.steps=4")).summary["seconds"]
    assert [name for name, one in seconds.items() if one > 900] == [phase]


def test_a_lasting_verdict_is_shown_once_and_kept_in_the_run_folder(tmp_path, monkeypatch, logged):
    folder = RunFolder(Location.parse(tmp_path))
    live = Live(folder)
    for now, cause in enumerate(["storage"] * 10 + ["cpus"] * 100 + ["model"] * 50):
        monkeypatch.setattr("orchestrator.telemetry.live.time.monotonic", lambda now=now: now)
        live.update(lambda cause=cause: {"diagnosis": {"cause": cause}, "advice": cause})
    live._thread.submit(int).result()
    assert logged == ["cpus"] and folder.read_live()["status"] == "running"
    live.close()
    assert folder.read_live() is None


@given(*[st.floats(0.001, 10)] * 3, st.integers(2, 64))
def test_the_advised_accumulation_is_the_least_that_scales(micro_batch, update, exchange, workers):
    model = StepModel(micro_batch, update, exchange)
    each = model.accumulation(workers)

    def speedup(each):
        """Over one worker that takes the whole of the same batch."""
        return (workers * each * micro_batch + update) / model.seconds(each)

    assert speedup(each) >= 0.9 * workers - 1e-9
    assert each == 1 or speedup(each - 1) < 0.9 * workers + 1e-9


def tuning(rank, **options):
    timings = RankTimings.of_step(table({"compute": 0.1, "encode": 0.1} | rank))
    return Tuning(JOB, 8, ScalingPlan(1, 1, 1, 1), timings, 32, 10**9, 36, 80_000, 8_000, 10**9, **options)


def test_tuning_finds_the_knee_and_forecasts_time_and_cost():
    found = tuning({"decode": 0.9, "data_wait": 0.7}, prices=Prices(gpu=2), given_gbps=80)
    assert [found.rate(cpus) for cpus in (1, 4, 5)] == pytest.approx([8 / 0.9, 32 / 0.9, 40])
    assert found.overrides == ["resources.cpus_per_worker=5"]
    one, eight = found.forecast(1), found.forecast(8)
    assert (one["seconds"], one["cost"]) == pytest.approx((36 + 200 + 900, 2 * 1136 / 3600))
    assert (eight["batch_size"], eight["seconds"]) == (64, pytest.approx(36 + 125 * 0.375 + 1125 * 0.275))
    assert "FORECAST, not a measurement" in repr(found) and len(found.to_dict()["forecast"]) == 7


def test_tuning_answers_slow_storage_with_more_reads_and_not_more_cpus():
    found = tuning({"decode": 0.1, "fetch": 2})
    assert found.overrides == ["resources.cpus_per_worker=1", "resources.prefetch=13"]
    assert found.rate(1) < 12 and found.rate(1, found.prefetch) == pytest.approx(40)


def test_tuning_sizes_the_encoder_pool_for_all_the_workers_that_fit():
    found = replace(tuning({"pool": 0.2}, fitting_workers=8), plan=ScalingPlan(1, 1, 1, 1, encoders=Pool(1, 1)))
    assert found.overrides[-1] == "resources.encoders.actors=9"


@given(st.integers(0, 1100))
def test_the_search_finds_the_largest_size_in_few_trials(limit):
    tried = []
    assert largest(lambda size: tried.append(size) or size <= limit) == min(limit, 1024)
    assert len(tried) <= 21 and max(tried) <= max(1, 2 * limit)


@pytest.mark.parametrize(
    ("micro_steps_a_second", "workers", "actors", "micro_steps"), [(1, 1, 8, 1), (12, 1, 1, 6), (250, 8, 2, 125)]
)
def test_blocks_are_as_small_as_the_executor_allows(micro_steps_a_second, workers, actors, micro_steps):
    sizer, plan, now = BlockSizer(), ScalingPlan(workers, 1, actors, 1), 0
    for _ in range(40):
        size = sizer.block_size(plan).micro_steps
        sizer.note(BlockAck(size, 1000 * size, True), now := now + size / micro_steps_a_second)
    assert sizer.block_size(plan) == (micro_steps, True)
    for _ in range(8):
        sizer.note(BlockAck(1, 30 << 20, False), now)
    assert sizer.block_size(plan) == (1, False)


def test_blocks_keep_their_size_though_they_come_in_bursts():
    sizer, plan, now, sizes = BlockSizer(), ScalingPlan(1, 1, 8, 1), 0, []
    for number in range(600):  # 19 micro-steps a second, twelve blocks at a time
        sizes.append(size := sizer.block_size(plan).micro_steps)
        now += 1e-4 + (0 if number % 12 else 12 * size / 19)
        sizer.note(BlockAck(size, 1000 * size, False), now)
    assert set(sizes[200:]) == {2}
