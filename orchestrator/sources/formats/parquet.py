"""Parquet files whose cells hold images, or their paths or URLs. A shard is a row group."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import JobError, Unusable
from orchestrator.sources.base import Contents, ImageRef, Keep, Kept, ListingWarnings, Record, Shard, Source, Version
from orchestrator.sources.filtering import syntax
from orchestrator.sources.filtering.row_groups import RowGroups
from orchestrator.sources.filtering.selection import pack_rows, require_for_stages, shard_bytes, unpack_rows
from orchestrator.sources.formats import arrow_types, cells, choice, columns, values
from orchestrator.sources.formats.arrow_types import embedded
from orchestrator.sources.formats.columns import Columns
from orchestrator.sources.images import arrays
from orchestrator.storage import Entry, Location

_READ_BYTES = 8 << 20
_LEAST_READ_BYTES = 1 << 16
_MAX_JOINED_BYTES = 1 << 30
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

Selected = Mapping[int, np.ndarray]
"""For each group in which the filter keeps rows, their numbers in it."""


class Rows(NamedTuple):
    """The spec of a shard."""

    path: str
    size: int
    version: str
    columns: Sequence[Any]
    group: int
    first: int
    """The number, in the file, of the group's first row."""
    start: int
    """The shard's rows, numbered in the file."""
    stop: int
    inline: bool = False
    """As `cells` means it."""
    kept: str = ""
    """Under a filter, which rows from `start` on, as `pack_rows` has them. They may reach into later groups."""

    def pack(self) -> bytes:
        return Shard.pack(self if self.kept else self[:-1] if self.inline else self[:-2])

    def numbers(self) -> np.ndarray:
        return self.start + unpack_rows(self.kept) if self.kept else np.arange(self.start, self.stop)


class Numbered(NamedTuple):
    batch: pa.RecordBatch
    top: int
    """The number of its first row in the file."""
    offsets: np.ndarray
    """Of the rows that are samples."""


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


def rows_of(batch: pa.RecordBatch, texts: Iterable[str | None] = ()) -> Iterator[cells.Row]:
    """`texts` are the columns to leave as Python has them, whatever their type."""
    found = (
        column.to_pylist() if field.name in texts else arrow_types.cells_of(column, field)
        for column, field in zip(batch.columns, batch.schema, strict=True)
    )
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*found, strict=True))


def first_rows(batch: pa.RecordBatch | None) -> list[cells.Row]:
    """To choose the columns by. What Python cannot hold, such as text that is not UTF-8, may be in an unused one."""
    with suppress(ValueError, OverflowError):
        return list(rows_of(batch.slice(0, choice.FIRST_ROWS))) if batch else []
    return []


def has_inline(batches: Iterable[pa.RecordBatch], most: int, reads_videos: bool) -> bool:
    """Whether the first `most` rows of columns of text hold an image."""
    found = (cell for batch in batches for row in rows_of(batch) for cell in row.values())
    texts = (
        one
        for cell in itertools.islice(found, most)
        for one in (cell.values() if isinstance(cell, dict) else cells.items_of(cell))
    )
    return any(isinstance(one, bytes) or (isinstance(one, str) and cells.is_inline(one, reads_videos)) for one in texts)


def wanted(rows: Rows, schema: pa.Schema) -> list[str]:
    """The columns to read. Pixels without a shape may have one beside them."""
    shape = columns.named(schema.names, "shape") if rows.inline else None
    return [name for name in dict.fromkeys([*Columns.from_spec(rows.columns).names, shape]) if name]


def _for_stages(source: Source, schema: pa.Schema) -> dict[str, str]:
    """The schema's name for each of the stages' columns that it has."""
    return {name: found for name in source.stage_columns if (found := columns.named(schema.names, name))}


def _taken(batch: pa.RecordBatch, offsets: np.ndarray) -> pa.RecordBatch:
    if offsets[-1] - offsets[0] + 1 == len(offsets):
        return batch.slice(offsets[0], len(offsets))
    try:
        return batch.take(offsets)
    except pa.ArrowNotImplementedError:  # for the view types
        return pa.concat_batches([batch.slice(at, 1) for at in offsets])


def records_of(
    source: Source, schema: pa.Schema, batches: Iterable[Numbered], rows: Rows, keep: Keep
) -> Iterator[Record]:
    chosen, file = Columns.from_spec(rows.columns), ImageRef(rows.path, rows.version)
    classes, names = arrow_types.class_names(schema, chosen.caption), wanted(rows, schema)
    staged = _for_stages(source, schema)
    for batch, top, offsets in batches:
        if not len(offsets):
            continue
        own = _taken(batch.select([at for at, name in enumerate(batch.schema.names) if name in names]), offsets)
        places = {name: batch.schema.names.index(column) for name, column in staged.items()}
        others = {name: _taken(batch.select([at]), offsets).column(0).to_pylist() for name, at in places.items()}
        for at, (index, row) in enumerate(zip((top + offsets).tolist(), rows_of(own, [chosen.caption]), strict=True)):
            caption: Any = row.get(chosen.caption or "")
            caption = classes.get(caption) if classes else caption
            captions = columns.captions_of(caption, rows.path, source.options.encoding)
            taken = cells.take_images(row, used := chosen.for_row(row), file, index, keep, rows.inline)
            record = used.record(rows.path, index, taken, captions)
            if source.stages:
                record = record._replace(columns={name: values.plain(found[at]) for name, found in others.items()})
            yield record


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


