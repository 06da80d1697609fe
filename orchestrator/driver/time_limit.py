"""`train.max_minutes`, counted from the start of the command, through restarts and waits for nodes."""

import time

from orchestrator.logs import log


class TimeLimit:
    def __init__(self, minutes: float | None, began: float) -> None:
        self._minutes, self._began = minutes, began
        self.has_stopped = False
        """Whether it has asked for a stop."""

    def is_reached(self) -> bool:
        if self._minutes and not self.has_stopped and time.monotonic() - self._began >= 60 * self._minutes:
            self.has_stopped = True
            log.info(f"The time is up (train.max_minutes={self._minutes:g}), so the run stops.")
        return self.has_stopped
