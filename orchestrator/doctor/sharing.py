"""Whether all nodes see the same output and cache, and may write there. Each looks for a file that the command left."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from orchestrator.doctor.checks import Failed, Skipped
from orchestrator.driver.unused import DEFAULT_CACHE
from orchestrator.errors import Outage
from orchestrator.job import Job
from orchestrator.storage import Location

_SIGHT_SECONDS = 10  # as long as a worker waits for a network file system to show a new file


def places(job: Job) -> dict[str, Location]:
    """By their settings."""
    output = Location.parse(job.output, retry_seconds=5).lasting
    cache = Location.parse(job.cache.path, 5).lasting if job.cache.path else output.parent / DEFAULT_CACHE
    return {"output": output, "cache.path": cache} if job.cache.enabled else {"output": output}


@contextmanager
def marked(place: Location) -> Iterator[Location]:
    """Yields a new file there, or in the nearest folder above that exists."""
    while place.is_local and not os.path.lexists(place.path):
        place = place.parent
    (mark := place / f".doctor-{uuid.uuid4().hex}").write(b"")
    try:
        yield mark
    finally:
        with suppress(OSError, Outage):
            mark.remove()


def shared(job: Job, key: str, place: Location, mark: Location) -> str:
    """On a node."""
    try:
        return _seen_and_written(key, place, mark)
    except Failed as failure:
        if key == "output" or not place.is_local:
            raise
        slower = "A run works, but this node's entries pass through the command's node, which limits the speed."
        raise Skipped(f"{slower} {failure}") from None


def _seen_and_written(key: str, place: Location, mark: Location) -> str:
    deadline = time.monotonic() + (_SIGHT_SECONDS if mark.is_local else 0)
    try:
        while not mark.exists():
            if time.monotonic() >= deadline:
                raise Failed(
                    f"{place} is not the one that the command sees. Set {key} to object storage, or to a file system "
                    "that every node has mounted at the same path."
                )
            time.sleep(0.5)
        with marked(mark.parent):
            return f"{place} is the one that the command sees, and can be written."
    except OSError as error:
        raise Failed(
            f"Cannot write to {place}: {error.strerror or error}. Check the node's permissions or credentials."
        ) from None
