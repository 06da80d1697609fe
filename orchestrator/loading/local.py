"""The stream's stages in one process, without Ray: the same micro-steps, one after another."""

from collections.abc import Iterator

from orchestrator.cache.client import Cache
from orchestrator.loading.batch_sampler import sample_blocks
from orchestrator.loading.block_loader import BlockLoader
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import Decoder
from orchestrator.loading.micro_steps import BlockSize, MicroStep
from orchestrator.schedule import Cursor
from orchestrator.sources.reader import Reader


def local_stream(
    config: StreamConfig, cursor: Cursor, rank: int = 0, workers: int = 1, cache: Cache | None = None
) -> Iterator[MicroStep]:
    reader = Reader(config.data, config.listing.datasets, config.largest_sequential)
    loader, decode = BlockLoader(config, reader, cache), Decoder(config, reader, cache)
    for blocks in sample_blocks(config, reader, cache, cursor, workers, lambda: BlockSize(2)):
        pending = loader.begin(blocks[rank], lambda shards: {})
        yield from pending.finish({node: decode(part) for node, part in pending.parts.items()})
