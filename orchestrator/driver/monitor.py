"""Following one group of workers from the command: showing what they report, and steering their size."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import ray

from orchestrator.cluster.capacity import described
from orchestrator.cluster.event_queue import open_event_queue
from orchestrator.driver.fallbacks import Fallbacks, Uses
from orchestrator.driver.pools import Pools
from orchestrator.driver.worker_group import WorkerGroup
from orchestrator.errors import Stopped
from orchestrator.telemetry.progress import Console, Progress, duration
from orchestrator.telemetry.summary import RunStats, RunTimings
from orchestrator.training.config import WorkerConfig

_SECONDS_OF_SILENCE = 60
_SECONDS_UNPLACED = 30


@dataclass(frozen=True)
class GroupResult:
    kind: Literal["finished", "stopped", "abandoned", "fault", "crash"]
    """`stopped` has a checkpoint. A `error` is one that the workers explained."""
    error: BaseException | None = None


class WorkerMonitor:
    def __init__(
        self,
        config: WorkerConfig,
        pools: Pools,
        run_timings: RunTimings,
        fallbacks: Fallbacks,
        console: Console,
        stepped: Callable[[], None],
    ) -> None:
        self._config, self._pools, self._run_timings, self._console = config, pools, run_timings, console
        self.policy, self._stepped, self._fallbacks, self.uses = pools.policy, stepped, fallbacks, Uses()
        counts = (config.checkpoint.counts if config.checkpoint else {}) | {"restarts": config.restarts}
        self.run_stats = RunStats(steps=config.cursor.step, counts=counts)
        """Rank 0's latest."""
        self.before_compiling: dict[int, int] = {}
        """From the step of a checkpoint that was taken only because compiling followed, to the one before."""
        self._error: BaseException | None = None
        self._activity: str | None = None
        self._stopping = self._training = False
        self._first: tuple[Progress, float] | None = None
        self._began = self._heard_at = self._remarked_at = self._polled_at = time.monotonic()

    def run(self, stop_level: Callable[[], int]) -> GroupResult:
        """At an `stop_level` of 1 the workers stop with a checkpoint, and above it at once."""
        event_queue = open_event_queue()
        self._group = group = WorkerGroup(self._config, self.policy.plan, event_queue)
        try:
            abandoned = done = False
            while not done and not (abandoned and group.controller):
                time.sleep(0.1)
                done = group.ended.done()
                for kind, content in ray.get(event_queue.collect.remote(self._stopping)):
                    self._hear(kind, content)
                if stop_level() == 1 and not self._stopping:
                    self._stop("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
                if not done and not abandoned:
                    abandoned = not self._rescale() or stop_level() > 1 or (self._stopping and not self._training)
                    self._remark_on_silence()
        finally:
            self._pools.release()
            group.abandon()
            ray.kill(event_queue)
        if self._error and not isinstance(self._error, Stopped):
            return GroupResult("fault", self._error)
        if self.run_stats.status == "finished":  # whatever became of the workers afterwards
            return GroupResult("finished")
        if not done:
            return GroupResult("abandoned")
        return GroupResult("crash", error) if (error := group.ended.exception()) else GroupResult("stopped")

    def _stop(self, message: str) -> None:
        self._stopping = True
        self._pools.release()
        if self._training:
            self._console.say(message)

    def _rescale(self) -> bool:
        """Returns whether the workers can go on."""
        now = time.monotonic()
        if now - self._polled_at < 1:
            return True
        self._polled_at = now
        if not self.policy.workers and now - self._began > _SECONDS_UNPLACED and self._group.unplaced:
            self._console.say("The workers' resources went before they could start.")
            return False
        decision = self._pools.rescale(self._stopping)
        if decision and decision.kind == "abandon":
            self._console.say(f"{decision.reason}.")
            return False
        if decision and not self._stopping:
            self._stop(f"{decision.reason}. Taking a checkpoint.")
        return True

    def _hear(self, kind: str, content: Any) -> None:
        policy = self.policy
        if kind == "activity":
            self._activity = content
        elif kind == "say":
            self._console.say(content)
        elif kind == "step":
            self._step(content)
        elif kind == "started":
            self._training = True
        elif kind == "tally":
            self.run_stats = content
        elif kind == "fault" and (self._error is None or isinstance(self._error, Stopped)):
            self._error = content
        elif kind == "first_use":
            self.uses.note(*content)
        elif kind == "compiling":
            self.before_compiling[content[0]] = content[1]
        elif kind == "fallback":
            self._fallbacks.add(content[0], content[1], self.run_stats.steps)
        elif kind == "controller":
            self._group.introduce(content)
        elif kind == "desk":
            self._pools.coordinator = content
        elif kind == "worker":
            policy.workers[content[0]] = content[1]
        elif kind == "usage":
            policy.stepped(self._run_timings.add(*content).load)
        elif kind == "memory":
            self._run_timings.memory[content[0]] = content[1]
        elif kind != "hungry" or self._training:
            if kind == "opened" and (content[1].sizes != policy.plan.sizes or not content[0]):
                self._run_timings.restart()
            self._pools.hear(kind, content)

    def _step(self, progress: Progress) -> None:
        self._heard_at = self._remarked_at = now = time.monotonic()
        self.run_stats.steps = max(self.run_stats.steps, progress.step)
        self._stepped()
        self._console.step(progress)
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
            doing += (
                f" ({started} actors have started, and {described(self._pools.snapshot().capacity().present)} are free)"
            )
        self._console.say(f"No step for {duration(now - self._heard_at)}: {doing}.")
