"""A CSV, TSV or JSON Lines table of image URLs or paths. A shard is a run of rows."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from orchestrator.sources.base import Contents, Keep, ListingWarnings, Record, Shard, Source
from orchestrator.sources.formats import columns, rows
from orchestrator.sources.formats.columns import Columns
from orchestrator.storage import Entry

_SHARD_ROWS = 1024


class Table(Source):
    format = "table"

    def scan(self, files: Sequence[Entry], notes: ListingWarnings) -> Contents:
        shards, captioned, names, remarks = [], False, [], []
        for entry in files:
            location = self.root / entry.path
            layout = rows.layout_of(location, [self.options.image_column, self.options.caption_column])
            if not (names := [name for name in layout.names if name]):
                continue
            chosen = Columns.choose(names, self.options, str(location))
            remarks.append(str(chosen))
            captioned |= chosen.caption is not None
            # Shards hold byte offsets and not the rows, so a listing is small and holds no signed address.
            remaining, first = rows.rows(location, layout, 8 << 20), 0
            while run := list(itertools.islice(remaining, _SHARD_ROWS)):
                _, end, line = run[-1]
                spec = Shard.pack([entry, chosen, dataclasses.asdict(layout), first])
                shards.append(Shard(f"{entry.path}:{first}", len(run), end - layout.start, spec))
                layout, first = dataclasses.replace(layout, start=end, line=line), first + len(run)
        return Contents(shards, captioned, columns=names, remarks=remarks[:1])

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        (path, _, version), names, layout, first = shard.spec
        chosen = Columns(*names)
        self.check_unchanged(path, version)
        run = itertools.islice(rows.rows(self.root / path, rows.Layout(**layout)), shard.samples)
        for index, (row, _, _) in enumerate(run, start=first):
            pictures, skipped = {}, None
            for name, column in chosen.images.items():
                if isinstance(cell := row.get(column), str) and cell.strip():
                    pictures[name] = columns.linked(cell, path, chosen.size(row) if name == "image" else (0, 0))
                else:
                    skipped = f"the row's '{column}' holds no image"
            yield Record(f"{path}:{index}", columns.captions_of(row.get(chosen.caption or "")), pictures, None, skipped)
