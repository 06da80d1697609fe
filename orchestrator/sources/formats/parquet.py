"""Parquet files whose cells hold images, or their paths or URLs. A shard is a row group."""

import functools
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import JobError, Unusable
from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.formats import arrow_types, cells, choice, columns
from orchestrator.sources.formats.arrow_types import embedded
from orchestrator.sources.formats.columns import Columns
from orchestrator.sources.images import arrays
from orchestrator.storage import Entry, Location

_READ_BYTES = 8 << 20
# A larger row group is cut, to bound its index. Each piece reads the group from its start.
_MAX_ROWS_WITH_BYTES = 1 << 17
_MAX_ROWS_WITH_LINKS = 1 << 13
_MAX_INLINE_BATCH = 64  # equal cells are stored once, so a file's size does not tell how much a batch takes
_PEEKED_ROWS = 1024
_LONGEST_LINK = 4096
# A page is unpacked whole, and the footer tells only its column's size. A large column is refused where that shows
# cells that are huge, or that no image file packs down to.
_LARGE_COLUMN_BYTES = 384 << 20
_MAX_MEAN_CELL_BYTES = 128 << 20
_MAX_PACKING = 20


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
    inline: bool = False
    """As `cells` means it."""

    def pack(self) -> bytes:
        return Shard.pack(self if self.inline else self[:-1])


@contextmanager
def damage_as(reason: str) -> Iterator[None]:
    """pyarrow raises a bare OSError for damaged content too."""
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except MemoryError:  # the file may be sound, so to skip it would make the run depend on the machine
        raise JobError(
            "There is too little memory to read a part of the data. Write it with fewer rows to a page or a batch, "
            "or give the process more memory, then run the same command."
        ) from None
    except (pa.ArrowException, OSError) as error:
        raise Unusable(f"{reason} ({' '.join(str(error).split())})") from None


@functools.lru_cache(maxsize=64)
def footer(location: Location, size: int, version: str) -> pq.FileMetaData:
    with damage_as("not a readable Parquet file"), location.open(size, block_bytes=0) as file:
        return pq.read_metadata(arrow_types.PlainSchema(file))


def _class_names(schema: pa.Schema, column: str | None) -> dict[int, str]:
    """Hugging Face stores a ClassLabel as a number, and its names beside the schema."""
    try:
        return dict(enumerate(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]))
    except (KeyError, TypeError, ValueError):
        return {}


def rows_of(batch: pa.RecordBatch, texts: Iterable[str | None] = ()) -> Iterator[cells.Row]:
    """`texts` are the columns to leave as Python has them, whatever their type."""
    values = (
        column.to_pylist() if field.name in texts else arrow_types.cells_of(column, field)
        for column, field in zip(batch.columns, batch.schema, strict=True)
    )
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*values, strict=True))


def first_rows(batch: pa.RecordBatch | None) -> list[cells.Row]:
    """To choose the columns by. What Python cannot hold, such as text that is not UTF-8, may be in an unused one."""
    with suppress(ValueError, OverflowError):
        return list(rows_of(batch.slice(0, choice.FIRST_ROWS))) if batch else []
    return []


def has_inline(batches: Iterable[pa.RecordBatch], most: int) -> bool:
    """Whether the first `most` rows of columns of text hold an image."""
    found = (cell for batch in batches for row in rows_of(batch) for cell in row.values())
    texts = (
        one for cell in itertools.islice(found, most) for one in (cell.values() if isinstance(cell, dict) else [cell])
    )
    return any(isinstance(one, bytes) or (isinstance(one, str) and cells.is_inline(one)) for one in texts)


def wanted(rows: Rows, schema: pa.Schema) -> list[str]:
    """The columns to read. Pixels without a shape may have one beside them."""
    shape = columns.named(schema.names, "shape") if rows.inline else None
    return [name for name in dict.fromkeys([*rows.columns, shape]) if name]


