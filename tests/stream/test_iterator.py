"""The threads of a rank's end of the stream, without Ray."""

import itertools
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.errors import Stopped
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.stream import iterator
from orchestrator.stream.blocks import pack


@pytest.mark.parametrize("waiting", [False, True], ids=["with data ahead", "waiting for data"])
def test_closing_ends_the_iterators_of_all_editions(waiting):
    begun, ended, stream_closed = threading.Semaphore(0), [], threading.Event()

    class Tables:
        def __init__(self, execution):
            self.execution = execution

        def __iter__(self):
            begun.release()
            try:
                yield pack((0, 0), [MicroStep()])
                if waiting:
                    stream_closed.wait()
                yield from (pack((number, 0), [MicroStep()]) for number in itertools.count(1))
            finally:
                time.sleep(0.1)
                ended.append(self.execution)

    def unpickled(execution):
        return SimpleNamespace(iter_batches=lambda **_: Tables(execution))

    helpers = mock.Mock()
    helpers.coordinator.execution.remote.side_effect = [(0, 0, 0), (1, 0, 1), None]
    with mock.patch.multiple(
        iterator, ray=SimpleNamespace(get=lambda got: got), pickle=SimpleNamespace(loads=unpickled)
    ):
        block_reader = iterator.StreamIterator(0, helpers).block_reader()
        next(micro_steps := iter(block_reader))
        assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
        block_reader.close()
        stream_closed.set()
        block_reader.join()
    assert sorted(ended) == [0, 1]
    assert isinstance(next(micro_steps).error, Stopped) and not helpers.coordinator.is_last.remote.called


def test_the_receiver_is_whole_before_its_thread_starts(monkeypatch):
    def published(self):
        self._raise_floor(3)
        yield from ()

    monkeypatch.setattr(iterator.BlockReader, "_published", published)
    monkeypatch.setattr(iterator, "Prefetcher", lambda items, depth: list(items))
    assert iterator.BlockReader(0, mock.Mock(), bool)._floor == 3
