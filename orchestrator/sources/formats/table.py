"""A CSV, TSV or JSON Lines table of images in base64, or of their URLs or paths. A shard is a run of rows."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.formats import cells, choice, columns, rows
from orchestrator.sources.formats.columns import Columns
from orchestrator.storage import Entry, Location

_SHARD_ROWS = 1024
_INLINE_SHARD_BYTES = 64 << 20


class Table(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        shards, captioned, names, remarks = list[Shard](), False, [], []
        for entry in files:
            location = self.root / entry.path
            layout = rows.layout_of(location, self.options)
            if not (names := [name for name in layout.names if name]):
                continue
            chosen = choice.choose(self, entry.path, names, partial(self._first_rows, location, layout))
            remarks.append(str(chosen))
            captioned |= chosen.caption is not None
            shards += self._shards(entry, layout, chosen)
        return Contents(shards, captioned, columns=names, remarks=remarks[:1])

    def _first_rows(self, location: Location, layout: rows.Layout) -> list[cells.Row]:
        return [
            row.cells for row in itertools.islice(rows.read(location, layout, self.options.encoding), choice.FIRST_ROWS)
        ]

    def _shards(self, entry: Entry, layout: rows.Layout, chosen: Columns) -> Iterator[Shard]:
        """They hold byte offsets and not the rows, so a listing is small and holds no signed address or image."""
        remaining, first = rows.read(self.root / entry.path, layout, self.options.encoding, 8 << 20), 0
        images = list(chosen.images.values())
        while True:
            count, inline = 0, False
            for row in itertools.islice(remaining, _SHARD_ROWS):
                count += 1
                inline = inline or any(cells.is_inline(row.cells.get(column)) for column in images)
                if inline and row.end - layout.start >= _INLINE_SHARD_BYTES:
                    break
            if not count:
                return
            spec = Shard.pack([entry, chosen.to_spec(), layout._asdict(), first, *([True] if inline else [])])
            yield Shard(f"{entry.path}:{first}", count, row.end - layout.start, spec, sequential=inline)
            layout, first = layout._replace(start=row.end, line=row.line), first + count

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        (path, _, version), names, layout, first, *inline = shard.spec
        chosen, encoding = Columns.from_spec(names), self.options.encoding
        self.check_unchanged(path, version)
        run = itertools.islice(rows.read(self.root / path, rows.Layout(**layout), encoding), shard.samples)
        for index, row in enumerate(run, start=first):
            captions = columns.captions_of(row.cells.get(chosen.caption or ""), path, encoding, row.recoded)
            # In a shard that is not inline, only text is a link.
            own = row.cells if inline else {name: cell for name, cell in row.cells.items() if isinstance(cell, str)}
            taken = cells.take_images(own, chosen, ImageRef(path, version), index, keep, bool(inline))
            yield chosen.record(path, index, taken, captions)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[0])

    def ids(self, shard: Shard) -> Iterator[str]:
        (path, *_), _, _, first, *_ = shard.spec
        return (f"{path}:{index}" for index in range(first, first + shard.samples))

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        return True  # the name has the first row's number
