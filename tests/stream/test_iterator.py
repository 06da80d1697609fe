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
def test_closing_ends_the_iterators_of_all_executions(waiting):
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

    actors = mock.Mock()
    actors.coordinator.execution.remote.side_effect = [(0, 0, 0), (1, 0, 1), None]
    with mock.patch.multiple(
        iterator, ray=SimpleNamespace(get=lambda got: got), pickle=SimpleNamespace(loads=unpickled)
    ):
        reader = iterator.StreamIterator(0, actors).reader()
        next(micro_steps := iter(reader))
        assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
        reader.close()
        stream_closed.set()
        reader.join()
    assert sorted(ended) == [0, 1]
    assert isinstance(next(micro_steps).error, Stopped) and not actors.coordinator.is_last.remote.called


def test_the_reader_is_whole_before_its_thread_starts(monkeypatch):
    def published(self):
        self._raise_floor(3)
        yield from ()

    monkeypatch.setattr(iterator.BlockReader, "_follow_executions", published)
    monkeypatch.setattr(iterator, "Prefetcher", lambda items, depth: list(items))
    assert iterator.BlockReader(0, mock.Mock(), bool)._floor == 3