def _tops(metadata: pq.FileMetaData) -> list[int]:
    """The number of each group's first row, and of all rows."""
    return [0, *itertools.accumulate(metadata.row_group(at).num_rows for at in range(metadata.num_row_groups))]


def _group_bytes(group: pq.RowGroupMetaData, chosen: Columns, inline: bool) -> int:
    """Pixels are kept at a byte each, however well they were packed."""
    return int(max(group.total_byte_size, _size(group, chosen.images.values()).values if inline else 0))


class _Piece(NamedTuple):
    """Some rows of one group."""

    group: int
    offsets: range | np.ndarray
    bytes: int
    group_bytes: int
    group_rows: int


def _joined(pieces: Iterable[_Piece], most: int) -> Iterator[list[_Piece]]:
    """What a filter leaves of neighbouring groups, up to the rows of one, so that a window has its usual samples."""
    run, rows, read = list[_Piece](), 0, 0
    for piece in pieces:
        rows, read = rows + len(piece.offsets), read + piece.group_bytes
        if run and (rows > min(most, piece.group_rows) or read > _MAX_JOINED_BYTES):
            yield run
            run, rows, read = [], len(piece.offsets), piece.group_bytes
        run.append(piece)
    if run:
        yield run


def _batches(file: BinaryIO, metadata: pq.FileMetaData, rows: Rows, names: Sequence[str]) -> Iterator[Numbered]:
    """Only the groups with a row of the shard are read, and each only up to the last of those."""
    numbers, top = rows.numbers(), rows.first
    for number in range(rows.group, metadata.num_row_groups):
        group = metadata.row_group(number)
        if len(own := numbers[slice(*numbers.searchsorted([top, top + group.num_rows]))] - top):
            size, buffer = max(1, _group_bytes(group, Columns.from_spec(rows.columns), rows.inline)), _READ_BYTES
            if rows.kept and own[-1] + 1 < group.num_rows:  # what is read beyond that row is wasted
                buffer = min(buffer, max(_LEAST_READ_BYTES, size // 16))
            count = max(1, min(_MAX_INLINE_BATCH if rows.inline else 1024, buffer * group.num_rows // size))
            start = 0
            for batch in _reader(file, metadata, buffer).iter_batches(count, [number], names, False):
                yield Numbered(batch, top + start, own[slice(*own.searchsorted([start, start + len(batch)]))] - start)
                if (start := start + len(batch)) > own[-1]:
                    break
        if (top := top + group.num_rows) >= rows.stop:
            return


class Parquet(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        # Choosing may read a page of images, so the first file chooses for all that have its columns.
        schema = self._footer(files[0]).schema.to_arrow_schema()
        first_rows, damaged = functools.cache(lambda: self._first_rows(files[0])), list[str]()
        first = schema, choice.choose(self, files[0].path, schema.names, first_rows, embedded(schema))
        # To look at the cells costs a page of them, so only where choosing has done so or a name suggests videos.
        if first_rows.cache_info().currsize or not columns.FOR_VIDEOS.isdisjoint(map(columns.plain, schema.names)):
            choice.remark_on_videos(self, files[0].path, first[1].image, first_rows(), warnings)
        with ThreadPoolExecutor(32) as threads, ThreadPoolExecutor(32) as for_groups:
            select = functools.partial(self._select, threads=for_groups, damaged=damaged)
            parts = list(threads.map(functools.partial(self._scan_file, first=first, select=select), files))
        for name in sorted(damaged):
            warnings.add(
                "row groups that are left out, since the columns of data.filter are damaged", name, serious=True
            )
        shards = [shard for part in parts for shard in part.shards]
        total = sum(part.kept.rows for part in parts if part.kept)
        kept = Kept(sum(shard.samples for shard in shards), total) if self.options.filter else None
        return replace(parts[0], shards=shards, captioned=any(part.captioned for part in parts), kept=kept)

    def _select(self, entry: Entry, metadata: pq.FileMetaData, threads: Executor, damaged: list[str]) -> Selected:
        groups = RowGroups(syntax.parse(self.options.filter), metadata, str(self.root / entry.path))

        def kept_in(number: int) -> np.ndarray:
            try:
                with (self.root / entry.path).open(entry.size, block_bytes=0) as file, damage_as(""):
                    return groups.kept(file, number)
            except Unusable:
                damaged.append(f"{number} of {entry.path}")
                return np.zeros(0, int)

        numbers = groups.candidates()
        return {number: kept for number, kept in zip(numbers, threads.map(kept_in, numbers), strict=True) if len(kept)}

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
        column = choice.by_name(self._footer(entry).schema.to_arrow_schema().names, self.options)
        return any(choice.holds_sample(row.get(column), row, self.options) for row in self._first_rows(entry))

    def _is_inline(
        self, entry: Entry, groups: Mapping[int, pq.RowGroupMetaData], field: pa.Field, chosen: Columns
    ) -> bool:
        """Of text, the first rows are read, and the row group with the longest cells if those are long for links."""
        if (by_type := arrow_types.is_inline(field, field.name in chosen.lists)) is not None or not groups:
            return bool(by_type)
        means = {at: _size(group, [field.name]).bytes / max(1, group.num_rows) for at, group in groups.items()}
        if means[longest := max(means, key=means.__getitem__)] > _LONGEST_LINK:
            return True
        peeks = [(min(groups), _PEEKED_ROWS), *([(longest, sys.maxsize)] if means[longest] > _LONGEST_LINK / 8 else [])]
        return any(
            has_inline(self._peek(entry, at, [field.name], _MAX_INLINE_BATCH), most, self.options.reads_videos)
            for at, most in peeks
        )

    def _scan_file(
        self, entry: Entry, first: tuple[pa.Schema, Columns], select: Callable[[Entry, pq.FileMetaData], Selected]
    ) -> Contents:
        metadata, where = self._footer(entry), str(self.root / entry.path)
        schema = metadata.schema.to_arrow_schema()
        chosen = first[1] if schema.equals(first[0]) else self._choose(entry)
        arrow_types.refuse_pickles(schema, chosen.names, where)
        selected = select(entry, metadata) if self.options.filter else None
        numbers = range(metadata.num_row_groups) if selected is None else selected
        groups = {number: metadata.row_group(number) for number in numbers}
        fields = [field for field in schema if field.name in chosen.images.values()]
        for field in fields:
            faults = (_too_large(group, field.name) for group in groups.values() if group.num_rows)
            if fault := next(filter(None, faults), None):
                raise JobError(f"The column '{field.name}' of {where} {fault}.")
        inline = any(self._is_inline(entry, groups, field, chosen) for field in fields)
        sequential = inline or any(column in embedded(schema) for column in chosen.images.values())
        require_for_stages(self, schema.names, where, chosen.images.values() if sequential else ())
        most, tops = _MAX_ROWS_WITH_BYTES if sequential else _MAX_ROWS_WITH_LINKS, _tops(metadata)
        pieces = []
        for number, group in groups.items():
            own = range(group.num_rows) if selected is None else selected[number]
            total = _group_bytes(group, chosen, inline)
            for start in range(0, len(own), most):
                offsets = own[start : start + most]
                pieces.append(_Piece(number, offsets, total * len(offsets) // group.num_rows, total, group.num_rows))
        shards = []
        for run in ([piece] for piece in pieces) if selected is None else _joined(pieces, most):
            top, size = tops[run[0].group], sum(piece.bytes for piece in run)
            start, stop = top + int(run[0].offsets[0]), tops[run[-1].group] + int(run[-1].offsets[-1]) + 1
            rows = Rows(*entry, chosen.to_spec(), run[0].group, top, start, stop, inline)
            if selected is not None:
                kept = np.concatenate([np.add(piece.offsets, tops[piece.group] - start) for piece in run])
                rows, size = rows._replace(kept=pack_rows(kept)), shard_bytes(size, sum(one.group_bytes for one in run))
            samples = sum(len(piece.offsets) for piece in run)
            shards.append(Shard(f"{entry.path}:{start}", samples, size, rows.pack(), sequential=sequential))
        counts = Kept(sum(shard.samples for shard in shards), metadata.num_rows)
        return Contents(shards, chosen.caption is not None, columns=schema.names, remarks=[str(chosen)], kept=counts)

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        rows = Rows(*shard.spec)
        self.check_unchanged(rows.path, rows.version)
        location = self.root / rows.path
        metadata = footer(location, rows.size, rows.version)
        with location.open(rows.size, block_bytes=0) as file, damage_as("the row group is damaged"):
            schema = _reader(file, metadata, _READ_BYTES).schema_arrow
            names = list(dict.fromkeys([*wanted(rows, schema), *_for_stages(self, schema).values()]))
            yield from records_of(self, schema, _batches(file, metadata, rows, names), rows, keep)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[:3])

    def ids(self, shard: Shard) -> Iterator[str]:
        rows = Rows(*shard.spec)
        return (f"{rows.path}:{index}" for index in rows.numbers().tolist())

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        return shard.spec[9:] == other.spec[9:]  # the name has the first row's number
