"""Following one group of workers from the driver: showing what they report, and scaling them."""

import time
from collections.abc import Callable

from orchestrator import events
from orchestrator.cluster.capacity import describe
from orchestrator.driver.fallbacks import Fallbacks, Uses
from orchestrator.driver.pools import Pools
from orchestrator.driver.worker_group import WorkerGroup
from orchestrator.errors import Stopped
from orchestrator.logs import log
from orchestrator.telemetry.progress import Progress, duration
from orchestrator.telemetry.summary import RunStats, RunTimings
from orchestrator.training.config import WorkerConfig

_SECONDS_OF_SILENCE = 60
_SECONDS_UNPLACED = 30
OnStep = Callable[[Progress], None]


def initial_stats(config: WorkerConfig) -> RunStats:
    counts = (config.checkpoint.counts if config.checkpoint else {}) | {"restarts": config.restarts}
    return RunStats(steps=config.cursor.step, counts=counts)


class WorkerMonitor:
    def __init__(
        self, config: WorkerConfig, pools: Pools, timings: RunTimings, fallbacks: Fallbacks, on_step: OnStep
    ) -> None:
        self._config, self._pools, self._timings, self._on_step = config, pools, timings, on_step
        self.policy, self._fallbacks, self.uses = pools.policy, fallbacks, Uses()
        self.run_stats = initial_stats(config)
        """Rank 0's latest."""
        self.before_compiling: dict[int, int] = {}
        """From the step of a checkpoint that was taken only because compiling followed, to the one before."""
        self._error: BaseException | None = None
        self._activity: str | None = None
        self._stopping = self._training = False
        self._first: tuple[Progress, float] | None = None
        self._began = self._stepped_at = self._remarked_at = self._polled_at = time.monotonic()

    def run(self, stop_level: Callable[[], int]) -> BaseException | None:
        """Until the group ends. Raises an error that the workers explained, and returns any other as their crash."""
        self._group = group = WorkerGroup(self._config, self.policy.plan)
        try:
            abandoned = False
            while True:
                done = group.ended.done()
                for event in group.poll(self._stopping):
                    self.handle(event)
                if stop_level() == 1 and not self._stopping:
                    self._stop(
                        "Stopping after this step, with a checkpoint. Interrupt again to stop at once, without one."
                    )
                if not done and not abandoned:
                    abandoned = not self._rescale() or stop_level() > 1 or (self._stopping and not self._training)
                    self._remark_on_silence()
                if done or (abandoned and group.controller):
                    break
                time.sleep(0.1)
        finally:
            self._pools.release()
            group.shutdown()
        if self._error and not isinstance(self._error, Stopped):
            raise self._error
        return group.ended.exception() if done else None

    def _stop(self, message: str) -> None:
        self._stopping = True
        self._pools.release()
        if self._training:
            log.info(message)

    def _rescale(self) -> bool:
        """Returns whether the workers can go on."""
        now = time.monotonic()
        if now - self._polled_at < 1:
            return True
        self._polled_at = now
        if not self.policy.workers and now - self._began > _SECONDS_UNPLACED and self._group.unplaced:
            log.info("The workers' resources went before they could start.")
            return False
        decision = self._pools.rescale(self._stopping)
        if decision and decision.kind == "abandon":
            log.info(f"{decision.reason}.")
            return False
        if decision and not self._stopping:
            self._stop(f"{decision.reason}. Taking a checkpoint.")
        return True

    def handle(self, event: events.Event) -> None:
        match event:
            case events.Activity(text):
                self._activity = text
            case events.Message(text):
                log.info(text)
            case events.StepFinished(progress):
                self._step(progress)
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
            case events.CompileCheckpoint(step, previous_step):
                self.before_compiling[step] = previous_step
            case events.WorkerPlaced(rank, bundle):
                self.policy.workers[rank] = bundle
            case events.StepTimed(table, last):
                self.policy.stepped(self._timings.add(table, last).load)
            case events.GpuMemory(rank, peak_and_total):
                self._timings.memory[rank] = peak_and_total
            case events.ExecutionOpened(execution, plan) if plan.sizes != self.policy.plan.sizes or not execution:
                self._timings.restart()
        if self._training or not isinstance(event, events.Starved):
            self._pools.handle(event)

    def _step(self, progress: Progress) -> None:
        self._stepped_at = self._remarked_at = now = time.monotonic()
        self.run_stats.steps = max(self.run_stats.steps, progress.step)
        self._on_step(progress)
        first, at = self._first = self._first or (progress, now)
        if progress.done > first.done and now - at > 1:
            left = (1 - progress.done) * (now - at) / (progress.done - first.done)
            self.policy.worth_growing = left > 2 * (at - self._began)

    def _remark_on_silence(self) -> None:
        now, policy = time.monotonic(), self.policy
        if now - self._remarked_at < _SECONDS_OF_SILENCE:
            return
        self._remarked_at, plan = now, policy.plan
        doing = self._activity or "waiting for the workers to start"
        if len(policy.workers) + len(policy.actors) < plan.workers + plan.pooled:
            started = f"{len(policy.workers)} of {plan.workers} workers and {len(policy.actors)} of {plan.pooled}"
            free = describe(self._pools.snapshot().capacity().present)
            doing += f" ({started} actors have started, and {free} are free)"
        log.info(f"No step for {duration(now - self._stepped_at)}: {doing}.")
