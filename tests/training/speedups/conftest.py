import logging

import pytest
import torch

from orchestrator.models import trainable
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from testing.inputs import CPU, inputs_of, one_picture


@pytest.fixture
def step_of(tmp_path):
    """A function from a model and overrides to its `TrainStep` and a micro-batch."""

    def make(model, *overrides):
        config, _, inputs = inputs_of(one_picture(model, tmp_path, *overrides))
        job, precision = config.job, Precision.choose(config.job.train.precision, CPU)
        loaded = trainable.load(config.family, job.model, precision.dtype, 0)
        return TrainStep(loaded, job.train, precision, DistributedContext(CPU)), inputs

    return make


@pytest.fixture
def trace_with(monkeypatch, tmp_path):
    """Gives torch.compile a cheap back end. Returns the list of the graphs that it gets."""

    def use(name):
        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend(name)(graph, inputs)

        logging.getLogger("torch.__trace").handlers.clear()  # with pytest's, torch describes all that it does
        graphs, real = [], torch.compile
        monkeypatch.setattr(torch, "compile", lambda forward, options, **rest: real(forward, backend=backend, **rest))
        return graphs

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    yield use
    torch.compiler.reset()
