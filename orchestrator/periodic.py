"""Calling a function again and again, in a thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def every(seconds: float, function: Callable[[], object], name: str) -> Iterator[None]:
    """Leaving waits for a call that is under way. `name` is the thread's."""

    def repeat() -> None:
        while not ended.wait(seconds):
            function()

    ended, thread = threading.Event(), threading.Thread(target=repeat, daemon=True, name=name)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
