"""Deciding what to compile. The passes are real, and their times are given."""

import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator.models import compiling
from orchestrator.schedule import BucketKey
from orchestrator.telemetry.timings import RankTimings, row_of
from orchestrator.training.callbacks.speedups import Speedups
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.speedups import precompiling
from orchestrator.training.speedups.block_kinds import kinds_of
from orchestrator.training.speedups.compile_costs import Measured, Record, is_worth_trying, profits
from orchestrator.training.speedups.compile_trial import CompileTrial
from orchestrator.training.speedups.fast_paths import Forecast
from testing.helpers import assert_within_rounding
from testing.in_process import Listener, train_here
from testing.pipelines import job_of, reference_for
from testing.stand_in import compiling_pays, no_compiler


@pytest.fixture(autouse=True)
def compiled_blocks(monkeypatch, tmp_path):
    blocks = set()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_compiled", lambda forward: blocks.add(forward.__self__) or forward)
    return blocks


COMMON, RARE = BucketKey(64, 64), BucketKey(96, 32)


def outlooks(steps, first=1, busy_until=0):
    """By the number of steps, each of a second, of which one in ten has the rare bucket."""
    forecast, found = Forecast(), {}
    row = row_of({"steps": 1, "micro_batches": 2, "compute": 0.9, "encode": 0.1})
    for done, number in enumerate(range(first, first + 80), 1):
        forecast.note(RankTimings.of_step(np.array([row], float)))
        step = SimpleNamespace(progress=(number - 1) / steps, buckets=[(COMMON if number % 10 else RARE, 8)])
        found[done] = forecast.after(step, done > busy_until)
    return {done: outlook for done, outlook in found.items() if outlook}


def test_the_rest_of_the_run_is_forecast_at_doubling_steps():
    found = outlooks(100_000, first=99_000)
    assert list(found) == [20, 40, 80] and list(outlooks(1000, busy_until=24)) == [25, 50]
    assert found[20].seconds == pytest.approx({"compute": 0.9 * 982, "encode": 0.1 * 982})
    assert (found[20].passes, found[20].buckets) == (pytest.approx(2 * 982), Counter({COMMON: 18, RARE: 2}))


def test_a_typical_lora_run_tries_compiling_and_a_short_one_does_not():
    """With eleven buckets, and passes of 0.3 s."""
    assert [is_worth_trying({}, 0.3 * steps, 0.3 * 55) for steps in (300, 1000)] == [False, True]


def test_the_next_kind_is_judged_by_those_that_were_measured():
    kinds = {"rare": Measured(0.02), "first": Measured(0.6, cold=30, saves=0.12), "second": Measured(0.38)}
    assert profits(kinds, 1000, 30, ["first"]) == {"second": pytest.approx(0.2 * 380 - 30)}
    assert list(profits(kinds, 100_000, 30, ["first"])) == ["second", "rare"]
    assert not profits(kinds, 1000, 130, ["first"])  # it would risk too much
    assert not profits(kinds | {"first": Measured(0.6, cold=30, saves=-0.01)}, 100_000, 0)


def test_a_measured_gain_and_a_warm_cache_repay_a_shorter_run():
    cold = Measured(1).after(90, 0.25)
    assert [is_worth_trying({"block": one}, 60, 5) for one in (Measured(1), cold, cold.after(4, 0.25))] == [0, 0, 1]
    assert is_worth_trying({"block": cold}, 120, 5) and not is_worth_trying({}, 120, 5)


@pytest.mark.parametrize("content", ["{", "[1]", '{"a": 1}', '{"a": {"share": "x"}}', '{"a": {"share": 0, "cold": 1}}'])
def test_a_damaged_record_counts_as_none(content):
    record = Record("model")
    record.write({"a": Measured(1, 2, None, 0.5)})
    assert record.read() == {"a": Measured(1, 2, None, 0.5)} and Record("another").read() == {}
    record.path.write_text(content)
    assert record.read() == {}


def test_blocks_are_of_one_kind_if_their_weights_and_their_need_of_gradients_agree():
    blocks = [nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 3)]
    kinds = kinds_of(blocks, lambda: nn.Sequential(*blocks)(torch.ones(2)), lambda: None)
    assert [one.members for one in kinds.values()] == [[0], [1, 2], [3]] and all(one.seconds for one in kinds.values())


@pytest.fixture
def job(least_sd, photos, tmp_path):
    return job_of(least_sd, photos, tmp_path / "run", "train.steps=4", "train.epsilon=1e-6", "train.batch_size=2")


def verdicts(job):
    run = train_here(job, listener := Listener())
    assert_within_rounding(run, reference_for(job))
    return run.summary["compiled_shapes"], [text for text in listener.messages if " took " in text]


