"""metrics.jsonl, averaged down to as many points as a chart can show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.runfolder import JsonObject

Lines = Sequence[JsonObject]
_POINTS = 600


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def _sums(lines: Lines, *names: str, points: int) -> list[np.ndarray]:
    """In at most so many runs of steps: each one's size, its last step, and its sum of each name."""
    for name in names:
        lines = [line for line in lines if type(line.get(name)) in (int, float)]
    if not lines:
        return [np.zeros(0)] * (2 + len(names))
    starts = np.arange(0, len(lines), -(-len(lines) // points))
    sizes = np.diff([*starts, len(lines)])
    steps = np.array([lines[at]["step"] for at in starts + sizes - 1])
    return [sizes, steps, *(np.add.reduceat([float(line[name]) for line in lines], starts) for name in names)]


def mean(lines: Lines, name: str, points: int = _POINTS) -> Curve:
    sizes, steps, sums = _sums(lines, name, points=points)
    return Curve(steps, sums / sizes)


def smooth_loss(lines: Lines) -> Curve:
    return mean(lines, "loss", min(60, max(8, len(lines) // 5)))


def throughput(lines: Lines) -> tuple[Curve, Curve | None]:
    """Images a second; and, where that differs, what they would be without waiting for data."""
    points = min(120, max(8, len(lines) // 5))
    _, steps, images, seconds, waited = _sums(lines, "images", "seconds", "data_wait_seconds", points=points)
    fed = Curve(steps, images / np.maximum(seconds - waited, 1e-6))
    return Curve(steps, images / np.maximum(seconds, 1e-6)), fed if waited.sum() > 0.02 * seconds.sum() else None


def held_out(lines: Lines) -> dict[int, float]:
    """By step, and not averaged."""
    return {line["step"]: line["validation_loss"] for line in lines if line.get("validation_loss") is not None}
