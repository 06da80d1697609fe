"""Calling a decoder in a process of its own, to find the file or the user's stage that crashes or hangs it."""

import os
import pickle
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Self, TypeVar

from orchestrator.errors import JobError, Unusable

T = TypeVar("T")
CRASHES = "it crashes the image decoder"
HANGS = "it hangs the image decoder"
TIMEOUT_SECONDS = 120

_notes: int | None = None
"""In an isolated process, the file in which it says what it is running. Its parent reads that after a crash or hang."""


def directly(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


@contextmanager
def running(title: str, sample: str) -> Iterator[None]:
    """Around a user's stage. A crash or hang in it stops the run, as an exception does, and is no fault of the file."""
    _note(f"{title}\n{sample}")
    try:
        yield
    finally:
        _note("")


def _note(text: str) -> None:
    if _notes is not None:
        os.ftruncate(_notes, os.pwrite(_notes, text.encode(errors="backslashreplace"), 0))


class Isolated:
    """Call it as `directly`. Safe to share between threads, which take turns."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._notes: IO[bytes] | None = None
        self._failure: JobError | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        with self._lock:
            if self._failure:  # the run is stopping, and each further hang would hold that up
                raise self._failure
            for _ in range(2):  # one death could be anyone's doing
                try:
                    outcome: T | Exception = pickle.load(self._send(function, arguments))
                except (EOFError, pickle.UnpicklingError):
                    note = self._end()
                    continue
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
            raise self._blame(note, "crashed its process twice", CRASHES)

    def _send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> IO[bytes]:
        """Returns the pipe, once the reply or its end is there to be read."""
        if self._child is None:
            self._notes = tempfile.TemporaryFile()  # noqa: SIM115
            notes, pipe = self._notes.fileno(), subprocess.PIPE
            command = [sys.executable, "-c", f"from {__name__} import _serve; _serve({notes})"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, pass_fds=[notes])
        requests, replies = self._child.stdin, self._child.stdout
        assert requests and replies
        with suppress(BrokenPipeError):
            pickle.dump((function, arguments), requests)
            requests.flush()
        if not os.read(replies.fileno(), 1):  # it died before it touched the file
            self._end()
            raise RuntimeError("A decoding process did not start.")
        if not select.select([replies], [], [], TIMEOUT_SECONDS)[0]:
            raise self._blame(self._end(), f"did not return within {TIMEOUT_SECONDS:g} s", HANGS)
        return replies

    def _end(self) -> str:
        """Ends the process, and returns its last note."""
        child, self._child = self._child, None
        if child is None or self._notes is None:
            return ""
        child.kill()
        with suppress(OSError):
            child.__exit__(None, None, None)
        with self._notes as notes:
            return notes.read().decode()

    def _blame(self, note: str, what: str, reason: str) -> Exception:
        if not note:
            return Unusable(reason)
        title, _, sample = note.partition("\n")
        self._failure = JobError(
            f"{title} {what} on {sample}. Mend it, or have it raise orchestrator.Unusable to skip such a sample. "
            "Then run the same command."
        )
        return self._failure


def _serve(notes: int) -> None:
    global _notes
    _notes = notes
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a decoder prints stays out of the replies
    while True:
        try:
            function, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        os.write(replies.fileno(), b".")
        try:
            outcome = function(*arguments)
        except Unusable as error:  # a user's own subclass may not pickle
            outcome = Unusable(str(error), heading=error.heading)
        except Exception as error:
            outcome = error
        pickle.dump(outcome, replies)
        replies.flush()
