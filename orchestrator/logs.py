"""The messages of a run to its user. Whoever starts the work chooses where they are shown."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# A hierarchy of its own, so that a program's settings for `logging` neither hide nor repeat the messages.
log = logging.Manager(logging.RootLogger(logging.INFO)).getLogger("orchestrator")
WARNING = "Warning: "
"""Leads what `log.warning` shows. A run's summary repeats these messages, from whichever process they came."""


class CallbackHandler(logging.Handler):
    def __init__(self, show: Callable[[str], object]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show((WARNING if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def shown_by(show: Callable[[str], object], all_threads: bool = False) -> Iterator[None]:
    """By default only this thread's messages, since another thread may be launching another run."""
    handler, thread = CallbackHandler(show), threading.get_ident()
    handler.addFilter(lambda record: all_threads or threading.get_ident() == thread)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def muted() -> Iterator[None]:
    """This thread's messages are dropped."""
    thread = threading.get_ident()

    def is_of_another(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    log.addFilter(is_of_another)
    try:
        yield
    finally:
        log.removeFilter(is_of_another)


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """This thread's, each once."""
    warnings: list[str] = []

    def collect(message: str) -> None:
        if message.startswith(WARNING) and (text := message.removeprefix(WARNING)) not in warnings:
            warnings.append(text)

    with shown_by(collect):
        yield warnings
