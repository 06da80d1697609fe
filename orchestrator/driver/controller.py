"""Keeping a run alive: one group of workers after another, each from the newest checkpoint, at the size that fits.

Ray Train's own elasticity takes no checkpoint before a resize, and spends the failure budget on lost nodes.
"""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.cluster.capacity import ClusterSnapshot, Nodes, describe, unreachable_nodes
from orchestrator.cluster.pool_autoscaler import PoolAutoscaler
from orchestrator.cluster.scaling_policy import ScalingPolicy
from orchestrator.cluster.sizing import Request, ScalingPlan, fit, shortfall
from orchestrator.driver import prepare
from orchestrator.driver.failures import Cause, Failures, cause_of, death_unreported, failed_ranks
from orchestrator.driver.fallbacks import Fallbacks
from orchestrator.driver.monitor import WorkerMonitor, initial_stats
from orchestrator.driver.pools import NodeRequests, Pools
from orchestrator.driver.relisting import is_listed_again
from orchestrator.errors import DataChanged, RunError, WorkerFailure
from orchestrator.first_use import FastPath
from orchestrator.logs import log
from orchestrator.ray_compat import data as ray_data
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.folder import stored_fallbacks
from orchestrator.telemetry.diagnosis import RunContext
from orchestrator.telemetry.live import Live
from orchestrator.telemetry.progress import Console, Progress, duration
from orchestrator.telemetry.summary import RunStats, RunTimings, summarise
from orchestrator.telemetry.timings import RankTimings
from orchestrator.text import redact
from orchestrator.training.config import WorkerConfig

_RELEASE_SECONDS = 10
_MOST_IDLE_RELISTINGS = 2
_SECONDS_BETWEEN_REMARKS = 60


