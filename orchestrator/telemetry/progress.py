"""What the user sees: one live line on a terminal, and plain lines anywhere else."""

import shutil
import sys
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple, TextIO

from orchestrator.text import printable

_SECONDS_BETWEEN_PLAIN_LINES = 10
_SECONDS_AVERAGED = 30
_LOSSES_AVERAGED = 20


class Progress(NamedTuple):
    """One finished step. Times and counts cover all workers."""

    step: int
    steps: int | None
    done: float
    """The share of the run before this step."""
    loss: float | None
    samples: int
    seconds: float
    waited: float
    last: bool
    at_peak: float = 0.0
    """The seconds that a worker's arithmetic would take at its device's peak rate."""
    seconds_left: float | None = None
    """The estimate of the time from this step to the run's end. None in the first steps."""


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}" if minutes >= 60 else f"{minutes}:{second:02d}"


class RecentSteps:
    """About the last half minute's."""

    def __init__(self) -> None:
        self._steps: deque[Progress] = deque()
        self._seconds, self._samples = 0.0, 0

    def add(self, progress: Progress) -> None:
        self._steps.append(progress)
        self._seconds, self._samples = self._seconds + progress.seconds, self._samples + progress.samples
        while len(self._steps) > 2 and self._seconds > _SECONDS_AVERAGED:
            oldest = self._steps.popleft()
            self._seconds, self._samples = self._seconds - oldest.seconds, self._samples - oldest.samples

    @property
    def timed(self) -> list[Progress]:
        """Without the oldest, which may be the first step, with all its warming up."""
        return list(self._steps)[1:] or list(self._steps)

    @property
    def samples_per_second(self) -> float:
        oldest, has_others = self._steps[0], len(self._steps) > 1
        return (self._samples - has_others * oldest.samples) / max(1e-9, self._seconds - has_others * oldest.seconds)

    @property
    def loss(self) -> float | None:
        latest = islice(reversed(self._steps), min(_LOSSES_AVERAGED, max(1, len(self._steps) - 1)))
        losses = [one.loss for one in latest if one.loss is not None]
        return sum(losses) / len(losses) if losses else None


class Console:
    def __init__(self, stream: TextIO | None = None, quiet: bool = False) -> None:
        self._stream, self._quiet = stream or sys.stdout, quiet
        self._live = self._stream.isatty()
        self._line = ""
        self._printed_at: float | None = None
        self._recent = RecentSteps()
        self.bottleneck: str | None = None

    def log(self, message: str) -> None:
        self._write(("\r\x1b[K" if self._line else "") + printable(message) + "\n" + self._line)

    def step(self, progress: Progress) -> None:
        self._recent.add(progress)
        now = time.monotonic()
        pause = 0.1 if self._live else _SECONDS_BETWEEN_PLAIN_LINES
        if self._printed_at is not None and now - self._printed_at < pause and not progress.last:
            return
        self._printed_at = now
        if self._live:
            self._line = self.describe()[: shutil.get_terminal_size().columns - 1]
            self._write(f"\r\x1b[K{self._line}")
        else:
            self._write(self.describe() + "\n")

    def measured(self, step: int, values: Mapping[str, float]) -> None:
        """A step's held-out losses, scores and logged numbers. A terminal has the validation's as a message."""

    def finish(self) -> None:
        """Leave the live line standing."""
        if self._line:
            self._line = ""
            self._write("\n")

    def describe(self) -> str:
        timed, loss = self._recent.timed, self._recent.loss
        latest, seconds = timed[-1], max(1e-9, sum(one.seconds for one in timed))
        parts = [
            f"step {latest.step}/{latest.steps}" if latest.steps else f"step {latest.step}",
            "loss -" if loss is None else f"loss {loss:.4f}",
            f"{self._recent.samples_per_second:.1f} images/s",
            f"data wait {sum(one.waited for one in timed) / seconds:.0%}",
            f"ETA {'-' if latest.seconds_left is None else duration(latest.seconds_left)}",
        ]
        parts += [f"MFU {at_peak / seconds:.0%}"] if (at_peak := sum(one.at_peak for one in timed)) else []
        return "  ".join([*parts, f"bound by {self.bottleneck}"] if self.bottleneck else parts)

    def _write(self, text: str) -> None:
        if self._quiet:
            return
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError:  # a closed pipe or terminal must not end the run
            self._quiet = True
