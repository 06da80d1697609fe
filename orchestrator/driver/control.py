"""A launch's side of `status` and `control`: what it shows of itself, and the requests for its workers."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from orchestrator import events
from orchestrator.errors import JobError, RunError
from orchestrator.logs import log
from orchestrator.runfolder import JsonObject, RunFolder, stored
from orchestrator.runfolder.control import ControlServer, Request
from orchestrator.telemetry.progress import Progress, RecentSteps
from orchestrator.telemetry.summary import RunStats
from orchestrator.text import redact
from orchestrator.training.config import WorkerConfig

_TITLES = {"checkpoint": "a checkpoint", "validate": "a validation"}
_DELIVERY_SECONDS = 5


@dataclass
class _Pending:
    request: Request
    step: int
    """A checkpoint of this step, or of a later one, serves it."""
    sent_at: float | None = None
    is_served: bool = False


class RunControl:
    """Until `serving` is entered, it touches no file and gets no request."""

    def __init__(self, folder: RunFolder, warnings: Sequence[str] = ()) -> None:
        """`warnings` may grow."""
        self._folder, self._warnings = folder, warnings
        self._server = ControlServer(lambda: folder.location, self._state)
        self._pending: dict[str, _Pending] = {}
        self._recent = RecentSteps()
        self._stepped_at: float | None = None
        self._shown: JsonObject = {"status": "starting"}
        self._step, self._is_stopping, self._can_serve = 0, False, False
        self.activity = "checking the job and listing the data"

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Inside the folder's claim."""
        folder, earlier = self._folder, stored.read(self._folder.launch)
        with self._server:
            try:
                yield
            except Exception as error:
                with suppress(OSError, JobError, RunError):  # a job that is refused leaves a run as it was
                    has_begun = not folder.job.exists() or stored.read(folder.launch) != earlier
                    self._server.error = str(error) if has_begun and not folder.summary.exists() else None
                raise

    def _state(self) -> JsonObject:
        """In the server's thread."""
        waited = None if self._stepped_at is None else round(time.monotonic() - self._stepped_at, 1)
        warnings = [redact(one) for one in list(self._warnings)]
        now = {"activity": redact(self.activity), "seconds_since_step": waited, "warnings": warnings}
        return self._shown | now | {"stopping": self._server.stop is not None}

    def begin(self, config: WorkerConfig) -> None:
        """Before each group of workers, which is sent all that is still to be done."""
        settings, train = config.job.validation, config.job.train
        draws = bool(settings.images) and (bool(settings.prompts) or not config.family.captioned)
        if not (settings.has_held_out or draws):
            pictures = "validation.prompts" if config.family.captioned and not settings.prompts else "validation.images"
            remedy = f"Stop it, set {pictures} or validation.data, and run the same command"
            self._server.refusals = {"validate": f"{self._folder} has nothing to validate. {remedy}."}
        self._step, self._can_serve, self.activity = config.cursor.step, False, "finding room for the workers"
        self._shown = self._shown | {"step": self._step, "steps": train.steps, "epochs": train.epochs}
        self._pending = {name: _Pending(one.request, self._step) for name, one in self._pending.items()}
        self._server.publish()

    def step(self, progress: Progress) -> None:
        self._recent.add(progress)
        self._step, self._stepped_at, is_first = progress.step, time.monotonic(), self._stepped_at is None
        shown = self._shown | {"status": "running", "step": progress.step, "seconds_left": progress.seconds_left}
        shown |= {"loss": self._recent.loss, "samples_per_second": round(self._recent.samples_per_second, 3)}
        self._shown = shown
        if is_first:
            self._server.publish()

    def is_stopping(self) -> bool:
        """Only once rank 0 has any validation that was asked for before, since another rank may hear sooner."""
        stop = self._server.stop  # read first, so that requests which came before it are taken
        self._take()
        sent = [one.sent_at for one in self._pending.values() if one.request.action == "validate" and self._can_serve]
        if stop and not self._is_stopping and all(at and time.monotonic() - at > _DELIVERY_SECONDS for at in sent):
            self._is_stopping = True
            log.info(f"{stop.sender} asked the run to stop, with 'orchestrator control'.")
        return self._is_stopping

    def send(self, tell: Callable[[events.Order], None]) -> None:
        """Whatever rank 0, which trains, has not been told yet."""
        self._can_serve = True
        self._take()
        for name, one in self._pending.items():
            if one.sent_at is None:
                one.sent_at = time.monotonic()
                tell(events.Serve(name, one.request.action))

    def _take(self) -> None:
        for request in self._server.take():
            log.info(f"{request.sender} asked for {_TITLES[request.action]}.")
            self._pending[request.id] = _Pending(request, self._step)
        for one in list(self._pending.values()):  # it may have come before the job was known
            if reason := self._server.refusals.get(one.request.action):
                log.info(reason)
                self._answer(one, {"refusal": reason})

    def handle(self, event: events.Event) -> None:
        match event:
            case events.Activity(text):
                self.activity = text
            case events.Served(name, step, metrics) if one := self._pending.get(name):
                one.step, one.is_served = step, True
                if one.request.action == "validate":
                    self._show_validation(metrics.get("validation_loss"))
                    self._answer(one, {"step": step, "metrics": metrics})
            case RunStats(validation_loss=float(loss)):
                self._show_validation(loss)
            case events.RegularCheckpoint(step):
                self._saved(step, [one for one in self._pending.values() if one.is_served])

    def _show_validation(self, loss: float | None) -> None:
        self._shown = self._shown | {"validation_loss": loss if loss is not None and math.isfinite(loss) else None}

    def end_group(self) -> None:
        """Its last checkpoint serves the requests for one."""
        self._can_serve, self.activity = False, "ending the workers"
        self._take()
        if self._pending:
            with suppress(OSError, JobError, RunError):  # the next group serves them
                if steps := self._folder.checkpoints.steps():
                    self._saved(steps[-1], list(self._pending.values()))

    def _saved(self, step: int, candidates: Sequence[_Pending]) -> None:
        if served := [one for one in candidates if one.request.action == "checkpoint" and one.step <= step]:
            log.info(f"The checkpoint of step {step} is in {self._folder.checkpoints.location(step)}")
        for one in served:
            self._answer(one, {"step": step})

    def _answer(self, pending: _Pending, result: JsonObject) -> None:
        self._server.answer(self._pending.pop(pending.request.id).request, result)
