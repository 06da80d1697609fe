"""Parquet files whose images are bytes, Hugging Face's {bytes, path}, paths or URLs. A shard is a row group."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import JobError, Unusable
from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.formats import columns
from orchestrator.sources.formats.columns import Columns
from orchestrator.storage import Entry, Location

_READ_BYTES = 8 << 20
# A larger row group is cut, to bound its index. Each piece reads the group from its start.
_MAX_ROWS_WITH_BYTES = 1 << 17
_MAX_ROWS_WITH_LINKS = 1 << 13


class Rows(NamedTuple):
    """The spec of a shard."""

    path: str
    size: int
    version: str
    columns: Sequence[str | None]
    group: int
    first: int
    """The number, in the file, of the group's first row."""
    start: int
    """The shard's rows, numbered in the file."""
    stop: int


def embedded(schema: pa.Schema) -> list[str]:
    """The columns whose type can hold an image's bytes."""

    def holds_bytes(kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))

    return [field.name for field in schema if holds_bytes(field.type)]


@contextmanager
def damage_as(reason: str) -> Iterator[None]:
    """pyarrow raises a bare OSError for damaged content too."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise Unusable(f"{reason} ({' '.join(str(error).split())})") from None


@functools.lru_cache(maxsize=64)
def footer(location: Location, size: int, version: str) -> pq.FileMetaData:
    with damage_as("not a readable Parquet file"), location.open(size, block_bytes=0) as file:
        return pq.read_metadata(file)


def _class_names(schema: pa.Schema, column: str | None) -> dict[int, str]:
    """Hugging Face stores a ClassLabel as a number, and its names beside the schema."""
    try:
        return dict(enumerate(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]))
    except (KeyError, TypeError, ValueError):
        return {}


def records_of(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], rows: Rows, keep: Keep, encoding: str | None
) -> Iterator[Record]:
    chosen, number = Columns.from_spec(rows.columns), rows.first
    classes = _class_names(schema, chosen.caption)
    for batch in batches:
        start, stop = max(0, rows.start - number), min(len(batch), rows.stop - number)
        for index, row in enumerate(batch.slice(start, max(0, stop - start)).to_pylist(), start=number + start):
            caption = row.get(chosen.caption)
            captions = columns.captions_of(classes.get(caption) if classes else caption, rows.path, encoding)
            for column in chosen.images.values():
                if isinstance(cell := row[column], dict):
                    cell = row[column] = cell.get("bytes") or cell.get("path") or cell.get("url")
                if isinstance(cell, bytes) and cell:
                    keep(f"{index}/{column}", cell)
                    row[column] = ImageRef(rows.path, rows.version, len(cell), part=f"{index}/{column}")
            yield chosen.record(rows.path, index, row, captions)
        number += len(batch)
        if number >= rows.stop:
            return


class Parquet(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        with ThreadPoolExecutor(32) as threads:
            parts = list(threads.map(self._scan_file, files))
        shards = [shard for part in parts for shard in part.shards]
        return replace(parts[0], shards=shards, captioned=any(part.captioned for part in parts))

    def _scan_file(self, entry: Entry) -> Contents:
        location = self.root / entry.path
        try:
            metadata = footer(location, entry.size, entry.version)
        except Unusable as error:
            raise JobError(f"{location} is {error}. Replace the file or move it out of the data.") from None
        schema = metadata.schema.to_arrow_schema()
        chosen = Columns.choose(schema.names, self.options, str(location), embedded(schema))
        sequential = any(column in embedded(schema) for column in chosen.images.values())
        most = _MAX_ROWS_WITH_BYTES if sequential else _MAX_ROWS_WITH_LINKS
        shards, first = [], 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            for start in range(first, first + group.num_rows, most):
                stop = min(start + most, first + group.num_rows)
                spec = Shard.pack(Rows(*entry, chosen.to_spec(), number, first, start, stop))
                size = group.total_byte_size * (stop - start) // group.num_rows
                shards.append(Shard(f"{entry.path}:{start}", stop - start, size, spec, sequential=sequential))
            first += group.num_rows
        return Contents(shards, chosen.caption is not None, columns=schema.names, remarks=[str(chosen)])

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        rows = Rows(*shard.spec)
        self.check_unchanged(rows.path, rows.version)
        location = self.root / rows.path
        metadata = footer(location, rows.size, rows.version)
        with location.open(rows.size, block_bytes=0) as file:
            # With a buffer size, a column is read page by page and never whole.
            reader = pq.ParquetFile(file, metadata=metadata, buffer_size=_READ_BYTES, pre_buffer=False)
            batch_size = max(1, min(1024, _READ_BYTES * shard.samples // max(1, shard.bytes)))
            wanted = [name for name in dict.fromkeys(rows.columns) if name]
            with damage_as("the row group is damaged"):
                batches = reader.iter_batches(batch_size, [rows.group], wanted, False)
                yield from records_of(reader.schema_arrow, batches, rows, keep, self.options.encoding)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[:3])

    def ids(self, shard: Shard) -> Iterator[str]:
        rows = Rows(*shard.spec)
        return (f"{rows.path}:{index}" for index in range(rows.start, rows.stop))

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        return True  # the name has the first row's number
