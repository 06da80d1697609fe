"""Which fast path a failure is put down to, and the record of those that a run goes without."""

import re
from collections.abc import Collection
from contextlib import suppress

from orchestrator.driver.failures import DIED, Cause
from orchestrator.errors import Outage
from orchestrator.first_use import FAST_PATHS, NCCL, FastPath
from orchestrator.logs import log
from orchestrator.runfolder.folder import Fallback, RunFolder
from orchestrator.text import redact

_CUDA_ERROR = re.compile(r"CUDA (driver )?error|\[CUDA\]|CU(BLAS|DNN)_STATUS_", re.IGNORECASE)


class Uses:
    """What one group of workers has announced."""

    def __init__(self) -> None:
        self._open: list[tuple[int, FastPath]] = []
        self._used: set[FastPath] = set()

    def note(self, rank: int, path: FastPath, began: bool) -> None:
        self._open = [one for one in self._open if one != (rank, path)]  # a use that raised may be tried again
        if began:
            self._open.append((rank, path))
            self._used.add(path)

    def open_on(self, ranks: Collection[int]) -> FastPath | None:
        """The path whose first use one of these ranks began last, and never finished."""
        return next((path for rank, path in reversed(self._open) if rank in ranks), None)

    def open_on_each(self, ranks: Collection[int]) -> FastPath | None:
        """For a death of one of these ranks, when it is not known which."""
        paths = {self.open_on([rank]) for rank in ranks}
        return paths.pop() if len(paths) == 1 else None

    def suspect(self, cause: Cause, on_gpu: bool = False) -> FastPath | None:
        """For a CUDA error that keeps coming back later in the run: the path in use that is cheapest to go without.

        On a GPU a death may be one too, since NCCL's watchdog and torch's destructors abort when they meet it.
        """
        used = [path for path in FAST_PATHS if path in self._used and path != NCCL]
        return used[0] if used and (_CUDA_ERROR.search(cause.text) or (on_gpu and cause == DIED)) else None


class Fallbacks:
    def __init__(self, folder: RunFolder, earlier: dict[FastPath, Fallback]) -> None:
        self._folder, self._earlier = folder, earlier
        self.kept = dict(earlier)
        self._suspected: set[FastPath] = set()

    def add(self, path: FastPath, reason: str, step: int, suspected: bool = False) -> None:
        """A path is only `suspected` if the failure came after its first use."""
        if path not in self.kept:
            if suspected:
                self._suspected.add(path)
            self.kept[path] = Fallback(redact(reason), step)
            try:
                self._folder.write_fallbacks(self.kept)
            except (OSError, Outage) as error:  # this launch remembers it all the same
                log.info(f"{self._folder.fallbacks} could not be written ({error}).")

    def withdraw(self, reached: int, checkpointed: int = 0, began: int = 0) -> None:
        """Call when the run fails. If it got no further without a path than with it, the error was not that path's.

        The step of a death varies by chance, so for a suspected path only a later regular checkpoint counts:
        `checkpointed`, or one after the step that the last group `began` at. An error writes its own at `reached`.
        Steps are reported one late, so a path's `step` may be one less than the workers had reached with it.
        """
        if self._suspected:
            with suppress(OSError, Outage):
                passed = (one for one in self._folder.checkpoints.steps() if began < one < reached)
                checkpointed = max([checkpointed, *passed])
        kept = {
            path: one
            for path, one in self.kept.items()
            if path in self._earlier or one.step < (checkpointed if path in self._suspected else reached - 1)
        }
        if kept != self.kept:
            self.kept = kept
            with suppress(OSError, Outage):  # the run's own error is the one to report
                self._folder.write_fallbacks(kept)


def fallback_remarks(folder: RunFolder) -> list[str]:
    return [
        f"This run goes without {path.title} ({path.override}), because {one.reason} after step {one.step}. "
        f"'orchestrator doctor' tests this machine. To try again, delete {folder.fallbacks}"
        for path, one in folder.read_fallbacks().items()
    ]
