"""What a worker failed of, and whether that is worth a restart."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.ray_compat.core import death_of, worker_failures


class Cause(NamedTuple):
    text: str
    killed: bool
    """The process died, as opposed to raising an exception."""


DIED = Cause("its process died.", True)
_PEER_GONE = re.compile(r"gloo.*Connection (closed|reset) by peer")


def failed_first(error: BaseException) -> Mapping[int, BaseException]:
    """The errors of a failed group, by rank. When one worker dies the others raise too, so only deaths count then."""
    errors = worker_failures(error)
    return {rank: one for rank, one in errors.items() if death_of(one) is not None} or errors


def death_unreported(error: BaseException) -> bool:
    """Ray Train ends a group at the first error that it polls, which may come before the news of a peer's death."""
    errors = failed_first(error).values()
    return bool(errors) and all(_PEER_GONE.search(str(one)) for one in errors)


def failed_ranks(error: BaseException, workers: int) -> set[int]:
    reported = set(failed_first(error))
    return set(range(workers)) - reported if death_unreported(error) else reported


def cause_of(error: BaseException) -> Cause:
    if death_unreported(error):
        return DIED
    causes = [*failed_first(error).values()] or [error]
    deaths = [death for death in map(death_of, causes) if death is not None]
    if deaths and "memory" not in deaths[0]:
        return DIED
    if deaths:
        return Cause("its process died, perhaps for lack of memory on its node.", True)
    lines = [line.strip() for line in str(causes[0]).splitlines() if line.strip()] or [type(causes[0]).__name__]
    return Cause(lines[-1 if "Traceback" in lines[0] else 0].rstrip(".") + ".", False)


class Failures:
    """A new checkpoint renews the budget, since the run is getting somewhere."""

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit, 0
        self._step, self._causes = -1, set[Cause]()

    def allow(self, cause: Cause, checkpointed_step: int, renewing_step: int | None = None) -> bool:
        """If the newest checkpoint is no sign of progress, `renewing_step` is that of the one before."""
        if (checkpointed_step if renewing_step is None else renewing_step) > self._step:
            self.count, self._causes = 0, set()
        self.count += 1
        repeated = cause in self._causes and not cause.killed  # the same steps would raise it a third time
        self._step = max(self._step, checkpointed_step)
        self._causes.add(cause)
        return self.count <= self.limit and not repeated
