"""The tests of `make gpu-check`. Without a GPU they are its rehearsal: the same code on CPU, with stand-in graphs."""

import os
from pathlib import Path

import pytest
import torch

from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.speedups import graphs
from testing.helpers import ROOT
from testing.stand_in import StandIn

CUDA = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not CUDA, reason="needs a CUDA GPU")


@pytest.fixture(scope="package", autouse=True)
def stand_ins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{Path(__file__).with_name('site')}{os.pathsep}{ROOT}", prepend=os.pathsep)
        if not CUDA:
            patch.setattr(graphs, "recorder_for", lambda device: StandIn())
        yield


@pytest.fixture(scope="session")
def world():
    return DistributedContext(torch.device("cuda", 0) if CUDA else torch.device("cpu"))


def gpus(share):
    return share if CUDA else 0
