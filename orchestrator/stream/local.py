"""The stream's stages in one process, without Ray: the same turns, one after another."""

from collections.abc import Iterator

from orchestrator.schedule import Cursor
from orchestrator.sources.reader import Reader
from orchestrator.stream.decode import Decoder
from orchestrator.stream.index import schedule_of
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Turn, dealt, rounds


def local_stream(plan: Plan, cursor: Cursor, rank: int = 0, workers: int = 1) -> Iterator[Turn]:
    reader = Reader(plan.data, plan.listing.origins, plan.largest_held)
    decode = Decoder(reader, plan.settings.micro_batch_size)
    for parcels in rounds(dealt(schedule_of(plan, reader), cursor, workers)):
        yield from decode(parcels[rank])
