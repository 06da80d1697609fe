"""Which bucket a video goes to, and which of its frames a draw takes."""

import itertools
from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.schedule import Schedule
from orchestrator.schedule.settings import Clips
from orchestrator.schedule.state import DataState
from orchestrator.sources.base import ImageRef
from tests.schedule.worlds import essence, world_of_clips

CLIPS = Clips((17, 33), 16, 4)


def drawn(world):
    found = defaultdict(set)
    for batch in (one for step in world.schedule().steps() for one in step.micro_batches):
        for draw in batch.draws:
            found[int(draw.sample.id.partition("/")[2])].add((batch.bucket.frames, draw.start))
    return [found[number] for number in sorted(found)]


def test_a_video_takes_the_longest_bucket_that_it_fills_and_a_long_one_gives_a_few_clips():
    frames = [0, 17, 32, 33, 65, 66, 9600]
    world = world_of_clips([count / 16 for count in frames], clips=CLIPS, epochs=60, micro_batch_size=4)
    assert drawn(world) == [
        {(1, 0)},
        {(17, 0)},
        {(17, 0)},
        {(33, 0)},
        {(33, 0)},
        {(33, 0), (33, 33)},
        {(33, 0), (33, 3189), (33, 6378), (33, 9567)},
    ]


@given(st.integers(1, 5000), st.integers(1, 200), st.integers(1, 50))
def test_clips_lie_inside_their_video_and_do_not_overlap(spare, frames, variants):
    video = ImageRef("", seconds=(frames + spare) / 16)
    starts = Clips((frames,), 16, variants).starts_in(video, frames)
    assert starts[0] == 0 and starts[-1] <= spare and len(starts) == min(variants, 1 + spare // frames)
    assert all(later - earlier >= frames for earlier, later in itertools.pairwise(starts))


def test_a_stored_window_of_clips_carries_on_with_the_same_draws():
    world = world_of_clips([0, 1.1, 2.5, 9, 30, 0, 1.5], clips=CLIPS, epochs=2, micro_batches=2, holdout=1)
    steps = list(world.schedule().steps())
    state = DataState(window=steps[0].findings.windows[0], holdout=steps[0].findings.holdout)
    stored = DataState.from_bytes(state.to_bytes())
    assert stored.window == state.window and {one.frames for one in stored.window.members} == {1, 17, 33}
    resumed = Schedule(world.settings, world.shards, lambda shards: [world.samples["s0"]], state=stored)
    assert list(map(essence, resumed.steps(steps[0].after))) == list(map(essence, steps[1:]))
