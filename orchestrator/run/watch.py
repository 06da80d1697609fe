"""Following one group of workers from the command: showing what they report, and steering their size."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import ray

from orchestrator.cluster.capacity import Survey, described
from orchestrator.cluster.demand import Demand
from orchestrator.cluster.mailbox import open_mailbox
from orchestrator.cluster.steering import Move, Steering
from orchestrator.errors import Stopped
from orchestrator.telemetry.progress import Console, Progress, duration
from orchestrator.telemetry.summary import Tally
from orchestrator.training.assignment import Assignment
from orchestrator.training.on_ray import Group

_SECONDS_OF_SILENCE = 60
_SECONDS_UNPLACED = 30


@dataclass(frozen=True)
class Ending:
    kind: Literal["finished", "stopped", "abandoned", "fault", "crash"]
    """`stopped` has a checkpoint. A `fault` is one that the workers explained."""
    error: BaseException | None = None


class Watch:
    def __init__(
        self, assignment: Assignment, steering: Steering, demand: Demand, survey: Callable[[], Survey], console: Console
    ) -> None:
        self._survey = survey
        self._assignment, self.steering, self._demand, self._console = assignment, steering, demand, console
        counts = (assignment.checkpoint.counts if assignment.checkpoint else {}) | {"restarts": assignment.restarts}
        self.tally = Tally(steps=assignment.cursor.step, counts=counts)
        """Rank 0's, or as much of it as its steps have told."""
        self._seconds: Counter[str] = Counter()
        self._fault: BaseException | None = None
        self._activity: str | None = None
        self._desk: Any = None
        self._edition = 0
        self._stopping = self._training = False
        self._first: tuple[Progress, float] | None = None
        self._opened_at = time.monotonic()
        self._began = self._heard_at = self._remarked_at = self._surveyed_at = time.monotonic()

    def run(self, urgency: Callable[[], int]) -> Ending:
        """At an `urgency` of 1 the workers stop with a checkpoint, and above it at once."""
        mailbox = open_mailbox()
        self._group = group = Group(self._assignment, self.steering.shape, mailbox)
        try:
            abandoned = done = False
            while not done and not (abandoned and group.controller):
                time.sleep(0.1)
                done = group.ended.done()
                for kind, content in ray.get(mailbox.collect.remote(self._stopping)):
                    self._hear(kind, content)
                if urgency() and not self._stopping:
                    self._stop("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
                if not done and not abandoned:
                    abandoned = not self._steer() or urgency() > 1 or (self._stopping and not self._training)
                    self._remark_on_silence()
        finally:
            self._demand.set(())
            group.abandon()
            ray.kill(mailbox)
        if self._fault and not isinstance(self._fault, Stopped):
            return Ending("fault", self._fault)
        if self.tally.status == "finished":  # whatever became of the workers afterwards
            return Ending("finished")
        if not done:
            return Ending("abandoned")
        return Ending("crash", error) if (error := group.ended.exception()) else Ending("stopped")

    def _stop(self, message: str) -> None:
        self._stopping = True
        self._demand.set(())
        if self._training:
            self._console.say(message)

    def _steer(self) -> bool:
        """Returns whether the workers can go on."""
        now = time.monotonic()
        if now - self._surveyed_at < 1:
            return True
        self._surveyed_at = now
        if not self.steering.workers and now - self._began > _SECONDS_UNPLACED and self._group.unplaced:
            self._console.say("The workers' resources went before they could start.")
            return False
        move = self.steering.move(self._survey(), self._demand.arrived(), now)
        self._demand.set(() if self._stopping else self.steering.wanted)
        if move and move.kind == "abandon":
            self._console.say(f"{move.reason}.")
            return False
        if move and not self._stopping:
            self._make(move)
        return True

    def _make(self, move: Move) -> None:
        if move.kind == "restart":
            self._stop(f"{move.reason}. Taking a checkpoint.")
        elif self._desk and move.shape:
            self._console.say(f"{move.reason}. Going on with {move.shape.pools}.")
            self._desk.reopen.remote(move.shape, move.kind == "rebuild")

    def _hear(self, kind: str, content: Any) -> None:
        steering = self.steering
        if kind == "activity":
            self._activity = content
        elif kind == "say":
            self._console.say(content)
        elif kind == "step":
            self._step(content)
        elif kind == "started":
            self._training = True
        elif kind == "tally":
            self.tally = content
        elif kind == "fault" and (self._fault is None or isinstance(self._fault, Stopped)):
            self._fault = content
        elif kind == "controller":
            self._group.controller = content
        elif kind == "desk":
            self._desk = content
        elif kind == "worker":
            steering.workers[content[0]] = content[1]
        elif kind == "opened":
            self._edition, self._opened_at = content[0], time.monotonic()
            steering.opened(content[1])
        elif kind == "actor" and content[0] == self._edition:
            steering.actors[content[1]] = content[2]
        elif kind == "hungry" and self._training:  # for any edition, since an older one may still be draining
            steering.hungry_seconds = max(steering.hungry_seconds, min(content, time.monotonic() - self._opened_at))

    def _step(self, progress: Progress) -> None:
        self._heard_at = self._remarked_at = now = time.monotonic()
        self._seconds.update(progress.phases)
        self.tally.steps, self.tally.seconds = progress.step, self._seconds
        self._console.step(progress)
        self.steering.stepped(progress.samples, progress.seconds, progress.waited)
        first, at = self._first = self._first or (progress, now)
        if progress.done > first.done and now - at > 1:
            left = (1 - progress.done) * (now - at) / (progress.done - first.done)
            self.steering.worth_growing = left > 2 * (at - self._began)

    def _remark_on_silence(self) -> None:
        now, steering = time.monotonic(), self.steering
        if now - self._remarked_at < _SECONDS_OF_SILENCE:
            return
        self._remarked_at, shape = now, steering.shape
        doing = self._activity or "waiting for the workers to start"
        if len(steering.workers) + len(steering.actors) < shape.workers + shape.pooled:
            started = f"{len(steering.workers)} of {shape.workers} workers and {len(steering.actors)} of {shape.pooled}"
            doing += f" ({started} actors have started, and {described(self._survey().capacity().present)} are free)"
        self._console.say(f"No step for {duration(now - self._heard_at)}: {doing}.")
