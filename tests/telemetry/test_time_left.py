"""The estimate, on simulated runs whose samples and variants are drawn at random."""

import random
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.driver import prepare
from orchestrator.driver.workload import workload_of
from orchestrator.telemetry.progress import Progress
from orchestrator.telemetry.time_left import Draws, Entries, StepWork, TimeLeft, Workload
from orchestrator.telemetry.timings import RankTimings, row_of
from testing.helpers import job_for

SAMPLES, BATCH, WARM = 400, 8, 0.1
EPOCH = SAMPLES // BATCH


def simulate(
    epochs=12, variants=1, shuffles=1, repeats=1, where="worker", held=0.0, room=None, begin=0, by_epochs=False, **told
):
    """For each step of the launch: its estimate, and the seconds that were left. A cold step takes 20 warm ones.

    `held` is the share of the samples that the cache has already, and `room` the entries of each kind that it takes.
    """
    chance, total = random.Random(0), epochs * EPOCH * repeats
    images, captions = (Entries([Draws(SAMPLES, repeats, one)]) for one in (variants, shuffles))
    workload = replace(Workload(SAMPLES * repeats, images, captions), **told)
    caches, time_left, estimates, seconds = (set(), set()), TimeLeft(workload), [], []

    def missed(draws, cache, choices):
        new = {(one, chance.randrange(choices)) for one in draws if one >= held * SAMPLES} - cache
        cache.update(list(new)[: None if room is None else max(0, room - len(cache))])
        return len(new)

    for step in range(1, total + 1):
        epoch, place = divmod(step - 1, EPOCH * repeats)
        if not place:
            order = chance.sample(list(range(SAMPLES)) * repeats, SAMPLES * repeats)
        draws = order[place * BATCH :][:BATCH]
        misses = [missed(draws, *one) for one in zip(caches, (variants, shuffles), strict=True)]
        cost = (1.7 * misses[0] + 0.2 * misses[1]) / BATCH
        encoding, waited = (cost, 0) if where == "worker" else (0, max(0, cost - WARM))
        if where == "stage":
            misses, waited = (0, 0), 1.9 * (epoch == 0)
        validation = 5.0 * bool(workload.validates_every and (step - 1) % workload.validates_every == 0)
        if step > begin:
            took, steps = WARM + encoding + waited, None if by_epochs else total
            progress = Progress(step, steps, (step - 1) / total, 1, BATCH, took, waited, step == total)
            work = StepWork(epoch, (step - 1) * BATCH, *misses, encoding, validation)
            estimates.append(time_left.add(progress, work))
            seconds.append(took + validation)
    end = 5.0 * bool(workload.validates_every)
    return [(one, sum(seconds[at + 1 :]) + end) for at, one in enumerate(estimates)]


def worst(steps):
    """The largest error, as a share of the time that the launch had left at its tenth step."""
    return max(abs(estimate - left) for estimate, left in steps[9:-1]) / steps[9][1]


