"""Calling a decoder in a process of its own, to find the file that crashes it."""

import os
import pickle
import select
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Self, TypeVar

from orchestrator.errors import Unusable

T = TypeVar("T")
CRASHES = "it crashes the image decoder"
HANGS = "it hangs the image decoder"
TIMEOUT_SECONDS = 120


def directly(function: Callable[..., T], *arguments: object) -> T:
    return function(*arguments)


class Isolated:
    """Call it as `directly`. Safe to share between threads, which take turns."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(OSError):
                child.__exit__(None, None, None)

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        with self._lock:
            for _ in range(2):  # one death could be anyone's doing
                try:
                    outcome: T | Exception = pickle.load(self._send(function, arguments))
                except (EOFError, pickle.UnpicklingError):
                    self.__exit__()
                    continue
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
        raise Unusable(CRASHES)

    def _send(self, function: Callable[..., object], arguments: tuple[object, ...]) -> IO[bytes]:
        """Returns the pipe, once the reply or its end is there to be read."""
        if self._child is None:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            pipe = subprocess.PIPE
            self._child = subprocess.Popen([sys.executable, "-m", __name__], stdin=pipe, stdout=pipe, env=environment)
        requests, replies = self._child.stdin, self._child.stdout
        assert requests and replies
        with suppress(BrokenPipeError):
            pickle.dump((function, arguments), requests)
            requests.flush()
        if not os.read(replies.fileno(), 1):  # it died before it touched the file
            self.__exit__()
            raise RuntimeError("A decoding process did not start.")
        if not select.select([replies], [], [], TIMEOUT_SECONDS)[0]:
            self.__exit__()
            raise Unusable(HANGS)
        return replies


def _serve() -> None:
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
        except Exception as error:
            outcome = error
        pickle.dump(outcome, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
