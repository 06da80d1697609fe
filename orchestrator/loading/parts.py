"""Some of a block's draws as a block of their own, a part, and decoded parts merged into whole micro-batches."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.loading.fields import Value, all_fields
from orchestrator.loading.micro_steps import Block, CacheEntry, Entries, MicroBatch, MicroStep, StageTimings
from orchestrator.schedule import SampleDraw, Skip
from orchestrator.schedule.steps import Findings


class Row(NamedTuple):
    at: int
    """Its micro-step's place in the block."""
    number: int
    """In its micro-batch."""
    draw: SampleDraw
    entries: Entries


class Decoded(NamedTuple):
    """Some rows of the micro-step at one place in the block."""

    at: int
    rows: Sequence[int]
    micro_step: MicroStep


def part_of(block: Block, rows: Iterable[Row]) -> Block:
    """The micro-steps that have some of these rows, with those alone."""
    part = []
    for at, own in _by_micro_step(rows).items():
        step, spec = block[at].step, block[at].spec
        assert spec is not None
        brief = step and replace(step, findings=Findings(), buckets=(), windows=())
        spec = spec._replace(draws=[row.draw for row in own])
        part.append(MicroStep(brief, block[at].position, spec=spec, entries=[row.entries for row in own]))
    return part


def placed(rows: Iterable[Row], part: Block) -> list[Decoded]:
    """Given what became of the part of these rows."""
    grouped = zip(_by_micro_step(rows).items(), part, strict=True)
    return [Decoded(at, [row.number for row in own], micro_step) for (at, own), micro_step in grouped]


def merge(block: Block, decoded: Iterable[Decoded], size: int) -> Block:
    """With micro-batches that are padded to `size` rows. Where a row was decoded twice, the later one counts."""
    grouped: list[list[Decoded]] = [[] for _ in block]
    for one in decoded:
        grouped[one.at].append(one)
    pools = max((one.micro_step.pools for own in grouped for one in own), default=(0, 0))
    merged = []
    for micro_step, own in zip(block, grouped, strict=True):
        spent, error = StageTimings(micro_step.spent), micro_step.error
        for one in own:
            spent.add(**one.micro_step.spent)
            error = error or one.micro_step.error
        batches = [(one.rows, one.micro_step.batch) for one in own if one.micro_step.batch]
        batch = _joined(batches, size) if batches and not error else None
        merged.append(replace(micro_step, spec=None, batch=batch, error=error, spent=spent, pools=pools))
    return merged


def _joined(batches: Sequence[tuple[Sequence[int], MicroBatch]], size: int) -> MicroBatch:
    first = batches[0][1]
    if len(batches) == 1 and len(first.ids) == size:
        return first
    ids: list[str | None] = [None] * size
    entries: dict[str, list[CacheEntry | None]] = {kind: [None] * size for kind in first.entries}
    values: list[dict[str, Value]] = [{} for _ in range(size)]
    skipped, encoded = dict[int, Skip](), Counter[str]()
    for rows, batch in batches:
        encoded += batch.encoded
        skips = iter(batch.skipped)
        for at, row in enumerate(rows):
            ids[row] = batch.ids[at]
            if ids[row] is None:
                skipped[row], values[row] = next(skips), {}
            else:
                values[row] |= batch.row(at)
            for kind, own in batch.entries.items():
                entries[kind][row] = own[at]
    collated = {name: field.collate([row.get(name) for row in values]) for name, field in all_fields().items()}
    fields = {name: one for name, one in collated.items() if one is not None}
    return MicroBatch(fields, ids, first.bucket, entries, [skipped[row] for row in sorted(skipped)], encoded)


def _by_micro_step(rows: Iterable[Row]) -> dict[int, list[Row]]:
    grouped = defaultdict(list)
    for row in sorted(rows, key=lambda row: row[:2]):
        grouped[row.at].append(row)
    return grouped
