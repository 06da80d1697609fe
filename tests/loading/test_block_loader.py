"""However a block is split between its rank and the actors, it comes out the same."""

import pickle
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from orchestrator import Unusable
from orchestrator.cache import segments
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager
from orchestrator.driver import prepare
from orchestrator.loading import micro_steps
from orchestrator.loading.batch_sampler import sample_blocks
from orchestrator.loading.block_loader import BlockLoader
from orchestrator.loading.decode import Decoder
from orchestrator.loading.encode import Encoder, missing
from orchestrator.loading.micro_steps import IN_CACHE, BlockSize
from orchestrator.schedule import Cursor
from orchestrator.sources.reader import Reader
from orchestrator.storage import Location
from testing.helpers import write_folder
from testing.pipelines import untracked


def moody(value, rng):
    if rng.random() < 0.3:
        raise Unusable("not this time")
    return value + "!" if isinstance(value, str) else value


def darkened_by_length(image, caption):
    return np.asarray(image) // len(caption or " ")


class World:
    """One block of three epochs, whose samples lie in four data sets."""

    def __init__(self, model, folder, stages=()):
        sets = [{"path": str(write_folder(folder / name, 3)), "caption_prefix": name} for name in "abcd"]
        options = ("train.epochs=3", "train.batch_size=5", "train.micro_batch_size=5", "data.max_aspect=1")
        job = untracked(model, folder / "a", folder / "run", *options, "data.flip=true", "data.caption_dropout=0.2")
        job = job.replace({"data.path": sets, "data.stages": list(stages)})
        self.config = prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False).stream
        self.reader, self.folder = Reader(self.config.data, self.config.listing.datasets), folder
        blocks = sample_blocks(self.config, self.reader, None, Cursor(), 1, lambda: BlockSize(99))
        ((self.block,),) = blocks
        self.cold = Decoder(self.config, self.reader, None)(pickle.loads(pickle.dumps(self.block)))
        batches = [one.batch for one in self.cold if one.batch]
        self.keys = {
            kind: sorted({e.key for one in batches for e in one.entries[kind] if e}) for kind in self.config.encoders
        }

    def cache(self, name, holds, data=lambda key: key * 2):
        settings = replace(self.config.cache, folder=Location.parse(self.folder / name))
        for kind, keys in self.keys.items():
            if entries := {key: data(key) for key in keys if holds(kind)}:
                segments.write(settings.folder, settings.namespaces[kind]["fp32"], entries)
        return Cache(settings, CacheManager(settings))

    def begin(self, cache, nodes_of=lambda shards: {}, **options):
        return BlockLoader(self.config, self.reader, cache, **options).begin(self.block, nodes_of)

    def decode(self, pending, cache):
        decoder = Decoder(self.config, self.reader, cache)
        return {node: decoder(pickle.loads(pickle.dumps(part))) for node, part in pending.parts.items()}

    def check(self, block, cached):
        """It has the rows that one decoder makes of the whole block, but entries in place of the `cached` images."""
        assert [replace(one, batch=None) for one in block] == [replace(one, batch=None) for one in self.cold]
        for got, cold in [(one.batch, cold.batch) for one, cold in zip(block, self.cold, strict=True) if cold.batch]:
            padding = [None] * (5 - len(cold.ids))
            assert (got.ids, got.skipped, got.bucket) == ([*cold.ids, *padding], cold.skipped, cold.bucket)
            for kind, entries in cold.entries.items():
                read = [one and one._replace(data=one.key * 2 if cached((kind, one.key)) else None) for one in entries]
                assert got.entries[kind] == read + padding
            assert got.captions == cold.captions + [""] * len(padding)
            expected = {
                name: np.concatenate([one, np.zeros((len(padding), *one.shape[1:]), one.dtype)])
                for name, one in cold.arrays.items()
            }
            if "image" in expected:
                expected["image"][[row not in missing(got.entries["latents"]) for row in range(5)]] = 0
            assert ("image" in got.arrays) == bool(missing(got.entries["latents"]))
            assert got.arrays.keys() | {"image"} == expected.keys() | {"image"}
            assert all(
                one.dtype == expected[name].dtype and (one == expected[name]).all() for name, one in got.arrays.items()
            )


STAGES = {
    "none": [],
    "refusing": [{"caption": moody, "variants": 4}, {"image": moody, "variants": 2}],
    "reading the new caption": [{"caption": moody, "variants": 2}, {"image": darkened_by_length, "variants": 1}],
}


