"""Keeping a run alive: one group of workers after another, each from the newest checkpoint, at the size that fits.

Ray Train's own elasticity takes no checkpoint before a resize, and spends the failure budget on lost nodes.
"""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from orchestrator.cluster.capacity import Nodes
from orchestrator.cluster.sizing import Request, ScalingPlan
from orchestrator.driver import prepare
from orchestrator.driver.control import RunControl
from orchestrator.driver.failures import Cause, Crash, Failures, cause_of, death_unreported, failed_ranks
from orchestrator.driver.fallbacks import Fallbacks
from orchestrator.driver.monitor import WorkerMonitor, initial_stats
from orchestrator.driver.relisting import is_listed_again
from orchestrator.driver.scaler import Scaler
from orchestrator.driver.workers import Worker
from orchestrator.driver.workload import workload_of
from orchestrator.errors import DataChanged, RunError, ShardedOutOfMemory, WorkerFailure
from orchestrator.first_use import FastPath
from orchestrator.logs import log
from orchestrator.runfolder import JsonObject, branch
from orchestrator.runfolder.folder import stored_fallbacks
from orchestrator.telemetry.diagnosis import RunContext
from orchestrator.telemetry.live import Live
from orchestrator.telemetry.progress import Console, Progress
from orchestrator.telemetry.prometheus import RunMetrics
from orchestrator.telemetry.summary import RunStats, RunTimings, summarise
from orchestrator.telemetry.time_left import TimeLeft
from orchestrator.telemetry.timings import RankTimings
from orchestrator.text import redact
from orchestrator.training.config import WorkerConfig

_MOST_IDLE_RELISTINGS = 2


