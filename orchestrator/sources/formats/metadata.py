"""The metadata files of Hugging Face's imagefolder layout, matched to the listed images."""

import posixpath
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.errors import JobError
from orchestrator.job import DataSet
from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.formats import columns, rows
from orchestrator.storage import Entry, Location

_NAMES = {f"metadata{suffix}" for suffix in (*rows.SUFFIXES, ".parquet")}


def is_metadata(path: str) -> bool:
    return path.rpartition("/")[2].lower() in _NAMES


def loosely(path: str) -> str:
    """A path as macOS and Windows compare it."""
    return unicodedata.normalize("NFC", path).casefold()


@dataclass
class Metadata:
    """Keyed by the images' listed paths."""

    captions: dict[str, list[str]] = field(default_factory=dict)
    recoded: dict[str, str] = field(default_factory=dict)
    """As `Record.recoded`."""
    paired: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """For each paired field that a column names, the images' partners."""
    companions: set[str] = field(default_factory=set)
    """Images that another column names, such as conditioning images. They are not samples."""
    columns: list[str] = field(default_factory=list)


class _Finder:
    """Finds the listed file that a cell means."""

    def __init__(self, root: Location, files: Mapping[str, Entry]) -> None:
        self._root, self._files = root, files
        self._loose: dict[str, str | None] = {}

    def __call__(self, cell: object, table: str) -> str | None:
        if not isinstance(cell, str) or not cell.strip():
            return None
        inside = f"{self._root.uri.rstrip('/')}/"
        tries = [
            posixpath.join(posixpath.dirname(table), cell),
            columns.path_of(cell, table).removeprefix(inside),
            columns.path_of(cell, ""),
        ]
        if exact := next((path for path in tries[:2] if path in self._files), None):
            return exact
        if not self._loose:
            for path in self._files:
                self._loose[loosely(path)] = None if loosely(path) in self._loose else path
        return next((found for path in tries if (found := self._loose.get(loosely(path)))), None)


def read(
    root: Location, tables: Sequence[Entry], files: Mapping[str, Entry], options: DataSet, warnings: ListingWarnings
) -> Metadata:
    metadata, find = Metadata(), _Finder(root, files)
    described_in: dict[str, str] = {}
    for table in tables:
        location = root / table.path
        names, table_rows = _table(location, table.size, options)
        if not names:
            warnings.add("empty metadata files", table.path)
            continue
        metadata.columns += [name for name in names if name not in metadata.columns]
        image = columns.image_column(names, options.image_column, str(location))
        caption = columns.caption_column(names, options.caption_column, str(location))
        paired = {name: column for name, where in options.paired.items() if (column := columns.named(names, where))}
        others = [name for name in names if name != image and columns.plain(name).endswith(("filename", "image"))]
        partners = [(metadata.paired.setdefault(name, {}), column) for name, column in paired.items()]
        for row in table_rows:
            if (path := find(_cell(row, image), table.path)) is None:
                example = f"{table.path}: {str(_cell(row, image))[:200]}"
                warnings.add("metadata rows that match no file", example, about_captions=True)
                continue
            if len(tables) > 1 and described_in.setdefault(path, table.path) != table.path:
                warnings.add("images that two metadata files describe, which get the captions of both", path)
            found = columns.captions_of(_cell(row, caption), table.path, options.encoding, row.recoded)
            if found.skipped:
                raise JobError(f"{location} describes {path}, but {found.skipped}.")
            if found.recoded:
                metadata.recoded[path] = found.recoded
            known = metadata.captions.setdefault(path, [])
            known += [one for one in found.texts if one not in known]
            metadata.companions.update(filter(None, (find(_cell(row, name), table.path) for name in others)))
            for images, column in partners:
                if partner := find(_cell(row, column), table.path):
                    metadata.companions.add(partner)
                    images[path] = files[partner]
    metadata.companions -= metadata.captions.keys()
    return metadata


def _cell(row: rows.Row, name: str | None) -> object:
    return row.cells.get(name if name in row.cells else columns.named(row.cells, name) or "") if name else None


def _table(location: Location, size: int, options: DataSet) -> tuple[list[str], Iterator[rows.Row]]:
    if not location.name.lower().endswith(".parquet"):
        layout = rows.layout_of(location, options)
        return [name for name in layout.names if name], rows.read(location, layout, options.encoding, 8 << 20)

    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with location.open(size) as file:
            table = pq.ParquetFile(file).read(use_threads=False)
    except pa.ArrowException as error:
        raise JobError(f"{location} is not a readable Parquet file ({error}). Write it again or remove it.") from None
    return table.column_names, (rows.Row(row) for batch in table.to_batches(4096) for row in batch.to_pylist())
