"""Loaded by every process of a GPU test.

Without a GPU, graphs get the stand-in recorder. With BREAK_FAST_PATHS set, each fast path fails at its first use.
"""

import os

from testing.patching import before, on_import
from testing.stand_in import StandIn

BREAKS = bool(os.environ.get("BREAK_FAST_PATHS"))


def is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def spoil(device):
    """On a GPU, a real fault in a kernel, after which every CUDA call in the process fails."""
    import torch

    if device.type == "cuda":
        torch.zeros(1, device=device)[torch.full((1,), 7, device=device)]
    else:
        raise RuntimeError("CUDA error: device-side assert triggered")


def graphs(module):
    real = module.recorder_for
    module.recorder_for = lambda device: real(device) or StandIn()
    if BREAKS:
        before(module.GraphedPass, "_capture", lambda self, *_: is_last_rank() and spoil(self._flat_grads.device))


def compiling(module):
    if BREAKS:
        module._compiled = lambda forward: os.abort() if is_last_rank() else forward


def gradient_reducer(module):
    def fail(self):
        if is_last_rank():
            raise RuntimeError("The hook failed")

    if BREAKS:
        before(module.GradientReducer, "_send_next", fail)


on_import(
    {
        "orchestrator.training.speedups.graphs": graphs,
        "orchestrator.models.compiling": compiling,
        "orchestrator.training.distributed.gradient_reducer": gradient_reducer,
    }
)
