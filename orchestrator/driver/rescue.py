"""Noticing that a group has lost a worker, and having one of the survivors save the run."""

import math
import time
from collections.abc import Callable, Sequence

from orchestrator import events
from orchestrator.driver.failures import SILENT
from orchestrator.driver.workers import Worker, Workers
from orchestrator.logs import log

_SUSPICIOUS_SECONDS = 5
_SUSPICIOUS_AFTER_A_LOSS = 1
_FROZEN_SECONDS = 10
_FIRST_SURVIVOR_SECONDS = 600  # each may be compiling, or validating
_LATER_SURVIVOR_SECONDS = 60  # they are at most a step further


def give_up(worker: Worker, reason: str) -> None:
    worker.ended = worker.ended or events.WorkerEnded(worker.process.name, reason, SILENT)


class Rescue:
    """For one group of ranks. Call `advance` again and again."""

    def __init__(self, workers: Workers, ranks: Sequence[Worker]) -> None:
        self._workers, self._ranks = workers, ranks
        self.crash: dict[int, events.WorkerEnded] = {}
        self.step: int | None = None
        """The one that a survivor was asked to save."""
        self._deadline: float | None = None
        self._saver: Worker | None = None
        self._released = False
        self._first_survivors: Sequence[Worker] = ()

    @property
    def has_begun(self) -> bool:
        return self._deadline is not None

    def check_the_silent(self, look_for_lost_nodes: Callable[[], None]) -> None:
        """A frozen process and a node that is cut off close no socket, so their peers would go on waiting."""
        patience = _SUSPICIOUS_AFTER_A_LOSS if self.has_begun else _SUSPICIOUS_SECONDS
        living = [one for one in self._ranks if one in self._workers]
        silent = [one for one in living if one.silent_seconds > patience]
        if not silent or all(one.silent_seconds >= patience / 2 for one in living):  # nobody would be left to save
            return
        look_for_lost_nodes()
        for worker in silent:
            if worker.silent_seconds > _FROZEN_SECONDS and worker.process.is_frozen(worker.pid):
                give_up(worker, "Its process is stopped.")

    def advance(self) -> None:
        now, living = time.monotonic(), self._dismiss_the_failed()
        survivors = [worker for worker in living if worker.survived]
        if self._released or not (self.crash or survivors):
            return
        if self._deadline is None:
            self._deadline, self._first_survivors = now + _FIRST_SURVIVOR_SECONDS, survivors
            self._workers.tell(living, events.Abort())
        self._deadline = min(self._deadline, now + _LATER_SURVIVOR_SECONDS if survivors else math.inf)
        # Only one may write to the run's folder, so none saves before all have left it or are dead.
        if stragglers := [worker for worker in living if not (worker.survived or worker.ready)]:
            if now > self._deadline and self.crash:  # they are not to blame for it
                self._workers.dismiss(stragglers)
            elif now > self._deadline:
                for worker in stragglers:
                    give_up(worker, "It did not leave its step.")
            return
        if self._saver in survivors:
            return
        if not self.crash:  # a collective failed, though every worker is there
            for one in (*self._first_survivors, *survivors):  # the later ones only know that they were told to leave
                if one.survived:
                    self.crash[self._ranks.index(one)] = events.WorkerEnded(one.process.name, one.survived.reason)
        steps = {one: one.survived.step for one in survivors if one.survived and one.survived.step is not None}
        if steps and self._saver not in living:
            self._saver = max(steps, key=steps.__getitem__)  # of equals, the first
            self.step = steps[self._saver]
            self._workers.tell([self._saver], events.Leave(saving=True))
            if self.step:
                log.info(f"A worker is lost. One of the others saves step {self.step}.")
        else:
            self._released = True
            self._workers.tell(survivors, events.Leave(saving=False))

    def _dismiss_the_failed(self) -> list[Worker]:
        """Returns the others."""
        for rank, worker in enumerate(self._ranks):
            if worker.ended and worker in self._workers:
                self.crash[rank] = worker.ended
                self._workers.dismiss([worker])
        return [worker for worker in self._ranks if worker in self._workers]
