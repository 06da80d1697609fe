"""The threads of a rank's end of the stream, without Ray."""

import itertools
import pickle
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import ray

from orchestrator.errors import Stopped
from orchestrator.loading.micro_steps import MAX_BLOCK_BYTES, MicroStep
from orchestrator.stream import iterator
from orchestrator.stream.block_sizes import Lead
from orchestrator.stream.blocks import pack
from orchestrator.stream.coordinator import Served
from orchestrator.stream.records import WholeBlock
from orchestrator.stream.specs import pack_specs

AHEAD = 3
LEAD = Lead(AHEAD, 1)


@pytest.fixture
def coordinator(monkeypatch):
    """Each block has one micro-step. A call's result is a function, which `ray.get` runs."""

    def get(call):
        return [get(one) for one in call] if isinstance(call, list) else call()

    monkeypatch.setattr(iterator, "ray", SimpleNamespace(get=get, exceptions=ray.exceptions))
    made = mock.Mock()
    made.source.remote.return_value = lambda: [lambda: SimpleNamespace(loader=lambda *_: WholeBlock)]
    made.next_block.remote.side_effect = lambda _, __, number, ___: lambda: served(number)
    made.decode.remote.side_effect = decoded
    return made


def served(*positions):
    return Served(pack_specs([[MicroStep(position=one) for one in positions]])[0], LEAD, True)


def decoded(parts):
    return lambda: [lambda part=part: pack(*pickle.loads(part)) for _, part, _ in parts]


def reader_of(coordinator):
    return iterator.StreamIterator(0, mock.Mock(coordinator=coordinator), 0, None).reader()


@pytest.mark.parametrize("waiting", [False, True], ids=["with data ahead", "waiting for data"])
def test_closing_ends_all_threads_after_a_bounded_number_of_blocks(coordinator, waiting):
    before, stream_closed = set(threading.enumerate()), threading.Event()
    if waiting:
        coordinator.decode.remote.side_effect = lambda parts: (
            (lambda: stream_closed.wait() and None) if parts[0][0].block else decoded(parts)
        )
    reader = reader_of(coordinator)
    assert next(micro_steps := iter(reader)).error is None
    reader.close()
    stream_closed.set()
    reader.join()
    assert set(threading.enumerate()) <= before
    assert coordinator.next_block.remote.call_count <= 1 + AHEAD
    assert isinstance(next(micro_steps).error, Stopped)


def test_a_block_that_has_all_the_bytes_is_the_only_one_under_way(coordinator, monkeypatch):
    monkeypatch.setattr(WholeBlock, "size", AHEAD * MAX_BLOCK_BYTES)
    reader = reader_of(coordinator)
    assert [one.position for one in itertools.islice(reader, 5)] == list(range(5))
    reader.close()
    reader.join()
    assert all(number == taken for *_, number, taken in (one.args for one in coordinator.next_block.remote.mock_calls))


def test_a_micro_step_that_a_new_scheduler_repeats_is_dropped(coordinator):
    blocks = [served(0, 1), served(0), served(1, 2), Served(None, LEAD, True)]
    coordinator.next_block.remote.side_effect = [lambda one=one: one for one in blocks]
    assert [one.position for one in reader_of(coordinator)] == [0, 1, 2]


def test_a_lost_table_is_decoded_again(coordinator):
    def lost():
        raise ray.exceptions.RayError("its owner died")

    coordinator.next_block.remote.side_effect = [lambda: served(7), lambda: Served(None, LEAD, True)]
    answers = iter([lambda _: lambda: [lost], decoded])
    coordinator.decode.remote.side_effect = lambda parts: next(answers)(parts)
    assert [one.position for one in reader_of(coordinator)] == [7]


@pytest.mark.parametrize("answer", [None, ray.exceptions.ActorDiedError()], ids=["closed", "died"])
def test_the_coordinators_end_stops_the_rank_and_is_not_taken_for_the_schedules(coordinator, answer):
    coordinator.next_block.remote.side_effect = [mock.Mock(side_effect=[answer])]
    (only,) = reader_of(coordinator)
    assert isinstance(only.error, Stopped)
