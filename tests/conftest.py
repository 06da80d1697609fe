import functools
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

if "PYTEST_XDIST_WORKER" in os.environ:  # before torch loads; teams of threads that share cores spin
    os.environ["OMP_NUM_THREADS"] = "1"

gc.set_threshold(50_000)  # at Python's 700, a good part of the time goes to walking the libraries' objects

pytest.register_assert_rewrite("testing.helpers")

from orchestrator.logs import shown_by  # noqa: E402
from testing import helpers  # noqa: E402

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ddpm(tmp_path_factory):
    from testing import models

    return models.ddpm(tmp_path_factory.mktemp("ddpm"), dropout=0.1)


@pytest.fixture(scope="session")
def sd(tmp_path_factory):
    from testing import models

    return models.stable_diffusion(tmp_path_factory.mktemp("sd"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Twenty-three captioned pictures in three shapes. Tests that change files make their own."""
    return helpers.write_folder(tmp_path_factory.mktemp("photos"), 23)


@pytest.fixture
def job_file(ddpm, photos, tmp_path):
    content = f"model: {{path: {ddpm}}}\ndata: {{path: {photos}}}\ntrain: {{steps: 3, micro_batch_size: 4}}\n"
    return helpers.write(tmp_path / "elsewhere/fox.yaml", content)


@pytest.fixture(scope="module")
def cluster():
    """One Ray for all of a module's tests."""
    from orchestrator.cluster.connection import embedded

    with embedded(num_cpus=2, num_gpus=0):
        yield


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    """A function that trains a job in two processes, without Ray."""
    from testing import ranks

    with ranks.pair(tmp_path_factory.mktemp("ranks") / "store") as train:
        yield train


@pytest.fixture(scope="module")
def s3_server():
    from testing import s3

    with s3.server() as server:
        yield server


@pytest.fixture
def s3(s3_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    yield s3_server
    s3_server.control()


@pytest.fixture
def web(tmp_path):
    with helpers.web_server(tmp_path / "www") as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, sd):
    """A function from a family's name to a tiny model of it."""
    from testing import edit_families

    return functools.cache(lambda name: sd if name == "sd" else edit_families.tiny(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def logged():
    """The messages to the user, from all threads."""
    with shown_by((messages := []).append, all_threads=True):
        yield messages
