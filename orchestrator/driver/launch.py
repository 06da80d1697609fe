"""A run from start to end: prepare it, claim its folder, hand it to the controller, and write the summary."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.cluster.connection import connected
from orchestrator.cluster.sizing import judge
from orchestrator.driver import branching, own_code, prepare, training_images
from orchestrator.driver.conclusion import closing_warnings, conclude, latest_metrics, repeat_warnings
from orchestrator.driver.control import RunControl
from orchestrator.driver.fallbacks import fallback_remarks
from orchestrator.driver.reporting import live_report
from orchestrator.driver.time_limit import TimeLimit
from orchestrator.errors import JobError, Outage, RunError
from orchestrator.full_disk import explaining_full_disk
from orchestrator.job import Job
from orchestrator.logs import collected_warnings, log, muted, shown_by
from orchestrator.runfolder import RunFolder, early_stop, recovery
from orchestrator.runfolder.folder import write_json
from orchestrator.runfolder.origin import Origin
from orchestrator.storage import Location
from orchestrator.telemetry.log_capture import LogCapture
from orchestrator.telemetry.progress import Console
from orchestrator.text import redact
from orchestrator.training.config import WorkerConfig


def launch(
    job: Job,
    folder: RunFolder,
    console: Console,
    asked_to_stop: Callable[[], int] = lambda: 0,
    prepared: Callable[[], None] = lambda: None,
    *,
    origin: Origin | None = None,
    shared: prepare.SharedData | None = None,
) -> None:
    """`asked_to_stop` counts as Ctrl-Cs do, from the call of `prepared` on."""
    began = time.monotonic()
    if origin:
        with muted(), explaining_full_disk():  # the job's messages come again below
            branching.make(job, origin, folder, console.log)
    with shown_by(console.log), collected_warnings() as warnings, explaining_full_disk(), ExitStack() as stack:
        control = RunControl(folder, warnings)

        def claim() -> Callable[[], bool]:
            holds = stack.enter_context(folder.claimed())
            stack.enter_context(control.serving())
            return holds

        # A run is claimed before it is read, and a new folder only once the job is known to be sound.
        has_claim = claim() if folder.is_run() else None
        config = prepare.prepare(job, folder, shared=shared)
        prepared()
        stop = early_stop.standing(folder, config.job, config.cursor.step) if config.checkpoint else None
        if stop and recovery.has_finished(folder, stop.step):
            log.info(
                f"Nothing was trained: {folder} is finished. {stop}. To train on, change that callback or take it out "
                f"of train.callbacks, or raise train.{'epochs' if job.train.epochs else 'steps'}. "
                "--fresh starts another run, at step 0."
            )
            repeat_warnings(folder.read_summary() or {})
            return
        if _is_complete(config):
            log.info(
                f"Nothing was trained: {folder} finished at step {config.cursor.step}{_data_change(config)}. "
                f"Raise train.{'epochs' if job.train.epochs else 'steps'} to extend it. "
                "--fresh starts another run, at step 0."
            )
            repeat_warnings(folder.read_summary() or {})
            return
        config = own_code.checked(config)

        with LogCapture().capturing() as log_capture, connected(), counting_signals() as signals:
            from orchestrator.driver.controller import Controller

            snapshot = ClusterSnapshot.first()
            request = judge(job.resources, config.job.train.micro_batches, snapshot.capacity(), config.stream.stages)
            if has_claim is None:
                if folder.is_run():
                    raise JobError(f"Another run has just begun in {folder}. Let it go on, or choose another output.")
                has_claim = claim()
            log_capture.keep_in(folder.log)
            prepare.describe(config)
            branching.describe(folder)
            config = prepare.with_encoding(config, request.gpus_each > 0)
            for remark in (*request.remarks, *fallback_remarks(folder)):
                log.info(remark)
            if (asked := Location.parse(job.output)) != asked.lasting:
                log.info("Ray deletes the job's uploaded folder, so the output is kept outside it, on this node.")
            prepare.begin(config)
            if not stop:
                folder.stopped.remove()
            if own_code.needs_training_images(config.job):
                training_images.keep(config)

            limit = TimeLimit(job.train.max_minutes, began)

            def stop_level() -> int:
                return (signals() + asked_to_stop() or limit.is_reached()) if has_claim() else 2

            controller = Controller(config, request, snapshot.scaled, console, stop_level, began, control)
            try:
                with live_report(folder, config.launch, has_claim, lambda: controller.timings.whole.steps > 0):
                    controller.run()
            finally:
                console.finish()
                summary = controller.summary()
                last = latest_metrics(config, summary["steps"])
                summary["metrics"] = {name: None if math.isnan(one) else one for name, one in last.items()}
                summary["out_of_time"] = limit.has_stopped and controller.status == "interrupted"
                closing = closing_warnings(controller.config, controller.run_stats, controller.status == "finished")
                summary["warnings"] = [redact(one) for one in (*warnings, *closing)]
                # After a failure, the first error is the one to report.
                with suppress(Outage, OSError) if controller.status == "failed" else nullcontext():
                    if has_claim():
                        write_json(folder.summary, summary)
                        _write_report(folder)
            if not has_claim():
                raise RunError(
                    f"Another run has taken {folder} over, after this one was silent for too long, or its files were "
                    "moved or deleted. If they were moved, run the same command with output set to their new place."
                )
        stack.close()  # a user who has read the last lines may start the next run at once
        conclude(summary, config)


def _write_report(folder: RunFolder) -> None:
    try:
        from orchestrator.report.page import page

        folder.report.write(page(folder).encode())
    except Exception as error:  # the model is saved, and a report is not worth a failed exit status
        log.info(f"The report could not be written ({error}). Try 'orchestrator report {folder}'.")


def _is_complete(config: WorkerConfig) -> bool:
    cursor, train = config.cursor, config.job.train
    reached = cursor.step >= train.steps if train.steps else cursor.epoch >= (train.epochs or 0)
    return reached and recovery.has_finished(config.folder, cursor.step)


def _data_change(config: WorkerConfig) -> str:
    if config.changes is None:
        return ""
    if not config.changes:
        return ", and its data is unchanged"
    return f", and its data has changed since: {config.changes}"


@contextmanager
def counting_signals() -> Iterator[Callable[[], int]]:
    """Yields the number of requests to stop. SIGTERM and SIGHUP count once together, as a shell may pass on more."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    previous = {one: signal.signal(one, lambda number, _: received.append(number)) for one in numbers}
    try:
        yield lambda: received.count(signal.SIGINT) + any(one != signal.SIGINT for one in received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
