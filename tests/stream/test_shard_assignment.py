"""Which server gets which shard, and how far the schedule reads ahead for them. Nothing here needs Ray."""

import asyncio
import threading
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.api.inspection import config_for
from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
from orchestrator.loading import index
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.index import schedule_of
from orchestrator.schedule import Schedule
from orchestrator.sources.base import Shard
from orchestrator.sources.reader import Reader, cached_size
from orchestrator.sources.shard_cache import key_of
from orchestrator.stream.shard_assignment import SHARDS_AHEAD, Assignment, Size, Slot
from orchestrator.stream.shard_directory import ShardDirectory, ShardServer
from orchestrator.stream.shard_servers import index_nodes
from testing import datasets_on_disk

SHARDS = [Shard(f"{number}.tar", 10, 100, b"", sequential=True) for number in range(100)]


def assignment_for(actors, kept=10**6):
    assignment = Assignment(Size(kept, 10**6), Size(100, 10))
    assignment.place(actors, Size())
    return assignment


def nodes_of(assignment, shards):
    return [assignment.slot_of(shard).node for shard in shards]


def test_every_run_of_shards_is_spread_in_proportion_to_the_actors():
    nodes = nodes_of(assignment_for({"a": 2, "b": 2, "c": 4}), SHARDS)
    assert all(Counter(nodes[start : start + 4]) == {"a": 1, "b": 1, "c": 2} for start in range(96))


def test_a_node_with_many_actors_has_several_servers_and_large_shards_count_for_more():
    assignment = assignment_for({"large": 24, "small": 8})
    assert Counter(slot.node for slot in assignment.actors) == {"large": 3, "small": 1}
    assert Counter(nodes_of(assignment, SHARDS)) == {"large": 75, "small": 25}
    uneven = [replace(SHARDS[0], bytes=300), *SHARDS[1:4]]
    assert nodes_of(assignment_for({"a": 1, "b": 1}), uneven) == ["a", "b", "b", "b"]


def test_a_shard_moves_only_in_a_later_epoch_and_only_to_even_out_a_changed_pool():
    assignment, shards = assignment_for({"a": 1}), SHARDS[:8]
    assignment.renew(shards, 0)
    assert nodes_of(assignment, shards) == ["a"] * 8
    assignment.place({"a": 1, "b": 1}, Size())
    assignment.renew(shards, 0)
    assert nodes_of(assignment, shards) == ["a"] * 8
    assignment.renew(shards, 1)
    assert Counter(spread := nodes_of(assignment, shards)) == {"a": 4, "b": 4}
    assignment.place({"b": 1, "a": 1}, Size(1, 1))
    assignment.renew(shards[::-1], 2)
    assert nodes_of(assignment, shards) == spread
    assignment.place({"b": 1}, Size())
    assignment.renew(shards, 3)
    assert assignment.by_slot().keys() == {Slot("b", 0)}


def test_only_a_lost_servers_shards_find_another():
    assignment = assignment_for({"a": 1, "b": 1, "c": 1})
    assert nodes_of(assignment, SHARDS[:6]) == list("abcabc")
    assignment.place({"a": 1, "b": 1}, Size())
    assignment.forget(Slot("c", 0))
    assert nodes_of(assignment, SHARDS[:6]) == list("abaabb")


def test_shards_are_forgotten_in_the_schedules_order_whichever_was_read_last():
    assignment = assignment_for({"a": 1}, kept=100)  # with the two that are read ahead, three shards
    nodes_of(assignment, [*SHARDS[:5], SHARDS[1]])
    assignment.renew(SHARDS[:1], 0)
    assignment.trim()
    assert assignment.by_slot() == {Slot("a", 0): {key_of(SHARDS[number]) for number in (0, 3, 4)}}


def test_index_tasks_avoid_the_workers_nodes_and_the_supervisors_while_there_are_others():
    totals = {"head": Nodes(1, 4, 0), "gpu": Nodes(1, 8, 1), "cpu": Nodes(1, 8, 0), "empty": Nodes(1, 0, 0)}
    assert index_nodes(ClusterSnapshot(totals, {}), "head") == ["cpu"]
    assert index_nodes(ClusterSnapshot(totals, {}, leaving=["cpu"]), "head") == ["head", "gpu"]


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    items = datasets_on_disk.photographs(4, [(16, 16)]) * 48
    return datasets_on_disk.compressed_tars(tmp_path_factory.mktemp("data") / "tars", items, 4)


def config_of(tars, window_samples):
    config = config_for(str(tars), ["data.resolution=16", f"data.window_samples={window_samples}"])
    shards = [replace(shard, samples=4) for shard in config.listing.shards]
    settings = replace(config.settings, epochs=1, micro_batch_size=1, micro_batches=1)
    return replace(config, listing=replace(config.listing, shards=shards), settings=settings, index_folder=None)