class Controller:
    def __init__(
        self,
        config: WorkerConfig,
        request: Request,
        scaled: Sequence[Nodes],
        console: Console,
        stop_level: Callable[[], int],
        began: float,
    ) -> None:
        """At a `stop_level` of 1 the run stops with a checkpoint, and above it at once."""
        self.config, self._request, self._console, self._stop_level = config, request, console, stop_level
        self._node_requests, self._autoscaler, self._scaled = NodeRequests(), PoolAutoscaler(), scaled
        self._failures = Failures(config.job.resources.max_failures)
        self._fallbacks = Fallbacks(config.folder, config.fallbacks)
        self._first_plan = ScalingPlan(request.low, request.gpus_each, 1, 1, request.encoders)
        self._monitor: WorkerMonitor | None = None
        self.timings, self._live, self._began = RunTimings(), Live(config.folder), began
        self._gone: frozenset[str] = frozenset()
        self._idle_relistings = 0
        self.status, self._error = "failed", ""

    def run(self) -> None:
        """Returns when the run has finished or was interrupted."""
        try:
            self.status = self._run()
        except Exception as error:
            self._error = redact(str(error))
            reached = self._monitor.run_stats.steps if self._monitor else 0
            every = self.config.job.train.checkpoint_every
            passed = (reached - 1) // every * every  # the checkpoint written at the error may have replaced this one
            self._fallbacks.withdraw(reached, max(passed, self.config.cursor.step))
            raise
        finally:
            self._node_requests.set(())
            self._live.close()

    @property
    def plan(self) -> ScalingPlan:
        return self._monitor.policy.plan if self._monitor else self._first_plan

    @property
    def run_stats(self) -> RunStats:
        return self._monitor.run_stats if self._monitor else initial_stats(self.config)

    def summary(self, recent: RankTimings | None = None) -> JsonObject:
        config, cache, run_stats = self.config, self.config.stream.cache, self.run_stats
        context = RunContext(config.job, self.plan, caches_latents=bool(cache and "latents" in cache.writes))
        wall = time.monotonic() - self._began
        summary = summarise(replace(run_stats, status=self.status), self.timings, context, wall, recent)
        summary["fallbacks"] = stored_fallbacks(self._fallbacks.kept)
        summary["listed"] = sum(info.samples for info in config.stream.listing.datasets)
        summary["relistings"] = [one._asdict() for one in config.stream.state.relistings]
        return summary | ({"error": self._error} if self._error else {})

    def _show_step(self, progress: Progress) -> None:
        self._live.update(self._recent_summary)
        self._console.step(progress)

    def _recent_summary(self) -> JsonObject:
        summary = self.summary(recent := self.timings.recent)
        self._console.bottleneck = summary["bottleneck"] if recent.steps else None
        return summary

    def _snapshot(self) -> ClusterSnapshot:
        return ClusterSnapshot.take(self._scaled, self._gone)

    def _run(self) -> str:
        ray_data.start_shared_actors()
        while plan := self._wait_for_plan():
            self.config = replace(self.config, fallbacks=dict(self._fallbacks.kept))
            config, before = self.config, self._snapshot()
            resumed = f", carrying on from step {config.cursor.step}" if config.checkpoint else ""
            log.info(f"Starting {plan}{resumed}. Output: {config.folder}")
            policy = ScalingPolicy(self._request, plan, self._autoscaler, config.job.data.outage_seconds)
            pools = Pools(policy, self._node_requests, self._snapshot)
            self._monitor = monitor = WorkerMonitor(config, pools, self.timings, self._fallbacks, self._show_step)
            try:
                crash = monitor.run(self._stop_level)
            except DataChanged as error:
                if not self._stop_level():
                    self._relist(error)
                    self._await_release(policy)
                continue
            if monitor.run_stats.status == "finished":  # whatever became of the workers afterwards
                return "finished"
            if self._stop_level():
                break
            self._gone = frozenset(unreachable_nodes())
            self.config = prepare.restarted(config)
            if crash:
                self._handle_crash(crash, monitor, before)
            self._await_release(policy)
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

    def _handle_crash(self, error: BaseException, monitor: WorkerMonitor, before: ClusterSnapshot) -> None:
        policy = monitor.policy
        traceback.print_exception(error)  # to the log
        now, placed = self._snapshot(), len(policy.workers) == policy.plan.workers
        nodes = [bundle.node for bundle in policy.workers.values()] if placed else filter(before.keeps, before.totals)
        if not all(map(now.keeps, nodes)):
            log.info("A worker's node is gone.")
            return
        cause, step = cause_of(error), self.config.cursor.step
        open_on = monitor.uses.open_on_each if death_unreported(error) else monitor.uses.open_on
        if path := open_on(failed_ranks(error, policy.plan.workers)):
            self._fall_back(path, "a worker failed at the first use", cause, monitor.run_stats.steps, suspected=False)
        # Every restart would reach the checkpoint before compiling, however wrong the compiled code.
        elif self._failures.allow(cause, step, monitor.before_compiling.get(step)):
            log.info(f"A worker failed: {cause.text} Restart {self._failures.count} of {self._failures.limit}.")
        elif self._failures.count > 1 and (path := monitor.uses.suspect(cause, policy.plan.gpus_each > 0)):
            self._fall_back(path, "a failure kept coming back", cause, monitor.run_stats.steps, suspected=True)
        else:
            restarts = min(self._failures.count - 1, self._failures.limit)
            raise WorkerFailure(
                f"A worker failed: {cause.text}",
                f"The details are in {self.config.folder.log}. The run has been restarted {restarts} of "
                f"resources.max_failures={self._failures.limit} times since its last checkpoint. "
                "Run the same command to carry on from there.",
            )

    def _fall_back(self, path: FastPath, what: str, cause: Cause, step: int, suspected: bool) -> None:
        """This restart is outside the failure budget. It can come only once for each path."""
        reason = f"{what} ({cause.text.rstrip('.')})"
        self._fallbacks.add(path, reason, step, suspected)
        log.info(f"Restarting without {path.title}, because {reason}.")

    def _await_release(self, policy: ScalingPolicy) -> None:
        """Ray frees the last group's resources within moments, and the next must not be fitted to less."""
        bundles, deadline = [*policy.workers.values(), *policy.actors.values()], time.monotonic() + _RELEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.3)
            snapshot = self._snapshot()
            short = Counter[tuple[str, str]]()
            for bundle in filter(lambda bundle: snapshot.keeps(bundle.node), bundles):
                short.update({(bundle.node, "CPU"): bundle.cpus, (bundle.node, "GPU"): bundle.gpus})
            if all(snapshot.free.get(node, {}).get(name, 0) >= amount - 1e-3 for (node, name), amount in short.items()):
                return

    def _wait_for_plan(self) -> ScalingPlan | None:
        """None if the run is interrupted first."""
        began, remarked = time.monotonic(), None
        while not self._stop_level():
            capacity = self._snapshot().capacity(self._node_requests.arrived())
            if plan := fit(self._request, capacity, self._autoscaler.demand):
                self._node_requests.set(())
                return replace(plan, avoid=self._gone)
            self._node_requests.set(shortfall(self._request, None, capacity))
            if remarked is None or time.monotonic() - remarked > _SECONDS_BETWEEN_REMARKS:
                since = "" if remarked is None else f" since {duration(time.monotonic() - began)}"
                source = "the autoscaler was asked for more" if capacity.scales else "add a node, or end another job"
                free, remarked = describe(capacity.present), time.monotonic()
                log.info(f"Waiting{since} for room for {self._request}. {free} are free; {source}.")
            time.sleep(1)
            self._gone = self._gone and frozenset(unreachable_nodes())
        return None
