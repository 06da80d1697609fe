"""What a stream carries. The graph knows only `StreamSource`: a job's images, or a user's own records."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import ray

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.batch_sampler import sample_blocks
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import Decoder
from orchestrator.loading.micro_steps import Block, BlockSize
from orchestrator.schedule import Cursor
from orchestrator.schedule.steps import Findings
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.shard_servers import ClusterReader

NextSize = Callable[[], BlockSize]
Call = Callable[..., Any]
"""Runs a function in this process, or in an isolated one."""
DecodeBlock = Callable[[Block, Call, Mapping[str, str]], Block]
"""As `Decoder`."""


@dataclass(frozen=True)
class Execution:
    """One Dataset of a stream, with pools of one size."""

    number: int
    cursor: Cursor
    with_holdout: bool
    plan: ScalingPlan
    actors: StreamActors

    @property
    def reading_threads(self) -> int:
        return min(512, max(64, 16 * self.plan.prefetch))


class StreamSource(Protocol):
    def block_groups(self, execution: Execution, size: NextSize) -> Iterator[list[Block]]: ...

    def decoder(self, execution: Execution) -> DecodeBlock: ...


@dataclass(frozen=True)
class ImageSource:
    config: StreamConfig

    def block_groups(self, execution: Execution, size: NextSize) -> Iterator[list[Block]]:
        actors, cursor, workers = execution.actors, execution.cursor, max(1, execution.plan.workers)
        reader = ClusterReader(self.config, actors, tasks=min(16, max(2, execution.plan.actors)))
        config, coordinator = self.config, actors.coordinator
        # An execution that takes over within a window must find it as it was, whatever has been mended since.
        if execution.number and (opened := ray.get(coordinator.opened.remote(cursor))):
            config = replace(config, state=replace(config.state, window=opened[0], holdout=opened[1]))
        for blocks in sample_blocks(config, reader, actors.cache(), cursor, workers, size, execution.with_holdout):
            findings = sum(
                (one.step.findings for one in blocks[0] if one.step and one.step.findings.windows), Findings()
            )
            if findings.windows:
                coordinator.note_opened.remote(findings.windows, findings.holdout)
            yield blocks

    def decoder(self, execution: Execution) -> DecodeBlock:
        reader = ClusterReader(self.config, execution.actors, threads=execution.reading_threads)
        return Decoder(self.config, reader, execution.actors.cache())
