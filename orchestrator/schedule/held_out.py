"""`validation.data` in a stream: one more data set for its readers, which has no shard in any epoch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.job import Data, DataSet
from orchestrator.seeding import seed_for
from orchestrator.sources.base import Record, Shard
from orchestrator.sources.listing import DatasetInfo, Listing

LABEL = "validation.data/"
"""Leads its samples' ids."""


@dataclass(frozen=True)
class HeldOut:
    """As the driver listed and indexed it."""

    options: DataSet
    info: DatasetInfo
    shards: Sequence[Shard]
    """Their `dataset` follows the training data's last."""
    records: Sequence[Sequence[Record]]
    """Each shard's."""

    @property
    def usable(self) -> int:
        return sum(not one.skipped for records in self.records for one in records)

    @cached_property
    def digest(self) -> dict[str, int]:
        """For a checkpoint's counts."""
        usable = (one for records in self.records for one in records if not one.skipped)
        samples = [(one.id, one.captions, [ref.size for ref in one.fields.values()]) for one in usable]
        return {"held_out_digest": seed_for(ascii(samples)) >> 15}

    def after(self, data: Data) -> Data:
        """`data` with this as its last set."""
        return data.model_copy(update={"path": [*data.sets, self.options]})


@dataclass(frozen=True)
class ListingWithHeldOut(Listing):
    """Only `datasets`, from which readers open their sources, differs from the training data's listing."""

    training: Listing
    held_out: HeldOut

    @staticmethod
    def of(training: Listing, held_out: HeldOut) -> "ListingWithHeldOut":
        info = replace(held_out.info, samples=0, counted=True, serious=())  # it adds nothing to what is trained on
        return ListingWithHeldOut([*training.datasets, info], training.shards, training, held_out)

    @cached_property
    def key(self) -> str:
        return self.training.key

    @property
    def formats(self) -> list[str]:
        return self.training.formats

    def to_bytes(self) -> bytes:
        return self.training.to_bytes()


def training_of(listing: Listing) -> Listing:
    return listing.training if isinstance(listing, ListingWithHeldOut) else listing


def held_out_of(listing: Listing) -> HeldOut | None:
    return listing.held_out if isinstance(listing, ListingWithHeldOut) else None
