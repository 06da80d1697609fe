"""Running a job: in this process, or beside a notebook in one of its own, so that all it took comes back at its end."""

import os
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from orchestrator.api.control import control_once_begun
from orchestrator.api.launched import Context, Launched, options_for, request_for
from orchestrator.api.run import Run
from orchestrator.driver import branching, prepare
from orchestrator.driver.launch import launch
from orchestrator.errors import RunError
from orchestrator.job import Job
from orchestrator.runfolder import JsonObject, RunFolder
from orchestrator.runfolder.origin import Origin
from orchestrator.telemetry.progress import Console
from orchestrator.text import printable

FromRun = Run | str | os.PathLike[str] | None
_MESSAGES_SHOWN = 8
_started: set["Running"] = set()


def train(job: Job, *, fresh: bool = False, quiet: bool = False, from_run: FromRun = None) -> Run:
    """Run a job, or carry on from its last checkpoint. With `fresh`, start anew in a numbered sibling folder.

    `from_run` is a run, or `"RUN@STEP"`. A new run then begins with the state of that step, or of its newest.
    Ctrl-C and SIGTERM stop it with a checkpoint, and the run's status is then `interrupted`.
    Raises `JobError` for an error in the job or its data, and `RunError` for any other.
    """
    origin = _origin_of(from_run)
    folder = _output_of(job, fresh, origin)
    launch(job, folder, console := Console(quiet=quiet), origin=origin)
    run = Run(folder.location.uri)
    if fresh and run.summary.get("status") == "interrupted":
        console.log(f"Give that command output={folder} in place of --fresh, which would start another run.")
    return run


def start(job: Job, *, fresh: bool = False, from_run: FromRun = None) -> "Running":
    """As `train`, but it returns at once. When this process ends, the run stops with a checkpoint."""
    origin = _origin_of(from_run)
    _started.difference_update([one for one in list(_started) if one.ended.is_set()])
    return Running(job, _output_of(job, fresh, origin, taken={one.path for one in list(_started)}), origin)


def as_written(from_run: FromRun) -> str | None:
    return from_run.path if isinstance(from_run, Run) else None if from_run is None else os.fspath(from_run)


def _origin_of(from_run: FromRun) -> Origin | None:
    return None if (written := as_written(from_run)) is None else Origin.parse(written)


def _output_of(job: Job, fresh: bool, origin: Origin | None, taken: Collection[str] = ()) -> RunFolder:
    return branching.output_of(job, origin, fresh, taken) if origin else prepare.output_of(job, fresh, taken)


class Running(Launched):
    def __init__(self, job: Job, folder: RunFolder, origin: Origin | None = None) -> None:
        self.path, self._folder = str(folder), folder
        super().__init__(request_for(job, folder) + options_for(origin=origin), Context.of_this_process())
        _started.add(self)

    @property
    def status(self) -> str:
        """`starting`, `running`, `finished`, `interrupted` or `failed`."""
        if not self.ended.is_set():
            return "running" if self.progress else "starting"
        return self.outcome if isinstance(self.outcome, str) else "failed"

    @property
    def run(self) -> Run:
        """Its folder, with the metrics and the diagnosis so far."""
        if not self.ended.is_set() and not self._folder.job.exists():
            raise RunError(f"{self.path} has not begun yet. Call watch(until_step=1) first.")
        return Run(self._folder.location.uri)

    def wait(self, timeout: float | None = None) -> Run:
        """Until it ends. Raises what `train` would, or `TimeoutError`."""
        if not self.ended.wait(timeout):
            raise TimeoutError(f"{self.path} is still {self.status}.")
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.run

    def watch(self, seconds: float | None = None, *, until_step: int | None = None) -> None:
        """Show its progress until it ends, for some seconds, or up to a step. Raises its error, if it has one."""
        deadline, show = time.monotonic() + (float("inf") if seconds is None else seconds), self._display()
        with suppress(KeyboardInterrupt):
            while not self.ended.wait(0.25) and time.monotonic() < deadline:
                if until_step and self.progress and self.progress.step >= until_step:
                    break
                show()
        show()
        if self.ended.is_set() and isinstance(self.outcome, Exception):
            raise self.outcome

    def checkpoint(self, *, wait: bool = True) -> JsonObject:
        """Take one after the next step, and train on. Returns what `control` does: its `step`, and where it is."""
        return control_once_begun(self._folder.location, "checkpoint", wait, self.ended)

    def validate(self, *, wait: bool = True) -> JsonObject:
        """After the next step. Returns what `control` does: its `step`, the `metrics`, and where the `grid` is."""
        return control_once_begun(self._folder.location, "validate", wait, self.ended)

    def stop(self, *, now: bool = False) -> Run | None:
        """Stop with a checkpoint, or `now` without. It returns any run once its resources are free."""
        self.interrupt(2 if now else 1)
        self.ended.wait()
        return self.run if self._folder.is_run() else None

    def __repr__(self) -> str:
        return printable(f"Running({self.path!r}): {self.status}  {self.line}".rstrip())

    def _repr_html_(self) -> str:
        from orchestrator.report.templates import render

        error = [str(self.outcome)] if isinstance(self.outcome, Exception) else []
        done = 1 if self.status == "finished" else self.progress and self.progress.done
        lines = [self.line, *self.messages[-_MESSAGES_SHOWN:], *error]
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