def records_of(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], rows: Rows, keep: Keep, encoding: str | None
) -> Iterator[Record]:
    chosen, number, file = Columns.from_spec(rows.columns), rows.first, ImageRef(rows.path, rows.version)
    classes, names = _class_names(schema, chosen.caption), wanted(rows, schema)
    for batch in batches:
        start, stop = max(0, rows.start - number), min(len(batch), rows.stop - number)
        own = batch.select([at for at, name in enumerate(batch.schema.names) if name in names])
        for index, row in enumerate(rows_of(own.slice(start, max(0, stop - start)), [chosen.caption]), number + start):
            caption: Any = row.get(chosen.caption or "")
            captions = columns.captions_of(classes.get(caption) if classes else caption, rows.path, encoding)
            yield chosen.record(
                rows.path, index, cells.take_images(row, chosen, file, index, keep, rows.inline), captions
            )
        number += len(batch)
        if number >= rows.stop:
            return


class _Size(NamedTuple):
    """Of some columns in a row group."""

    packed: int
    bytes: int
    values: int


def _size(group: pq.RowGroupMetaData, names: Iterable[str]) -> _Size:
    starts = tuple(f"{name}." for name in names)
    chunks = [one for one in map(group.column, range(group.num_columns)) if f"{one.path_in_schema}.".startswith(starts)]
    packed, unpacked = (
        sum(one.total_compressed_size for one in chunks),
        sum(one.total_uncompressed_size for one in chunks),
    )
    return _Size(packed, unpacked, max((one.num_values for one in chunks), default=0))


def _too_large(group: pq.RowGroupMetaData, name: str) -> str | None:
    size = _size(group, [name])
    if size.values > (arrays.MAX_VALUES + 1) * group.num_rows:
        return f"is {arrays.TOO_MANY_VALUES}. Scale the images down, or store them as PNG or JPEG files' bytes"
    if size.bytes > max(_LARGE_COLUMN_BYTES, min(_MAX_MEAN_CELL_BYTES * group.num_rows, _MAX_PACKING * size.packed)):
        return (
            f"unpacks to {size.bytes >> 20:,} MB in one row group. Over {_LARGE_COLUMN_BYTES >> 20} MB, the limits are "
            f"{_MAX_MEAN_CELL_BYTES >> 20} MB a row and {_MAX_PACKING} times the stored size. "
            "Take the huge cells out, or write smaller row groups"
        )
    return None


def _reader(file: BinaryIO, metadata: pq.FileMetaData, buffer_bytes: int) -> pq.ParquetFile:
    # With a buffer size, a column is read page by page and never whole.
    return pq.ParquetFile(file, metadata=metadata, buffer_size=buffer_bytes, pre_buffer=False)


