"""A recorder of CUDA graphs for machines without a GPU, and captures and compilers that go wrong.

A sitecustomize.py imports this file, so it imports torch late.
"""


class StandIn:
    """Like a graph, it runs nothing when it captures, and its replay sees only the tensors that it was given."""

    def __init__(self, error=None, from_capture=1):
        self.error, self.from_capture, self.captures = error, from_capture, 0

    def rehearse(self, run):
        run()

    def capture(self, run):
        self.captures += 1
        return self.error(run) if self.error and self.captures >= self.from_capture else run

    def reset(self):
        pass


BUCKETS = ("data.resolution=32", "train.batch_size=6", "train.steps=8", "model.lora.dropout=0.1")


def refuses(run):
    raise RuntimeError("operation not permitted when stream is capturing\nmore text")


def runs_out(run):
    import torch

    raise torch.OutOfMemoryError


def doubles(run):
    return lambda: (run(), run())


def train_with(recorder, job, monkeypatch):
    from orchestrator.training.speedups.graphs import GraphedPass
    from orchestrator.training.step import TrainStep
    from testing.in_process import Listener, train_here

    original, listener = TrainStep.__init__, Listener()

    def with_graphs(self, *arguments):
        original(self, *arguments)
        self.graphs = GraphedPass(self.add_gradients, self.flat_grads, recorder, 1e-3)

    monkeypatch.setattr(TrainStep, "__init__", with_graphs)
    return train_here(job, listener), listener.messages


def no_compiler(forward):
    def call(*given, **named):
        raise RuntimeError("Failed to find C compiler.\nmore")

    return call


def miscompiled(forward):
    import torch

    def call(*given, **named):
        result = forward(*given, **named)
        return 1.5 * result if isinstance(result, torch.Tensor) else result

    return call
