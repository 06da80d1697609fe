"""The parts that wait for the actors, and which execution gets which. It is tested without Ray."""

import heapq
import statistics
from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

PATIENCE_SECONDS = 0.5
"""For at least this long a part waits for the node that has its shards. Another fetches its files over the network."""
_REMEMBERED_SECONDS = 60
_REMEMBERED_PARTS = 32


class PartKey(NamedTuple):
    """Parts are needed in this order."""

    generation: int
    """Rises with each set of ranks."""
    block: int
    rank: int
    number: int


@dataclass(order=True)
class Part:
    """The draws of one block that the cache cannot serve, and whose shards lie on one node."""

    key: PartKey
    pickled: bytes = field(compare=False)
    node: str | None = field(compare=False)
    since: float = field(compare=False)
    result: Any = field(default=None, compare=False)
    """A future for the reference to its decoded table."""
    suspect: bool = field(default=False, compare=False)
    """An execution ended while it had it, perhaps because of it."""
    breaks: int = field(default=0, compare=False)
    """Executions that failed while they had it."""
    taken: float = field(default=0, compare=False)
    moved: bool = field(default=False, compare=False)
    """It was taken from its own node, for which it had waited too long."""


class PartQueue:
    def __init__(self) -> None:
        self._by_node = defaultdict[str | None, list[Part]](list)
        self._durations = {moved: deque[float](maxlen=_REMEMBERED_PARTS) for moved in (False, True)}
        self._moving_cost, self._measured = 0.0, 0.0

    def add(self, part: Part) -> None:
        heapq.heappush(self._by_node[part.node], part)

    @property
    def first(self) -> Part | None:
        return min((parts[0] for parts in self._by_node.values()), default=None)

    def take(self, node: str | None, served: Collection[str | None], is_idle: bool, now: float) -> Part | None:
        """For the actors on `node`: the first part that is theirs, or whose own node is not among those `served`.

        Without one, and if some of them are idle, the first that has waited too long for its own node.
        """
        heads = [parts[0] for parts in self._by_node.values()]
        own = [part for part in heads if part.node == node or part.node not in served]
        overdue = [part for part in heads if is_idle and now - part.since >= self._patience(now)]
        if part := min(own or overdue, default=None):
            part.taken, part.moved = now, not own
            heapq.heappop(self._by_node[part.node])
            if not self._by_node[part.node]:
                del self._by_node[part.node]
        return part

    def delivered(self, part: Part, now: float) -> None:
        if part.moved and now > self._measured + _REMEMBERED_SECONDS:
            self._durations[True].clear()
        self._durations[part.moved].append(now - part.taken)
        if part.moved:
            own, moved = (statistics.median(self._durations[moved] or [0]) for moved in (False, True))
            self._moving_cost, self._measured = max(0, moved - own), now

    def _patience(self, now: float) -> float:
        """Where the links are what holds a node up, moving its files makes that worse, on both nodes' links."""
        return PATIENCE_SECONDS + 2 * self._moving_cost * (now <= self._measured + _REMEMBERED_SECONDS)

    def clear(self) -> list[Part]:
        parts = [part for own in self._by_node.values() for part in own]
        self._by_node.clear()
        return parts