class Servers(Reader):
    """The directory's books, in the schedule's own process."""

    def __init__(self, config, servers):
        super().__init__(config.data, config.listing.datasets)
        largest, self.lock, self.expected = config.largest_sequential, threading.Lock(), []
        self.books = Assignment(Size(*cached_size(config.data, largest)), Size(largest.bytes, largest.samples))
        self.books.place({str(node): 1 for node in range(servers)}, Size())

    def shards_ahead(self):
        return SHARDS_AHEAD * len(self.books.actors)

    def expect(self, shards, epoch):
        self.expected += shards
        self.assign(shards)

    def assign(self, shards):
        with self.lock:
            nodes_of(self.books, shards)
            self.books.trim()

    def index(self, shard, *arguments):
        self.assign([shard])
        return super().index(shard, *arguments)


@pytest.mark.parametrize("window_samples", [4, 12])
def test_all_servers_have_shards_to_download_and_keep_those_in_use_and_the_samples_are_the_same(tars, window_samples):
    config = config_of(tars, window_samples)
    servers, drawn = Servers(config, 4), set()
    alone = schedule_of(config, Reader(config.data, config.listing.datasets)).steps()
    for step, expected in zip(schedule_of(config, servers).steps(), alone, strict=True):
        assert step == expected
        drawn.add(shard := step.micro_batches[0].draws[0].shard)
        with servers.lock:
            held = servers.books.by_slot()
        assert any(key_of(shard) in keys for keys in held.values())
        assert max(map(len, held.values())) <= 8 and sum(map(len, held.values())) <= 5 * window_samples // 4 + 8
        if step.number > window_samples and len(drawn) < 36:
            waiting = {servers.books.slot_of(one) for one in servers.expected if one not in drawn}
            assert len(waiting) == 4 and len(set(servers.expected) - drawn) <= 16
    assert len(drawn) == 48 and len(servers.expected) == len(set(servers.expected))


@pytest.mark.parametrize("lacking", [0, 1])
def test_only_shards_of_which_the_cache_lacks_something_are_read_ahead(tars, lacking, monkeypatch):
    config, preloaded = config_of(tars, 96), []
    reader = Reader(config.data, config.listing.datasets)
    expected = list(schedule_of(config, Reader(config.data, config.listing.datasets)).steps())  # which reads ahead too
    missing = [step.micro_batches[0].draws[0] for step in expected[len(expected) - lacking :]]
    monkeypatch.setattr(StreamConfig, "image_kinds", ["latents"])
    monkeypatch.setattr(index, "cache_keys", lambda config, reader, draw, bucket: [("latents", draw)])
    monkeypatch.setattr(reader, "preload", preloaded.append)
    manager = SimpleNamespace(has=lambda keys: [draw not in missing for _, draw in keys])
    indexes = index.Indexes(config, reader, SimpleNamespace(manager=manager))

    def prefetch(windows):
        indexes.prefetch(windows)
        indexes._preloader.submit(int).result()  # so that the schedule finds the next window opened

    assert list(Schedule(config.settings, config.listing.shards, indexes.get, prefetch).steps()) == expected
    assert preloaded == [draw.shard for draw in missing]


def test_the_room_for_shards_allows_for_the_one_with_most_bytes_and_the_one_with_most_samples(tars):
    config = config_of(tars, 4)
    first, second = config.listing.shards[:2]
    shards = [replace(first, bytes=10**9, samples=10), replace(second, bytes=10**6, samples=10**5)]
    largest = replace(config, listing=replace(config.listing, shards=shards)).without_shards().largest_sequential
    assert (largest.bytes, largest.samples) == (10**9, 10**5)


def test_a_shard_is_read_ahead_only_once_it_is_not_being_read_for_its_index(tars, monkeypatch):
    config, indexed, early = config_of(tars, 96), set(), []
    reader = Reader(config.data, config.listing.datasets)

    def slow_index(shard):
        time.sleep(0.02)
        indexed.add(shard)
        return Reader.index(reader, shard)

    monkeypatch.setattr(reader, "index", slow_index)
    monkeypatch.setattr(reader, "preload", lambda shard: early.append(shard not in indexed))
    indexes = index.Indexes(config, reader, None)
    list(schedule_of(config, reader, indexes=indexes).steps())
    indexes._preloader.shutdown()
    assert early and not any(early)


def test_an_idle_server_of_the_pool_stays_while_any_shard_is_asked_for(tars):
    directory = ShardDirectory(config_of(tars, 4), "here")
    assert not directory._is_spare(Slot("here", 0), 3600) and directory._is_spare(Slot("left", 0), 31)
    directory._asked -= 3600
    assert directory._is_spare(Slot("here", 0), 3600) and not directory._is_spare(Slot("here", 0), 31)


def test_a_server_drops_what_the_directory_forgot_but_spares_a_newcomer_once(tars):
    config = config_of(tars, 4)
    server, (first, second, stray) = ShardServer(config), config.listing.shards[:3]

    async def kept():
        await server.keep_only({key_of(first), key_of(second)})
        await asyncio.gather(*map(server.preload, (first, second, stray)))
        for _ in range(2):
            await server.keep_only({key_of(second)})
            yield server._reader.shard_cache.keys()

    async def both():
        return [keys async for keys in kept()]

    assert asyncio.run(both()) == [{key_of(second), key_of(stray)}, {key_of(second)}]
