"""How one listing of the data differs from another, and where the older one's samples lie now."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from orchestrator.job import Data
from orchestrator.sources.base import Shard, Version
from orchestrator.sources.listing import Listing, labels_of, open_sources

Holder = tuple[int, Collection[str] | None]
"""The number of a shard in the newer listing, and the ids that are meant, or None for all of its samples."""


class Earlier(NamedTuple):
    """An older listing, whose samples are read through a newer one."""

    shards: Sequence[Shard]
    holders: Sequence[Sequence[Holder]]
    """For each of them."""
    lasts: bool = False
    """Every epoch is cut from it, and not only the one under way."""


@dataclass
class Changes:
    """Names of files, or in a folder of samples."""

    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    touched: list[str] = field(default_factory=list)
    """With another modification time and the same size. A copy looks like that, and so do some edits."""
    before: int = 0
    """How many the older listing had."""

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.removed or self.touched)

    @property
    def is_certain(self) -> bool:
        """Whether the content differs for sure."""
        return bool(self.added or self.changed or self.removed)

    def __str__(self) -> str:
        kinds = {"added": self.added, "changed": self.changed, "removed": self.removed}
        return ", ".join(
            f"{len(names):,} {kind} ({', '.join(names[:3])}{', ...' if len(names) > 3 else ''})"
            for kind, names in (kinds | {"changed or only touched": self.touched}).items()
            if names
        )


class Comparison:
    """It reads no file."""

    def __init__(self, data: Data, old: Listing, new: Listing) -> None:
        self._old, self._new = old, new
        self._sources, self._labels = open_sources(data, new.datasets), labels_of(new.datasets)
        self._numbers = {(shard.dataset, shard.name): number for number, shard in enumerate(new.shards)}

    @cached_property
    def changes(self) -> Changes:
        before, now = self._versions(self._old), self._versions(self._new)
        changes = Changes([name for name in now if name not in before], before=len(before))
        for name, version in before.items():
            if name not in now:
                changes.removed.append(name)
            elif now[name] != version:
                (changes.touched if now[name].content == version.content else changes.changed).append(name)
        return changes

    @cached_property
    def earlier(self) -> Earlier:
        same = [self._counterpart(shard) for shard in self._old.shards]
        matched, holder_of = set(same), dict[str, int]()
        if None in matched:
            for number, shard in enumerate(self._new.shards):
                if number not in matched:
                    holder_of |= dict.fromkeys(self._ids(shard) or (), number)
        holders: list[Sequence[Holder]] = [
            self._moved(shard, holder_of) if counterpart is None else [(counterpart, None)]
            for shard, counterpart in zip(self._old.shards, same, strict=True)
        ]
        return Earlier([replace(shard, packed=b"", recoded={}) for shard in self._old.shards], holders)

    def holder_of(self, number: int, sample_id: str) -> int:
        """For a sample in the older listing's shard of that number, the newer one's, or -1."""
        holders = self.earlier.holders[number] if number >= 0 else ()
        return next((holder for holder, ids in holders if ids is None or sample_id in ids), -1)

    def _moved(self, old: Shard, holder_of: Mapping[str, int]) -> list[Holder]:
        ids = defaultdict[int, set[str]](set)
        for name in filter(holder_of.__contains__, self._ids(old) or []):
            ids[holder_of[name]].add(name)
        return list(ids.items())

    def _counterpart(self, old: Shard) -> int | None:
        """The newer shard that stands for it as a whole."""
        if (number := self._numbers.get((old.dataset, old.name))) is None:
            return None
        new, source = self._new.shards[number], self._sources[old.dataset]
        if new.packed == old.packed or source.ids(old) is None:
            return number
        return number if new.samples == old.samples and source.has_same_ids(old, new) else None

    def _ids(self, shard: Shard) -> list[str] | None:
        ids = self._sources[shard.dataset].ids(shard)
        return None if ids is None else [self._labels[shard.dataset] + name for name in ids]

    def _versions(self, listing: Listing) -> Mapping[str, Version]:
        return {
            self._labels[shard.dataset] + name: version
            for shard in listing.shards
            for name, version in self._sources[shard.dataset].versions(shard).items()
        }
