"""The threads of a rank's end of the stream, without Ray."""

import itertools
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.errors import Stopped
from orchestrator.stream import outlet
from orchestrator.stream.parcels import pack
from orchestrator.stream.turns import Turn


@pytest.mark.parametrize("waiting", [False, True], ids=["with data ahead", "waiting for data"])
def test_closing_ends_the_iterators_of_all_editions(waiting):
    begun, ended, stream_closed = threading.Semaphore(0), [], threading.Event()

    class Tables:
        def __init__(self, edition):
            self.edition = edition

        def __iter__(self):
            begun.release()
            try:
                yield pack((0, 0), [Turn()])
                if waiting:
                    stream_closed.wait()
                yield from (pack((number, 0), [Turn()]) for number in itertools.count(1))
            finally:
                time.sleep(0.1)
                ended.append(self.edition)

    def iterator(edition):
        return SimpleNamespace(iter_batches=lambda **_: Tables(edition))

    helpers = mock.Mock()
    helpers.desk.edition.remote.side_effect = [(0, 0, 0), (1, 0, 1), None]
    with mock.patch.multiple(outlet, ray=SimpleNamespace(get=lambda got: got), pickle=SimpleNamespace(loads=iterator)):
        receiver = outlet.Outlet(0, helpers).receiver()
        next(turns := iter(receiver))
        assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
        receiver.close()
        stream_closed.set()
        receiver.join()
    assert sorted(ended) == [0, 1]
    assert isinstance(next(turns).fault, Stopped) and not helpers.desk.is_last.remote.called


def test_the_receiver_is_whole_before_its_thread_starts(monkeypatch):
    def published(self):
        self._raise_floor(3)
        yield from ()

    monkeypatch.setattr(outlet.Receiver, "_published", published)
    monkeypatch.setattr(outlet, "Ahead", lambda items, depth: list(items))
    assert outlet.Receiver(0, mock.Mock(), bool)._floor == 3
