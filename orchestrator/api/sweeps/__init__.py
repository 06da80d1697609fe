"""Sweeps: one job with several values of some settings, each as a run of its own."""

from orchestrator.api.sweeps.result import Sweep
from orchestrator.api.sweeps.running import sweep

__all__ = ["Sweep", "sweep"]