UNKEPT = Entries([Draws(SAMPLES, 1, 1)], kept=0)
CASES = {
    "one variant": {},
    "flips": {"variants": 2},
    "crops and flips, with shuffled captions": {"variants": 10, "shuffles": 4},
    "repeats": {"repeats": 5, "variants": 2, "epochs": 3},
    "a job in epochs": {"by_epochs": True},
    "one pass": {"epochs": 1, "room": 0, "images": UNKEPT, "captions": UNKEPT},
    "a cache that is off": {"room": 0, "images": UNKEPT, "captions": UNKEPT},
    "a half warm cache that is only read": {"room": 0, "held": 0.5, "images": UNKEPT, "captions": UNKEPT},
    "a half warm cache": {"held": 0.5},
    "a warm cache": {"held": 1.0},
    "no encoders": {"held": 1.0, "images": Entries(), "captions": Entries()},
    "resumed in the first epoch": {"begin": EPOCH // 2},
    "resumed in the third, with variants to come": {"begin": 2 * EPOCH + 10, "variants": 4},
    "an encoder pool": {"where": "pool"},
    "an encoder pool and flips": {"where": "pool", "variants": 2},
    "a model stage": {"where": "stage", "stages": Entries([Draws(SAMPLES, 1, 1)])},
    "validations": {"validates_every": 40},
}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_holds_from_the_tenth_step_on(case):
    steps = simulate(**CASES[case])
    assert steps[0][0] is None and steps[-1][0] == 0
    assert worst(steps) < 0.2


def test_the_first_epochs_pace_would_be_far_off():
    (estimate, left), total = simulate()[9], 12 * EPOCH
    assert estimate == pytest.approx(left, rel=0.02) and (total - 10) * 20 * WARM > 8 * left


def test_a_cache_that_fills_up_unforeseen_is_noticed_in_the_next_epoch():
    steps = simulate(room=SAMPLES // 2)
    assert steps[9][0] < steps[9][1] / 3
    assert worst(steps[EPOCH + 15 :]) < 0.25


def test_variants_that_cut_the_same_pixels_are_noticed_in_the_next_epoch():
    steps = simulate(images=Entries([Draws(SAMPLES, 1, 5)]))
    assert steps[9][0] > 2 * steps[9][1]
    assert worst(steps[3 * EPOCH :]) < 0.05


def test_an_epoch_that_is_shorter_than_the_listing_is_measured():
    assert worst(simulate(variants=2, draws=3 * SAMPLES)[EPOCH + 20 :]) < 0.3


def test_a_wait_that_misses_do_not_explain_stays():
    time_left = TimeLeft(Workload(SAMPLES, Entries([Draws(SAMPLES, 1, 1)])))
    for step in range(1, 11):
        left = time_left.add(Progress(step, 110, 0, 1, BATCH, 1.0, 0.9, False), StepWork(0, (step - 1) * BATCH))
    assert left == pytest.approx(100)


def test_steps_that_compile_and_those_of_earlier_workers_are_left_out():
    time_left = TimeLeft(Workload())

    def add(step, seconds, **work):
        return time_left.add(Progress(step, 100, 0, 1, BATCH, seconds, 0, False), StepWork(**work))

    assert [add(1, 60), add(2, 9, is_typical=False), add(3, 2), add(4, 50, is_typical=False)] == [None, 882, 194, 192]
    time_left.restart()
    assert [add(5, 60), add(6, 1)] == [None, 94]
    assert add(7, 1, checkpoint=18.3) == pytest.approx(93 * 1.1)  # a tenth of the steps' 183 s


def test_among_ranks_a_warm_step_is_the_slowest_computing_and_the_exchange():
    rows = [{"compute": 1, "sync": 8.5}, {"compute": 2, "encode": 4, "data_wait": 3, "sync": 0.5}]
    assert RankTimings.of_step(np.array([row_of(row) for row in rows])).unloaded == 2.5


def test_the_job_gives_the_variants_and_what_the_cache_keeps(sd, ddpm, photos, tmp_path):
    def of(model, *overrides, data=photos):
        job = job_for(model, data, tmp_path / "run", "train.steps=100", "data.resolution=16", *overrides)
        return workload_of(prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False))

    data = [{"path": str(photos), "repeats": 3, "shuffle_tags": True, "shuffle_variants": 4}]
    varied = of(sd, "data.flip=true", "data.crop=random", data=data)
    assert (varied.draws, varied.images, varied.captions) == (69, Entries([(23, 3, 10)]), Entries([(23, 3, 4)]))
    alike = of(sd, data=[data[0], {"path": str(photos)}, data[0], {"path": str(photos), "repeats": 3}])
    assert alike.images == Entries([(69, 3, 1), (23, 1, 1)])
    assert alike.captions == Entries([(46, 3, 4), (23, 1, 1), (23, 3, 1)])
    for unkept in (of(ddpm), of(sd, "cache.write=never"), of(sd, "cache.enabled=false"), of(sd, "train.steps=2")):
        assert unkept.images.kept == unkept.captions.kept == 0
    small = of(sd, "cache.max_gb=0.00002")
    assert 0 < small.images.kept < 1 and small.captions.kept == 0
