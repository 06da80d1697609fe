"""Following the trials as they run: showing their news, recording it, and ending the poor ones."""

import time
from collections.abc import Callable, Mapping

from orchestrator.api.sweeps.early_stopping import EarlyStopping
from orchestrator.api.sweeps.ranking import choose_best
from orchestrator.api.sweeps.record import read_outcome
from orchestrator.api.sweeps.tuner import News
from orchestrator.errors import JobError, Outage, RunError
from orchestrator.job import Job
from orchestrator.logs import log
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.metric_names import latest
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord, Trial

_SECONDS_BETWEEN_LINES = 10
# A trial's own advice to its user. The sweep has its own.
_NOT_SHOWN = ("Stopped ", "Stopping after", "The model is in", "Samples before and after", "Cache: ", "Starting ")


class Follower:
    def __init__(
        self,
        folder: SweepFolder,
        record: SweepRecord,
        jobs: Mapping[str, Job],
        stopping: EarlyStopping | None,
        stop_level: Callable[[], int],
    ) -> None:
        self._folder, self._record, self._jobs, self._stopping = folder, record, jobs, stopping
        self._trials, self._stop_level = {one.name: one for one in record.trials}, stop_level
        self._poor, self._said, self._shown_at = set[str](), set[str](), dict[str, float]()
        self._level = 0
        self.first_error: JobError | RunError | None = None
        for trial in record.trials if stopping else ():  # what the earlier commands have measured
            for line in read_lines(folder.run_of(trial).metrics, quiet=True):
                if line["step"] <= trial.step:
                    self._is_poor(trial, line["step"], latest([line]))

    def stop_levels(self) -> dict[str, int]:
        if (level := self._stop_level()) and not self._level:
            log.info("Stopping the trials, each with a checkpoint. Interrupt again to stop at once, without one.")
        self._level = level
        return dict.fromkeys(self._trials, level) if level else dict.fromkeys(self._poor, 1)

    def on_news(self, name: str, news: News) -> None:
        trial = self._trials[name]
        if name not in self._shown_at:
            self._shown_at[name], trial.status, trial.error = time.monotonic(), "running", None
            log.info(f"{name} has started, with {' '.join(trial.overrides)}")
            self.save()
        for message in news.messages:
            if message.startswith("step ") or not (message in self._said or message.startswith(_NOT_SHOWN)):
                self._said.add(message)
                log.info(f"{name}: {message}")
        if news.step and time.monotonic() - self._shown_at[name] > _SECONDS_BETWEEN_LINES:
            self._shown_at[name], trial.step = time.monotonic(), news.step
            log.info(f"{name}: {news.line}")
        for step, values in news.measured:
            if self._is_poor(trial, step, values) and name not in self._poor and not news.outcome:
                self._poor.add(name)
                log.info(f"{name} is in the worse half at step {step}, by {self._record.metric}, and is stopped.")
        if news.outcome == "failed":
            self.fail(name, (JobError if news.is_job_error else RunError)(news.error))
        elif news.outcome:
            trial.status = "stopped_early" if name in self._poor else "interrupted"
            self._conclude(trial)

    def fail(self, name: str, error: JobError | RunError) -> None:
        trial, self.first_error = self._trials[name], self.first_error or error
        trial.status, trial.error = "failed", str(error)
        log.info(f"{name} has failed. {error}")
        self._conclude(trial)

    def _conclude(self, trial: Trial) -> None:
        try:
            read_outcome(self._folder, trial, self._jobs[trial.name])
        except (JobError, OSError, Outage) as error:  # the others train on
            trial.status, trial.error = "failed", trial.error or str(error)
        choose_best(self._record)
        self.save()

    def save(self) -> None:
        try:
            self._folder.write(self._record)
        except (OSError, Outage) as error:  # the trials' own folders have it all, and the sweep's end writes it again
            log.info(f"{self._folder.file} could not be written ({error}).")

    def _is_poor(self, trial: Trial, step: int, values: Mapping[str, float]) -> bool:
        value = values.get(self._record.metric)
        return self._stopping is not None and value is not None and self._stopping.is_poor(trial.name, step, value)
