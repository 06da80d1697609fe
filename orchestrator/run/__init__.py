"""Launching a job, and looking at its run."""

from orchestrator.run.launch import train
from orchestrator.run.result import Run

__all__ = ["Run", "train"]