def test_a_gain_is_told_and_kept(job, tmp_path, monkeypatch, compiled_blocks):
    reference_for(job)
    compiling_pays(monkeypatch, tmp_path, 2, encode=1e6, seconds=lambda compiled: 0.8 if compiled else 1)
    shapes, (model, vae) = verdicts(job)
    assert shapes > 1 and "of the model" in model and "of the VAE" in vae
    assert all("20% less time, which saves about 200,000 s" in one for one in (model, vae))
    records = [list(json.loads(path.read_text()).values()) for path in (tmp_path / "measured").iterdir()]
    assert len(records) == 2
    for rows in records:  # the second kind gained nothing, and was left plain
        largest, *others = sorted(rows, key=lambda row: -row["share"])
        assert (
            largest["cold"] > 0 and largest["saves"] == pytest.approx(0.2) and not any(row["saves"] for row in others)
        )


def test_without_a_gain_the_run_goes_back_and_the_next_does_not_try(job, tmp_path, monkeypatch, compiled_blocks):
    reference_for(job)
    compiling_pays(monkeypatch, tmp_path, 2, seconds=lambda compiled: 1.1 if compiled else 1)
    shapes, (message,) = verdicts(job)
    assert shapes == 0 and "no faster" in message and compiled_blocks
    compiled_blocks.clear()
    run = train_here(job.replace({"output": str(tmp_path / "next")}))
    assert not compiled_blocks and run.saved_steps == [4]


def test_a_failed_compiler_ends_the_trial_and_leaves_no_record(job, tmp_path, monkeypatch):
    reference_for(job)
    compiling_pays(monkeypatch, tmp_path, 2)
    monkeypatch.setattr(compiling, "_compiled", no_compiler)
    assert verdicts(job) == (0, []) and not (tmp_path / "measured").exists()


@pytest.mark.parametrize("ends", [True, False], ids=["a child that crashes", "one that outlasts the run"])
def test_training_goes_on_beside_the_child(job, tmp_path, monkeypatch, ends):
    def after_the_child(self, result):
        children.append(self._child)
        if ends and self._child:
            self._child._child.wait()
        on_step_end(self, result)

    reference_for(job)
    compiling_pays(monkeypatch, tmp_path, 2, seconds=lambda compiled: 0.8 if compiled else 1)
    children, on_step_end = [], Speedups.on_step_end
    monkeypatch.setattr(Speedups, "on_step_end", after_the_child)
    monkeypatch.setattr(precompiling, "spare_memory", lambda device: 1e9)
    monkeypatch.setattr(precompiling, "COMMAND", ("false",) if ends else ("sh", "-c", "read line"))
    shapes, messages = verdicts(job)
    assert (bool(shapes), bool(messages), children[2].status) == (ends, ends, 1 if ends else -signal.SIGKILL)


@pytest.mark.parametrize(("free", "reserved", "spare"), [(40, 30, 19), (5, 4, 0), (10, 60, 0)])
def test_a_child_gets_only_memory_that_the_worker_is_far_from_needing(monkeypatch, free, reserved, spare):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * 1e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved * 1e9)
    assert precompiling.spare_memory(torch.device("cuda", 0)) == spare * 1e9


class Rank:
    """Two kinds of block, and a world whose other rank is a thread."""

    def __init__(self, rank, rows, barrier, seconds, fails=False):
        self.modules, self.blocks = [nn.Module()], compiling.Compiled("the model", 0)
        self.modules[0].blocks = nn.ModuleList(nn.Sequential(nn.Linear(2, width)) for width in (2, 3))
        self.has_example, self.seconds, self.fails, self.chosen = bool(seconds), seconds, fails, []

        def gather(own):
            rows[rank] = own
            barrier.wait(10)
            everyone = list(rows)
            barrier.wait(10)
            return everyone

        table = lambda numbers: np.array(gather(numbers), float)  # noqa: E731
        collectives = {"gather": gather, "table": table, "totals": lambda numbers: table(numbers).sum(0).tolist()}
        self.world = SimpleNamespace(**collectives, broadcast=lambda make: gather(make())[0])
        self.world.synchronize = DistributedContext().synchronize

    def run_plain(self):
        nn.Sequential(*self.modules[0].blocks)(torch.ones(2))

    def choose(self, blocks):
        self.chosen, self.blocks.verified = blocks, set() if self.fails or not self.has_example else {"shape"}

    def give_up(self):
        self.chosen = []


@pytest.mark.parametrize(
    ("other", "blocks"),
    [(([1, 1.1, 1.1],), 2), (([1, 1.5, 1.5],), 0), (([],), 2), (([1, 0.5, 0.5], True), 0)],
    ids=["a little slower", "much slower", "no micro-batch", "its compiler fails"],
)
def test_ranks_decide_alike_whatever_each_has_measured(monkeypatch, other, blocks):
    monkeypatch.setattr(
        CompileTrial, "_pass_seconds", lambda _, one: one.seconds[len(one.chosen)] if one.seconds else 0
    )
    shared = ([None, None], Barrier(2))
    ranks = [Rank(0, *shared, [1, 0.8, 0.7]), Rank(1, *shared, *other)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rank: CompileTrial(Record(), rank.world, quiet=True).run(rank, 1e6, 0), ranks))
    assert [len(rank.chosen) for rank in ranks] == [blocks, blocks]
