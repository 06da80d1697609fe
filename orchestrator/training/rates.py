"""The learning rate: a function of the run's progress alone, so that workers and restarts cannot change it."""

import math

from orchestrator.job import Train


def learning_rate(train: Train, step: int, progress: float) -> float:
    """`step` counts from 1, and `progress` is the fraction of the run that lies before it."""
    decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.learning_rate * min(1, step / max(1, train.warmup_steps)) * decay[train.lr_schedule]
