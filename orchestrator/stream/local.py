"""The stream's stages in one process, without Ray: the same turns, one after another."""

from collections.abc import Iterator

from orchestrator.schedule import Cursor
from orchestrator.sources.reader import Reader
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.decode import Decoder
from orchestrator.stream.orders import orders
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Pace, Turn


def local_stream(
    plan: Plan, cursor: Cursor, rank: int = 0, workers: int = 1, cache: Cache | None = None
) -> Iterator[Turn]:
    reader = Reader(plan.data, plan.listing.origins, plan.largest_held)
    decode = Decoder(plan, reader, cache)
    for parcels in orders(plan, reader, cache, cursor, workers, lambda: Pace(2)):
        yield from decode(parcels[rank])
