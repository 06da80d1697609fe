"""Users' own records, without Ray: their order, their decoding, and what a stream refuses."""

import itertools
import os
import pickle
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import JobError, Stream
from orchestrator.errors import Stopped
from orchestrator.loading.micro_steps import MicroStep, split_steps
from orchestrator.schedule import Cursor, Skip
from orchestrator.schedule.steps import Findings
from orchestrator.sources.images.isolation import CRASHES, Isolated
from orchestrator.stream.records import RecordDecoder, RecordSchedule
from testing.helpers import write


@given(st.integers(1, 30), st.integers(1, 7), st.integers(1, 4), st.integers(1, 4), st.integers(0, 20))
def test_every_record_comes_once_an_epoch_whatever_the_workers_before_and_after_a_stop(
    count, size, before, after, stop
):
    def steps(workers, cursor=Cursor()):  # noqa: B008
        return RecordSchedule(count, size, epochs=3, workers=workers).steps(cursor)

    whole = [step.micro_batches[0] for step in steps(1)]
    for epoch in range(3):
        assert sorted(one for spec in whole if spec.epoch == epoch for one in spec.draws) == list(range(count))
    head = list(itertools.islice(steps(before), stop))
    tail = steps(after, head[-1].after if head else Cursor())
    assert [spec for step in (*head, *tail) for spec in step.micro_batches] == whole


def decoded(stream, *how):
    micro_steps = RecordDecoder(stream._source)(
        [micro_step for [[micro_step]] in split_steps(stream._source.schedule, Cursor(), 1, False)], *how
    )
    for error in filter(None, (micro_step.error for micro_step in micro_steps)):
        raise error
    return [pickle.loads(micro_step.batch.arrays["packed"].data) for micro_step in micro_steps], [
        micro_step.batch.skipped for micro_step in micro_steps
    ]


def test_files_are_records_and_a_missing_one_is_skipped(tmp_path):
    for name in ("a.wav", "b.wav", "c.wav", "notes.txt", ".hidden.wav"):
        write(tmp_path / name, name)
    stream = Stream(tmp_path / "*.wav", lambda file: (file.name, file.data), dict)
    (tmp_path / "b.wav").unlink()
    (batch,), ((skip,),) = decoded(stream)
    assert batch == {"a.wav": b"a.wav", "c.wav": b"c.wav"} and skip.id == "b.wav"


def test_a_record_that_kills_its_decoder_is_found_and_skipped():
    stream = Stream(range(3), lambda number: os.abort() if number == 1 else number, sorted)
    with Isolated() as isolated:
        assert decoded(stream, isolated) == ([[0, 2]], [[Skip("1", CRASHES)]])


def test_under_a_launcher_a_stream_needs_a_process_group_of_any_size(monkeypatch, tmp_path):
    stream = Stream(range(4), collate=list)
    monkeypatch.setattr("orchestrator.api.stream.StreamSession", lambda *_: mock.Mock(micro_steps=iter(())))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(JobError, match="init_process_group first"):
        next(stream)
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        assert list(stream) == []
    finally:
        dist.destroy_process_group()


def test_a_stream_warns_once_of_captions_that_are_not_utf8(monkeypatch, caplog):
    stream = Stream(range(4), collate=list, batch_size=2)
    block = RecordDecoder(stream._source)([one for [[one]] in split_steps(stream._source.schedule, Cursor(), 1, False)])
    micro_steps = (replace(one, step=replace(one.step, findings=Findings(recoded={"a.txt": "café"}))) for one in block)
    monkeypatch.setattr("orchestrator.api.stream.StreamSession", lambda *_: mock.Mock(micro_steps=micro_steps))
    assert len(list(stream)) == 2 and caplog.text.count("a.txt was read as 'café'") == 1


def test_a_stream_that_is_closed_during_a_wait_raises_and_keeps_its_place(monkeypatch):
    def micro_steps():
        yield from RecordDecoder(stream._source)(next(split_steps(stream._source.schedule, Cursor(), 1, False))[0])
        stream.close()  # as a signal handler would
        yield MicroStep(error=Stopped("closed"))

    stream = Stream(range(4), collate=list, batch_size=2)
    monkeypatch.setattr("orchestrator.api.stream.StreamSession", lambda *_: mock.Mock(micro_steps=micro_steps()))
    assert len(next(stream)) == 2
    with pytest.raises(Stopped):
        next(stream)
    assert stream.step == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: decoded(Stream([1, 0], lambda number: 1 / number, list)), "ZeroDivisionError.* on record 1"),
        (lambda: decoded(Stream([[1], [1, 2]])), "Collating raised RuntimeError"),
        (lambda: Stream(iter([1])), "no positions"),
        (lambda: Stream([]), "between 1 and"),
        (lambda: Stream(range(10**12)), "between 1 and"),
        (lambda: Stream("nowhere/*.wav"), "does not exist"),
        (lambda: Stream([1], batch_size=0), "batch_size is 0"),
        (lambda: Stream([1], epochs=1, steps=1), "not both"),
        (lambda: Stream.images(".", resolutoin=64), "Did you mean data.resolution"),
        (lambda: Stream([1, 2]).load_state_dict(Stream([1], seed=1).state_dict()), "seed was 1.*records was 1"),
        (lambda: Stream([1]).load_state_dict({"model": 1}), "not a stream's state"),
    ],
)
def test_errors_are_plain(make, message):
    with pytest.raises(JobError, match=message):
        make()
