"""Rows of CSV and JSON Lines files, however a spreadsheet or a script saved them. Cells stay text."""

import ast
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.sources.formats import columns
from orchestrator.storage import Location

MAX_LINE_CHARACTERS = 1 << 20
SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
_HEAD_BYTES = 1 << 18
_DELIMITERS = ",;\t|"
_BARE_URL = re.compile(r"(?!.*\.[a-z]{3,4}[,;|])https?://\S+", re.IGNORECASE)  # with no second cell after its suffix
_LIST = re.compile(r"""\[(['"]).*['"]\]""", re.DOTALL)

Row = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """How a file's rows are written. It is small, so a shard can carry it and start reading in the middle."""

    encoding: str
    delimiter: str
    """Empty for JSON Lines."""
    names: Sequence[str]
    start: int
    """Byte offset of the first row."""
    line: int
    """Lines before the first row."""


class _Lines:
    """A file's lines from a byte offset, with the position after the last one given."""

    def __init__(self, location: Location, encoding: str, offset: int, number: int, block_bytes: int) -> None:
        file = location.open(block_bytes=block_bytes)
        file.seek(offset)
        self._errors = "surrogateescape" if encoding == "utf-8" else "replace"
        self._file = io.TextIOWrapper(file, encoding, self._errors, newline="")
        self._location, self._encoding = location, encoding
        self.offset, self.number, self.last = offset, number, ""

    def __enter__(self) -> "_Lines":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(MAX_LINE_CHARACTERS + 1):
            self.number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise JobError(
                    f"{self._location}, line {self.number}, is over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Shorten it, and write one row a line."
                )
            raw = line.encode(self._encoding, self._errors)
            self.offset += len(raw)
            try:
                self.last = text.mended(line, strict=True).lstrip("\ufeff")
            except UnicodeError as error:
                raise JobError(f"{self._location}, line {self.number}, is {error}.") from None
            yield self.last


def layout_of(location: Location, wanted: Sequence[str | None] = ()) -> Layout:
    """Find the encoding, the delimiter and the header. `wanted` are column names that the job gives."""
    head = location.read(0, 1024)
    encoding = text.encoding_of(head) or "utf-8"
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if head[0] == 0xFF else "-be"
    encoding = encoding.removesuffix("-sig")
    if location.name.lower().endswith((".jsonl", ".ndjson")):
        probe = Layout(encoding, "", (), 0, 0)
        names = {name: None for row, _, _ in itertools.islice(rows(location, probe), 1000) for name in row}
        return Layout(encoding, "", list(names), 0, 0)

    with _Lines(location, encoding, 0, 0, _HEAD_BYTES) as lines:
        top = [(line, lines.offset, lines.number) for line in itertools.islice(lines, 50) if line.strip()]
    if top and _BARE_URL.fullmatch(top[0][0].strip()):
        return Layout(encoding, "\t", ["url"], 0, 0)  # a bare list of addresses
    known = columns.KNOWN | {columns.plain(name) for name in wanted if name}
    best, layout = (-1, 0), Layout(encoding, ",", [], 0, 0)
    # The header is the first line that names the most known columns; a title above it names fewer.
    for (line, offset, number), delimiter in itertools.product(top, _DELIMITERS):
        cells = [cell.strip() for cell in next(csv.reader([line.strip("\r\n")], delimiter=delimiter), [])]
        found = len({columns.plain(cell) for cell in cells} & known)
        score = (min(found, 2), min(sum(map(bool, cells)), 2))
        if score > best:
            best, layout = score, Layout(encoding, delimiter, cells, offset, number)
    return layout


def rows(location: Location, layout: Layout, block_bytes: int = _HEAD_BYTES) -> Iterator[tuple[Row, int, int]]:
    """Each row that is not blank, with the byte offset and the line number at which it ends."""
    with _Lines(location, layout.encoding, layout.start, layout.line, block_bytes) as lines:
        for row in _delimited(lines, layout, location) if layout.delimiter else _json(lines, location):
            yield row, lines.offset, lines.number


def _json(lines: _Lines, location: Location) -> Iterator[Row]:
    for line in lines:
        if not line.strip("\x1a \t\r\n"):
            continue
        try:
            row = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
        except (ValueError, RecursionError) as error:
            row = getattr(error, "msg", "nested too deeply")
        if not isinstance(row, dict):
            detail = f" ({row})" if isinstance(row, str) else ""
            raise JobError(f"{location}, line {lines.number}, is not a JSON object{detail}. Write one {{...}} a line.")
        yield row


def _delimited(lines: _Lines, layout: Layout, location: Location) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    names, delimiter = list(layout.names), layout.delimiter
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    while True:
        first = lines.number + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = _unquoted(lines.last, delimiter) if lines.number == first else []
            if not cells or "".join(cells).count('"') % 2:
                raise JobError(
                    f"{location}, line {first}, opens a quotation that does not close where its cell ends. "
                    'Put the whole cell in quotes and double the ones inside ("").'
                ) from None
        if any(cell.strip() for cell in cells[width:]):
            # A hand-written file leaves the commas of its last column unquoted. Anywhere else they are ambiguous.
            rest = lines.last.partition(delimiter)[2]
            is_caption = width == len(names) == 2 and columns.plain(names[1]) not in (
                "filename",
                "image",
                "url",
                "path",
            )
            if not is_caption or lines.number != first or rest.lstrip().startswith('"') or lines.last.startswith('"'):
                raise JobError(
                    f"{location}, line {first}, has more cells than the {width} named columns. "
                    f"Put cells that contain {delimiter!r} in quotes, and name every column."
                )
            cells = [cells[0], rest]
        if any(cell.strip("\x1a \t\xa0") for cell in cells) and [cell.strip() for cell in cells] != names:
            yield {name: _listed(cell) for name, cell in zip(names, cells, strict=False) if name}


def _listed(cell: str) -> str | list[str]:
    """pandas writes a list of captions as ['a cat', 'a pet']."""
    if _LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError, RecursionError):
            items = ast.literal_eval(cell)
            return items if isinstance(items, list) and all(isinstance(one, str) for one in items) else cell
    return cell


def _unquoted(line: str, delimiter: str) -> list[str]:
    """A line whose quotation marks are part of its text, as in: a.png,"Open" sign."""
    if '\\"' in line:
        return next(csv.reader([line], delimiter=delimiter, escapechar="\\", skipinitialspace=delimiter != "\t"))
    cells = [cell.strip() for cell in line.split(delimiter)]
    return [cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell for cell in cells]
