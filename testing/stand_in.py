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


def compiling_pays(monkeypatch, cache, after_step, compute=1e6, encode=0, seconds=None):
    """A run on CPU considers compiling after that step, and is told that it has so many seconds of each phase left.

    A pass counts as `seconds(is_compiled)` long, and by default as a tenth shorter than the one before.
    """
    import itertools
    from collections import Counter

    from orchestrator.training.speedups.compile_trial import CompileTrial
    from orchestrator.training.speedups.fast_paths import FastPaths, Outlook

    buckets, shrinking, timed = Counter(), (0.9**number for number in itertools.count()), CompileTrial._pass_seconds

    def after(self, step):
        buckets.update(bucket for bucket, _ in step.buckets)
        return Outlook({"compute": compute, "encode": encode}, 1e6, buckets) if step.number == after_step else None

    def pass_seconds(self, subject):
        timed(self, subject)
        return seconds(bool(subject.blocks.verified)) if seconds else next(shrinking)

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
    monkeypatch.setattr(FastPaths, "after", after)
    monkeypatch.setattr(CompileTrial, "_pass_seconds", pass_seconds)


def flash_is_fastest(monkeypatch):
    """Attention kernels are tried on CPU too, where torch's own choice counts as twice as slow as any."""
    from orchestrator.training.speedups import attention

    monkeypatch.setattr(attention, "DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(attention.Copy, "seconds", lambda self, backend, recorder: 2 if backend is None else 1)
