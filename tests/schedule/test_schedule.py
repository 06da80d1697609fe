"""Guarantees 1 and 2: the same steps on any cluster and after any restart, and every sample once an epoch."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import JobError
from orchestrator.loading.micro_steps import MAX_BLOCK_IMAGES, BlockSize, group_blocks, split_steps, weight_of
from orchestrator.schedule import BucketKey, Buckets, Cursor, Schedule, Settings, windows
from orchestrator.schedule.buckets import MERGE_KEEPS, merge_sparse
from orchestrator.sources.base import ImageRef, Sample, Shard

SIZES = [(100, 100), (160, 90), (90, 160), (120, 90), (4000, 10), (3, 3), (101, 99)]


@dataclass
class World:
    settings: Settings
    shards: list
    samples: dict

    def schedule(self, log=None, **changes):
        def index(shards):
            if log is not None:
                log.extend(shard.name for shard in shards)
            return [self.samples[shard.name] for shard in shards]

        return Schedule(replace(self.settings, **changes), self.shards, index)


def world_of(layout, **settings):
    """`layout` has, for each shard: its data set, its repeats, and each sample's size (None for a broken one)."""
    shards, samples = [], {}
    for number, (dataset, repeats, sizes) in enumerate(layout):
        name = f"s{number}"
        shards.append(Shard(name, len(sizes), 100 * len(sizes), b"", repeats, number % 2 == 0, dataset))
        samples[name] = [
            Sample(f"{name}/{i}", ("a", "b"), 1, {"image": ImageRef("", width=size[0], height=size[1])})
            if size
            else Sample(f"{name}/{i}", (), 1, {}, "broken")
            for i, size in enumerate(sizes)
        ]
    return World(Settings(**settings), shards, samples)


@st.composite
def worlds(draw):
    sizes = st.lists(st.sampled_from([*SIZES, None]), max_size=7)
    layout = draw(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 3), sizes), max_size=6))
    return world_of(
        [(0, 1, SIZES[:4]), *layout],
        seed=draw(st.integers(0, 2**40)),
        epochs=draw(st.integers(1, 3)),
        micro_batch_size=draw(st.integers(1, 4)),
        micro_batches=draw(st.integers(1, 5)),
        resolutions=draw(st.sampled_from([(64,), (32, 64)])),
        crops=draw(st.sampled_from([1, 3])),
        flip=draw(st.booleans()),
        holdout=draw(st.integers(0, 3)),
        window_samples=draw(st.sampled_from([3, 10, 1000])),
        window_bytes=draw(st.sampled_from([500, 10**9])),
    )


def ids(batches):
    return [draw.sample.id for batch in batches for draw in batch.draws]


def essence(step):
    return step.number, step.epoch, step.progress, step.after, step.last, step.micro_batches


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
    visited = ids(batch for step in steps for batch in step.micro_batches)
    size = sum(epoch.values())
    assert [Counter(visited[start : start + size]) for start in range(0, len(visited), size)] == (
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


@settings(max_examples=40)
@given(worlds())
def test_any_number_of_workers_trains_the_same_micro_batches(world):
    schedule = world.schedule()
    expected = {(0, place): batch for place, batch in enumerate(schedule.holdout)}
    expected |= {(s.number, place): batch for s in schedule.steps() for place, batch in enumerate(s.micro_batches)}
    for workers in range(1, world.settings.micro_batches + 1):
        sent = list(group_blocks(split_steps(world.schedule(), Cursor(), workers), lambda: BlockSize(3), weight_of))
        assert all(len(blocks) == workers for blocks in sent)
        by_rank = [[micro_step for blocks in sent for micro_step in blocks[rank]] for rank in range(workers)]
        got = [
            ((micro_step.step.number if micro_step.step else 0, micro_step.position), micro_step.spec)
            for micro_steps in by_rank
            for micro_step in micro_steps
            if micro_step.spec
        ]
        assert len(got) == len(expected) and dict(got) == expected
        # Each rank closes each step once, or a collective would hang.
        for micro_steps in by_rank:
            closed = [
                micro_step.step.number if micro_step.step else 0 for micro_step in micro_steps if micro_step.closes
            ]
            assert closed == list(range(max(number for number, _ in expected) + 1))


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


def test_parcels_follow_the_pace_and_stay_bounded():
    def longest(block_size, side):
        world = world_of([(0, 1, [(side, side)] * 64)], steps=200, micro_batch_size=8, resolutions=(side,))
        return max(
            len(blocks[0])
            for blocks in group_blocks(split_steps(world.schedule(), Cursor(), 1, False), lambda: block_size, weight_of)
        )

    assert [longest(BlockSize(micro_steps), 8) for micro_steps in (1, 5, 10**6)] == [1, 5, MAX_BLOCK_IMAGES // 8]
    assert [longest(BlockSize(10**6, warm), 1024) for warm in (False, True)] == [2, 16]  # 24 MB of pixels a turn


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
    for width, height in sizes:
        assert width % multiple == height % multiple == 0
        assert 0.8 * side**2 <= width * height <= side**2
        assert max(width, height) <= max_aspect * min(width, height)


def test_photographs_get_stable_diffusions_usual_buckets():
    buckets = Buckets(512, 8, 4)
    shapes = [(4000, 3000), (1080, 1920), (500, 500), (10_000, 10)]
    assert [buckets.nearest(*shape) for shape in shapes] == [(576, 448), (384, 640), (512, 512), (1024, 256)]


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
