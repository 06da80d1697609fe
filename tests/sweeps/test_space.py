"""What `--vary` and its Python form turn into."""

import numpy as np
import pytest

from orchestrator import Job, JobError
from orchestrator.api.sweeps.early_stopping import EarlyStopping
from orchestrator.api.sweeps.space import candidates

JOB = Job(model={"path": "model"}, data={"path": "photos"})


def overrides(vary, draws=None, job=JOB):
    return [one.overrides for one in candidates(job, vary, draws)]


def test_a_grid_has_every_combination_as_it_was_typed():
    found = candidates(JOB, ["train.learning_rate=1e-4, 3e-4", "model.lora.rank=4,8"], None)
    assert [(one.job.train.learning_rate, one.job.model.lora.rank) for one in found] == [
        *((1e-4, 4), (1e-4, 8), (3e-4, 4), (3e-4, 8))
    ]
    assert found[2].overrides == ["train.learning_rate=3e-4", "model.lora.rank=4"]


@pytest.mark.parametrize(
    ("key", "written", "values"),
    [
        ("betas", "train.betas=[0.9,0.99],[0.8, 0.9]", [(0.9, 0.99), (0.8, 0.9)]),
        ("ema_decay", "train.ema_decay=null,0.9", [None, 0.9]),
        ("caption_prefix", "data.caption_prefix='a, b]',Ann's dog,\"c,\"", ["a, b]", "Ann's dog", "c,"]),
    ],
)
def test_commas_in_lists_and_quotes_part_no_values(key, written, values):
    section = written.partition(".")[0]
    assert [getattr(getattr(one.job, section), key) for one in candidates(JOB, [written], None)] == values


def test_python_values_have_overrides_that_give_the_same_job():
    vary = {"train.learning_rate": np.logspace(-4, -3, 2), "data.flip": (True,), "train.betas": [(0.5, 0.6)]}
    for one in candidates(JOB, vary | {"train.ema_decay": [None]}, None):
        assert Job.from_dict(JOB.to_dict(), one.overrides).to_dict() == one.job.to_dict()


def test_draws_are_seeded_distinct_within_their_range_and_can_be_added_to():
    from ray import tune

    vary = ["train.learning_rate=loguniform(1e-5, 1e-1)", "model.lora.rank=randint(4,7)", "data.flip=true,false"]
    jobs = [one.job for one in candidates(JOB, vary, 60)]
    rates = [one.train.learning_rate for one in jobs]
    assert 1e-5 <= min(rates) < max(rates) <= 1e-1 and 18 < sum(rate < 1e-3 for rate in rates) < 42
    assert {(one.model.lora.rank, one.data.flip) for one in jobs} == {(r, f) for r in (4, 5, 6) for f in (True, False)}
    assert overrides(vary, 3) == overrides(vary, 9)[:3] != overrides(vary, 3, JOB.replace({"train.seed": 1}))
    assert overrides({"train.learning_rate": tune.loguniform(1e-5, 1e-1)}, 3) == overrides(vary[:1], 3)
    assert sorted(overrides(["model.lora.rank=1,2,3"], 8)) == overrides(["model.lora.rank=1,2,3"])
    assert len(overrides(["train.ema_decay=uniform(0.999, 0.9999)"], 20)) == 20


@pytest.mark.parametrize(
    ("vary", "draws", "said"),
    [
        ([], None, "needs something to vary"),
        (["train.learning_rate"], None, "has no values"),
        (["train.learning_rate=1e-4,"], None, "has an empty value"),
        (["train.learning_rate=1e-4,fast"], None, "With train.learning_rate=fast: "),
        (["train.learning_rat=1,2"], None, "train.learning_rate"),
        (["train.seed=1", "train.seed=2"], None, "varied twice"),
        (["output=a,b"], None, "all trials share it"),
        (["train.learning_rate=uniform(0.1,0.2)"], None, "such as --draws 8"),
        (["train.learning_rate=loguniform(0,1)"], 2, "is no range"),
        (["train.learning_rate=uniform(nan,1)"], 2, "is no range"),
        (["train.seed=1,2"], 0, "between 1 and 1,000 draws"),
        ({"train.seed": range(10**4), "train.steps": range(1, 10**4)}, None, "the most is 1,000"),
        ({"train.seed": 3}, None, "needs a list of values"),
    ],
)
def test_bad_values_are_refused(vary, draws, said):
    with pytest.raises(JobError, match=said):
        candidates(JOB, vary, draws)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_trial_is_poor_if_it_is_behind_the_median_at_the_grace_steps_or_a_doubling(mode, sign):
    stopping = EarlyStopping(mode, grace_steps=20)

    def poor_at(name, values):
        return [step for step, one in zip(range(10, 50, 10), values) if stopping.is_poor(name, step, sign * one)]  # noqa: B905

    assert poor_at("first", [5, 4, 3, 2]) == []
    assert poor_at("slow to start", [9, 3, 9, 1]) == []
    assert poor_at("levels off", [1, 1, 1, 1.6]) == [40]
    assert poor_at("behind", [1, 3.1]) == [20]
    assert poor_at("diverged", [float("nan")] * 2) == [20]


def test_only_the_validations_that_all_branches_have_are_judged():
    stopping = EarlyStopping("min", grace_steps=15, every=10, start=100)
    steps = (90, 110, 116, 120)
    assert [step for step in steps if stopping.is_poor("first", step, 1 / step)] == []
    assert [step for step in steps if stopping.is_poor("second", step, 2 / step)] == [120]
