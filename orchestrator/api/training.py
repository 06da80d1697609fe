"""Running a job: in this process, or beside a notebook in one of its own, so that all it took comes back at its end."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from orchestrator.api.run import Run
from orchestrator.cluster.connection import is_connected
from orchestrator.driver import prepare
from orchestrator.driver.launch import launch
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job, shared_code
from orchestrator.lazy import ray
from orchestrator.ray_compat.core import runtime_env_variable
from orchestrator.runfolder import RunFolder
from orchestrator.telemetry.progress import Console, Progress
from orchestrator.text import printable

_MESSAGES_SHOWN = 8
_live: set["Running"] = set()


def train(job: Job, *, fresh: bool = False, quiet: bool = False) -> Run:
    """Run a job, or carry on from its last checkpoint. With `fresh`, start anew in a numbered sibling folder.

    Ctrl-C and SIGTERM stop it with a checkpoint, and the run's status is then `interrupted`.
    Raises `JobError` for an error in the job or its data, and `RunError` for any other.
    """
    folder = prepare.output_of(job, fresh)
    launch(job, folder, Console(quiet=quiet))
    return Run(folder.location.uri)


def start(job: Job, *, fresh: bool = False) -> "Running":
    """As `train`, but it returns at once. When this process ends, the run stops with a checkpoint."""
    return Running(job, prepare.output_of(job, fresh, taken={one.path for one in list(_live)}))


class Running:
    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.path, self._folder = str(folder), folder
        self.messages: list[str] = []
        """All that `train` would have printed, but for its progress."""
        self.progress: Progress | None = None
        """The latest step."""
        self._line = ""
        self._outcome: str | Exception | None = None
        self._ended, self._errors = threading.Event(), tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "orchestrator.api.training_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | _cluster_of_this_process(),
            start_new_session=True,  # interrupting a cell stops the watching, and not the run
        )
        _live.add(self)
        self._send(pickle.dumps((shared_code.sendable(job), folder)))
        threading.Thread(target=self._receive, daemon=True, name="running").start()

    @property
    def status(self) -> str:
        """`starting`, `running`, `finished`, `interrupted` or `failed`."""
        if not self._ended.is_set():
            return "running" if self.progress else "starting"
        return self._outcome if isinstance(self._outcome, str) else "failed"

    @property
    def run(self) -> Run:
        """Its folder, with the metrics and the diagnosis so far."""
        if not self._ended.is_set() and not self._folder.job.exists():
            raise RunError(f"{self.path} has not begun yet. Call watch(until_step=1) first.")
        return Run(self._folder.location.uri)

    def wait(self, timeout: float | None = None) -> Run:
        """Until it ends. Raises what `train` would, or `TimeoutError`."""
        if not self._ended.wait(timeout):
            raise TimeoutError(f"{self.path} is still {self.status}.")
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self.run

    def watch(self, seconds: float | None = None, *, until_step: int | None = None) -> None:
        """Show its progress until it ends, for some seconds, or up to a step. Raises its error, if it has one."""
        deadline, show = time.monotonic() + (float("inf") if seconds is None else seconds), self._display()
        with suppress(KeyboardInterrupt):
            while not self._ended.wait(0.25) and time.monotonic() < deadline:
                if until_step and self.progress and self.progress.step >= until_step:
                    break
                show()
        show()
        if self._ended.is_set() and isinstance(self._outcome, Exception):
            raise self._outcome

    def stop(self, *, now: bool = False) -> Run | None:
        """Stop with a checkpoint, or `now` without. It returns any run once its resources are free."""
        self._send(b"!!" if now else b"!")
        self._ended.wait()
        return self.run if self._folder.is_run() else None

    def __repr__(self) -> str:
        return printable(f"Running({self.path!r}): {self.status}  {self._line}".rstrip())

    def _repr_html_(self) -> str:
        from orchestrator.report.templates import render

        error = [str(self._outcome)] if isinstance(self._outcome, Exception) else []
        done = 1 if self.status == "finished" else self.progress and self.progress.done
        lines = [self._line, *self.messages[-_MESSAGES_SHOWN:], *error]
        return render("card", path=self.path, status=self.status, done=done, lines=lines)

    def _display(self) -> Callable[[], None]:
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            from IPython.display import display

            handle = display(self, display_id=True)
            return lambda: handle.update(self)
        console, logged, shown = Console(), 0, None

        def show() -> None:
            nonlocal logged, shown
            for message in self.messages[logged:]:
                console.log(message)
                logged += 1
            if self.progress and self.progress is not shown:
                console.step(shown := self.progress)

        return show

    def _send(self, data: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has ended
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _receive(self) -> None:
        assert self._process.stdout
        # Not to the pipe's end, which a process that Ray started may keep open.
        while self._outcome is None and (line := self._process.stdout.readline()):
            kind, content = json.loads(line)
            if kind == "message":
                self.messages.append(content)
            elif kind == "step":
                self.progress, self._line = Progress(*content[0]), content[1]
            else:
                self._outcome = {"status": str, "JobError": JobError, "RunError": RunError}[kind](content)
        self._process.wait()
        if self._outcome is None:
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().splitlines()[-12:]
            ending = f"The run's process ended with status {self._process.returncode}. Start it again to carry on."
            self._outcome = RunError("\n".join([ending, *map(printable, last)]))
        with suppress(OSError):
            self._process.__exit__(None, None, None)
        self._errors.close()
        _live.discard(self)
        self._ended.set()


def _cluster_of_this_process() -> dict[str, str]:
    """Where the notebook has joined a cluster, the run joins it too, with the same runtime environment."""
    if not is_connected():
        return {}
    context = ray.get_runtime_context()
    return {"RAY_ADDRESS": context.gcs_address} | runtime_env_variable(context.runtime_env)
