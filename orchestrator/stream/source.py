"""What a stream carries. The graph knows only `StreamSource`: a job's images, or a user's own records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.loading.batch_sampler import orders
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import Decoder
from orchestrator.loading.micro_steps import BlockSize, MicroStep
from orchestrator.schedule import Cursor
from orchestrator.stream.iterator import StreamActors
from orchestrator.stream.shard_servers import ClusterReader

Decode = Callable[[Sequence[MicroStep], Callable[..., Any], Mapping[str, str]], list[MicroStep]]
"""As `Decoder`."""
BlockGroups = Iterator[list[list[MicroStep]]]


class StreamSource(Protocol):
    def block_groups(
        self,
        actors: StreamActors,
        plan: ScalingPlan,
        cursor: Cursor,
        block_size: Callable[[], BlockSize],
        with_holdout: bool,
    ) -> BlockGroups: ...

    def decoder(self, actors: StreamActors, plan: ScalingPlan) -> Decode: ...


def reading_threads(plan: ScalingPlan) -> int:
    return min(512, max(64, 16 * plan.prefetch))


@dataclass(frozen=True)
class ImageSource:
    stream_config: StreamConfig

    def block_groups(
        self,
        actors: StreamActors,
        plan: ScalingPlan,
        cursor: Cursor,
        block_size: Callable[[], BlockSize],
        with_holdout: bool,
    ) -> BlockGroups:
        reader = ClusterReader(self.stream_config, actors.servers, min(16, max(2, plan.actors)), actors.coordinator)
        return orders(
            self.stream_config, reader, actors.cache(), cursor, max(1, plan.workers), block_size, with_holdout
        )

    def decoder(self, actors: StreamActors, plan: ScalingPlan) -> Decode:
        reader = ClusterReader(self.stream_config, actors.servers, threads=reading_threads(plan))
        return Decoder(self.stream_config, reader, actors.cache())
