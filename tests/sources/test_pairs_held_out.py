"""`validation.data` with references and masks."""

from types import SimpleNamespace

import pytest

from orchestrator import Job, JobError
from orchestrator.driver import held_out
from orchestrator.driver.continuation import comparable
from testing.helpers import job_for, write
from testing.in_process import train_here
from tests.sources.edits import png


def family(**changes):
    facts = {"title": "It", "control": None, "multiple": 8, "max_side": 64, "max_references": 0}
    return SimpleNamespace(**facts | {"needs_references": False} | changes)


def job(held, **data):
    return Job(model={"path": "m"}, output="o", data={"path": "/a", **data}, validation={"data": held})


def test_it_inherits_the_pairs_and_not_what_varies_a_sample():
    varied = {"crop": "random", "flip": True, "caption_dropout": 0.1, "tag_dropout": 0.1, "resolution": [16, 32]}
    assert comparable(held_out.resolved(job("/b", **varied), family()))["validation.data"] == "/b"
    own = held_out.resolved(job("/b", references=["x", "y"], mask="m"), family(max_references=2)).validation.data
    assert own.paired == {"reference_0": "x", "reference_1": "y", "loss_mask": "m"}


@pytest.mark.parametrize(
    ("own", "changes", "message"),
    [
        ({"flip": True}, {}, "validation.data.flip has no effect"),
        ({"resolution": 20}, {}, "a multiple of 8 for"),
        ({"resolution": 128}, {}, "at most 64"),
        ({"references": "x"}, {}, "takes no references"),
        ({"references": ["x", "y"]}, {"max_references": 1}, "at most 1 reference"),
        ({}, {"max_references": 1, "needs_references": True}, "Set validation.data.references"),
    ],
)
def test_what_the_model_cannot_take_is_refused(own, changes, message):
    with pytest.raises(JobError, match=message):
        held_out.resolved(job({"path": "/b", **own}), family(**changes))


def test_two_sets_that_count_from_one_do_not_share_a_folder_of_masks(ddpm, tmp_path):
    for name in ("data/1.png", "held/1.png", "masks/1.png"):
        write(tmp_path / name, png(16, 16))
    settings = ("data.mask=masks", f"validation.data={tmp_path / 'held'}", "train.steps=1")
    run = job_for(ddpm, tmp_path / "data", tmp_path / "run", *settings)
    with pytest.raises(JobError, match=r"1.png have the same mask.*Set validation.data.mask"):
        train_here(run)
