"""The learning rate: a function of the run's progress alone, so that workers and restarts cannot change it."""

import math
from collections.abc import Container

from orchestrator.job import Train

_CLIPS = ("text_encoder", "text_encoder_2")


def learning_rate(train: Train, step: int, progress: float) -> float:
    """`step` counts from 1, and `progress` is the fraction of the run that lies before it."""
    decay = 1.0
    if train.lr_schedule != "constant":
        if held := held_steps(train):  # in a run of epochs, the steps so far tell the warm-up's share
            warming = progress * held / max(1, step - 1)
            progress = (progress - warming) / (1 - warming) if step - 1 > held else 0
        # Rounding must not put a restart one step late, as 100 × 0.29 would.
        done = progress * cycles(train) - min(cycles(train) - 1, math.floor(progress * cycles(train) + 1e-9))
        decay = 1 - done if train.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        decay = train.lr_floor + (1 - train.lr_floor) * decay
    return train.learning_rate * min(1, step / max(1, train.warmup_steps)) * decay


def held_steps(train: Train) -> int:
    """Those before the schedule begins to fall."""
    return train.warmup_steps if train.lr_schedule == "cosine_with_restarts" else 0


def cycles(train: Train) -> int:
    return train.lr_cycles if train.lr_schedule == "cosine_with_restarts" else 1


def text_encoder_factors(train: Train, parts: Container[str]) -> dict[str, float]:
    """Each text encoder's rate over the denoiser's, for those among the `parts` that train at a rate of their own."""
    if (given := train.text_encoder_learning_rate) is None:
        return {}
    peaks = zip(_CLIPS, given if isinstance(given, tuple) else (given, given), strict=True)
    return {part: peak / train.learning_rate for part, peak in peaks if part in parts}
