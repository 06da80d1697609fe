"""Data sets that exist only as shards and samples, and schedules over them."""

from dataclasses import dataclass, replace

from hypothesis import strategies as st

from orchestrator.schedule import Schedule, Settings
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


def world_of_clips(seconds, **settings):
    """One shard of 64 px squares with these lengths, at 16 frames a second. 0 is a still."""
    world = world_of([(0, 1, [(64, 64)] * len(seconds))], resolutions=(64,), **settings)
    world.samples["s0"] = [
        one._replace(fields={"image": one.fields["image"]._replace(seconds=length)})
        for one, length in zip(world.samples["s0"], seconds, strict=True)
    ]
    return world
