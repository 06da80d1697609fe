"""Keeping a run alive: one group of workers after another, each from the newest checkpoint, at the size that fits.

Ray Train's own elasticity takes no checkpoint before a resize, and spends the failure budget on lost nodes.
"""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.cluster.appetite import Appetite
from orchestrator.cluster.capacity import Nodes, Survey, described, unreachable_nodes
from orchestrator.cluster.demand import Demand
from orchestrator.cluster.sizing import Request, Shape, fit, shortfall
from orchestrator.cluster.steering import Steering
from orchestrator.errors import RunError
from orchestrator.first_use import FastPath
from orchestrator.run.failures import Cause, Failures, cause_of, death_unreported, ranks_at_fault
from orchestrator.run.fallbacks import Fallbacks
from orchestrator.run.pools import Pools
from orchestrator.run.watch import Ending, Watch
from orchestrator.runfolder.folder import stored_fallbacks
from orchestrator.stream import executor
from orchestrator.telemetry.diagnosis import Setting
from orchestrator.telemetry.live import Live
from orchestrator.telemetry.progress import Console, duration
from orchestrator.telemetry.summary import Account, Tally, summarise
from orchestrator.telemetry.usage import Usage
from orchestrator.text import redact
from orchestrator.training.assignment import Assignment

_RELEASE_SECONDS = 10
_SECONDS_BETWEEN_REMARKS = 60


