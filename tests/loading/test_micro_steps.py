"""How steps are split among the ranks and grouped into blocks."""

from hypothesis import given, settings

from orchestrator.loading.micro_steps import MAX_BLOCK_IMAGES, BlockSize, group_blocks, split_steps, weight_of
from orchestrator.schedule import Cursor
from tests.schedule.worlds import world_of, worlds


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


def test_blocks_follow_their_size_and_stay_bounded():
    def longest(block_size, side):
        world = world_of([(0, 1, [(side, side)] * 64)], steps=200, micro_batch_size=8, resolutions=(side,))
        return max(
            len(blocks[0])
            for blocks in group_blocks(split_steps(world.schedule(), Cursor(), 1, False), lambda: block_size, weight_of)
        )

    assert [longest(BlockSize(micro_steps), 8) for micro_steps in (1, 5, 10**6)] == [1, 5, MAX_BLOCK_IMAGES // 8]
    assert [longest(BlockSize(10**6, warm), 1024) for warm in (False, True)] == [2, 16]  # 24 MB of pixels a micro-step
