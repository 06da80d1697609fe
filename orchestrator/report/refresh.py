"""How often a live run's report is made. As a program, it reads a run folder's address and prints that run's page."""

import sys
import time

_LEAST_PAUSE_SECONDS = 30.0
_SHARE_OF_TIME = 0.05


def pause_after(seconds: float) -> float:
    """The wait that follows a page which took so long to make."""
    return max(_LEAST_PAUSE_SECONDS, seconds * (1 / _SHARE_OF_TIME - 1))


def _main() -> None:
    began = time.monotonic()
    from orchestrator.report.page import page
    from orchestrator.runfolder import RunFolder
    from orchestrator.storage import Location

    folder = RunFolder(Location.parse(sys.stdin.buffer.read().decode(errors="surrogateescape")))
    sys.stdout.buffer.write(page(folder, is_alive=True, began=began).encode())


if __name__ == "__main__":
    _main()