class Supervisor:
    def __init__(
        self,
        assignment: Assignment,
        request: Request,
        scaled: Sequence[Nodes],
        console: Console,
        urgency: Callable[[], int],
        began: float,
    ) -> None:
        """At an `urgency` of 1 the run stops with a checkpoint, and above it at once."""
        self._assignment, self._request, self._console, self._urgency = assignment, request, console, urgency
        self._demand, self._appetite, self._scaled = Demand(), Appetite(), scaled
        self._failures = Failures(assignment.job.resources.max_failures)
        self._fallbacks = Fallbacks(assignment.folder, assignment.fallbacks, console.say)
        self._first_shape = Shape(request.low, request.gpus_each, 1, 1, request.encoders)
        self._watch: Watch | None = None
        self.account, self._live, self._began = Account(), Live(assignment.folder, console.say), began
        self._gone: frozenset[str] = frozenset()
        self.status, self._error = "failed", ""

    def run(self) -> None:
        """Returns when the run has finished or was interrupted."""
        try:
            self.status = self._run()
        except Exception as error:
            self._error = redact(str(error))
            reached, every = self._watch.tally.steps if self._watch else 0, self._assignment.job.train.checkpoint_every
            passed = (reached - 1) // every * every  # a fault's checkpoint may have taken this one's place in storage
            self._fallbacks.withdraw(reached, max(passed, self._assignment.cursor.step))
            raise
        finally:
            self._demand.set(())
            self._live.close()

    @property
    def shape(self) -> Shape:
        return self._watch.steering.shape if self._watch else self._first_shape

    def summary(self, usage: Usage | None = None) -> dict[str, Any]:
        assignment, cache = self._assignment, self._assignment.plan.cache
        counts = dict(assignment.checkpoint.counts if assignment.checkpoint else {})
        tally = self._watch.tally if self._watch else Tally(steps=assignment.cursor.step, counts=counts)
        setting = Setting(assignment.job, self.shape, caches_latents=bool(cache and "latents" in cache.writes))
        wall = time.monotonic() - self._began
        summary = summarise(replace(tally, status=self.status), self.account, setting, wall, usage)
        summary["fallbacks"] = stored_fallbacks(self._fallbacks.kept)
        return summary | ({"error": self._error} if self._error else {})

    def _lately(self) -> dict[str, Any]:
        summary = self.summary(recent := self.account.recent)
        self._console.bottleneck = summary["bottleneck"] if recent.steps else None
        return summary

    def _survey(self) -> Survey:
        return Survey.take(self._scaled, self._gone)

    def _run(self) -> str:
        executor.house_shared_actors()
        while shape := self._awaited_shape():
            self._assignment = replace(self._assignment, fallbacks=dict(self._fallbacks.kept))
            assignment, before = self._assignment, self._survey()
            resumed = f", carrying on from step {assignment.cursor.step}" if assignment.checkpoint else ""
            self._console.say(f"Starting {shape}{resumed}. Output: {assignment.folder}")
            steering = Steering(self._request, shape, self._appetite, assignment.job.data.outage_seconds)
            pools = Pools(steering, self._demand, self._survey, self._console.say)
            self._watch = Watch(
                assignment, pools, self.account, self._fallbacks, self._console, lambda: self._live.update(self._lately)
            )
            ending = self._watch.run(self._urgency)
            if ending.kind == "finished":
                return "finished"
            if ending.kind == "fault" and ending.error:
                raise ending.error
            if self._urgency():
                break
            self._gone = frozenset(unreachable_nodes())
            checkpoint = assignment.folder.checkpoints.newest(self._console.say)
            self._assignment = replace(assignment, checkpoint=checkpoint, restarts=assignment.restarts + 1)
            if ending.kind == "crash":
                self._judge(ending, self._watch, before)
            self._await_release(steering)
        return "interrupted"

    def _judge(self, ending: Ending, watch: Watch, before: Survey) -> None:
        assert ending.error is not None
        steering = watch.steering
        traceback.print_exception(ending.error)  # to the log
        now, placed = self._survey(), len(steering.workers) == steering.shape.workers
        nodes = (
            [seat.node for seat in steering.workers.values()] if placed else list(filter(before.keeps, before.totals))
        )
        if not all(map(now.keeps, nodes)):
            self._console.say("A worker's node is gone.")
            return
        cause, step = cause_of(ending.error), self._assignment.cursor.step
        open_on = watch.uses.open_on_each if death_unreported(ending.error) else watch.uses.open_on
        if path := open_on(ranks_at_fault(ending.error, steering.shape.workers)):
            self._fall_back(path, "a worker failed at the first use", cause, watch)
        # Every restart would reach the checkpoint before compiling, however faulty the compiled code.
        elif self._failures.allow(cause, step, watch.before_compiling.get(step)):
            self._console.say(
                f"A worker failed: {cause.text} Restart {self._failures.count} of {self._failures.limit}."
            )
        elif self._failures.count > 1 and (path := watch.uses.suspect(cause, steering.shape.gpus_each > 0)):
            self._fall_back(path, "a failure kept coming back", cause, watch, suspected=True)
        else:
            restarts = min(self._failures.count - 1, self._failures.limit)
            raise RunError(
                f"A worker failed: {cause.text} The details are in {self._assignment.folder.log}. The run has been "
                f"restarted {restarts} of resources.max_failures={self._failures.limit} times since "
                "its last checkpoint. Run the same command to carry on from there."
            )

    def _fall_back(self, path: FastPath, what: str, cause: Cause, watch: Watch, suspected: bool = False) -> None:
        """This restart is outside the failure budget. It can come only once for each path."""
        reason = f"{what} ({cause.text.rstrip('.')})"
        self._fallbacks.add(path, reason, watch.tally.steps, suspected)
        self._console.say(f"Restarting without {path.title}, because {reason}.")

    def _await_release(self, steering: Steering) -> None:
        """Ray frees the last group's resources within moments, and the next must not be fitted to less."""
        seats, deadline = [*steering.workers.values(), *steering.actors.values()], time.monotonic() + _RELEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.3)
            survey = self._survey()
            short = Counter[tuple[str, str]]()
            for seat in filter(lambda seat: survey.keeps(seat.node), seats):
                short.update({(seat.node, "CPU"): seat.cpus, (seat.node, "GPU"): seat.gpus})
            if all(survey.free.get(node, {}).get(name, 0) >= amount - 1e-3 for (node, name), amount in short.items()):
                return

    def _awaited_shape(self) -> Shape | None:
        """None if the run is interrupted first."""
        began, remarked = time.monotonic(), None
        while not self._urgency():
            capacity = self._survey().capacity(self._demand.arrived())
            if shape := fit(self._request, capacity, self._appetite.hunger):
                self._demand.set(())
                return replace(shape, avoid=self._gone)
            self._demand.set(shortfall(self._request, None, capacity))
            if remarked is None or time.monotonic() - remarked > _SECONDS_BETWEEN_REMARKS:
                since = f" since {duration(time.monotonic() - began)}" * (remarked is not None)
                source = "the autoscaler was asked for more" if capacity.scales else "add a node, or end another job"
                free, remarked = described(capacity.present), time.monotonic()
                self._console.say(f"Waiting{since} for room for {self._request}. {free} are free; {source}.")
            time.sleep(1)
            self._gone = self._gone and frozenset(unreachable_nodes())
        return None
