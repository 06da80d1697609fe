"""The Arrow files that Hugging Face's `save_to_disk` writes. A shard is a file."""

import json
import posixpath
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError, Unusable
from orchestrator.sources.base import Contents, Keep, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.filtering import evaluation, syntax
from orchestrator.sources.filtering.selection import Probe, probed, require_for_stages
from orchestrator.sources.formats import arrow_types, choice, parquet
from orchestrator.sources.formats.columns import Columns
from orchestrator.storage import Entry


def _is_inline(
    schema: pa.Schema, first: pa.RecordBatch | None, column: int, chosen: Columns, reads_videos: bool
) -> bool:
    by_type = arrow_types.is_inline(schema.field(column), schema.names[column] in chosen.lists)
    if by_type is None and first:
        return parquet.has_inline([first.select([column])], len(first), reads_videos)
    return bool(by_type)


class Arrow(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        if not (files := self._current(files, warnings)):
            return Contents([], None)
        where = str(self.root / files[0].path)
        try:
            with self._stream(files[0].path, files[0].size, 1 << 16) as reader:
                schema, first = reader.schema, next(iter(reader), None)
        except Unusable as error:
            raise JobError(f"{where}: {error}. Replace the file or move it out of the data.") from None
        first_rows = partial(parquet.first_rows, first)
        chosen = choice.choose(self, files[0].path, schema.names, first_rows, arrow_types.embedded(schema))
        choice.remark_on_videos(self, files[0].path, chosen.image, first_rows(), warnings)
        arrow_types.refuse_pickles(schema, chosen.names, where)
        inline = any(
            _is_inline(schema, first, at, chosen, self.options.reads_videos)
            for at, name in enumerate(schema.names)
            if name in chosen.images.values()
        )
        row_bytes = max(1, first.nbytes // len(first)) if first else 1
        shards = []
        for entry in files:
            spec = parquet.Rows(*entry, chosen.to_spec(), 0, 0, 0, sys.maxsize, inline).pack()
            shards.append(Shard(entry.path, max(1, entry.size // row_bytes), entry.size, spec, sequential=True))
        require_for_stages(self, schema.names, where, chosen.images.values())
        kept = None
        if self.options.filter:
            self._kept(arrow_types.no_rows(schema), files[0].path)
            shards, kept = probed(shards, self._probe)
        captioned = chosen.caption is not None
        return Contents(shards, captioned, counted=False, columns=schema.names, remarks=[str(chosen)], kept=kept)

    def _kept(self, batch: pa.RecordBatch, path: str) -> np.ndarray:
        rows = evaluation.TypedRows(batch, batch.schema, str(self.root / path))
        return np.flatnonzero(evaluation.verdicts(syntax.parse(self.options.filter), rows))

    def _probe(self, shard: Shard, most: int) -> Probe:
        """Damage ends it, and is reported when the shard is read."""
        kept = rows = size = 0
        with suppress(Unusable), self._stream(shard.name, shard.bytes, 8 << 20) as reader:
            for batch in reader:
                kept, rows, size = kept + len(self._kept(batch, shard.name)), rows + len(batch), size + batch.nbytes
                if size > most:
                    break
            else:
                return Probe(kept, rows, shard.bytes)
        return Probe(kept, rows, min(size, shard.bytes - 1))

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        rows = parquet.Rows(*shard.spec)
        self.check_unchanged(rows.path, rows.version)
        with self._stream(rows.path, rows.size, 8 << 20) as reader:
            if missing := set(Columns.from_spec(rows.columns).names) - set(reader.schema.names):
                raise Unusable(f"it lacks the column '{min(missing)}' that the first file has")
            yield from parquet.records_of(self, reader.schema, self._numbered(reader, rows.path), rows, keep)

    def _numbered(self, batches: Iterable[pa.RecordBatch], path: str) -> Iterator[parquet.Numbered]:
        top = 0
        for batch in batches:
            try:
                offsets = self._kept(batch, path) if self.options.filter else np.arange(len(batch))
            except JobError as error:  # met in the middle of a run, it must not stop it for good
                raise Unusable(str(error).partition(". ")[0]) from None
            yield parquet.Numbered(batch, top, offsets)
            top += len(batch)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[:3])

    def _current(self, files: Sequence[Entry], warnings: ListingWarnings) -> list[Entry]:
        """Without what `map`, `filter` and earlier saves leave behind. A folder's state.json names its data."""
        named: dict[str, set[str] | None] = {}
        for folder in {posixpath.dirname(entry.path) for entry in files}:
            try:
                state = json.loads((self.root / folder / "state.json").read())
                named[folder] = {file["filename"] for file in state["_data_files"]}
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                named[folder] = None
        current = []
        for entry in files:
            folder, name = posixpath.split(entry.path)
            if not name.startswith("cache-") if (names := named[folder]) is None else name in names:
                current.append(entry)
            else:
                warnings.add("ignored Arrow files that are not the saved data", entry.path)
        return current

    @contextmanager
    def _stream(self, path: str, size: int, block_bytes: int) -> Iterator[pa.RecordBatchStreamReader]:
        with (self.root / path).open(size, block_bytes) as file:
            file.seek(8 if file.read(6) == b"ARROW1" else 0)  # the file format is the stream format after a mark
            with parquet.damage_as("not a readable Arrow file"):
                reader = pa.ipc.open_stream(plain := arrow_types.PlainSchema(file))
                plain.at_schema = False
                yield reader
