import shutil

import pytest

from testing.helpers import job_for, write, write_folder
from testing.in_process import train_here
from tests.models.fixtures import least_ddpm, least_sd  # noqa: F401


@pytest.fixture(scope="session")
def finished(least_ddpm, tmp_path_factory):  # noqa: F811
    """Four steps, with checkpoints at 2, 3 and 4, a snapshot at 3, and a skipped file."""
    folder = tmp_path_factory.mktemp("finished")
    write(write_folder(folder / "data", 6) / "broken.png", "no picture")
    saving = ("train.steps=4", "train.checkpoint_every=2", "train.snapshot_every=3", "tracking.to=[]")
    small = ("train.batch_size=2", "validation.images=1", "validation.inference_steps=1")
    return train_here(job_for(least_ddpm, folder / "data", folder / "run", *saving, *small))


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


@pytest.fixture
def job(finished, tmp_path):
    """For the output at which `copy` lies."""
    return finished.job.replace({"output": str(tmp_path / "run")})
