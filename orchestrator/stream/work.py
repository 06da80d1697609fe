"""What a stream carries. The graph knows only `Work`: a job's images, or a user's own records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.cluster.sizing import Shape
from orchestrator.schedule import Cursor
from orchestrator.stream.decode import Decoder
from orchestrator.stream.holders import ClusterReader
from orchestrator.stream.orders import orders
from orchestrator.stream.outlet import Helpers
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Pace, Turn

Decode = Callable[[Sequence[Turn], Callable[..., Any], Mapping[str, str]], list[Turn]]
"""As `Decoder`."""
Rounds = Iterator[list[list[Turn]]]


class Work(Protocol):
    def rounds(
        self, helpers: Helpers, shape: Shape, cursor: Cursor, pace: Callable[[], Pace], with_holdout: bool
    ) -> Rounds: ...

    def decoder(self, helpers: Helpers, shape: Shape) -> Decode: ...


def reading_threads(shape: Shape) -> int:
    return min(512, max(64, 16 * shape.prefetch))


@dataclass(frozen=True)
class Images:
    plan: Plan

    def rounds(
        self, helpers: Helpers, shape: Shape, cursor: Cursor, pace: Callable[[], Pace], with_holdout: bool
    ) -> Rounds:
        reader = ClusterReader(self.plan, helpers.holders, min(16, max(2, shape.actors)), helpers.desk)
        return orders(self.plan, reader, helpers.cache(), cursor, max(1, shape.workers), pace, with_holdout)

    def decoder(self, helpers: Helpers, shape: Shape) -> Decode:
        reader = ClusterReader(self.plan, helpers.holders, threads=reading_threads(shape))
        return Decoder(self.plan, reader, helpers.cache())
