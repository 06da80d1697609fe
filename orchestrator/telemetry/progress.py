"""What the user sees: one live line on a terminal, and plain lines anywhere else."""

import shutil
import sys
import time
from collections import deque
from typing import NamedTuple, TextIO

from orchestrator.text import printable

_SECONDS_BETWEEN_PLAIN_LINES = 10
_SECONDS_AVERAGED = 30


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


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}" if minutes >= 60 else f"{minutes}:{second:02d}"


class Console:
    def __init__(self, stream: TextIO | None = None, quiet: bool = False) -> None:
        self._stream, self._quiet = stream or sys.stdout, quiet
        self._live = self._stream.isatty()
        self._line = ""
        self._printed_at: float | None = None
        self._recent: deque[Progress] = deque()
        self._seconds = 0.0
        self.bottleneck: str | None = None

    def log(self, message: str) -> None:
        self._write(("\r\x1b[K" if self._line else "") + printable(message) + "\n" + self._line)

    def step(self, progress: Progress) -> None:
        self._recent.append(progress)
        self._seconds += progress.seconds
        while len(self._recent) > 2 and self._seconds > _SECONDS_AVERAGED:
            self._seconds -= self._recent.popleft().seconds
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

    def finish(self) -> None:
        """Leave the live line standing."""
        if self._line:
            self._line = ""
            self._write("\n")

    def describe(self) -> str:
        first, latest = self._recent[0], self._recent[-1]
        timed = list(self._recent)[1:] or [latest]  # the oldest may be the first step, with all its warming up
        seconds = max(1e-9, sum(one.seconds for one in timed))
        losses = [one.loss for one in timed[-20:] if one.loss is not None]
        pace = (latest.done - first.done) / seconds
        left = 0.0 if latest.last else max(0.0, (1 - latest.done) / pace - seconds / len(timed)) if pace > 0 else None
        parts = [
            f"step {latest.step}/{latest.steps}" if latest.steps else f"step {latest.step}",
            f"loss {sum(losses) / len(losses):.4f}" if losses else "loss -",
            f"{sum(one.samples for one in timed) / seconds:.1f} images/s",
            f"data wait {sum(one.waited for one in timed) / seconds:.0%}",
            f"ETA {'-' if left is None else duration(left)}",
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
