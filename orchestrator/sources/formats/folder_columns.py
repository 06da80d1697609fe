"""The columns of a folder's images: their metadata rows, and the JSON files beside them."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from orchestrator.errors import Unusable
from orchestrator.sources.base import Kept, ListingWarnings, Source
from orchestrator.sources.filtering.selection import Cells, Selection
from orchestrator.sources.formats import columns, metadata, values
from orchestrator.storage import Entry

_PROBES = 256
_NO_ROW = "images that data.filter leaves out, since they have no metadata row or JSON file"
_BROKEN = "images that data.filter leaves out, since their JSON file cannot be read"


class FolderColumns:
    def __init__(
        self, source: Source, selection: Selection, known: metadata.Metadata, beside: Mapping[str, Entry]
    ) -> None:
        """`beside` has the images' JSON files. They are read only for columns that no metadata file has."""
        self._source, self._selection, self._known = source, selection, known
        self._beside = {} if selection.has_seen_all else beside
        self._objects: dict[Entry, Cells] = {}

    def probe(self) -> None:
        """Show the selection the keys of some JSON files."""
        paths = list(self._beside)
        self._read_all(paths[:: len(paths) // _PROBES + 1])

    def choose(self, images: Sequence[Entry], warnings: ListingWarnings) -> tuple[list[Entry], Kept]:
        """An image is kept if one of its rows is, and loses the captions of its other rows."""
        paths = [one.path for one in images]
        self._read_all(paths)
        owners, rows = list[str](), list[Cells]()
        for path in paths:
            if path in self._beside and self._beside[path] not in self._objects:
                warnings.add(_BROKEN, self._beside[path].path, serious=True)
                continue
            owners += [path] * len(own := self._rows(path))
            rows += own
        verdicts: dict[str, list[bool]] = {}
        for path, verdict in zip(owners, self._selection.choose(rows, owners.__getitem__), strict=True):
            verdicts.setdefault(path, []).append(verdict)
        self._selection.outcome()
        for path, own_verdicts in verdicts.items():
            if not any(own_verdicts) and path not in self._known.rows and path not in self._beside:
                warnings.add(_NO_ROW, path)
            elif any(own_verdicts) and not all(own_verdicts) and path in self._known.captions:
                chosen = [row for row, verdict in zip(self._known.rows[path], own_verdicts, strict=True) if verdict]
                texts = {caption for row in chosen for caption in row.captions}
                self._known.captions[path] = [one for one in self._known.captions[path] if one in texts]
        kept = [one for one in images if any(verdicts.get(one.path, ()))]
        return kept, Kept(len(kept), len(images))

    def for_stages(self, path: str) -> dict[str, object]:
        """From its first row that the filter keeps. A column that the folder lacks is absent."""
        rows = self._rows(path)
        verdicts = self._selection.judge(rows)[0] if len(rows) > 1 else [True]
        at = verdicts.index(True) if True in verdicts else 0
        names = self._source.stage_columns
        names = [name for name in names if self._beside or columns.named(self._selection.names, name)]
        found = values.for_stages(self._object(path), names, None)
        for row in reversed(self._with_others(path, at)):
            own = [name for name in names if columns.named(row.cells, name)]
            found |= values.for_stages(row.cells, own, row.text_columns)
        return found

    def _with_others(self, path: str, at: int) -> list[metadata.Described]:
        """One of the image's rows, and after it those in other files."""
        rows = self._known.rows.get(path)
        return [rows[at], *(one for one in rows if one.table != rows[at].table)] if rows else []

    def _rows(self, path: str) -> list[Cells]:
        merged = [dict(self._object(path)) for _ in range(len(self._known.rows.get(path, ())) or 1)]
        for at, cells in enumerate(merged):
            for row in reversed(self._with_others(path, at)):
                cells.update(row.cells)
        return list(merged)

    def _object(self, path: str) -> Cells:
        if (file := self._beside.get(path)) is None:
            return {}
        if file not in self._objects:
            data = (self._source.root / file.path).read(0, values.MAX_JSON_BYTES + 1)
            if (found := values.json_object(data, self._source.options.encoding)) is None:
                raise Unusable(values.NO_OBJECT)
            self._objects[file] = self._selection.narrowed(found)
        return self._objects[file]

    def _read_all(self, paths: Sequence[str]) -> None:
        def read(path: str) -> None:
            with suppress(Unusable, FileNotFoundError):
                self._object(path)

        with ThreadPoolExecutor(32) as threads:
            each = map if self._source.root.is_local else threads.map
            for start in range(0, len(paths) if self._beside else 0, 4096):
                list(each(read, paths[start : start + 4096]))
