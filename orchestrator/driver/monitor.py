"""Following one group of workers from the driver: showing what they report, and scaling them."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from orchestrator import events
from orchestrator.cluster.capacity import describe
from orchestrator.driver.control import RunControl
from orchestrator.driver.failures import Crash
from orchestrator.driver.fallbacks import Fallbacks, Uses
from orchestrator.driver.rescue import Rescue, give_up
from orchestrator.driver.scaler import Scaler
from orchestrator.driver.workers import Worker
from orchestrator.errors import Stopped, WorkerFailure
from orchestrator.logs import log
from orchestrator.telemetry.progress import Progress, duration
from orchestrator.telemetry.summary import RunStats, RunTimings
from orchestrator.telemetry.time_left import StepWork, TimeLeft
from orchestrator.text import count
from orchestrator.training.config import WorkerConfig

_SECONDS_OF_SILENCE = 60
_SECONDS_UNPLACED = 30
_SECONDS_LOADING = 300
OnStep = Callable[[Progress], None]


def initial_stats(config: WorkerConfig) -> RunStats:
    counts = (config.checkpoint.counts if config.checkpoint else {}) | {"restarts": config.restarts}
    return RunStats(steps=config.cursor.step, counts=counts)


class WorkerMonitor:
    def __init__(
        self,
        config: WorkerConfig,
        scaler: Scaler,
        ranks: Sequence[Worker],
        timings: RunTimings,
        fallbacks: Fallbacks,
        control: RunControl,
        time_left: TimeLeft,
        on_step: OnStep,
        on_measured: Callable[[int, dict[str, float]], None] = lambda *_: None,
    ) -> None:
        self._control, self._time_left, self._on_measured = control, time_left, on_measured
        self._config, self._scaler, self._timings, self._on_step = config, scaler, timings, on_step
        self._workers, self._pools, self.ranks = scaler.workers, scaler.pools, ranks
        self.policy, self._fallbacks, self.uses = scaler.policy, fallbacks, Uses()
        self.rescue = Rescue(scaler.workers, ranks)
        self.was_made_whole = False
        """It stopped only to take in the replacements of lost workers."""
        self.run_stats = initial_stats(config)
        """Rank 0's latest."""
        self.checkpointed = 0
        """The step of its newest regular checkpoint, but for those written while a lost worker was being replaced."""
        self._error: BaseException | None = None
        self._activity: str | None = None
        self._timed: np.ndarray | float = 0
        self._joined = self._stopping = self._training = False
        self._first_step_at: float | None = None
        self._began = self._stepped_at = self._remarked_at = self._polled_at = self._reminded_at = time.monotonic()

    def run(self, stop_level: Callable[[], int], on_failed_start: Callable[[Sequence[Worker]], None]) -> Crash:
        """Until the group ends. Raises an error that the workers explained, and returns any other as their crash.

        `on_failed_start` is given workers that failed outside the group. If it raises, the group stops first.
        """
        workers, ranks, self._control.activity = self._workers, self.ranks, "waiting for the workers to start"
        while True:
            for event in workers.poll():
                self.handle(event)
            self.rescue.advance()
            if self._joined and all(worker.ready for worker in ranks if worker in workers):
                break
            if self._training:
                self._control.send(lambda order: workers.tell(ranks[:1], order))
            if stop_level() == 1:
                self._stop("Stopping after this step, with a checkpoint. Interrupt again to stop at once, without one.")
            # Before the first step there is nothing to save, and a rendezvous cannot be broken off. Sharded survivors
            # cannot save, and may never leave their collective. A survivor's word alone names no cause to count.
            is_lost = self.rescue.crash and (self._config.train.shard or not self._training)
            if stop_level() > 1 or is_lost or (self._stopping and not self._training):
                workers.dismiss(ranks)
                break
            if not self._joined and all(worker.ready for worker in ranks):
                self._scaler.join(ranks, self._config)
                self._joined = True
                continue
            self._watch_newcomers(on_failed_start)
            if time.monotonic() - self._polled_at > 1:
                self._rescale()
                self._polled_at = time.monotonic()
            self._remark_on_silence()
            time.sleep(0.1)
        self.run_stats.steps = max(self.run_stats.steps, self.rescue.step or 0)
        if self._config.train.shard:  # FSDP has changed the model, and holds on to the process group
            workers.dismiss(ranks)
        is_whole = self.run_stats.status == "finished" and not self.rescue.crash  # any error is then a new worker's
        if self._error and not isinstance(self._error, Stopped) and not is_whole:
            raise self._error
        return self.rescue.crash

    def _stop(self, message: str) -> None:
        if not self._stopping:
            self._stopping = True
            self._workers.tell(self.ranks, events.Stop())
            if self._training:
                log.info(message)

    def _watch_newcomers(self, on_failed_start: Callable[[Sequence[Worker]], None]) -> None:
        newcomers = [worker for worker in self._workers if worker not in self.ranks]
        self.policy.growing = bool(newcomers)
        if failed := [worker for worker in newcomers if worker.ended]:
            self._workers.dismiss(failed)
            try:
                if not self._error:
                    on_failed_start(failed)
            except WorkerFailure as error:
                self._error = error
            if self._error:
                self._stop("A new worker has failed. Taking a checkpoint.")
        elif newcomers and all(worker.ready for worker in newcomers) and self._has_stepped and not self._is_ending:
            self.was_made_whole = all(worker.replaces for worker in newcomers)
            self._stop(f"The model is loaded on {count(len(newcomers), 'more worker')}. Taking a checkpoint.")

    @property
    def _awaits_replacement(self) -> bool:
        """What failed with all the workers may not fail without one, and would then be restarted for ever."""
        return any(worker.replaces for worker in self._workers if worker not in self.ranks)

    @property
    def _has_stepped(self) -> bool:
        return self._first_step_at is not None

    @property
    def _is_ending(self) -> bool:
        return self._stopping or self.rescue.has_begun

    def _rescale(self) -> None:
        # Where no other worker could save the run, Ray's slower verdict is worth the wait.
        if self._joined and len(self.ranks) > 1 and not self._config.train.shard:
            self.rescue.check_the_silent(self._scaler.look_for_lost_nodes)
        nodes, now = self._scaler.snapshot().totals, time.monotonic()
        for worker in self._workers:
            if worker.bundle.node not in nodes:
                give_up(worker, "Its node is gone.")
            elif not worker.pid and now - worker.began > _SECONDS_UNPLACED and worker.process.unplaced:
                log.info("The workers' resources went before they could start.")
                if worker in self.ranks:
                    self._stopping = True
                self._workers.dismiss(other for other in self._workers if other.group is worker.group)
                return
        if self._is_ending or not (decision := self._pools.rescale()) or decision.kind == "abandon":
            return
        if decision.plan and (
            more := self._scaler.grow(decision.plan, self._config, self.run_stats.encoders_in_workers)
        ):
            log.info(f"{decision.reason}. Loading the model on {more} more, while training goes on.")
        else:
            self._stop(f"{decision.reason}. Taking a checkpoint.")

    def handle(self, event: events.Event) -> None:
        self._control.handle(event)
        match event:
            case events.Activity(text):
                self._activity = text
            case events.Message(text):
                log.info(text)
            case events.StepFinished(progress, work):
                self._step(progress._replace(seconds_left=self._time_left.add(progress, work or StepWork())))
            case events.Measured(step, values):
                self._on_measured(step, values)
            case RunStats():
                self.run_stats = event
            case events.TrainingStarted():
                self._training = True
            case events.Failed(error) if self._error is None or isinstance(self._error, Stopped):
                self._error = error
            case events.FastPathUse(rank, path, began):
                self.uses.note(rank, path, began)
            case events.FastPathFailed(path, reason):
                self._fallbacks.add(path, reason, self.run_stats.steps)
            case events.RegularCheckpoint(step) if not self._awaits_replacement:
                self.checkpointed = step
            case events.StepTimed(table, last):
                self._timed = self._timed + table
                self.policy.stepped(self._timings.add(table, last).load)
            case events.GroupTimed(table):
                self._timings.add((table - self._timed).clip(0), last=True)
                self._timed = table
            case events.GpuMemory(rank, peak_and_total):
                self._timings.memory[rank] = peak_and_total
            case events.ExecutionOpened(_, plan) if plan.sizes != self.policy.plan.sizes:
                self._timings.restart()
            case events.StagePoolsChanged(pools) if pools and pools != self.policy.stages.pools:
                self._timings.restart()
        if self._training or not isinstance(event, events.Starved):
            self._pools.handle(event)

    def _step(self, progress: Progress) -> None:
        self._stepped_at = self._remarked_at = now = time.monotonic()
        self.run_stats.steps = max(self.run_stats.steps, progress.step)
        self._on_step(progress)
        at = self._first_step_at = now if self._first_step_at is None else self._first_step_at
        self._scaler.start_seconds = max(self._scaler.start_seconds, at - self._began)
        if progress.seconds_left is not None and now - at > 1:
            self.policy.worth_growing = progress.seconds_left > 2 * self._scaler.start_seconds

    def _remark_on_silence(self) -> None:
        now, policy = time.monotonic(), self.policy
        loading = [worker.began for worker in self._workers if worker not in self.ranks and not worker.ready]
        if loading and now - max(loading[0], self._reminded_at) > _SECONDS_LOADING:
            self._reminded_at, waited = now, duration(now - loading[0])
            log.info(f"Waiting since {waited} for {count(len(loading), 'more worker')} to load the model.")
        if now - self._remarked_at < _SECONDS_OF_SILENCE:
            return
        self._remarked_at, plan = now, policy.plan
        doing = self._activity or "waiting for the workers to start"
        workers, actors = sum(bool(worker.pid) for worker in self.ranks), plan.pooled * policy.has_pools
        if self.rescue.has_begun:
            doing = "waiting for the workers that are left to save the run"
        elif self._training and self._pools.awaited_stages and "data" in doing:
            doing += f" (from the stages {self._pools.awaited_stages})"
        elif workers + len(policy.actors) < plan.workers + actors:
            started = f"{workers} of {plan.workers} workers and {len(policy.actors)} of {actors}"
            free = describe(self._pools.snapshot().capacity().present)
            doing += f" ({started} actors have started, and {free} are free)"
        log.info(f"No step for {duration(now - self._stepped_at)}: {doing}.")
