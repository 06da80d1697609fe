"""What a worker failed of, and whether that is worth a restart."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.events import WorkerEnded


class Cause(NamedTuple):
    text: str
    killed: bool
    """The process died, as opposed to raising an exception."""


DIED = Cause("its process died.", True)
SILENT = "silent"
"""The `death` of a worker that the driver has given up."""
_PEER_GONE = re.compile(r"gloo.*Connection (closed|reset) by peer")


Crash = Mapping[int, WorkerEnded]
"""How the workers of a group failed, by rank, the first first."""


def failed_first(crash: Crash) -> Crash:
    """When one worker dies the others may raise too, so only deaths count then."""
    return {rank: one for rank, one in crash.items() if one.death is not None} or crash


def death_unreported(crash: Crash) -> bool:
    """A group that has nothing to save ends at the first error, which may come before the news of a peer's death."""
    return all(one.death is None and _PEER_GONE.search(one.error) for one in crash.values())


def failed_ranks(crash: Crash, workers: int) -> set[int]:
    reported = set(failed_first(crash))
    return set(range(workers)) - reported if death_unreported(crash) else reported


def cause_of(crash: Crash) -> Cause:
    first = next(iter(failed_first(crash).values()))
    if first.death == SILENT:
        return Cause("its process stopped answering.", True)
    if first.death is not None and "memory" in first.death:
        return Cause("its process died, perhaps for lack of memory on its node.", True)
    if first.death is not None or death_unreported(crash):
        return DIED
    lines = [line.strip() for line in first.error.splitlines() if line.strip()]
    return Cause(lines[-1 if "Traceback" in lines[0] else 0].rstrip(".") + ".", False)


class Failures:
    """A new checkpoint renews the budget, since the run is getting somewhere."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0
        self._step, self._causes = -1, set[Cause]()

    def allow(self, cause: Cause, checkpointed_step: int) -> bool:
        """The step is that of the newest checkpoint that is a sign of progress."""
        if checkpointed_step > self._step:
            self.count, self._causes = 0, set()
        self.count += 1
        repeated = cause in self._causes and not cause.killed  # the same steps would raise it a third time
        self._step = max(self._step, checkpointed_step)
        self._causes.add(cause)
        return self.count <= self.limit and not repeated
