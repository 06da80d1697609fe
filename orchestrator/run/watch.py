"""Following one group of workers from the command: showing what they report, and steering their size."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import ray

from orchestrator.cluster.capacity import described
from orchestrator.cluster.mailbox import open_mailbox
from orchestrator.errors import Stopped
from orchestrator.run.fallbacks import Fallbacks, Uses
from orchestrator.run.pools import Pools
from orchestrator.telemetry.progress import Console, Progress, duration
from orchestrator.telemetry.summary import Account, Tally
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
        self,
        assignment: Assignment,
        pools: Pools,
        account: Account,
        fallbacks: Fallbacks,
        console: Console,
        stepped: Callable[[], None],
    ) -> None:
        self._assignment, self._pools, self._account, self._console = assignment, pools, account, console
        self.steering, self._stepped, self._fallbacks, self.uses = pools.steering, stepped, fallbacks, Uses()
        counts = (assignment.checkpoint.counts if assignment.checkpoint else {}) | {"restarts": assignment.restarts}
        self.tally = Tally(steps=assignment.cursor.step, counts=counts)
        """Rank 0's latest."""
        self.before_compiling: dict[int, int] = {}
        """From the step of a checkpoint that was taken only because compiling followed, to the one before."""
        self._fault: BaseException | None = None
        self._activity: str | None = None
        self._stopping = self._training = False
        self._first: tuple[Progress, float] | None = None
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
                if urgency() == 1 and not self._stopping:
                    self._stop("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
                if not done and not abandoned:
                    abandoned = not self._steer() or urgency() > 1 or (self._stopping and not self._training)
                    self._remark_on_silence()
        finally:
            self._pools.release()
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
        self._pools.release()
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
        move = self._pools.steer(self._stopping)
        if move and move.kind == "abandon":
            self._console.say(f"{move.reason}.")
            return False
        if move and not self._stopping:
            self._stop(f"{move.reason}. Taking a checkpoint.")
        return True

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
        elif kind == "first_use":
            self.uses.note(*content)
        elif kind == "compiling":
            self.before_compiling[content[0]] = content[1]
        elif kind == "fallback":
            self._fallbacks.add(content[0], content[1], self.tally.steps)
        elif kind == "controller":
            self._group.introduce(content)
        elif kind == "desk":
            self._pools.desk = content
        elif kind == "worker":
            steering.workers[content[0]] = content[1]
        elif kind == "usage":
            steering.stepped(self._account.add(*content).load)
        elif kind == "memory":
            self._account.memory[content[0]] = content[1]
        elif kind != "hungry" or self._training:
            if kind == "opened" and (content[1].sizes != steering.shape.sizes or not content[0]):
                self._account.restart()
            self._pools.hear(kind, content)

    def _step(self, progress: Progress) -> None:
        self._heard_at = self._remarked_at = now = time.monotonic()
        self.tally.steps = max(self.tally.steps, progress.step)
        self._stepped()
        self._console.step(progress)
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
            doing += (
                f" ({started} actors have started, and {described(self._pools.survey().capacity().present)} are free)"
            )
        self._console.say(f"No step for {duration(now - self._heard_at)}: {doing}.")