class Parquet(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        # Choosing may read a page of images, so the first file chooses for all that have its columns.
        schema = self._footer(files[0]).schema.to_arrow_schema()
        scan_file = functools.partial(self._scan_file, first=(schema, self._choose(files[0])))
        with ThreadPoolExecutor(32) as threads:
            parts = list(threads.map(scan_file, files))
        shards = [shard for part in parts for shard in part.shards]
        return replace(parts[0], shards=shards, captioned=any(part.captioned for part in parts))

    def _footer(self, entry: Entry) -> pq.FileMetaData:
        location = self.root / entry.path
        try:
            return footer(location, entry.size, entry.version)
        except Unusable as error:
            raise JobError(f"{location} is {error}. Replace the file or move it out of the data.") from None

    def _peek(self, entry: Entry, group: int, names: Sequence[str], batch_size: int) -> Iterator[pa.RecordBatch]:
        """Damage ends it, and is reported when the shard is read."""
        with (self.root / entry.path).open(entry.size, block_bytes=0) as file, suppress(Unusable), damage_as(""):
            yield from _reader(file, self._footer(entry), 1 << 20).iter_batches(batch_size, [group], names, False)

    def _choose(self, entry: Entry) -> Columns:
        schema = self._footer(entry).schema.to_arrow_schema()
        return choice.choose(self, entry.path, schema.names, lambda: self._first_rows(entry), embedded(schema))

    def _first_rows(self, entry: Entry) -> list[cells.Row]:
        metadata = self._footer(entry)
        if not metadata.num_rows or not (group := metadata.row_group(0)).num_rows:
            return []
        fields = filter(arrow_types.may_hold_images, metadata.schema.to_arrow_schema())
        names = [one.name for one in fields if not _too_large(group, one.name)]
        size = _size(group, names)
        count = max(1, min(choice.FIRST_ROWS, _READ_BYTES * group.num_rows // max(1, size.bytes, size.values)))
        return first_rows(next(self._peek(entry, 0, names, count), None))

    def holds_images(self, entry: Entry) -> bool:
        """Whether the column that its names suggest has images, and not links."""
        column = columns.image_column(self._footer(entry).schema.to_arrow_schema().names, self.options.image_column, "")
        return any(cells.image_in(row.get(column), row) for row in self._first_rows(entry))

    def _is_inline(self, entry: Entry, groups: Sequence[pq.RowGroupMetaData], field: pa.Field) -> bool:
        """Of text, the first rows are read, and the row group with the longest cells if those are long for links."""
        if (by_type := arrow_types.is_inline(field)) is not None or not groups:
            return bool(by_type)
        means = [_size(group, [field.name]).bytes / max(1, group.num_rows) for group in groups]
        if max(means) > _LONGEST_LINK:
            return True
        longest = [(means.index(max(means)), sys.maxsize)] if max(means) > _LONGEST_LINK / 8 else []
        peeks = [(0, _PEEKED_ROWS), *longest]
        return any(has_inline(self._peek(entry, at, [field.name], _MAX_INLINE_BATCH), most) for at, most in peeks)

    def _scan_file(self, entry: Entry, first: tuple[pa.Schema, Columns]) -> Contents:
        metadata, where = self._footer(entry), str(self.root / entry.path)
        schema = metadata.schema.to_arrow_schema()
        chosen = first[1] if schema.equals(first[0]) else self._choose(entry)
        arrow_types.refuse_pickles(schema, chosen.to_spec(), where)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        fields = [field for field in schema if field.name in chosen.images.values()]
        for field in fields:
            if fault := next(filter(None, (_too_large(group, field.name) for group in groups if group.num_rows)), None):
                raise JobError(f"The column '{field.name}' of {where} {fault}.")
        inline = any(self._is_inline(entry, groups, field) for field in fields)
        sequential = inline or any(column in embedded(schema) for column in chosen.images.values())
        most = _MAX_ROWS_WITH_BYTES if sequential else _MAX_ROWS_WITH_LINKS
        shards, top = [], 0
        for number, group in enumerate(groups):
            # Pixels are kept at a byte each, however well they were packed.
            total = max(group.total_byte_size, _size(group, chosen.images.values()).values if inline else 0)
            for start in range(top, top + group.num_rows, most):
                stop = min(start + most, top + group.num_rows)
                spec = Rows(*entry, chosen.to_spec(), number, top, start, stop, inline).pack()
                size = total * (stop - start) // group.num_rows
                shards.append(Shard(f"{entry.path}:{start}", stop - start, size, spec, sequential=sequential))
            top += group.num_rows
        return Contents(shards, chosen.caption is not None, columns=schema.names, remarks=[str(chosen)])

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        rows = Rows(*shard.spec)
        self.check_unchanged(rows.path, rows.version)
        location = self.root / rows.path
        metadata = footer(location, rows.size, rows.version)
        with location.open(rows.size, block_bytes=0) as file:
            reader, most = _reader(file, metadata, _READ_BYTES), _MAX_INLINE_BATCH if rows.inline else 1024
            batch_size = max(1, min(most, _READ_BYTES * shard.samples // max(1, shard.bytes)))
            with damage_as("the row group is damaged"):
                batches = reader.iter_batches(batch_size, [rows.group], wanted(rows, reader.schema_arrow), False)
                yield from records_of(reader.schema_arrow, batches, rows, keep, self.options.encoding)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[:3])

    def ids(self, shard: Shard) -> Iterator[str]:
        rows = Rows(*shard.spec)
        return (f"{rows.path}:{index}" for index in range(rows.start, rows.stop))

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        return True  # the name has the first row's number
