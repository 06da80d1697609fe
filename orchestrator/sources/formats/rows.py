"""Rows of CSV and JSON Lines files, however a spreadsheet or a script saved them. Cells stay text."""

import ast
import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from orchestrator import registry, text
from orchestrator.errors import JobError
from orchestrator.job import DataSet
from orchestrator.sources.formats import columns, compressed
from orchestrator.sources.formats.values import Number
from orchestrator.sources.images import as_text

MAX_LINE_CHARACTERS = 1 << 20
SUFFIXES = registry.TABLES
_HEAD_BYTES = 1 << 18
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # the mark of UTF-16 starts that of UTF-32
_NOT_CAPTIONS = ("filename", "image", "url", "path", *columns.FOR_VIDEOS - {"clip"})  # which may be CLIP's caption
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of such bytes
_DELIMITERS = ",;\t|"
_BARE_URL = re.compile(r"(?!.*\.([a-z]{3,4}|mp4)[,;|])https?://\S+", re.IGNORECASE)  # with no cell after its suffix
_LIST = re.compile(r"""\[(['"]).*['"]\]""", re.DOTALL)


class Row(NamedTuple):
    cells: dict[str, object]
    recoded: bool = False
    end: int = 0
    """The byte offset after it."""
    line: int = 0
    """Its last line's number."""


class Layout(NamedTuple):
    """How a file's rows are written. It is small, so a shard can carry it and start reading in the middle."""

    encoding: str
    """By which lines are cut: one of `_WIDE`, or `utf-8` for all others, whose lines are then decoded one by one."""
    delimiter: str
    """Empty for JSON Lines."""
    names: Sequence[str]
    start: int
    """Byte offset of the first row."""
    line: int
    """Lines before the first row."""


class _Lines:
    """A file's lines from the layout's start, with the position after the last one given."""

    def __init__(self, location: compressed.File, layout: Layout, encoding: str | None, block_bytes: int) -> None:
        self.location, self.layout, self._encoding, self._block_bytes = location, layout, encoding, block_bytes
        self.offset, self.number, self.last, self.recoded = layout.start, layout.line, "", False

    def __iter__(self) -> Iterator[str]:
        wide = self.layout.encoding in _WIDE
        errors = "replace" if wide else "surrogateescape"
        with (
            compressed.opened(self.location, self.offset, self._block_bytes) as binary,
            io.TextIOWrapper(binary, self.layout.encoding, errors, newline="") as file,
        ):
            while line := file.readline(as_text.MAX_CHARACTERS + 1):
                self.number += 1
                if len(line) > MAX_LINE_CHARACTERS and not as_text.fits(line, MAX_LINE_CHARACTERS):
                    limit = f"{MAX_LINE_CHARACTERS:,} characters, or {as_text.MAX_CHARACTERS:,} with images in base64"
                    raise self.error(f"is over the limit of {limit}. Shorten it, and write one row a line.")
                if self.number == 1 and "\0" in line[:2]:
                    raise self.error("has zero bytes, as UTF-16 does. Save it as UTF-8, or set data.encoding.")
                raw, recoded = line.encode(self.layout.encoding, errors), wide and not self._encoding
                if not wide and (self._encoding or (not line.isascii() and _NOT_UTF8.search(line))):
                    try:
                        line, recoded = text.read(raw, self._encoding)
                    except UnicodeError as error:
                        raise self.error(f"is {error}.") from None
                self.offset += len(raw)
                self.recoded |= recoded
                self.last = line.lstrip("\ufeff")
                yield self.last

    def error(self, message: str, number: int | None = None) -> JobError:
        return JobError(f"{self.location}, line {number or self.number}, {message}")


def _line_encoding(head: bytes, given: str | None) -> str:
    """Reading starts in the middle of a file, where no mark tells the byte order."""
    allowed = [name for name in _WIDE if not given or name.startswith(codecs.lookup(given).name)]
    marked = [name for name in allowed if head.startswith("\ufeff".encode(name))]
    return marked[0] if marked else allowed[0] if given and allowed else "utf-8"


