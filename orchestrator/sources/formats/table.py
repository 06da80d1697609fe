"""A CSV, TSV or JSON Lines table of image URLs or paths. A shard is a run of rows."""

import itertools
from collections.abc import Iterator, Sequence

from orchestrator.sources.base import Contents, Keep, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.formats import columns, rows
from orchestrator.sources.formats.columns import Columns
from orchestrator.storage import Entry

_SHARD_ROWS = 1024


class Table(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        shards, captioned, names, remarks = [], False, [], []
        for entry in files:
            location = self.root / entry.path
            layout = rows.layout_of(location, self.options)
            if not (names := [name for name in layout.names if name]):
                continue
            chosen = Columns.choose(names, self.options, str(location))
            remarks.append(str(chosen))
            captioned |= chosen.caption is not None
            # Shards hold byte offsets and not the rows, so a listing is small and holds no signed address.
            remaining, first = rows.read(location, layout, self.options.encoding, 8 << 20), 0
            while run := list(itertools.islice(remaining, _SHARD_ROWS)):
                end, line = run[-1].end, run[-1].line
                spec = Shard.pack([entry, chosen.to_spec(), layout._asdict(), first])
                shards.append(Shard(f"{entry.path}:{first}", len(run), end - layout.start, spec))
                layout, first = layout._replace(start=end, line=line), first + len(run)
        return Contents(shards, captioned, columns=names, remarks=remarks[:1])

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        (path, _, version), names, layout, first = shard.spec
        chosen, encoding = Columns.from_spec(names), self.options.encoding
        self.check_unchanged(path, version)
        run = itertools.islice(rows.read(self.root / path, rows.Layout(**layout), encoding), shard.samples)
        for index, row in enumerate(run, start=first):
            captions = columns.captions_of(row.cells.get(chosen.caption or ""), path, encoding, row.recoded)
            yield chosen.record(path, index, row.cells, captions)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[0])

    def ids(self, shard: Shard) -> Iterator[str]:
        (path, *_), _, _, first, *_ = shard.spec
        return (f"{path}:{index}" for index in range(first, first + shard.samples))

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        return True  # the name has the first row's number
