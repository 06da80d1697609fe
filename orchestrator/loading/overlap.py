"""Finding held-out pictures among the training samples, as their shards are indexed."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.cache.keys import identity
from orchestrator.errors import RunError, Unusable
from orchestrator.schedule.held_out import HeldOut
from orchestrator.sources.base import ImageRef, Record, Sample, Shard
from orchestrator.sources.reader import Reader
from orchestrator.sources.videos.files import VideoFile

_REMARK = "pictures that are also in validation.data, which makes the held-out loss too low"
_PAIRS_EACH_SHARD = 8
_MOST_PAIRS = 256


class Overlap:
    """One file under two names is known by its place. A copy has the same size, and is then compared byte by byte.

    Tiny pictures often have equal sizes, so only a few pairs are read, and those with equal captions first.
    """

    def __init__(self, held_out: HeldOut, reader: Reader) -> None:
        self._reader, self._lock, self._pairs_left = reader, threading.Lock(), _MOST_PAIRS
        self._by_size = defaultdict[tuple[int, int, int], list[tuple[Shard, Record]]](list)
        self._by_caption: dict[tuple[object, ...], tuple[Shard, Record]] = {}
        self._places: set[tuple[object, ...]] = set()
        for shard, records in zip(held_out.shards, held_out.records, strict=True):
            for record in (one for one in records if not one.skipped):
                image = record.fields["image"]
                self._by_size[_sizes(image)].append((shard, record))
                self._by_caption[_sizes(image), tuple(record.captions)] = shard, record
                self._places.add(identity(reader.sources[shard.dataset], image))

    def marked(self, shard: Shard, records: Sequence[Record], samples: list[Sample]) -> list[Sample]:
        """A shard's samples, with a remark on one that is held out too. A run warns of remarks."""
        if (at := self._find(shard, records, samples)) is None:
            return samples
        one = samples[at]
        return [*samples[:at], one._replace(remarks=(*one.remarks, (_REMARK, one.id))), *samples[at + 1 :]]

    def _find(self, shard: Shard, records: Sequence[Record], samples: Sequence[Sample]) -> int | None:
        likely, possible = [], []
        for at, (record, sample) in enumerate(zip(records, samples, strict=True)):
            if sample.skipped or (sizes := _sizes(image := record.fields["image"])) not in self._by_size:
                continue
            if identity(self._reader.sources[shard.dataset], image) in self._places:
                return at
            if image.size and (twin := self._by_caption.get((sizes, tuple(record.captions)))):
                likely.append((at, twin))
            elif image.size:
                possible += [(at, twin) for twin in self._by_size[sizes][:_PAIRS_EACH_SHARD]]
        with self._lock:
            pairs = [*likely, *possible][: min(_PAIRS_EACH_SHARD, self._pairs_left)]
            self._pairs_left -= len(pairs)
        for at, (other, held) in pairs:
            own, theirs = self._reader.read_all([(shard, records[at].fields["image"]), (other, held.fields["image"])])
            if _are_copies(own, theirs):
                return at
        return None


def _are_copies(own: object, theirs: object) -> bool:
    if isinstance(own, VideoFile) and isinstance(theirs, VideoFile):
        with suppress(Unusable, RunError):
            return own.resembles(theirs)
    return isinstance(own, bytes) and own == theirs


def _sizes(image: ImageRef) -> tuple[int, int, int]:
    return image.size, image.width, image.height