def layout_of(location: compressed.File, options: DataSet) -> Layout:
    """Find the delimiter and the header."""
    with compressed.opened(location, block_bytes=4) as start:
        encoding = _line_encoding(start.read(4), options.encoding)
    whole = Layout(encoding, "", (), 0, 0)
    if compressed.plain_name(location.name).endswith((".jsonl", ".ndjson")):
        first = itertools.islice(read(location, whole, options.encoding), 1000)
        return whole._replace(names=list({name: None for row in first for name in row.cells}))

    lines = _Lines(location, whole, options.encoding, _HEAD_BYTES)
    top = [(line[: 1 << 16], lines.offset, lines.number) for line in itertools.islice(lines, 50) if line.strip()]
    if top and _BARE_URL.fullmatch(top[0][0].strip()):
        return Layout(encoding, "\t", ["url"], 0, 0)  # a bare list of addresses
    known = columns.KNOWN | {columns.plain(name) for name in (options.image_column, options.caption_column) if name}
    known |= columns.FOR_VIDEOS if options.reads_videos else set()
    best, layout = (-1, 0), Layout(encoding, ",", [], 0, 0)
    # The header is the first line that names the most known columns; a title above it names fewer.
    for (line, offset, number), delimiter in itertools.product(top, _DELIMITERS):
        cells = [cell.strip() for cell in next(csv.reader([line.strip("\r\n")], delimiter=delimiter), [])]
        found = len({columns.plain(cell) for cell in cells} & known)
        score = (min(found, 2), min(sum(map(bool, cells)), 2))
        if score > best:
            best, layout = score, Layout(encoding, delimiter, cells, offset, number)
    return layout


def read(
    location: compressed.File, layout: Layout, encoding: str | None, block_bytes: int = _HEAD_BYTES
) -> Iterator[Row]:
    """Each row that is not blank. `encoding` is `data.encoding`."""
    lines = _Lines(location, layout, encoding, block_bytes)
    for cells in _csv(lines) if layout.delimiter else _json(lines):
        yield Row(cells, lines.recoded, lines.offset, lines.number)
        lines.recoded = False


def _json(lines: _Lines) -> Iterator[dict[str, object]]:
    for line in lines:
        if not line.strip("\x1a \t\r\n"):
            continue
        try:
            row = json.loads(line, parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)
        except (ValueError, RecursionError) as error:
            row = getattr(error, "msg", "nested too deeply")
        if not isinstance(row, dict):
            detail = f" ({row})" if isinstance(row, str) else ""
            raise lines.error(f"is not a JSON object{detail}. Write one {{...}} a line.")
        yield row


def _csv(lines: _Lines) -> Iterator[dict[str, object]]:
    csv.field_size_limit(max(csv.field_size_limit(), as_text.MAX_CHARACTERS))
    names, delimiter = list(lines.layout.names), lines.layout.delimiter
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    while True:
        first = lines.number + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = _split_loosely(lines.last, delimiter) if lines.number == first else []
            if not cells or "".join(cells).count('"') % 2:
                fix = 'Put the whole cell in quotes and double the ones inside ("").'
                raise lines.error(f"opens a quotation that does not close where its cell ends. {fix}", first) from None
        if any(cell.strip() for cell in cells[width:]):
            # A hand-written file leaves the commas of its last column unquoted. Anywhere else they are ambiguous.
            rest = lines.last.partition(delimiter)[2]
            is_caption = width == len(names) == 2 and columns.plain(names[1]) not in _NOT_CAPTIONS
            if not is_caption or lines.number != first or rest.lstrip().startswith('"') or lines.last.startswith('"'):
                fix = f"Put cells that contain {delimiter!r} in quotes, and name every column."
                raise lines.error(f"has more cells than the {width} named columns. {fix}", first)
            cells = [cells[0], rest]
        if any(cell.strip("\x1a \t\xa0") for cell in cells) and [cell.strip() for cell in cells] != names:
            yield {name: _parse_list(cell) for name, cell in zip(names, cells, strict=False) if name}


def _parse_list(cell: str) -> str | list[str]:
    """pandas writes a list of captions as ['a cat', 'a pet']."""
    if _LIST.fullmatch(cell):
        with suppress(ValueError, SyntaxError, RecursionError):
            items = ast.literal_eval(cell)
            return items if isinstance(items, list) and all(isinstance(one, str) for one in items) else cell
    return cell


def _split_loosely(line: str, delimiter: str) -> list[str]:
    """A line whose quotation marks are part of its text, as in: a.png,"Open" sign."""
    if '\\"' in line:
        return next(csv.reader([line], delimiter=delimiter, escapechar="\\", skipinitialspace=delimiter != "\t"))
    cells = [cell.strip() for cell in line.split(delimiter)]
    return [cell[1:-1] if cell.count('"') == 2 and cell[0] == cell[-1] == '"' else cell for cell in cells]
