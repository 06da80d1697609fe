"""The order in which a shard server downloads. It is tested without Ray."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MOST_DOWNLOADS = 8
_FEWEST_DOWNLOADS = 2  # so that the link is busy while one waits for its first byte


class Downloads:
    """The nearest window's shards come side by side, and a later window's only while few others do.

    If all shared the link, the windows would end together, and the link would idle until the schedule asked for more.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[int, int, asyncio.Event]] = []
        self._running: list[int] = []
        self._arrivals = itertools.count()

    @asynccontextmanager
    async def turn(self, window: int) -> AsyncIterator[None]:
        """`window` rises along the schedule."""
        heapq.heappush(self._waiting, (window, next(self._arrivals), admitted := asyncio.Event()))
        self._admit()
        await admitted.wait()
        try:
            yield
        finally:
            self._running.remove(window)
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            window, _, admitted = self._waiting[0]
            is_nearest = window <= min(self._running, default=window)
            if len(self._running) >= (MOST_DOWNLOADS if is_nearest else _FEWEST_DOWNLOADS):
                return
            heapq.heappop(self._waiting)
            self._running.append(window)
            admitted.set()
