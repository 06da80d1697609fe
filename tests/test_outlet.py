"""The threads of a rank's end of the stream, without Ray."""

import itertools
import time
from unittest import mock

from orchestrator.stream import outlet
from orchestrator.stream.ahead import Ahead
from orchestrator.stream.parcels import pack
from orchestrator.stream.turns import Turn


def test_closing_the_turns_ends_ray_datas_iterator_before_it_returns(monkeypatch):
    ended = []

    class Tables:
        def __iter__(self):
            try:
                yield from (pack((number, 0), [Turn()]) for number in itertools.count())
            finally:
                time.sleep(0.1)
                ended.append(True)

    monkeypatch.setattr(outlet._Receiver, "_published", lambda self: [(0, Ahead(Tables(), 1))])
    turns = outlet.Outlet(0, mock.Mock()).turns()
    next(turns)
    turns.close()
    assert ended


def test_the_receiver_is_whole_before_its_thread_starts(monkeypatch):
    def published(self):
        self._raise_floor(3)
        yield from ()

    monkeypatch.setattr(outlet._Receiver, "_published", published)
    monkeypatch.setattr(outlet, "Ahead", lambda items, depth: list(items))
    assert outlet._Receiver(0, mock.Mock(), bool)._floor == 3
