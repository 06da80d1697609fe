"""Runs that share a cache."""

import pytest

from testing.helpers import write_folder
from testing.in_process import train_here
from testing.pipelines import untracked

VARIED = (
    "data.crop=random",
    "data.crop_variants=2",
    "data.flip=true",
    "data.resolution=[16,32]",
    "data.caption_dropout=0.2",
)
VARIED += ("data.shuffle_tags=true", "data.trigger_word=sks", "validation.holdout=2")


@pytest.fixture
def train(least_sd, tmp_path):
    """Each call is a new run of two epochs over `tmp_path/data`, sharing the default cache."""
    write_folder(tmp_path / "data", 8)
    runs = []

    def another(*overrides, listener=None):
        job = untracked(least_sd, tmp_path / "data", tmp_path / f"runs/{len(runs)}", "train.epochs=2", *overrides)
        runs.append(job)
        return train_here(job, listener)

    return another


def encoded(run):
    return run.summary["images_encoded"], run.summary["captions_encoded"]


def segment_files(tmp_path, kind="*"):
    return sorted(tmp_path.glob(f"runs/.orchestrator-cache/{kind}/*/*.segment"))
