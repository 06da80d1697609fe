"""Several processes' caches around one cache manager, which moves no entry's bytes."""

import pickle
import shutil
import threading
import time
from dataclasses import replace

import pytest

from orchestrator.cache import manager, segments
from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager, CacheSettings
from orchestrator.storage import Location
from testing.helpers import counting

ENTRIES = {b"%016d" % number: bytes([number]) * 10_000 for number in range(8)}
KEYS = [("text", key) for key in ENTRIES]
VALUES = list(ENTRIES.values())


class Run:
    """Calls to the cache manager are pickled, as between processes, and measured."""

    def __init__(self, folder, max_bytes=10**9):
        self.settings = CacheSettings(Location.parse(folder, 0), {"text": {"fp32": "text/0"}}, {"text"}, max_bytes)
        self.manager, self.moved, self.objects = CacheManager(self.settings), 0, []

    def __getattr__(self, name):
        return lambda *arguments: self._send(getattr(self.manager, name)(*self._send(arguments)))

    def _send(self, value):
        self.moved += len(pickled := pickle.dumps(value))
        return pickle.loads(pickled)

    def rank(self, sees=None):
        """`sees` is what the cache's path leads to on its node."""
        settings = replace(self.settings, folder=Location.parse(sees)) if sees else self.settings
        return Cache(settings, self, self._share, lambda number: self.objects[number])

    def _share(self, array):
        self.objects.append(array)
        return len(self.objects) - 1

    @property
    def sizes(self):
        return [segment.entries for segment in segments.listed(self.settings.folder)]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(manager, "COMMIT_SECONDS", 1000)


@pytest.fixture
def clock(monkeypatch):
    """Append the seconds by which the cache manager's time is to jump."""
    jumps = []
    monkeypatch.setattr(manager, "time", type("time", (), {"monotonic": lambda: time.monotonic() + sum(jumps)}))
    return jumps


def test_an_entry_is_found_before_and_after_it_is_written_and_is_written_once(tmp_path, logged):
    run = Run(tmp_path)
    first, second = run.rank(), run.rank()
    first.writer.put("text", "fp32", ENTRIES)
    assert second.get(KEYS) == VALUES and run.sizes == []
    second.writer.put("text", "fp32", ENTRIES)
    early = second.locate(KEYS)
    run.commit()
    run.objects.clear()  # the writer's process ends
    assert run.sizes == [8] and second.read(KEYS, early) == VALUES
    assert run.moved < len(VALUES[0]) and logged == []


def test_what_a_dead_writer_held_is_encoded_again_and_nobody_waits_for_it(tmp_path, clock):
    run = Run(tmp_path, max_bytes=90_000)
    run.offer("dead", "text/0", dict.fromkeys(ENTRIES, 10_000), [404])
    assert run.rank().get(KEYS[:2]) == [None, None] and run.has(KEYS) == [False] * 2 + [True] * 6
    clock.append(10)
    assert not any(run.has(KEYS))
    run.commit()
    (rank := run.rank()).writer.put("text", "fp32", ENTRIES)
    rank.writer.flush()
    assert run.sizes == [8] and not run.is_full()


def test_the_size_limit_counts_what_all_writers_hold(tmp_path, logged):
    run = Run(tmp_path, max_bytes=55_000)
    ranks = [run.rank() for _ in ENTRIES]
    for rank, key in zip(ranks, ENTRIES, strict=True):
        rank.writer.put("text", "fp32", {key: ENTRIES[key]})
    for rank in ranks:
        rank.writer.flush()
    assert sum(run.sizes) == 5 and ["cache.max_gb" in text for text in logged] == [True]


@pytest.mark.parametrize(("writers", "seconds"), [(1, 10), (4, 10), (16, 40), (256, 120)])
def test_more_writers_wait_longer_before_they_write_a_small_segment(tmp_path, clock, monkeypatch, writers, seconds):
    monkeypatch.setattr(manager, "COMMIT_SECONDS", 10)
    own = Run(tmp_path).manager
    for number in range(writers):
        own.offer(str(number), "text/0", {b"%016d" % number: 1}, [None])
    clock.append(seconds - 5)
    assert not own.is_due("0", False)
    clock.append(5)
    assert own.is_due("0", False) and not own.is_due("0", False)


@pytest.mark.parametrize("there", ["an empty folder", "a file"])
def test_a_disk_that_only_one_node_has_works_and_the_user_is_told(tmp_path, logged, there):
    run, elsewhere = Run(tmp_path / "head"), tmp_path / "worker"
    elsewhere.mkdir() if there == "an empty folder" else elsewhere.touch()
    (rank := run.rank(sees=elsewhere)).writer.put("text", "fp32", ENTRIES)
    rank.writer.flush()
    assert run.sizes == [8] and not list(elsewhere.glob("**/*.segment"))
    assert Run(tmp_path / "head").rank(sees=elsewhere).get(KEYS) == VALUES
    assert [text.startswith("Warning: Not every node") and "cache.path" in text for text in logged] == [True, True]


def test_shared_entries_are_read_once_by_a_process_whatever_its_threads(tmp_path):
    segments.write(Location.parse(tmp_path), "text/0", ENTRIES)
    rank, got = Run(tmp_path).rank(), []
    found = rank.locate(KEYS)
    threads = [threading.Thread(target=lambda: got.append(rank.read(KEYS, found, KEYS))) for _ in range(8)]
    with counting(segments.EntryLocation, "read") as reads:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert got == [VALUES] * 8 and reads.call_count == len(KEYS)


def test_one_pruned_segment_shows_that_the_others_are_gone_too(tmp_path, logged):
    for key, data in ENTRIES.items():
        segments.write(Location.parse(tmp_path), "text/0", {key: data})
    run = Run(tmp_path)
    shutil.rmtree(tmp_path / "text")
    assert run.rank().get(KEYS[:1]) == [None]
    deadline = time.monotonic() + 30
    while any(run.has(KEYS)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert ["it is gone" in text for text in logged] == [True]
