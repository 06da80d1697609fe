"""The command's side of a run: prepare it, start the workers, show their progress and write the summary."""

import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.cluster.connection import connected
from orchestrator.cluster.sizing import Capacity, Shape, fit
from orchestrator.errors import JobError, Outage, RunError
from orchestrator.job import Job
from orchestrator.run import prepare
from orchestrator.run.result import Run
from orchestrator.sources.listing import list_data
from orchestrator.telemetry.chatter import Chatter
from orchestrator.telemetry.progress import Console, duration
from orchestrator.telemetry.summary import Tally, summarise
from orchestrator.text import count
from orchestrator.training.assignment import Assignment

_SECONDS_OF_SILENCE = 60


def train(job: Job, *, fresh: bool = False, quiet: bool = False) -> Run:
    """Run a job, or carry on from its last checkpoint. With `fresh`, start anew in a numbered sibling folder.

    Ctrl-C and SIGTERM stop it with a checkpoint, and the run's status is then `interrupted`.
    Raises `JobError` for a fault in the job or its data, and `RunError` for any other.
    """
    began, console = time.monotonic(), Console(quiet=quiet)
    folder = prepare.output_of(job, fresh)
    assignment = prepare.prepare(job, folder, console.say)
    if _is_complete(assignment):
        console.say(
            f"Nothing was trained: {folder} finished at step {assignment.cursor.step}{_data_change(assignment)}. "
            f"Raise train.{'epochs' if job.train.epochs else 'steps'} to extend it, or use --fresh to start another."
        )
        return Run(folder.location.uri)

    chatter = Chatter()
    with chatter.capturing(), connected():
        shape = fit(job.resources, job.train.micro_batches, Capacity.of_cluster())
        with folder.claimed():
            chatter.keep_in(folder.log)
            prepare.describe(assignment, console.say)
            assignment = prepare.with_encoding(assignment, shape.gpus_each > 0, console.say)
            _announce(assignment, shape, console)
            prepare.begin(assignment)
            watch = _Watch(assignment, shape, console, began)
            try:
                watch.run()
            finally:
                console.finish()
                with suppress(*(Outage, OSError) * (watch.tally.status == "failed")):  # the first fault is the cause
                    folder.write_summary(summary := watch.summary())
    _conclude(summary, assignment, console)
    return Run(folder.location.uri)


def _is_complete(assignment: Assignment) -> bool:
    summary, cursor, train = assignment.folder.read_summary(), assignment.cursor, assignment.job.train
    if not summary or (summary["status"], summary["steps"]) != ("finished", cursor.step):
        return False
    reached = cursor.step >= train.steps if train.steps else cursor.epoch >= (train.epochs or 0)
    return reached and assignment.folder.model.exists()


def _data_change(assignment: Assignment) -> str:
    try:
        same = list_data(assignment.job.data).fingerprint == assignment.listing
    except (JobError, RunError):
        return ", and its data cannot be listed now"
    return ", and its data is unchanged" if same else ", and its data has changed since"


def _announce(assignment: Assignment, shape: Shape, console: Console) -> None:
    for remark in shape.remarks:
        console.say(remark)
    if "/runtime_resources/working_dir_files/" in assignment.folder.location.path:
        console.say(
            "The output is inside the job's uploaded folder, which Ray deletes. Give an absolute path or a URI."
        )
    resumed = f", carrying on from step {assignment.cursor.step}" if assignment.checkpoint else ""
    console.say(f"Starting {shape}{resumed}. Output: {assignment.folder}")


def _conclude(summary: dict[str, Any], assignment: Assignment, console: Console) -> None:
    if summary["skipped"]:
        console.say(f"Skipped {count(summary['skipped'], 'sample')}: see {assignment.folder.skipped}")
    if summary["status"] != "finished":
        console.say(f"Stopped at step {summary['steps']}. Run the same command to carry on.")
        return
    console.say(
        f"Finished at step {summary['steps']} in {duration(summary['wall_seconds'])}, "
        f"at {summary['samples_per_second']:.1f} images/s. {summary['advice']}"
    )
    console.say(f"The model is in {assignment.folder.model}")
    if (grid := assignment.folder.samples / "before-after.png").exists():
        console.say(f"Samples before and after: {grid}")


