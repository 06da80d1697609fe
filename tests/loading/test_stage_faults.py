"""A stage that refuses a draw, crashes or hangs."""

import os
import time

import pytest

from orchestrator import Job, JobError, Unusable
from orchestrator.api.inspection import NO_MODEL, config_of
from orchestrator.loading.decode import Decoder
from orchestrator.loading.index import schedule_of
from orchestrator.loading.micro_steps import split_steps
from orchestrator.schedule import Cursor
from orchestrator.sources.images import isolation
from orchestrator.sources.reader import Reader
from testing.helpers import write_folder


def prepared(folder, stage):
    """A decoder, and the micro-steps of two samples that are each drawn twelve times."""
    data = {"path": str(write_folder(folder, 2)), "resolution": 16, "repeats": 12, "stages": [stage]}
    train = {"epochs": 1, "batch_size": 4, "micro_batch_size": 4}
    config = config_of(Job(model={"path": NO_MODEL}, data=data, train=train), keep_index=False)
    reader = Reader(config.data, config.listing.datasets)
    micro_steps = [one for [[one]] in split_steps(schedule_of(config, reader), Cursor(), 1, False) if one.spec]
    return Decoder(config, reader, None), micro_steps, config.stages


def moody(value, rng):
    if rng.random() < 0.4:
        raise Unusable("not this time")
    return value


@pytest.mark.parametrize("kind", ["caption", "image"])
def test_a_refused_draw_is_dropped_alone_whatever_the_block(tmp_path, kind):
    decode, micro_steps, _ = prepared(tmp_path, {kind: moody})
    together = [one.batch for one in decode(micro_steps)]
    assert [one.ids for one in together] == [decode([one])[0].batch.ids for one in micro_steps]
    kept, skipped = sum(bool(name) for one in together for name in one.ids), sum(len(one.skipped) for one in together)
    assert kept + skipped == 24 and 0 < skipped < 24
    assert any(skip.id in one.ids for one in together for skip in one.skipped)


def crashes(value):
    os._exit(1)


def hangs(value):
    time.sleep(600)


@pytest.mark.parametrize(
    ("kind", "function", "what"), [("caption", crashes, "crashed its process"), ("image", hangs, "did not return")]
)
def test_a_stage_that_crashes_or_hangs_is_named_and_the_mended_one_goes_on(tmp_path, monkeypatch, kind, function, what):
    decode, micro_steps, _ = prepared(tmp_path, {kind: function})
    with isolation.Isolated() as isolated:
        if function is hangs:
            isolated(exec, "import orchestrator.loading.decode")  # so that the short wait is for the stage alone
            monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 1)
        error = decode(micro_steps, isolated)[0].error
    assert isinstance(error, JobError) and f"{function.__name__} {what}" in str(error) and ".png" in str(error)
    decode, micro_steps, _ = prepared(tmp_path, {kind: lambda value: value})
    assert not any(one.error or one.batch.skipped for one in decode(micro_steps))


def test_a_filter_that_crashes_is_named_and_a_later_crash_of_the_decoder_is_not_laid_on_it(tmp_path):
    _, micro_steps, passing = prepared(tmp_path, {"filter": lambda id: True})
    samples = [micro_steps[0].spec.draws[0].sample]
    fatal = {"filter": lambda width: os._exit(1)}
    stages = config_of(Job(model={"path": NO_MODEL}, data={"path": str(tmp_path), "stages": [fatal]}), False).stages
    with isolation.Isolated() as isolated:
        assert passing.sift(samples, isolated) == samples
        with pytest.raises(Unusable, match=isolation.CRASHES):
            isolated(os._exit, 1)
        with pytest.raises(JobError, match=r"The stage .*lambda.* crashed its process"):
            stages.sift(samples, isolated)
