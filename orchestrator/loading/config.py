"""All that a stream is made from. It is plain data, so any process can rebuild any stage from it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator import registry
from orchestrator.cache.manager import CacheSettings
from orchestrator.job import Data
from orchestrator.loading.dealing import Dealer
from orchestrator.loading.model_stages.keys import Refusals
from orchestrator.models.encoders import EncoderSpec, specs_of
from orchestrator.models.family import Family
from orchestrator.schedule import Settings
from orchestrator.schedule.held_out import HeldOut, ListingWithHeldOut, held_out_of, training_of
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
    """Where there is a `held_out` set, it is the last data set of both."""
    settings: Settings
    index_folder: Location | None
    """Where shards' indexes are kept."""
    needs_captions: bool = False
    family: Family | None = None
    max_references: int = len(registry.REFERENCES)
    """Of the model, for a stream of pixels that has no `family`."""
    precisions: tuple[str, ...] = ("fp32",)
    """Those that the encoders may run at."""
    cache: CacheSettings | None = None
    filling: bool = False
    """Schedule only what the cache lacks, for no trainer."""
    fills_an_epoch: bool = True
    """When `filling`, go on past the job's last step to the end of the first epoch."""
    credentials: Credentials = field(default_factory=Credentials)
    stages: Stages = field(default_factory=Stages)
    outputs: Sequence[Location] = ()
    """Where the model stages' outputs are read from. The first is written to."""
    refused: Refusals | None = None
    """The samples that model stages had refused when the run began. They get no place in a batch."""
    state: DataState = field(default_factory=DataState)
    earlier: Earlier | None = None
    """The listing that the epoch under way was cut from, if it is not `listing`."""
    dealer: Dealer | None = None
    """For training on micro-batches of unequal cost."""

    @cached_property
    def encoders(self) -> dict[str, EncoderSpec]:
        return specs_of(self.family)

    @property
    def image_kinds(self) -> list[str]:
        """The kinds of cache entry for which a sample's files are read."""
        return [kind for kind, spec in self.encoders.items() if spec.reads_images]

    @property
    def held_out(self) -> HeldOut | None:
        return held_out_of(self.listing)

    def with_held_out(self, held_out: HeldOut | None) -> "StreamConfig":
        """In place of any that it has."""
        data, listing = self.data, training_of(self.listing)
        if self.held_out:
            data = data.model_copy(update={"path": data.sets[:-1]})
        if held_out:
            data, listing = held_out.after(data), ListingWithHeldOut.of(listing, held_out)
        return replace(self, data=data, listing=listing)

    @property
    def largest_sequential(self) -> Shard | None:
        """With the most bytes and the most samples that any has, which may be those of two shards."""
        shards = itertools.chain(self.listing.shards, self.held_out.shards if self.held_out else ())
        if not (sequential := [shard for shard in shards if shard.sequential]):
            return None
        return replace(max(sequential, key=lambda one: one.bytes), samples=max(one.samples for one in sequential))

    def without_shards(self) -> "StreamConfig":
        """For the stages after the schedule, which are told their shards and need only the size of the largest."""
        largest = self.largest_sequential
        listing = Listing(self.listing.datasets, [largest] if largest else [])
        return replace(self, listing=listing, state=DataState(), earlier=None, refused=None)