class _Watch:
    """Follows the workers from the main thread, where signals arrive."""

    def __init__(self, assignment: Assignment, shape: Shape, console: Console, began: float) -> None:
        self._assignment, self._shape, self._console, self._began = assignment, shape, console, began
        self.tally = Tally(steps=assignment.cursor.step)
        self._fault: BaseException | None = None
        self._signals = 0
        self._activity: str | None = None
        self._training: list[float] = []  # when the workers' clocks started and stopped
        self._heard_at = self._remarked_at = time.monotonic()

    def run(self) -> None:
        import ray

        from orchestrator.cluster.mailbox import open_mailbox
        from orchestrator.training import on_ray

        mailbox = open_mailbox()
        ended: Future[None] = Future()

        def run_workers() -> None:
            try:
                with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                    on_ray.fit(self._assignment, self._shape, mailbox, scratch)
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)

        threading.Thread(target=run_workers, daemon=True, name="trainer").start()
        with self._counting_signals():
            done = stopping = False
            while not done:
                time.sleep(0.1)
                done = ended.done()
                for kind, content in ray.get(mailbox.collect.remote(self._signals > 0)):
                    self._hear(kind, content)
                if self._signals > 1 or (self._signals and not self._training):
                    self.tally.status = "interrupted"
                    return
                if self._signals and not stopping:
                    stopping = True
                    self._console.say("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
                self._remark_on_silence()
        if error := self._fault or ended.exception():
            self.tally.status = "failed"
            raise self._explained(error) from None

    def summary(self) -> dict[str, Any]:
        now = time.monotonic()
        started, stopped = (*self._training, now, now)[:2]
        outside = (started - self._began) + (now - stopped)  # starting the workers, and stopping them
        summary = summarise(self.tally, self._assignment.job, self._shape, outside, now - self._began)
        return summary | ({"error": str(self._fault)} if self._fault else {})

    def _hear(self, kind: str, content: Any) -> None:
        now = time.monotonic()
        if kind == "activity":
            self._activity = content
            return
        self._heard_at = self._remarked_at = now
        if kind == "say":
            self._console.say(content)
        elif kind == "step":
            self.tally.steps = content.step
            self._console.step(content)
        elif kind == "started":
            self._training = [now]
        elif kind == "tally":
            self.tally = content
            # The message was under way for a moment; the workers' own clock says how long they ran.
            ran = sum(seconds for phase, seconds in content.seconds.items() if phase != "launch")
            self._training = [min(self._training[0], now - ran), now]
        elif kind == "fault":
            self._fault = self._fault or content

    def _remark_on_silence(self) -> None:
        import ray

        now = time.monotonic()
        if now - self._remarked_at < _SECONDS_OF_SILENCE:
            return
        self._remarked_at, shape, free = now, self._shape, ray.available_resources()
        needs = (
            f"{shape.workers * shape.gpus_each:g} GPUs and {(shape.workers + shape.actors) * shape.cpus_each:g} CPUs"
        )
        has = f"the job needs {needs}, and {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free"
        doing = self._activity or "waiting for the workers to start"
        self._console.say(f"No step for {duration(now - self._heard_at)}: {doing}{f' ({has})' * ('waiting' in doing)}.")

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, JobError | RunError):
            return error
        traceback.print_exception(error)  # to the log
        causes = [*getattr(error, "worker_failures", {}).values(), error]
        lines = [line for line in str(causes[0]).strip().splitlines() if line.strip()] or [type(causes[0]).__name__]
        self._fault = RunError(
            f"A worker failed: {lines[-1 if 'Traceback' in lines[0] else 0].strip()} The details are in "
            f"{self._assignment.folder.log}. Run the same command to carry on from the last checkpoint."
        )
        return self._fault

    @contextmanager
    def _counting_signals(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._signals += 1

        in_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