@pytest.mark.parametrize("stages", STAGES)
def test_any_split_gives_the_unsplit_block(least_sd, tmp_path, stages):
    world, most_parts = World(least_sd, tmp_path, STAGES[stages]), 0
    assert any(one.batch.skipped for one in world.cold if one.batch) == (stages != "none")
    for seed in range(8):
        rng = random.Random(seed)
        cache = world.cache(f"cache{seed}", lambda kind, rng=rng, seed=seed: rng.random() < seed / 7)
        pending = world.begin(cache, lambda shards, rng=rng: {one: rng.choice("xy") for one in shards if one.dataset})
        decoded, most_parts = world.decode(pending, cache), max(most_parts, len(pending.parts))
        batches = [one.batch for part in decoded.values() for one in part]
        assert not any(entry and entry.data for one in batches for own in one.entries.values() for entry in own)
        assert all(one.ids.count(None) == len(one.skipped) for one in batches)
        block = pending.finish(decoded)
        world.check(block, lambda key, cache=cache: cache.manager.has([key])[0])
        theirs = [one.spent for part in decoded.values() for one in part]
        for name in ("fetch", "decode", "stages", "opened"):
            assert sum(one.spent.get(name, 0) for one in block) == pytest.approx(
                sum(one.get(name, 0) for one in theirs)
            )
    assert most_parts == 3


def test_a_block_that_a_new_scheduler_repeats_whole_is_empty(least_sd, tmp_path):
    world = World(least_sd, tmp_path)
    pending = BlockLoader(world.config, world.reader, world.cache("cache", lambda _: True)).begin([], lambda _: {})
    assert not pending.parts and pending.finish({}) == []


def test_only_draws_that_need_an_actor_leave_the_rank(least_sd, tmp_path):
    world = World(least_sd, tmp_path)
    warm = world.begin(world.cache("warm", lambda kind: True), pytest.fail, pooled=True)
    assert warm.parts == {} and all(one.spent.keys() == {"cache"} for one in warm.finish({}))

    cache = world.cache("latents", lambda kind: kind == "latents")
    assert world.begin(cache, pytest.fail).parts == {}
    pending = world.begin(cache, pytest.fail, pooled=True)
    encoder = Encoder(world.config.family, ["fp32"], torch.device("cpu"), None)
    part = [encoder.complete(one) for one in world.decode(pending, cache)[None]]
    assert all(entry.data == IN_CACHE for one in part for entry in one.batch.entries["latents"])
    batches = [one.batch for one in pending.finish({None: part}) if one.batch]
    assert all(entry.data for one in batches for own in one.entries.values() for entry in own if entry)
    assert sum(one.encoded["text"] for one in batches) == encoder.encoded["text"] > 0 == encoder.encoded["latents"]

    pending = world.begin(None)
    decoded = world.decode(pending, None)
    whole = next(one.batch for one in decoded[None] if len(one.batch.ids) == 5)
    assert any(one.batch is whole for one in pending.finish(decoded))


@pytest.mark.parametrize("stages", ["none", "reading the new caption"])
def test_entries_that_are_pruned_after_the_look_up_are_decoded_at_the_rank(least_sd, tmp_path, stages, logged):
    world = World(least_sd, tmp_path, STAGES[stages])
    pending = world.begin(cache := world.cache("cache", lambda kind: True))
    decoded, before = world.decode(pending, cache), (random.getstate(), torch.get_rng_state())
    shutil.rmtree(tmp_path / "cache/latents")
    world.check(pending.finish(decoded), lambda key: key[0] == "text")
    assert random.getstate() == before[0] and torch.get_rng_state().equal(before[1])
    assert sum("is damaged" in text for text in logged) == 1


def test_a_warm_block_is_cut_by_the_bytes_of_its_entries(least_sd, tmp_path, monkeypatch):
    world = World(least_sd, tmp_path)
    entry_bytes = sum(4 * spec.values(world.config.data.resolutions[0]) for spec in world.config.encoders.values())
    monkeypatch.setattr(micro_steps, "MAX_BLOCK_BYTES", 10 * entry_bytes)
    blocks = sample_blocks(world.config, world.reader, None, Cursor(), 1, lambda: BlockSize(99, warm=True))
    assert max(sum(len(one.spec.draws) for one in block if one.spec) for (block,) in blocks) in range(10, 15)
