"""Several workers, and an encoder pool, on one Ray."""

import pytest
import torch

import orchestrator
from orchestrator.cluster.connection import embedded
from testing.helpers import column, job_for
from testing.in_process import train_here
from testing.stand_in import BUCKETS
from tests.gpu.conftest import gpus

COMMON = (*BUCKETS, "train.precision=fp32")


@pytest.fixture(scope="module", autouse=True)
def ray(stand_ins):
    with embedded():
        yield


@pytest.fixture(scope="module")
def alone(sd, photos, tmp_path_factory, world):
    return train_here(job_for(sd, photos, tmp_path_factory.mktemp("one") / "run", *COMMON), world=world)


def assert_alike(run, alone):
    assert column(run, "samples") == column(alone, "samples")
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=0.01)
    assert (run.summary["restarts"], run.summary["fallbacks"]) == (0, {})


@pytest.mark.parametrize("way", ["train.overlap=false", "train.overlap=true", "train.compress_gradients=bf16"])
def test_two_workers_replay_graphs_on_one_gpu(sd, photos, tmp_path, alone, way):
    shared = ("resources.workers=2", f"resources.gpus_per_worker={gpus(0.5)}")
    run = orchestrator.train(job_for(sd, photos, tmp_path / "two", *COMMON, *shared, way))
    assert_alike(run, alone)
    assert (run.summary["graphed_share"] == 1) == (way != "train.overlap=true")  # whose last pass is eager


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("way", ["train.overlap=true", "train.shard=true"])
def test_two_gpus_exchange_through_nccl(sd, photos, tmp_path, alone, way):
    assert_alike(orchestrator.train(job_for(sd, photos, tmp_path / "two", *COMMON, "resources.workers=2", way)), alone)


def test_an_encoder_pool_shares_the_workers_gpu(sd, photos, tmp_path, alone):
    shared = ("resources.workers=1", f"resources.gpus_per_worker={gpus(0.75)}", f"resources.encoders.gpus={gpus(0.25)}")
    run = orchestrator.train(job_for(sd, photos, tmp_path / "two", *COMMON, *shared))
    assert run.summary["encoders_in_workers"] is False and run.summary["images_encoded"]
    assert_alike(run, alone)
