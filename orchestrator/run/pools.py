"""Steering a stream's pools from what it reports. Training and users' own loops share this."""

import time
from collections.abc import Callable
from typing import Any

from orchestrator.cluster.capacity import Survey
from orchestrator.cluster.demand import Demand
from orchestrator.cluster.steering import Move, Steering


class Pools:
    def __init__(
        self, steering: Steering, demand: Demand, survey: Callable[[], Survey], say: Callable[[str], None]
    ) -> None:
        self.steering, self.survey, self._demand, self._say = steering, survey, demand, say
        self.desk: Any = None
        self._edition, self._opened_at = 0, time.monotonic()

    def hear(self, kind: str, content: Any) -> None:
        steering = self.steering
        if kind == "opened":
            self._edition, self._opened_at = content[0], time.monotonic()
            steering.opened(content[1])
        elif kind == "actor" and content[0] == self._edition:
            steering.actors[content[1]] = content[2]
        elif kind == "hungry":  # for any edition, since an older one may still be draining
            steering.hungry_seconds = max(steering.hungry_seconds, min(content, time.monotonic() - self._opened_at))

    def steer(self, stopping: bool = False) -> Move | None:
        """Resize the pools if they need it. Returns a move that concerns the workers."""
        move = self.steering.move(self.survey(), self._demand.arrived(), time.monotonic())
        self._demand.set(() if stopping else self.steering.wanted)
        if move is None or move.shape is None:
            return move
        if self.desk and not stopping:
            self._say(f"{move.reason}. Going on with {move.shape.pools}.")
            self.desk.reopen.remote(move.shape, move.kind == "rebuild")
        return None

    def release(self) -> None:
        self._demand.set(())
