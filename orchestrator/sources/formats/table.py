"""A CSV, TSV or JSON Lines table of images in base64, or of their URLs or paths. A shard is a run of rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache, partial

import numpy as np

from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.filtering.selection import (
    Cells,
    Selection,
    pack_rows,
    require_for_stages,
    shard_bytes,
    unpack_rows,
)
from orchestrator.sources.formats import cells, choice, columns, rows, values
from orchestrator.sources.formats.columns import Columns
from orchestrator.storage import Entry, Location

_SHARD_ROWS = 1024
_INLINE_SHARD_BYTES = 64 << 20


class Table(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        shards, captioned, names, remarks = list[Shard](), False, [], list[str]()
        selection = Selection(self)
        for entry in files:
            location = self.root / entry.path
            layout = rows.layout_of(location, self.options)
            if not any(layout.names):
                continue
            names = [name for name in layout.names if name]
            first_rows = cache(partial(self._first_rows, location, layout))
            chosen = choice.choose(self, entry.path, names, first_rows)
            if not remarks:
                choice.remark_on_videos(self, entry.path, chosen.image, first_rows(), warnings)
            require_for_stages(self, names, location)
            if layout.delimiter:
                selection.require(names, str(location))
            remarks.append(str(chosen))
            captioned |= chosen.caption is not None
            shards += (own := list(self._shards(entry, layout, chosen, selection)))
            if any(shard.sequential for shard in own):
                require_for_stages(self, names, location, chosen.images.values())
        return Contents(shards, captioned, columns=names, remarks=remarks[:1], kept=selection.outcome())

    def _first_rows(self, location: Location, layout: rows.Layout) -> list[cells.Row]:
        return [
            row.cells for row in itertools.islice(rows.read(location, layout, self.options.encoding), choice.FIRST_ROWS)
        ]

    def _shards(self, entry: Entry, layout: rows.Layout, chosen: Columns, selection: Selection) -> Iterator[Shard]:
        """They hold byte offsets and not the rows, so a listing is small and holds no signed address or image."""
        remaining, first = rows.read(self.root / entry.path, layout, self.options.encoding, 8 << 20), 0
        lists, is_inline = chosen.lists, partial(cells.is_inline, reads_videos=self.options.reads_videos)
        images = [column for column in chosen.images.values() if column not in lists]
        while True:
            count, inline, judged, lines = 0, False, list[Cells](), list[int]()
            for row in itertools.islice(remaining, _SHARD_ROWS):
                count += 1
                if selection.filter:
                    judged.append(selection.narrowed(row.cells))
                    lines.append(row.line)
                inline = inline or any(is_inline(row.cells.get(column)) for column in images)
                for column in lists:
                    inline = inline or any(map(is_inline, cells.items_of(row.cells.get(column))))
                if inline and row.end - layout.start >= _INLINE_SHARD_BYTES:
                    break
            if not count:
                return
            name, size = f"{entry.path}:{first}", row.end - layout.start
            spec = [entry, chosen.to_spec(), layout._asdict(), first]
            if not selection.filter:
                yield Shard(name, count, size, Shard.pack([*spec, True] if inline else spec), sequential=inline)
            elif len(kept := np.flatnonzero(selection.choose(judged, partial(self._line, entry, lines)))):
                packed, size = (
                    Shard.pack([*spec, inline, pack_rows(kept)]),
                    shard_bytes(size * len(kept) // count, size),
                )
                yield Shard(name, len(kept), size, packed, sequential=inline)
            layout, first = layout._replace(start=row.end, line=row.line), first + count

    def _line(self, entry: Entry, lines: Sequence[int], at: int) -> str:
        return f"line {lines[at]} of {self.root / entry.path}"

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        (path, _, version), names, layout, first, *further = shard.spec
        inline, kept = any(further[:1]), set(_numbers(shard))
        chosen, encoding = Columns.from_spec(names), self.options.encoding
        self.check_unchanged(path, version)
        wanted = [name for name in self.stage_columns if columns.named(layout["names"], name)]
        texts = self._text_columns(path, version) if wanted and layout["delimiter"] else None
        run = itertools.islice(rows.read(self.root / path, rows.Layout(**layout), encoding), max(kept) + 1 - first)
        for index, row in enumerate(run, start=first):
            if index not in kept:
                continue
            captions = columns.captions_of(row.cells.get(chosen.caption or ""), path, encoding, row.recoded)
            used = chosen.for_row(row.cells)
            if self.options.references and (late := sorted(row.cells.keys() - layout["names"])):
                # The names are those of the first rows, and a later one may have a further numbered reference.
                used = used._replace(paired=chosen.paired | columns.of_pairs(layout["names"] + late, self.options))
            own = row.cells
            if not inline:  # only text is a link
                own = {name: cell for name, cell in own.items() if isinstance(cell, str)}
                own |= {name: row.cells.get(name) for name in used.lists} if used.paired else {}
            taken = cells.take_images(own, used, ImageRef(path, version), index, keep, inline)
            record = used.record(path, index, taken, captions)
            yield record._replace(columns=values.for_stages(row.cells, wanted, texts)) if self.stages else record

    @cached_property
    def _text_columns(self) -> Callable[[str, str], frozenset[str]]:
        @lru_cache(1024)
        def of_file(path: str, version: str) -> frozenset[str]:
            layout = rows.layout_of(self.root / path, self.options)
            return values.text_columns(row.cells for row in rows.read(self.root / path, layout, self.options.encoding))

        return of_file

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[0])

    def ids(self, shard: Shard) -> Iterator[str]:
        path = shard.spec[0][0]
        return (f"{path}:{index}" for index in _numbers(shard))

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        return shard.spec[5:] == other.spec[5:]  # the name has the first row's number


def _numbers(shard: Shard) -> Sequence[int]:
    """Of its rows, in the file. A spec ends with those that a filter has kept, if there is one."""
    _, _, _, first, *further = shard.spec
    return (first + unpack_rows(further[1])).tolist() if further[1:] else range(first, first + shard.samples)
