"""The keys of metrics.jsonl: the package's own, and those that users' scores and callbacks add."""

import math
from collections.abc import Iterable

from orchestrator.runfolder.stored import JsonObject

CONTINUED = "continued"
"""Marks a line that adds to the one before, with what a callback logged once that was written."""
NOISE_BANDS = {f"validation_loss_noise_{low}_{low + 25}": f"{low}-{low + 25}% noise" for low in range(0, 100, 25)}
"""The held-out loss in equal ranges of the noise level, each with its title."""
_TIMINGS = {"time", "seconds", "data_wait_seconds", "encode_seconds", "compute_seconds", "sync_seconds"}
OF_THIS_RANK = _TIMINGS | {"actors", "encoder_actors", "samples"}
"""Those in which ranks may differ."""
BUILT_IN = {"step", "epoch", "loss", "grad_norm", "learning_rate", "workers", "images", "images_per_second"}
TEXT_RATES = ("text_encoder_learning_rate", "text_encoder_2_learning_rate")
EXPERT_LOSSES = ("high_noise_loss", "low_noise_loss")
"""`loss` again, under the name of the expert that the step trained."""
BUILT_IN |= {"validation_loss", CONTINUED, *TEXT_RATES, *EXPERT_LOSSES, *NOISE_BANDS, *OF_THIS_RANK}


def added(line: JsonObject) -> dict[str, float]:
    """The numbers that are the user's."""
    return {name: one for name, one in line.items() if name not in BUILT_IN and type(one) in (int, float)}


def with_nan(line: JsonObject) -> JsonObject:
    """The file has null for a number that is not finite."""
    return {name: math.nan if one is None else one for name, one in line.items()}


def latest(lines: Iterable[JsonObject]) -> dict[str, float]:
    """The last value of each held-out loss, score and logged number. It is NaN where that was not finite."""
    found: dict[str, float] = {}
    for line in map(with_nan, lines):
        found |= {name: line[name] for name in ("validation_loss", *NOISE_BANDS) if name in line}
        found |= added(line)
    return found
