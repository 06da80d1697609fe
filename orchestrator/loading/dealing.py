"""A step's micro-batches, dealt to the ranks by cost. A clip may cost a hundred times what a still does.

Each keeps its position in the step, which decides its noise, so the step is the same on any number of ranks.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.job import Job
from orchestrator.job.loss import BUILT_IN
from orchestrator.loading.micro_steps import Block, MicroStep, in_turn
from orchestrator.models.family import Family
from orchestrator.schedule import BatchSpec, BucketKey, Step
from orchestrator.schedule.steps import Findings

_USUAL_WIDTH = 1536


def why_not_joined(job: Job) -> str | None:
    """Why no two of its micro-batches share a forward pass."""
    if not job.data.has_clips:
        return "there are no clips"
    if job.train.shard:
        return "sharded workers make the same number of passes"
    if job.model.lora.dropout or job.train.loss not in BUILT_IN:  # which share one depends on the workers
        return "dropout and a loss of your own draw for a whole pass"
    return None


@dataclass(frozen=True)
class Dealer:
    family: Family
    most_tokens: int
    """Of a sample in the largest bucket, for which memory is planned."""
    most_joined: int
    """Micro-batches in one forward pass."""
    sharded: bool = False

    @staticmethod
    def of(job: Job, family: Family) -> "Dealer | None":
        """None for a resolved job without clips."""
        if not job.data.has_clips:
            return None
        train, frames, side = job.train, max(job.data.frame_counts), max(job.data.resolutions)
        most_joined = 1 if why_not_joined(job) else train.max_micro_batch_size // train.micro
        return Dealer(family, family.denoiser_tokens(side, side, frames), most_joined, train.shard)

    def cost(self, bucket: BucketKey) -> float:
        """For each token, a block's linear layers take about 24 width² operations, and attention 4 tokens width."""
        config, tokens = self.family.denoiser_config, self._tokens(bucket)
        width = config.get("num_attention_heads", 0) * config.get("attention_head_dim", 0) or _USUAL_WIDTH
        return tokens * (1 + tokens / (6 * width))

    def joined(self, bucket: BucketKey, there: int) -> int:
        """How many of the micro-batches that are `there` share a pass. Powers of two keep the graphs few."""
        return 2 ** int(math.log2(max(1, min(there, self.most_joined, self.most_tokens // self._tokens(bucket)))))

    def __call__(self, step: Step | None, batches: Sequence[BatchSpec], workers: int) -> Iterator[list[Block]]:
        assert step is not None
        costs = [self.cost(one.bucket) for one in batches]
        order = sorted(range(len(batches)), key=lambda at: (-costs[at], batches[at].bucket))
        if self.sharded:  # the ranks wait for each other in every pass, so each micro-step gets neighbours in cost
            ranks = {at: place % workers for place, at in enumerate(order)}
            return in_turn(replace(step, passes=[(ranks[at], 1) for at in sorted(ranks)]), batches, workers, order)
        dealt = deque(_least_loaded(order, costs, workers))
        dealt.rotate(step.number - 1)  # a rank that always had the dearest would pass for a slower one
        passes = [list(self._passes(own, batches)) for own in dealt]
        found = {at: (rank, len(one)) for rank, own in enumerate(passes) for one in own for at in one}
        step = replace(step, passes=[found[at] for at in sorted(found)])
        brief = replace(step, findings=Findings())

        # Every group has about the same cost for each rank, so that none has to read further ahead than the others.
        groups: list[list[Block]] = [[[] for _ in dealt] for _ in range(min(map(len, filter(None, dealt)), default=1))]
        for rank, own in enumerate(dealt):
            ends, sums = {one[-1] for one in passes[rank]}, list(itertools.accumulate(costs[at] for at in own))
            for turn, at in enumerate(own):
                closes = at == own[-1]
                told = step if closes and not rank else brief
                micro_step = MicroStep(told, at, closes, batches[at], turn=turn, joins_next=at not in ends)
                groups[max(1, math.ceil(sums[turn] / sums[-1] * len(groups) - 1e-9)) - 1][rank].append(micro_step)
            if not own:
                groups[-1][rank].append(MicroStep(brief if rank else step, len(batches) + rank, closes=True))
        return filter(any, groups)  # a dear micro-batch spans several, and an empty block would count as read ahead

    def _tokens(self, bucket: BucketKey) -> int:
        return self.family.denoiser_tokens(bucket.height, bucket.width, bucket.frames)

    def _passes(self, positions: Sequence[int], batches: Sequence[BatchSpec]) -> Iterator[list[int]]:
        for bucket, alike in itertools.groupby(positions, lambda at: batches[at].bucket):
            left = list(alike)
            while left:
                count = self.joined(bucket, len(left))
                yield left[:count]
                left = left[count:]


def _least_loaded(order: Sequence[int], costs: Sequence[float], workers: int) -> list[list[int]]:
    """Each rank's positions. With the dearest first, no rank has over 4/3 of the least possible."""
    dealt: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0.0, rank) for rank in range(workers)]
    for at in order:
        load, rank = loads[0]
        dealt[rank].append(at)
        heapq.heapreplace(loads, (load + costs[at], rank))
    return dealt