class Controller:
    def __init__(
        self,
        config: WorkerConfig,
        request: Request,
        scaled: Sequence[Nodes],
        console: Console,
        stop_level: Callable[[], int],
        began: float,
        control: RunControl | None = None,
    ) -> None:
        """At a `stop_level` of 1 the run stops with a checkpoint, and above it at once."""
        self.config, self._request, self._console, self._signalled = config, request, console, stop_level
        self._control, self._time_left = control or RunControl(config.folder), TimeLeft(workload_of(config))
        self._seconds_left: float | None = None
        self._scaler = Scaler(request, scaled, config.job.data.outage_seconds)
        self._failures = Failures(config.job.resources.max_failures)
        self._fallbacks = Fallbacks(config.folder, config.fallbacks)
        self._monitor: WorkerMonitor | None = None
        self.timings, self._live, self._began = RunTimings(), Live(config.folder), began
        self._metrics = RunMetrics(config.folder, lambda: (self.run_stats, self._running_ranks, self._running_actors))
        self._checkpointed = config.cursor.step
        self._idle_relistings, self._branch = 0, branch.in_summary(config.folder)
        self.status, self._error = "failed", ""

    def run(self) -> None:
        """Returns when the run has finished or was interrupted."""
        try:
            with self._metrics.published(), closing(self._scaler):
                self.status = self._run()
        except Exception as error:
            self._error = redact(str(error))
            reached = self._monitor.run_stats.steps if self._monitor else 0
            self._fallbacks.withdraw(reached, self._progress, self.config.cursor.step)
            raise
        finally:
            self._live.close()

    def _stop_level(self) -> int:
        """A request does not add to a signal, or a scheduler's SIGTERM after it would cost the checkpoint."""
        return max(self._signalled(), self._control.is_stopping())

    @property
    def plan(self) -> ScalingPlan:
        return replace(self._scaler.policy.plan, stages=self._scaler.policy.stages.pools)

    @property
    def _progress(self) -> int:
        """The step of the newest checkpoint that was not taken only because a group ended, or compiling followed."""
        return max(self._checkpointed, self._monitor.checkpointed if self._monitor else 0)

    @property
    def _running_ranks(self) -> int:
        return sum(worker in self._scaler.workers for worker in self._monitor.ranks) if self._monitor else 0

    @property
    def _running_actors(self) -> tuple[int, int]:
        return self.plan.sizes if self._scaler.policy.has_pools else (0, 0)

    @property
    def run_stats(self) -> RunStats:
        return self._monitor.run_stats if self._monitor else initial_stats(self.config)

    def summary(self, recent: RankTimings | None = None) -> JsonObject:
        config, cache, run_stats = self.config, self.config.stream.cache, self.run_stats
        context = RunContext(config.job, self.plan, caches_latents=bool(cache and "latents" in cache.writes))
        wall = time.monotonic() - self._began
        summary = summarise(replace(run_stats, status=self.status), self.timings, context, wall, recent)
        if self.timings.whole.steps and not (self._scaler.policy.had_pools or self.timings.whole.total("opened")):
            summary |= {"actors": 0, "encoder_actors": 0}  # the cache had everything
        summary["fallbacks"] = stored_fallbacks(self._fallbacks.kept)
        summary["listed"] = sum(info.samples for info in config.stream.listing.datasets)
        summary["relistings"] = [one._asdict() for one in config.stream.state.relistings]
        summary |= self._branch
        return summary | ({"error": self._error} if self._error else {})

    def _show_step(self, progress: Progress) -> None:
        self._seconds_left = progress.seconds_left
        self._control.step(progress)
        self._live.update(self._recent_summary)
        self._console.step(progress)
        self._metrics.step(progress)

    def _recent_summary(self) -> JsonObject:
        summary = self.summary(recent := self.timings.recent)
        self._console.bottleneck = summary["bottleneck"] if recent.steps else None
        return summary | {"seconds_left": self._seconds_left}

    def _run(self) -> str:
        scaler, control, time_left, encoding = self._scaler, self._control, self._time_left, False
        control.begin(self.config)
        while ranks := scaler.next_group(config := self.config, self._stop_level, encoding):
            resumed = f", carrying on from step {config.cursor.step}" if config.checkpoint else ""
            log.info(f"Starting {self.plan}{resumed}. Output: {config.folder}")
            self.timings.restart()
            time_left.restart()
            showing = self._show_step, self._console.measured
            monitor = WorkerMonitor(config, scaler, ranks, self.timings, self._fallbacks, control, time_left, *showing)
            self._checkpointed, self._monitor, changed = self._progress, monitor, None
            try:
                crash = monitor.run(self._stop_level, self._handle_failed_start)
            except DataChanged as error:
                crash, changed = {}, error
            except ShardedOutOfMemory:
                remedy = "To start so, set train.gradient_checkpointing=true"
                log.info(f"A GPU ran out of memory. Restarting with every block recomputed. {remedy}.")
                crash, config = {}, replace(config, recomputes_all=True)
            finally:
                control.end_group()
            if monitor.run_stats.status == "finished":  # whatever became of the workers afterwards
                return "finished"
            if self._stop_level():
                break
            if changed:
                self._relist(changed)
            else:
                self.config = prepare.restarted(config)
            if crash:
                self._handle_crash(crash, monitor)
            elif monitor.was_made_whole and not changed:  # which is part of the restart that the loss caused
                self.config = replace(self.config, restarts=config.restarts)
            self.config = replace(self.config, fallbacks=dict(self._fallbacks.kept))
            encoding |= monitor.run_stats.encoders_in_workers
            control.begin(self.config)
        return "interrupted"

    def _relist(self, error: DataChanged) -> None:
        """Unless the data does not hold still for a single step."""
        config = self.config
        self._idle_relistings = self._idle_relistings + 1 if self.run_stats.steps == config.cursor.step else 0
        if not is_listed_again(config.job, config.stream.listing):
            raise error
        if self._idle_relistings > _MOST_IDLE_RELISTINGS:
            raise RunError(f"{error.reason} It keeps changing. Run the same command once it is written.")
        log.info(f"{error.reason} Listing the data again.")
        self.config = prepare.restarted(config, relist=True)

    def _handle_crash(self, crash: Crash, monitor: WorkerMonitor) -> None:
        if self._lost_a_node(crash, monitor.ranks):
            return
        if len(crash) == len(monitor.ranks):  # nothing shows which of them is at fault
            self._scaler.workers.dismiss(monitor.ranks)
        cause, reached = cause_of(crash), monitor.run_stats.steps
        open_on = monitor.uses.open_on_each if death_unreported(crash) else monitor.uses.open_on
        if path := open_on(failed_ranks(crash, len(monitor.ranks))):
            self._fall_back(path, "a worker failed at the first use", cause, reached, suspected=False)
        elif self._allow(cause):
            return
        elif self._failures.count > 1 and (path := monitor.uses.suspect(cause, self._request.gpus_each > 0)):
            self._fall_back(path, "a failure kept coming back", cause, reached, suspected=True)
        else:
            raise self._failure(cause)

    def _handle_failed_start(self, failed: Sequence[Worker]) -> None:
        """The others train on, and the policy asks for these again."""
        crash = {number: worker.ended for number, worker in enumerate(failed) if worker.ended}
        if not self._lost_a_node(crash, failed) and not self._allow(cause := cause_of(crash)):
            raise self._failure(cause)

    def _lost_a_node(self, crash: Crash, workers: Sequence[Worker]) -> bool:
        for ended in crash.values():
            print(f"Worker {ended.worker} ended: {ended.error}", file=sys.stderr)  # to the log
        nodes = {worker.bundle.node for worker in workers}
        if all(map(self._scaler.snapshot().keeps, nodes)):
            self._scaler.look_for_lost_nodes()
        if lost := not all(map(self._scaler.snapshot().keeps, nodes)):
            log.info("A worker's node is gone.")
        return lost

    def _allow(self, cause: Cause) -> bool:
        if allowed := self._failures.allow(cause, self._progress):
            log.info(f"A worker failed: {cause.text} Restart {self._failures.count} of {self._failures.limit}.")
        return allowed

    def _failure(self, cause: Cause) -> WorkerFailure:
        restarts = min(self._failures.count - 1, self._failures.limit)
        return WorkerFailure(
            f"A worker failed: {cause.text}",
            f"The details are in {self.config.folder.log}. The run has been restarted {restarts} of "
            f"resources.max_failures={self._failures.limit} times since its last regular checkpoint. "
            "Run the same command to carry on.",
        )

    def _fall_back(self, path: FastPath, what: str, cause: Cause, step: int, suspected: bool) -> None:
        """This restart is outside the failure budget. It can come only once for each path."""
        reason = f"{what} ({cause.text.rstrip('.')})"
        self._fallbacks.add(path, reason, step, suspected)
        self._scaler.workers.dismiss(self._scaler.workers)  # the path may have spoilt the others' processes too
        log.info(f"Restarting without {path.title}, because {reason}.")
