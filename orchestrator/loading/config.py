"""All that a stream is made from. It is plain data, so any process can rebuild any stage from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator.cache.manager import CacheSettings
from orchestrator.job import Data
from orchestrator.models.encoders import EncoderSpec, specs_of
from orchestrator.models.family import Family
from orchestrator.schedule import Settings
from orchestrator.schedule.state import DataState
from orchestrator.sources.base import Shard
from orchestrator.sources.changes import Earlier
from orchestrator.sources.listing import Listing
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials


@dataclass(frozen=True)
class StreamConfig:
    data: Data
    listing: Listing
    settings: Settings
    index_folder: Location | None
    """Where shards' indexes are kept."""
    needs_captions: bool = False
    family: Family | None = None
    precisions: tuple[str, ...] = ("fp32",)
    """Those that the encoders may run at."""
    cache: CacheSettings | None = None
    filling: bool = False
    """Schedule only what the cache lacks, for no trainer."""
    credentials: Credentials = field(default_factory=Credentials)
    stages: Stages = field(default_factory=Stages)
    outputs: Sequence[Location] = ()
    """Where the model stages' outputs are read from. The first is written to."""
    refused: frozenset[bytes] = frozenset()
    """The keys of the samples that model stages had refused when the run began. They get no place in a batch."""
    state: DataState = field(default_factory=DataState)
    earlier: Earlier | None = None
    """The listing that the epoch under way was cut from, if it is not `listing`."""

    @cached_property
    def encoders(self) -> dict[str, EncoderSpec]:
        return specs_of(self.family)

    @property
    def image_kinds(self) -> list[str]:
        """The kinds of cache entry for which a sample's files are read."""
        return [kind for kind, spec in self.encoders.items() if spec.reads_images]

    @property
    def largest_sequential(self) -> Shard | None:
        """With the most bytes and the most samples that any has, which may be those of two shards."""
        if not (sequential := [shard for shard in self.listing.shards if shard.sequential]):
            return None
        return replace(max(sequential, key=lambda one: one.bytes), samples=max(one.samples for one in sequential))

    def without_shards(self) -> "StreamConfig":
        """For the stages after the schedule, which are told their shards and need only the size of the largest."""
        largest = self.largest_sequential
        listing = Listing(self.listing.datasets, [largest] if largest else [])
        return replace(self, listing=listing, state=DataState(), earlier=None, refused=frozenset())
