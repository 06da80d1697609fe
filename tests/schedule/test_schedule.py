"""Guarantees 1 and 2: the same steps on any cluster and after any restart, and every sample once an epoch."""

import math
import statistics
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import JobError
from orchestrator.schedule import BucketKey, Buckets, Cursor, windows
from orchestrator.schedule.buckets import MERGE_KEEPS, merge_sparse
from tests.schedule.worlds import SIZES, essence, ids, world_of, worlds


@given(worlds())
def test_every_sample_comes_once_an_epoch_times_its_repeats(world):
    schedule = world.schedule()
    held_out = set(ids(schedule.holdout))
    assert len(held_out) == world.settings.holdout
    everything = [(sample, shard) for shard in world.shards for sample in world.samples[shard.name]]
    epoch = {
        sample.id: shard.repeats for sample, shard in everything if not sample.skipped and sample.id not in held_out
    }

    steps = list(schedule.steps())
    drawn = ids(batch for step in steps for batch in step.micro_batches)
    size = sum(epoch.values())
    assert [Counter(drawn[start : start + size]) for start in range(0, len(drawn), size)] == (
        [epoch] * world.settings.epochs
    )
    assert {skip.id for step in steps for skip in step.skipped} == {one.id for one, _ in everything if one.skipped}
    assert all(len(step.micro_batches) == world.settings.micro_batches for step in steps[:-1])
    assert all(0 < len(b.draws) <= world.settings.micro_batch_size for step in steps for b in step.micro_batches)
    assert [step.last for step in steps] == [False] * (len(steps) - 1) + [True]
    progress = [step.progress for step in steps]
    assert progress == sorted(set(progress)) and progress[-1] < 1


@settings(max_examples=40)
@given(worlds(), st.booleans())
def test_restoring_at_every_position_gives_the_same_steps(world, by_steps):
    changes = {"epochs": None, "steps": 12} if by_steps else {}
    steps = list(world.schedule(**changes).steps())
    for step in steps:
        restored = world.schedule(**changes).steps(Cursor(*step.after))
        assert [essence(one) for one in restored] == [essence(one) for one in steps[step.number :]]


@given(worlds())
def test_a_longer_run_begins_like_a_shorter_one(world):
    short, long = (list(world.schedule(epochs=None, steps=steps).steps()) for steps in (4, 9))
    assert [step.micro_batches for step in short] == [step.micro_batches for step in long[:4]]


def test_the_order_is_pinned_for_stored_cursors():
    """A checkpoint's cursor means a place in this order, so changing the order needs a new checkpoint format."""
    world = world_of([(0, 1, SIZES[:3] * 2)] * 2, steps=2, micro_batch_size=2, micro_batches=2, resolutions=(64,))
    assert [ids(step.micro_batches) for step in world.schedule().steps()] == [
        ["s0/0", "s0/3", "s1/5", "s0/2"],
        ["s1/0", "s1/3", "s0/4", "s1/1"],
    ]


def test_epochs_and_seeds_have_their_own_orders():
    world = world_of([(0, 1, [SIZES[0]] * 20)] * 3, epochs=2, micro_batch_size=60)
    orders = [ids(step.micro_batches) for seed in (0, 1) for step in world.schedule(seed=seed).steps()]
    assert len({tuple(order) for order in orders}) == 4
    # Data that fits one window is shuffled across its shards.
    assert len({name.split("/")[0] for name in orders[0][:10]}) > 1


def test_variants_are_finite_and_all_drawn():
    world = world_of([(0, 1, [SIZES[1]])], steps=600, crops=3, flip=True, resolutions=(32, 64))
    drawn = Counter(
        (batch.bucket, draw.crop, draw.flip, draw.caption)
        for step in world.schedule().steps()
        for batch in step.micro_batches
        for draw in batch.draws
    )
    assert len(drawn) == 2 * 3 * 2 * 2
    assert {crop for _, crop, _, _ in drawn} == {0, 0.5, 1}


def test_the_first_step_indexes_only_its_window():
    log = []
    world = world_of([(0, 1, [SIZES[0]] * 10)] * 100, steps=1000, window_samples=50)
    next(world.schedule(log).steps())
    assert len(log) <= 5


def test_data_sets_are_spread_over_the_epoch():
    world = world_of([(0, 1, [SIZES[0]])] * 90 + [(1, 5, [SIZES[0]])] * 2)
    places = [at for at, number in enumerate(windows.shard_order(world.shards, 0)) if number >= 90]
    assert len(places) == 10
    assert {later - earlier for earlier, later in zip(places, places[1:])} <= {9, 10, 11}  # noqa: B905, RUF007


def test_data_with_nothing_usable_is_refused_with_a_reason():
    with pytest.raises(JobError, match=r"No sample.*s0/0: broken"):
        next(world_of([(0, 1, [None, None])], steps=5).schedule().steps())
    with pytest.raises(JobError, match="none to train on"):
        next(world_of([(0, 1, [None, SIZES[0]])], steps=5, holdout=1).schedule().steps())


@given(st.integers(1, 32), st.sampled_from([2, 8, 16, 32]), st.sampled_from([1, 2, 4]))
def test_buckets_fit_the_model_and_keep_about_the_area(units, multiple, max_aspect):
    side = units * multiple
    sizes = Buckets(side, multiple, max_aspect).sizes
    assert BucketKey(side, side) in sizes
    for width, height in (bucket.size for bucket in sizes):
        assert width % multiple == height % multiple == 0
        assert 0.8 * side**2 <= width * height <= side**2
        assert max(width, height) <= max_aspect * min(width, height)


def test_photographs_get_stable_diffusions_usual_buckets():
    buckets = Buckets(512, 8, 4)
    shapes = [(4000, 3000), (1080, 1920), (500, 500), (10_000, 10)]
    assert [buckets.nearest(*shape).size for shape in shapes] == [(576, 448), (384, 640), (512, 512), (1024, 256)]


@given(st.lists(st.sampled_from(Buckets(512, 8, 4).sizes), max_size=60), st.integers(1, 8))
def test_merging_never_crops_much_and_never_adds_padding(wanted, size):
    merged = merge_sparse(wanted, size)
    assert all(math.exp(-abs(bucket.slant - merged[bucket].slant)) >= MERGE_KEEPS for bucket in wanted)

    def batches(buckets):
        return sum(-(-number // size) for number in Counter(buckets).values())

    assert batches(merged[bucket] for bucket in wanted) <= batches(wanted)


def test_a_small_mixed_set_carries_little_padding():
    sizes = [(100 + 4 * i, 100) for i in range(12)] + [(100, 100 + 4 * i) for i in range(12)]
    steps = list(world_of([(0, 1, sizes)], epochs=1, micro_batch_size=8).schedule().steps())
    assert statistics.mean(len(step.micro_batches[0].draws) for step in steps) >= 6
