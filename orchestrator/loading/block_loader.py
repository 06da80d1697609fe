"""A rank's work on a block: it reads what the cache has, leaves the rest to the actors, and merges the rows."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.cache.client import Cache, Found
from orchestrator.cache.manager import Key
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import Decoder
from orchestrator.loading.micro_steps import IN_CACHE, Block, CacheEntry, StageTimings, pixel_bytes
from orchestrator.loading.parts import Decoded, Row, merge, part_of, placed
from orchestrator.sources.base import Shard
from orchestrator.sources.images.isolation import Isolated, directly
from orchestrator.sources.reader import Reader


@dataclass(frozen=True)
class PendingBlock:
    parts: dict[str | None, Block]
    """What the actors must do, by the node that has its shards, or None for any. Empty when the cache has all."""
    finish: Callable[[Mapping[str | None, Block]], Block]
    """The whole block, given each part as it came back. Call it once."""

    @property
    def size(self) -> int:
        """The bytes of the pixels that the actors make for it."""
        return sum(pixel_bytes(one.spec) for part in self.parts.values() for one in part if one.spec)


class BlockLoader:
    """Safe to share between threads."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None, pooled: bool = False) -> None:
        """`pooled` says that an encoder pool follows the decoding actors, and so takes captions that miss as well."""
        self._config, self._cache, self._pooled = config, cache, pooled
        self._decoder, self._size = Decoder(config, reader, cache), config.settings.micro_batch_size
        self._lock, self._users, self._counted_to = threading.Lock(), 0, 0.0

    def begin(self, block: Block, nodes_of: Callable[[Collection[Shard]], Mapping[Shard, str]]) -> PendingBlock:
        """`nodes_of` gives the node that has each shard, and leaves out those that any node can read."""
        spent, keys, found = StageTimings(), self._decoder.keys(block), dict[Key, Found]()
        if self._cache:
            with self._on_cache(spent):
                found = self._cache.locate(key for own in keys for key in own)
        places = [(at, *row) for at, one in enumerate(block) if one.spec for row in enumerate(one.spec.draws)]
        to_open, fileless, own = list[Row](), list[Row](), list[Row]()
        recaptioned = self._config.stages.rewrites_captions
        for place, entries in zip(places, self._decoder.entries(keys, found), strict=True):
            row = Row(*place, entries)
            if self._decoder.files_to_read(row.draw, entries):
                to_open.append(row)
            elif row.draw.sample.skipped:
                own.append(row)
            elif recaptioned or (self._pooled and any(entry.data is None for entry in entries.values())):
                fileless.append(row)
            else:
                own.append(row)
        nodes = nodes_of({row.draw.shard for row in to_open}) if to_open else {}
        by_node = defaultdict[str | None, list[Row]](list)
        for row in to_open:
            by_node[nodes.get(row.draw.shard)].append(row)
        if fileless:  # any actor can do these, so they need no part of their own
            by_node[next(iter(by_node), None)] += fileless

        def finish(parts: Mapping[str | None, Block]) -> Block:
            decoded = [one for node, rows in by_node.items() for one in placed(rows, parts[node])]
            merged = merge(block, [*decoded, *self._decode_here(block, own, directly)], self._size)
            if self._cache and not self._config.filling:
                with self._on_cache(spent):
                    if lost := self._read_hits(self._cache, block, merged, found):
                        merged = self._mend(block, merged, lost)
            return spent.share_among(merged)

        return PendingBlock({node: part_of(block, rows) for node, rows in by_node.items()}, finish)

    def _decode_here(self, block: Block, rows: Sequence[Row], call: Callable[..., Any]) -> list[Decoded]:
        """Without its timings, which would count as the actors'."""
        done = self._decoder.decode(part_of(block, rows), call) if rows else []
        for micro_step in done:
            micro_step.spent.clear()
        return placed(rows, done)

    def _read_hits(self, cache: Cache, block: Block, merged: Block, found: Mapping[Key, Found]) -> list[Row]:
        """Put the entries' bytes in their places. Returns the rows with an entry that could not be read."""
        hits, shared, of_images = [], set(), self._config.image_kinds
        batches = {at: one.batch for at, one in enumerate(merged) if one.batch}
        draws = {at: one.spec.draws for at, one in enumerate(block) if one.spec}
        for at, batch in batches.items():
            for kind, entries in batch.entries.items():
                for row, (draw, entry) in enumerate(zip(draws[at], entries, strict=False)):
                    if entry and entry.data == IN_CACHE:
                        hits.append((at, row, (kind, entry.key)))
                        if draw.shard.repeats > 1 or (draw.common and kind not in of_images):
                            shared.add((kind, entry.key))
        read = cache.read([key for *_, key in hits], found, shared)
        for (at, row, (kind, key)), data in zip(hits, read, strict=True):
            batches[at].entries[kind][row] = CacheEntry(key, data)
        lost = []
        for at, row in {hit[:2] for hit, data in zip(hits, read, strict=True) if data is None}:
            draw = draws[at][row]._replace(caption=batches[at].captions[row])  # as the caption stages left it
            kept = {kind: entry for kind, entries in batches[at].entries.items() if (entry := entries[row])}
            lost.append(Row(at, row, draw, kept))
        return lost

    def _mend(self, block: Block, merged: Block, lost: Sequence[Row]) -> Block:
        """The trainer then encodes these rows, as it does any miss."""
        with Isolated() as isolated:  # users' stages set the global generators, which this process trains with
            again = self._decode_here(block, lost, isolated if self._config.stages.calls else directly)
        before = [
            Decoded(at, range(len(one.spec.draws)), done)
            for at, (one, done) in enumerate(zip(block, merged, strict=True))
            if one.spec
        ]
        return merge(block, [*before, *again], self._size)

    @contextmanager
    def _on_cache(self, spent: StageTimings) -> Iterator[None]:
        """Blocks that wait side by side count once, so the sum is the time for which this rank's reading was busy."""
        with self._lock:
            self._counted_to = self._counted_to if self._users else time.perf_counter()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                spent.add(cache=(now := time.perf_counter()) - self._counted_to)
                self._counted_to, self._users = now, self._users - 1
