"""How large a rank's blocks are, and how many of them it has under way."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.micro_steps import MAX_BLOCK_BYTES, BlockSize

BLOCKS_PER_ENCODER = 2
_MOST_PARTS_A_SECOND = 16  # an executor moves 40 to 100, and each takes CPU time from its node
_RECENT_BLOCKS = 8
_RATE_SECONDS = 6
_SIZE_SLACK = 1.4


class Lead(NamedTuple):
    """How far a rank may go with the blocks that it has under way."""

    most: int
    least: int
    """Whatever their bytes, so that every actor has work."""
    until: int = 0
    """Before the pools are replaced, it goes on to this block."""

    @staticmethod
    def of(plan: ScalingPlan, nodes: int, parts: float, until: int) -> "Lead":
        return Lead(groups_ahead(plan, nodes, parts), 2 + math.ceil(plan.pooled / max(1, plan.workers) / parts), until)

    def has_room(self, taken: int, sizes: Sequence[int]) -> bool:
        """For one more. `sizes` are the bytes of those under way, which a single clip can take over a block's limit."""
        most = max(self.most, self.until - taken)
        return len(sizes) < most and (len(sizes) < self.least or sum(sizes) < most * MAX_BLOCK_BYTES)


def groups_ahead(plan: ScalingPlan, nodes: int, parts: float = 1) -> int:
    """`parts` are those of one block. From the shards of several `nodes`, it waits for the fullest link."""
    in_work = plan.prefetch * plan.actors + BLOCKS_PER_ENCODER * (plan.pooled - plan.actors)
    return (6 if nodes > 1 else 2) + math.ceil(in_work / max(1, plan.workers) / parts)


def parts_a_second(plan: ScalingPlan) -> int:
    """Two for each rank and one or two for each actor, so that none is held up for long by one block."""
    return min(_MOST_PARTS_A_SECOND, max(2 * plan.workers, plan.actors, min(2 * plan.actors, 8)))


class BlockAck(NamedTuple):
    """Rank 0 has taken a block."""

    micro_steps: int
    size: int
    warm: bool
    parts: int = 1


class BlockSizer:
    """Blocks as small as the executor allows, at the speed at which rank 0 takes them.

    Their size holds steady. Ray balances actors by the number of blocks, so all would wait for one with larger ones.
    """

    def __init__(self) -> None:
        self._taken: deque[tuple[float, BlockAck]] = deque()
        self._micro_steps = 1

    def note(self, ack: BlockAck, now: float) -> None:
        self._taken.append((now, ack))
        while len(self._taken) > _RECENT_BLOCKS and self._taken[1][0] < now - _RATE_SECONDS:
            self._taken.popleft()

    @property
    def parts(self) -> float:
        """Of a block, lately."""
        recent = [max(1, one.parts) for _, one in itertools.islice(reversed(self._taken), _RECENT_BLOCKS)]
        return sum(recent) / len(recent) if recent else 1

    def block_size(self, plan: ScalingPlan) -> BlockSize:
        if len(self._taken) < 4:
            return BlockSize()
        (began, _), *rest = self._taken
        speed = sum(one.micro_steps for _, one in rest) / max(1e-3, rest[-1][0] - began)
        wanted = speed * max(1, plan.workers) * self.parts / parts_a_second(plan)
        recent = [one for _, one in self._taken][-_RECENT_BLOCKS:]
        if not self._micro_steps / _SIZE_SLACK < wanted < self._micro_steps * _SIZE_SLACK:
            # A burst is no measure of the speed, so blocks grow by steps.
            self._micro_steps = max(1, min(round(wanted), 4 * max(one.micro_steps for one in recent)))
        fitting = MAX_BLOCK_BYTES * sum(one.micro_steps for one in recent) // max(1, sum(one.size for one in recent))
        return BlockSize(max(1, min(self._micro_steps, fitting)), all(one.warm for one in recent))
