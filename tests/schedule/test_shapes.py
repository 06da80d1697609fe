"""Buckets for references, for pictures that are not upscaled, and for data sets with settings of their own."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import Job, registry
from orchestrator.driver.resolve import with_resolutions
from orchestrator.schedule import Cursor, Schedule, Settings
from orchestrator.schedule.buckets import is_aligned, reference_size
from orchestrator.schedule.state import DataState
from orchestrator.sources.base import ImageRef
from tests.schedule.worlds import ids, world_of

SIZES = st.tuples(st.integers(8, 3000), st.integers(8, 3000))


def with_references(samples, **options):
    """`samples` has each one's size, and then those of its references."""
    world = world_of([(0, 1, [sizes[0] for sizes in samples])], epochs=1, **options)
    for sample, sizes in zip(world.samples["s0"], samples, strict=True):
        for name, (width, height) in zip(registry.REFERENCES, sizes[1:], strict=False):
            sample.fields[name] = ImageRef("", width=width, height=height)
    return world


def batches_of(schedule):
    return [batch for step in schedule.steps() for batch in step.micro_batches]


def size_of(draw, name="image"):
    return draw.sample.fields[name].width, draw.sample.fields[name].height


@settings(max_examples=40)
@given(st.lists(st.tuples(SIZES, st.lists(st.none() | SIZES, max_size=2)), min_size=1, max_size=30), st.integers(1, 4))
def test_a_micro_batch_has_one_size_for_each_reference_and_aligned_ones_have_their_samples(samples, micro):
    samples = [(size, *(one or size for one in others)) for size, others in samples]
    batches = batches_of(with_references(samples, micro_batch_size=micro, multiple=16).schedule())
    assert len(set(ids(batches))) == len(ids(batches)) == len(samples)
    for bucket, draws in batches:
        for draw in draws:
            assert len(bucket.references) == len(draw.sample.fields) - 1
            for name, (width, height) in zip(registry.REFERENCES, bucket.references, strict=False):
                assert width % 16 == height % 16 == 0 and 0.8 * 512**2 <= width * height <= 512**2
                assert (width, height) == bucket.size or not is_aligned(size_of(draw, name), size_of(draw))


def test_references_of_any_size_make_few_combinations():
    samples = [((1024, 1024), (200 + 7 * number, 1500 - 3 * number)) for number in range(400)]
    batches = batches_of(with_references(samples, resolutions=(1024,), multiple=16).schedule())
    assert 5 < len({batch.bucket for batch in batches}) <= 11


@pytest.mark.parametrize("reference", [(300, 200), (1000, 1000), (90, 400)])
@pytest.mark.parametrize("resolution", [None, 256])
def test_validation_sizes_a_reference_as_training_does(reference, resolution):
    world = with_references([((600, 400), reference)], multiple=16, reference_resolution=resolution)
    ((bucket, _),) = batches_of(world.schedule())
    assert bucket.references == (reference_size(reference, bucket.size, resolution or 512, 16, 4),)


@settings(max_examples=40)
@given(st.lists(SIZES, min_size=1, max_size=30), st.integers(1, 4), st.sampled_from([1, 4]))
def test_without_upscaling_every_picture_fills_its_bucket(sizes, micro, max_aspect):
    world = world_of([(0, 1, sizes)], epochs=1, upscale=False, micro_batch_size=micro, max_aspect=max_aspect)
    for bucket, draws in batches_of(world.schedule()):
        assert max(bucket.size) <= max_aspect * min(bucket.size) and bucket.width * bucket.height <= 512**2
        assert all(size_of(draw)[0] >= bucket.width and size_of(draw)[1] >= bucket.height for draw in draws)


def test_without_upscaling_a_small_picture_keeps_about_its_size_and_a_large_one_its_bucket():
    world = world_of([(0, 1, [(330, 200), (4000, 3000), (500, 530)])], epochs=1, upscale=False)
    assert {batch.bucket.size for batch in batches_of(world.schedule())} == {(320, 192), (576, 448), (448, 512)}


OWN = {"resolution": [32, 48], "crop": "random", "flip": True, "caption_dropout": 0.5, "upscale": False}


def two_sets():
    data = {"path": ["plain", {"path": "varied", **OWN}], "max_aspect": 4}
    job = with_resolutions(Job(model={"path": "m"}, data=data, train={"epochs": 1, "batch_size": 2}), 64)
    world = world_of([(0, 1, [(100, 100)] * 60), (1, 1, [(100, 100)] * 50 + [(16, 16)] * 10)])
    world.settings = Settings.of(job, 8)
    return job, world


def test_each_data_set_has_its_own_resolution_crop_flip_dropout_and_upscaling():
    job, world = two_sets()
    seen = defaultdict(lambda: defaultdict(Counter))
    for bucket, draws in batches_of(world.schedule()):
        for draw in draws:
            for name, value in {
                "side": bucket.width,
                "crop": draw.crop,
                "flip": draw.flip,
                "drop": draw.dropped,
            }.items():
                seen[draw.shard.dataset][name][value] += 1
    assert job.data.resolutions == (64, 32, 48)
    assert seen[0] == {"side": {64: 60}, "crop": {0.5: 60}, "flip": {False: 60}, "drop": {False: 60}}
    assert set(seen[1]["side"]) == {16, 32, 48} and seen[1]["side"][16] == 10 and len(seen[1]["crop"]) == 5
    assert 15 < seen[1]["flip"][True] < 45 and 15 < seen[1]["drop"][True] < 45


def test_where_all_data_sets_have_a_resolution_the_models_is_not_among_the_jobs():
    data = {"path": [{"path": "a", "resolution": 32}, {"path": "b", "resolution": 48}]}
    assert with_resolutions(Job(model={"path": "m"}, data=data), 1024).data.resolutions == (32, 48)
    data["path"][1]["resolution"] = "auto"
    assert with_resolutions(Job(model={"path": "m"}, data=data), 1024).data.resolutions == (32, 1024)


@pytest.mark.parametrize("kind", ["references", "sets"])
def test_a_stored_window_keeps_its_micro_batches_when_samples_are_gone(kind):
    samples = [((100, 100), *[(40 + 30 * (number % 3), 100)] * (number % 2 + 1)) for number in range(20)]
    world = with_references(samples, micro_batch_size=2) if kind == "references" else two_sets()[1]
    steps = list(world.schedule().steps())
    state = DataState.from_bytes(DataState(window=steps[0].findings.windows[0]).to_bytes())
    gone = ids(steps[0].micro_batches)

    def index(shards):
        return [[one for one in world.samples[shard.name] if one.id not in gone] for shard in shards]

    resumed = Schedule(world.settings, world.shards, index, state=state)
    rest = [batch for step in steps[1:] for batch in step.micro_batches]
    assert [batch for step in resumed.steps(Cursor(*steps[0].after)) for batch in step.micro_batches] == rest
    assert resumed.epochs.undrawn(state.window, 1) == ids(rest)
