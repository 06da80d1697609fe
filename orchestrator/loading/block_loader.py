"""A rank's work on a block: it reads what the cache has, leaves the rest to the actors, and merges the rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.cache.client import Cache, Found, Key
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import Decoder
from orchestrator.loading.fields import Value, all_fields
from orchestrator.loading.micro_steps import IN_CACHE, Block, CacheEntry, Entries, MicroBatch, MicroStep, StageTimings
from orchestrator.schedule import SampleDraw, Skip
from orchestrator.schedule.steps import Findings
from orchestrator.sources.base import Shard
from orchestrator.sources.images.isolation import Isolated, directly
from orchestrator.sources.reader import Reader


class _Row(NamedTuple):
    micro_step: int
    """Its place in the block."""
    number: int
    draw: SampleDraw
    entries: Entries


class _Piece(NamedTuple):
    """Some rows of a micro-step, decoded."""

    rows: Sequence[int]
    done: MicroStep


class BlockLoader:
    """Safe to share between threads."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None, pooled: bool = False) -> None:
        """`pooled` says that an encoder pool follows the decoding actors, and so takes captions that miss as well."""
        self._config, self._cache, self._pooled = config, cache, pooled
        self._decoder = Decoder(config, reader, cache)

    def begin(self, block: Block, nodes_of: Callable[[Collection[Shard]], Mapping[Shard, str]]) -> "PendingBlock":
        """`nodes_of` gives the node that has each shard, and leaves out those that any node can read."""
        with (spent := StageTimings()).on("cache"):
            keys = self._decoder.keys(block)
            found = self._cache.locate(key for own in keys for key in own) if self._cache else {}
        places = [(at, *row) for at, one in enumerate(block) if one.spec for row in enumerate(one.spec.draws)]
        to_open, fileless, own = list[_Row](), list[_Row](), list[_Row]()
        for place, entries in zip(places, self._decoder.entries(keys, found), strict=True):
            row, misses = _Row(*place, entries), any(entry.data is None for entry in entries.values())
            if self._decoder.files_to_read(row.draw, entries):
                to_open.append(row)
            else:
                (fileless if self._config.stages.rewrites_captions or (misses and self._pooled) else own).append(row)
        nodes = nodes_of({row.draw.shard for row in to_open}) if to_open else {}
        by_node = defaultdict[str | None, list[_Row]](list)
        for row in to_open:
            by_node[nodes.get(row.draw.shard)].append(row)
        if fileless:  # any actor can do these, so they need no part of their own
            by_node[next(iter(by_node), None)] += fileless

        def finish(decoded: Mapping[str | None, Block]) -> Block:
            pieces = [piece for node, rows in by_node.items() for piece in _pieces(rows, decoded[node])]
            return self._finish(block, pieces, own, found, spent)

        return PendingBlock({node: _part(block, rows) for node, rows in by_node.items()}, finish)

    def _finish(
        self,
        block: Block,
        decoded: list[tuple[int, _Piece]],
        own: Sequence[_Row],
        found: Mapping[Key, Found],
        spent: StageTimings,
    ) -> Block:
        pools = max((piece.done.pools for _, piece in decoded), default=(0, 0))
        if own:
            decoded = [*decoded, *self._decode_here(block, own, directly, spent)]
        merged = self._merge_all([replace(one, pools=pools) for one in block], decoded)
        if self._cache and not self._config.filling:
            with spent.on("cache"):
                if lost := self._read_hits(self._cache, block, merged, found):
                    # Users' stages set the global generators, which this process trains with.
                    with Isolated() as isolated:
                        again = self._decode_here(
                            block, lost, isolated if self._config.stages.calls else directly, spent
                        )
                    merged = self._mend(block, merged, again)
        return spent.share_among(merged)

    def _decode_here(
        self, block: Block, rows: Sequence[_Row], call: Callable[..., object], spent: StageTimings
    ) -> list[tuple[int, _Piece]]:
        """Its seconds are left out, since they would count as the actors'."""
        done = self._decoder.decode(_part(block, rows), call)
        for one in done:
            if opened := one.spent.get("opened"):
                spent.add(opened=opened)
            one.spent.clear()
        return list(_pieces(rows, done))

    def _read_hits(self, cache: Cache, block: Block, merged: Block, found: Mapping[Key, Found]) -> list[_Row]:
        """Put the entries' bytes in their places. Returns the rows with an entry that could not be read."""
        hits = [
            (at, row, kind, entry.key, one.spec.draws[row])
            for at, (one, done) in enumerate(zip(block, merged, strict=True))
            if one.spec and done.batch
            for kind, entries in done.batch.entries.items()
            for row, entry in enumerate(entries)
            if entry and entry.data == IN_CACHE
        ]
        of_images = self._config.image_kinds
        shared = {
            (kind, key)
            for _, _, kind, key, draw in hits
            if draw.shard.repeats > 1 or (draw.common and kind not in of_images)
        }
        read, lost = cache.read([(kind, key) for _, _, kind, key, _ in hits], found, shared), {}
        batches = {at: one.batch for at, one in enumerate(merged) if one.batch}
        for (at, row, kind, key, draw), data in zip(hits, read, strict=True):
            batches[at].entries[kind][row] = CacheEntry(key, data)
            if data is None:
                lost[at, row] = draw._replace(caption=batches[at].captions[row])  # as the caption stages left it
        return [
            _Row(at, row, draw, {kind: entry for kind, own in batches[at].entries.items() if (entry := own[row])})
            for (at, row), draw in lost.items()
        ]

    def _mend(self, block: Block, merged: Block, again: Iterable[tuple[int, _Piece]]) -> Block:
        for at, piece in again:
            whole = _Piece(range(self._config.settings.micro_batch_size), merged[at])
            merged[at] = self._merge(replace(block[at], pools=merged[at].pools), [whole, piece])
        return merged

    def _merge_all(self, block: Block, pieces: Iterable[tuple[int, _Piece]]) -> Block:
        grouped: list[list[_Piece]] = [[] for _ in block]
        for at, piece in pieces:
            grouped[at].append(piece)
        return [self._merge(one, own) if one.spec else one for one, own in zip(block, grouped, strict=True)]

    def _merge(self, micro_step: MicroStep, pieces: Sequence[_Piece]) -> MicroStep:
        """With padding. Where two pieces have a row, the later one counts."""
        assert micro_step.spec is not None
        size, spent = self._config.settings.micro_batch_size, StageTimings(micro_step.spent)
        for piece in pieces:
            spent.add(**piece.done.spent)
        if error := next((piece.done.error for piece in pieces if piece.done.error), None):
            return replace(micro_step, spec=None, error=error, spent=spent)
        batches = [(rows, done.batch) for rows, done in pieces if done.batch]
        if len(batches) == 1 and len(batches[0][0]) == size:
            return replace(micro_step, spec=None, batch=batches[0][1], spent=spent)
        ids: list[str | None] = [None] * size
        entries: dict[str, list[CacheEntry | None]] = {kind: [None] * size for kind in self._config.encoders}
        values: list[dict[str, Value]] = [{} for _ in range(size)]
        skipped, encoded = dict[int, Skip](), Counter[str]()
        for rows, batch in batches:
            encoded += batch.encoded
            skipped.update(
                zip(
                    (row for row, name in zip(rows, batch.ids, strict=True) if name is None),
                    batch.skipped,
                    strict=False,
                )
            )
            for at, row in enumerate(rows):
                ids[row], values[row] = batch.ids[at], values[row] | batch.row(at) if batch.ids[at] is not None else {}
                for kind, own in batch.entries.items():
                    entries[kind][row] = own[at]
        collated = {name: field.collate([row.get(name) for row in values]) for name, field in all_fields().items()}
        fields = {name: one for name, one in collated.items() if one is not None}
        skips = [skipped[row] for row in sorted(skipped)]
        batch = MicroBatch(fields, ids, micro_step.spec.bucket, entries, skips, encoded)
        return replace(micro_step, spec=None, batch=batch, spent=spent)


@dataclass(frozen=True)
class PendingBlock:
    parts: dict[str | None, Block]
    """What the actors must do, by the node that has its shards, or None for any. Empty when the cache has all."""
    finish: Callable[[Mapping[str | None, Block]], Block]
    """The whole block, given each part as it came back. Call it once."""


def _grouped(rows: Iterable[_Row]) -> dict[int, list[_Row]]:
    grouped = defaultdict(list)
    for row in sorted(rows, key=lambda row: row[:2]):
        grouped[row.micro_step].append(row)
    return grouped


def _part(block: Block, rows: Iterable[_Row]) -> Block:
    """The micro-steps that have some of these rows, with those alone."""
    part = []
    for at, own in _grouped(rows).items():
        step, spec = block[at].step, block[at].spec
        assert spec is not None
        brief, draws = step and replace(step, findings=Findings()), [row.draw for row in own]
        entries = [row.entries for row in own]
        part.append(MicroStep(brief, block[at].position, spec=spec._replace(draws=draws), entries=entries))
    return part


def _pieces(rows: Iterable[_Row], part: Block) -> Iterator[tuple[int, _Piece]]:
    for (at, own), done in zip(_grouped(rows).items(), part, strict=True):
        yield at, _Piece([row.number for row in own], done)
