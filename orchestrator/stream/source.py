"""What a stream carries. The graph knows only `StreamSource`: a job's images, or a user's own records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from orchestrator.cache.client import Cache
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.batch_sampler import sample_blocks
from orchestrator.loading.block_loader import BlockLoader
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import Decoder
from orchestrator.loading.index import Indexes
from orchestrator.loading.micro_steps import Block, BlockSize
from orchestrator.loading.model_stages.lookahead import ModelStages
from orchestrator.schedule import Cursor
from orchestrator.schedule.state import Member, Window
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.shard_servers import ClusterReader
from orchestrator.stream.stage_executions import ClusterPools

NextSize = Callable[[], BlockSize]
Call = Callable[..., Any]
"""Runs a function in this process, or in an isolated one."""
DecodeBlock = Callable[[Block, Call, Mapping[str, str]], Block]
"""As `Decoder`."""


@dataclass(frozen=True)
class Position:
    """Where the schedule is to be read from, and for whom."""

    cursor: Cursor
    plan: ScalingPlan
    patience: float | None = None
    """Seconds for a block group, after which the scheduler is taken to hang."""
    with_holdout: bool = True
    window: Window | None = None
    holdout: Sequence[Member] | None = None
    """With `window`, as they were when the schedule was read up to the cursor. None if it was not."""


class Pending(Protocol):
    """As `PendingBlock`."""

    @property
    def parts(self) -> Mapping[str | None, Block]: ...

    @property
    def size(self) -> int: ...

    def finish(self, decoded: Mapping[str | None, Block]) -> Block: ...


class StreamSource(Protocol):
    def indexes(self, actors: StreamActors, plan: ScalingPlan) -> Any:
        """What the scheduler keeps from one set of ranks to the next."""

    def block_groups(self, indexes: Any, position: Position, size: NextSize) -> Iterator[list[Block]]:
        """In the scheduler."""

    def loader(self, actors: StreamActors, plan: ScalingPlan) -> Callable[[Block], Pending]:
        """In each rank."""

    def decoder(self, actors: StreamActors, threads: int) -> DecodeBlock:
        """In each decoding actor."""


@dataclass(frozen=True)
class ImageSource:
    config: StreamConfig

    def indexes(
        self, actors: StreamActors, plan: ScalingPlan
    ) -> tuple[ClusterReader, Cache | None, Indexes, ModelStages | None]:
        reader, cache = ClusterReader(self.config, actors, tasks=min(16, max(2, plan.actors))), actors.cache()
        stages = (
            ModelStages(self.config, reader, ClusterPools(actors.coordinator)) if self.config.stages.models else None
        )
        return reader, cache, Indexes(self.config, reader, cache), stages

    def block_groups(self, indexes: Any, position: Position, size: NextSize) -> Iterator[list[Block]]:
        config, workers, (reader, cache, *kept) = self.config, max(1, position.plan.workers), indexes
        if position.holdout is not None:
            config = replace(config, state=replace(config.state, window=position.window, holdout=position.holdout))
        return sample_blocks(config, reader, cache, position.cursor, workers, size, position.with_holdout, *kept)

    def loader(self, actors: StreamActors, plan: ScalingPlan) -> Callable[[Block], Pending]:
        reader, pooled = ClusterReader(self.config, actors), plan.encoders is not None
        loader = BlockLoader(self.config, reader, actors.cache(), pooled=pooled)
        # Encoders want whole micro-batches.
        return lambda block: loader.begin(block, (lambda _: {}) if pooled else reader.nodes_of)

    def decoder(self, actors: StreamActors, threads: int) -> DecodeBlock:
        return Decoder(self.config, ClusterReader(self.config, actors, threads=threads), actors.cache())
