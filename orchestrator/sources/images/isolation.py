"""Calling a decoder in a process of its own, to find the file or the user's stage that crashes or hangs it."""

import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple, Self, TypeVar

from orchestrator.errors import JobError, Unusable

T = TypeVar("T")
CRASHES = "it crashes the image decoder"
HANGS = "it hangs the image decoder"
_OF_VIDEOS = {CRASHES: "it crashes the video decoder", HANGS: "it hangs the video decoder"}
REASONS = frozenset({*_OF_VIDEOS, *_OF_VIDEOS.values()})
TIMEOUT_SECONDS = 120
_POOL_SIZE = 8

_notes: int | None = None
"""In an isolated process, the file in which it says what it is running. Its parent reads that after a crash or hang."""
_replies: IO[bytes] | None = None
_next_progress = 0.0
_PROGRESS_SECONDS = 0.1
_sent = threading.local()
"""Its `functions` are those that the call which this thread is sending may ask for."""


class _Request(NamedTuple):
    """From an isolated process, which waits for the answer. Without a function, it only reports progress."""

    function: int | None = None
    arguments: tuple[object, ...] = ()


class _Died(Exception):
    """The isolated process ended before it replied."""


class InParent:
    """A function among the arguments of an isolated one, which runs in the calling process. Its time is no hang."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[object, ...]:
        _sent.functions.append(self._function)
        return partial, (_ask, len(_sent.functions) - 1)


def _ask(function: int | None, *arguments: object) -> Any:
    assert _replies is not None
    pickle.dump(_Request(function, arguments), _replies)
    _replies.flush()
    return pickle.load(sys.stdin.buffer)


def note_progress() -> None:
    """Starts the time for a hang anew. The caller must limit how often it can get here."""
    global _next_progress
    if _replies is not None and time.monotonic() > _next_progress:
        _ask(None)
        _next_progress = time.monotonic() + _PROGRESS_SECONDS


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
        self._has_video = False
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
                    outcome: T | Exception = self._outcome(self._send(function, arguments))
                except _Died:
                    note = self._end()
                    continue
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
            raise self._blame(note, "crashed its process twice", CRASHES)

    def _send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> list[Callable[..., object]]:
        """Returns the functions that are `InParent`."""
        if self._child is None or self._child.poll() is not None:
            self._end()
            self._notes = tempfile.TemporaryFile()  # noqa: SIM115
            notes, pipe = self._notes.fileno(), subprocess.PIPE
            command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve({notes})"]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            self._child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, pass_fds=[notes])
        assert self._child.stdout
        functions = _sent.functions = []
        try:
            self._write((function, arguments))
        finally:
            del _sent.functions
        self._has_video = bool(functions)  # nothing else is read through this process
        if not os.read(self._child.stdout.fileno(), 1):  # it died before it touched the file
            self._end()
            raise RuntimeError("A decoding process did not start.")
        return functions

    def _write(self, message: object) -> None:
        assert self._child and self._child.stdin
        with suppress(BrokenPipeError):
            pickle.dump(message, self._child.stdin)
            self._child.stdin.flush()

    def _outcome(self, functions: Sequence[Callable[..., object]]) -> Any:
        """Answers the process's requests until it has one."""
        assert self._child and self._child.stdout
        replies, left = self._child.stdout, float(TIMEOUT_SECONDS)
        while True:
            began = time.monotonic()
            if left <= 0 or not select.select([replies], [], [], left)[0]:
                raise self._blame(self._end(), f"did not return within {TIMEOUT_SECONDS:g} s", HANGS)
            try:
                reply = pickle.load(replies)
            except (EOFError, pickle.UnpicklingError):
                raise _Died from None
            if not isinstance(reply, _Request):
                return reply
            left = TIMEOUT_SECONDS if reply.function is None else left - (time.monotonic() - began)
            try:
                self._write(None if reply.function is None else functions[reply.function](*reply.arguments))
            except BaseException:
                self._end()
                raise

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
            return Unusable(_OF_VIDEOS[reason] if self._has_video else reason)
        title, _, sample = note.partition("\n")
        self._failure = JobError(
            f"{title} {what} on {sample}. Mend it, or have it raise orchestrator.Unusable to skip such a sample. "
            "Then run the same command."
        )
        return self._failure


class IsolatedPool:
    """As `Isolated`, for threads that work side by side. A process starts only when all the others are busy."""

    def __init__(self) -> None:
        self._all, self._idle = [Isolated() for _ in range(_POOL_SIZE)], queue.LifoQueue[Isolated]()
        for one in self._all:
            self._idle.put(one)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for one in self._all:
            one.__exit__()

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        isolated = self._idle.get()
        try:
            return isolated(function, *arguments)
        finally:
            self._idle.put(isolated)


def _serve(notes: int) -> None:
    global _notes, _replies
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # Ctrl-C would print a traceback from each
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _notes = notes
    replies = _replies = os.fdopen(os.dup(1), "wb")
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
