"""Micro-batches of unequal cost among the ranks, and queues that count bytes."""

import itertools
import threading
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.loading.dealing import Dealer
from orchestrator.loading.micro_steps import BlockSize, group_blocks, in_turn, pixel_bytes, split_steps, weight_of
from orchestrator.loading.prefetcher import Prefetcher
from orchestrator.schedule import BatchSpec, BucketKey, Cursor
from orchestrator.schedule.settings import Clips
from orchestrator.stream.block_sizes import Lead
from orchestrator.stream.specs import pack_specs, unpack_specs
from tests.schedule.worlds import world_of_clips

# Wan 1.3B's tokens at 480p, whatever the bucket's sides.
WAN = SimpleNamespace(denoiser_config={}, denoiser_tokens=lambda height, width, frames: 1560 * ((frames + 3) // 4))
CLIPS = Clips((17, 33, 81), 16, 4)


def dealer(sharded=False):
    return Dealer(WAN, WAN.denoiser_tokens(0, 0, 81), 8, sharded)


def by_rank(world, workers, split):
    groups = group_blocks(split_steps(world.schedule(), Cursor(), workers, False, split), BlockSize, weight_of)
    sent = [[unpack_specs(specs) for specs in pack_specs(blocks)] for blocks in groups]
    return sent, [[one for blocks in sent for one in blocks[rank]] for rank in range(workers)]


def passes_of(micro_steps):
    passes = [[]]
    for one in micro_steps:
        passes[-1].append(one.spec.bucket.frames)
        passes += [] if one.joins_next else [[]]
    return passes[:-1]


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 1.1, 2.5, 6]), min_size=1, max_size=20), st.integers(1, 12), st.booleans())
def test_any_number_of_workers_trains_the_same_micro_batches(seconds, size, sharded):
    world = world_of_clips(seconds, clips=CLIPS, epochs=2, micro_batches=size)
    steps = list(world.schedule().steps())
    expected = sorted(((step.number, at), one) for step in steps for at, one in enumerate(step.micro_batches))
    for workers in (1, 2, 5):
        groups, ranks = by_rank(world, workers, dealer(sharded))
        assert sorted((one.place, one.spec) for own in ranks for one in own if one.spec) == expected
        for rank, own in enumerate(ranks):
            assert all(one.order < later.order for one, later in itertools.pairwise(own))
            ends = [list(of_step)[-1] for _, of_step in itertools.groupby(own, lambda one: one.step.number)]
            assert [one for one in own if one.closes] == ends and len(ends) == len(steps)
            assert not any(one.joins_next for one in ends)
            assert all(one.step.passes[one.position][0] == rank for one in own if one.spec)
        # A scheduler that takes over reads on after the last step that rank 0 has closed.
        assert all(len({sum(one.closes for one in block) for block in blocks}) == 1 for blocks in groups)
        assert [one.step.findings for one in ranks[0] if one.closes] == [step.findings for step in steps]
        assert all(map(any, groups))
        assert not sharded or len(set(map(len, ranks))) == 1


def test_one_long_clip_does_not_idle_the_other_ranks():
    world = world_of_clips([6] + [1.1] * 7 + [0] * 8, clips=CLIPS, steps=1, micro_batches=16)

    def slowest(split):
        return max(sum(dealer().cost(one.spec.bucket) for one in own) for own in by_rank(world, 2, split)[1])

    assert [passes_of(own) for own in by_rank(world, 2, dealer())[1]] == [
        [[81]],
        [[17] * 4, [17] * 2, [17], [1] * 8],
    ]
    assert slowest(dealer()) == dealer().cost(BucketKey(64, 64, frames=81)) < 0.8 * slowest(in_turn)


def test_sharded_ranks_get_micro_batches_of_like_cost_at_a_time():
    world = world_of_clips([6, 0, 1.1] * 2, clips=CLIPS, steps=1, micro_batches=6)
    assert [passes_of(own) for own in by_rank(world, 2, dealer(sharded=True))[1]] == [[[81], [17], [1]]] * 2


def test_a_rank_has_fewer_large_blocks_under_way_but_enough_for_the_actors():
    (draw,) = next(world_of_clips([6], clips=CLIPS, steps=1).schedule().steps()).micro_batches[0].draws

    def under_way(bucket):
        size = pixel_bytes(BatchSpec(bucket, [draw]))
        return next(count for count in itertools.count() if not Lead(26, 10).has_room(0, [size] * count))

    assert pixel_bytes(BatchSpec(BucketKey(832, 480, frames=81), [draw])) == 81 * 480 * 832 * 3
    assert [under_way(BucketKey(832, 480, frames=frames)) for frames in (1, 81, 401)] == [26, 14, 10]


def test_a_prefetcher_stops_at_its_bytes():
    made, third = [], threading.Event()

    def items():
        for number in itertools.count():
            made.append(number)
            if number == 2:
                third.set()
            yield 60

    prefetcher = Prefetcher(items(), 10, int, 100)
    assert not third.wait(0.2)
    assert next(prefetcher) == 60 and third.wait(30)
    prefetcher.close()
    prefetcher.join(30)
    assert made == [0, 1, 2]
