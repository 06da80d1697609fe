"""Running an iterator a little ahead of its consumer."""

import math
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


class Prefetcher(Iterator[T]):
    """Starts at once in a thread of its own, and stays at most `depth` items ahead; 0 is no limit."""

    def __init__(
        self, items: Iterable[T], depth: int, size: Callable[[T], int] = lambda _: 0, most_bytes: float = math.inf
    ) -> None:
        """It makes no further item while those that wait have `most_bytes`."""
        self._queue: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
        self._size, self._room, self._taken = size, most_bytes, threading.Condition()
        self._closed = False
        self._end: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, args=(items,), daemon=True, name="prefetch")
        self._thread.start()

    def _fill(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                self._add_room(-self._size(item))
                self._queue.put((item, None))
                with self._taken:
                    self._taken.wait_for(lambda: self._room > 0 or self._closed)
                if self._closed:
                    return
            raise StopIteration
        except BaseException as end:
            self._queue.put((None, end))

    def _add_room(self, size: int) -> None:
        with self._taken:
            self._room += size
            self._taken.notify()

    def __next__(self) -> T:
        return self.take(None)

    def take(self, timeout: float | None) -> T:
        """Raises `queue.Empty` if nothing comes in time."""
        if self._end is None:
            item: T
            item, self._end = self._queue.get(timeout=timeout)
            if self._end is None:
                self._add_room(self._size(item))
                return item
        raise self._end

    def close(self) -> None:
        self._closed, self._end = True, StopIteration()
        self._add_room(0)
        with suppress(queue.Empty):
            while True:
                self._queue.get_nowait()

    def join(self, timeout: float) -> None:
        """After `close`, wait until the thread has let go of the items."""
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)
