"""A run in a process of its own, from the side of the process that started it."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from orchestrator.cluster.connection import is_connected
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job, shared_code
from orchestrator.lazy import ray
from orchestrator.ray_compat.core import runtime_env_variable
from orchestrator.runfolder import RunFolder
from orchestrator.telemetry.progress import Progress
from orchestrator.text import printable


class Context(NamedTuple):
    """What the process has of the one that asked for the run. Relative paths and credentials then mean the same."""

    python: str
    folder: str
    environment: Mapping[str, str]

    @staticmethod
    def of_this_process() -> "Context":
        """Where it has joined a cluster, the run joins that too, with the same runtime environment."""
        environment = dict(os.environ)
        if is_connected():
            context = ray.get_runtime_context()
            environment |= {"RAY_ADDRESS": context.gcs_address} | runtime_env_variable(context.runtime_env)
        return Context(sys.executable, os.getcwd(), environment)


def request_for(job: Job, folder: RunFolder) -> bytes:
    return pickle.dumps((shared_code.sendable(job), folder))


def options_for(**options: object) -> bytes:
    """`launch`'s, which follow the request. Several runs may share them, and a listing is large."""
    return pickle.dumps(options)


class Launched:
    """When this process ends, the run stops with a checkpoint."""

    def __init__(self, request: bytes, context: Context) -> None:
        self.messages: list[str] = []
        """All that `train` would have printed, but for its progress."""
        self.progress: Progress | None = None
        """The latest step."""
        self.line = ""
        """That step, as `train` would have shown it."""
        self.measured = deque[tuple[int, dict[str, float]]](maxlen=10_000)
        """The latest steps that have a held-out loss, scores or logged numbers, with those."""
        self.outcome: str | Exception | None = None
        """The summary's status, or what `train` would have raised."""
        self.ended, self._errors = threading.Event(), tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [context.python, "-P", "-m", "orchestrator.api.training_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            cwd=context.folder,
            env=context.environment,
            start_new_session=True,  # interrupting a cell stops the watching, and not the run
        )
        self._send(request)
        threading.Thread(target=self._receive, daemon=True, name="running").start()

    def interrupt(self, times: int = 1) -> None:
        """As that many Ctrl-Cs."""
        self._send(b"!" * times)

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has ended
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _receive(self) -> None:
        assert self._process.stdout
        # Not to the pipe's end, which a process that Ray started may keep open.
        while self.outcome is None and (line := self._process.stdout.readline()):
            kind, content = json.loads(line)
            if kind == "message":
                self.messages.append(content)
            elif kind == "step":
                self.progress, self.line = Progress(*content[0]), content[1]
            elif kind == "measured":
                self.measured.append((content[0], content[1]))
            else:
                self.outcome = {"status": str, "JobError": JobError, "RunError": RunError}[kind](content)
        self._process.wait()
        if self.outcome is None:
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().splitlines()[-12:]
            ending = f"The run's process ended with status {self._process.returncode}. Start it again to carry on."
            self.outcome = RunError("\n".join([ending, *map(printable, last)]))
        with suppress(OSError):
            self._process.__exit__(None, None, None)
        self._errors.close()
        self.ended.set()
