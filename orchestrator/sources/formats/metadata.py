"""Metadata files, such as those of Hugging Face's imagefolder layout, matched to the images of a folder or a tar."""

import io
import itertools
import posixpath
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator import registry, text
from orchestrator.errors import JobError, Unusable
from orchestrator.job import DataSet
from orchestrator.sources import pairs
from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.filtering.selection import Cells, Selection
from orchestrator.sources.formats import (
    columns,
    companions,
    compressed,
    documents,
    line_lists,
    paths,
    rows,
    values,
    video_columns,
)
from orchestrator.sources.formats.cells import is_inline
from orchestrator.sources.formats.matching import Matches
from orchestrator.storage import Entry

_NAMES = {
    f"metadata{suffix}{packed}" for suffix in (*rows.SUFFIXES, ".parquet") for packed in ("", *registry.COMPRESSIONS)
}
_CAPTION_WORDS = re.compile(r"caption|prompt|meta|descri|text|tags")
_FOR_NAMES = re.compile(r"(id|identifier|name|key|stem|file|path)$")
_FIRST_ROWS = 1000
_MAX_FRUITLESS = 32
UNREAD = "ignored tables, which are read if named metadata.csv, .jsonl or .parquet"
BESIDE_TARS = "tables beside tars, which are not read (put one inside each tar, or unpack the tars)"
_DISPUTED = (
    "images that get no caption, since two files give different ones (remove one, or name the right one metadata)"
)

Table = tuple[list[str], Iterable[rows.Row]]


class Declared(Entry):
    """A metadata file by the word of a data set's card, whatever its name."""


class Chosen(Declared):
    """A metadata file that is `data.path` itself, so that only the images which it describes are samples."""


def is_metadata(entry: Entry) -> bool:
    return isinstance(entry, Declared) or entry.path.rpartition("/")[2].lower() in _NAMES


def is_table(path: str) -> bool:
    """Whether a file of another name might describe images too."""
    return compressed.plain_name(path).endswith((*rows.SUFFIXES, ".json"))


def is_named_for_captions(path: str) -> bool:
    return is_table(path) and _CAPTION_WORDS.search(path.rpartition("/")[2].lower()) is not None


class Described(NamedTuple):
    """A row, with the cells that the filter or a stage takes."""

    table: str
    cells: Cells
    captions: Sequence[str]
    text_columns: Collection[str] | None
    """As `values.for_stages` takes them."""


@dataclass
class Metadata:
    """Keyed by the images' listed paths."""

    captions: dict[str, list[str]] = field(default_factory=dict)
    recoded: dict[str, str] = field(default_factory=dict)
    """As `Record.recoded`."""
    paired: dict[str, dict[str, Entry]] = field(default_factory=dict)
    """For each of `PAIRED_FIELDS` that a column names, the images' partners."""
    named: dict[str, Matches] = field(default_factory=dict)
    """Likewise for references and the mask, whose files may be unlisted or missing."""
    companions: set[str] = field(default_factory=set)
    """Images that a column for images names, such as conditioning images. They are not samples."""
    mentioned: set[str] = field(default_factory=set)
    """Images that any other column names. They are samples only with a caption of their own."""
    columns: list[str] = field(default_factory=list)
    rows: dict[str, list[Described]] = field(default_factory=dict)
    """Only for a job that uses columns."""
    partners: set[str] = field(default_factory=set)
    """What any row gives as a reference or a mask."""

    def set_apart(
        self, images: Iterable[str], claimed: set[str], captioned: Container[str]
    ) -> tuple[set[str], set[str]]:
        """The images that are references or masks, and the strays among them.

        A stray has no row, and lies in a folder with those that a column names. If samples lie there too, it also has
        no caption. An image with a row stays a sample, since one edit's result may be the next one's reference.
        """
        described = {path for found in self.named.values() for path in (*found.files, *found.faults)}
        folders = {posixpath.dirname(path) for path in self.partners}
        among = {path for path in (images if folders else ()) if posixpath.dirname(path) in folders}
        mixed, unnamed = {posixpath.dirname(path) for path in among & described}, among - described - self.partners
        strays = {path for path in unnamed - claimed if path not in captioned or posixpath.dirname(path) not in mixed}
        return claimed | strays | (self.partners - described), strays

    def matches(self, paired: str, present: Container[str], strays: Collection[str]) -> Matches:
        """One of `named`, without the files that are not `present`."""
        named, noun = self.named[paired], pairs.noun_of(paired)
        found = Matches({}, named.faults, remarks=named.remarks)
        found.remarks[pairs.UNMATCHED].update(strays)
        for sample, files in named.files.items():
            if gone := next((path for path in files if path not in present), None):
                found.lost[sample] = Unusable(f"its {noun} {_shown(gone)} is missing", heading=f"its {noun} is missing")
            elif files and sample not in named.faults:
                found.files[sample] = files
        return found


class Tables:
    """Reads tables about `files`, whose paths are relative to the address `root`."""

    def __init__(
        self,
        root: str,
        files: Mapping[str, Entry],
        locate: Callable[[str], compressed.File],
        options: DataSet,
        selection: Selection,
        claimed: Container[str] = (),
    ) -> None:
        """`claimed` are references and masks by their names, so a row that is in doubt does not mean those."""
        self._selection, self._claimed = selection, claimed
        self._files, self._locate, self._options = files, locate, options
        self._find, self._is_sample = paths.Finder(root, files, options), paths.sample_test(options)

    def read(self, tables: Sequence[Entry], warnings: ListingWarnings) -> Metadata:
        """Files that can only be metadata, so that a fault in one is an error."""
        metadata, described_in = Metadata(), dict[str, str]()
        plain = {entry.path.lower() for entry in tables}
        for table in tables:
            if (name := compressed.plain_name(table.path)) != table.path.lower() and name in plain:
                warnings.add("ignored compressed metadata files that lie beside the plain one", table.path)
                continue
            for path in self._add(metadata, table.path, self._table(table.path), warnings):
                if len(tables) > 1 and described_in.setdefault(path, table.path) != table.path:
                    warnings.add("images that two metadata files describe, which get the captions of both", path)
        metadata.companions -= metadata.captions.keys()
        return metadata

    def guess(self, tables: Sequence[Entry], captioned: Collection[str], warnings: ListingWarnings) -> Metadata:
        """What `metadata.json` and tables of any name say of the images that are not `captioned` yet."""
        metadata, fruitless = Metadata(), 0
        given_by: dict[str, str] = {}
        for table in sorted((entry.path for entry in tables), key=lambda path: (_remoteness(path), path)):
            found = self._try(table, bool(captioned), warnings) if fruitless < _MAX_FRUITLESS else None
            if found is None:
                fruitless += 1
                warnings.add(UNREAD, table, about_captions=True)
                continue
            metadata.columns += [name for name in found.columns if name not in metadata.columns]
            metadata.mentioned |= (found.companions | found.mentioned) - found.captions.keys()
            for path, own in found.rows.items():
                metadata.rows.setdefault(path, []).extend(own)
            for name, partners in found.paired.items():
                metadata.paired[name] = partners | metadata.paired.get(name, {})
            metadata.named = found.named | metadata.named
            metadata.partners |= found.partners
            for path, captions in found.captions.items():
                if not captions or path in captioned:
                    continue
                if (first := given_by.setdefault(path, table)) == table:
                    metadata.captions[path] = captions
                    metadata.recoded |= {path: table} if path in found.recoded else {}
                elif _remoteness(first) == _remoteness(table) and metadata.captions.get(path, captions) != captions:
                    del metadata.captions[path]
                    warnings.add(_DISPUTED, f"{path} in {first} and {table}", about_captions=True, serious=True)
        for table in sorted({given_by[path] for path in metadata.captions}):
            warnings.add("files that captions are taken from", table, serious=not is_named_for_captions(table))
        return metadata

    def _try(self, table: str, has_captions: bool, warnings: ListingWarnings) -> Metadata | None:
        found, is_named = Metadata(), _remoteness(table) == 0
        try:
            names, table_rows = self._table(table)
            first = list(itertools.islice(table_rows := iter(table_rows), _FIRST_ROWS))
            if not (names if _is_json(table) else self._describes_images(table, names, first)):
                return None
            has_partners = any(columns.named(names, column) for column in self._options.paired.values())
            has_partners |= bool(columns.of_pairs(names, self._options))
            if not (is_named or has_partners or columns.captions_in(names, self._options, table)):
                example = text.redact(f"{table} has {', '.join(names[:20])}")
                warnings.add("tables without captions (see data.caption_column)", example, about_captions=True)
                return None
            list(self._add(found, table, (names, itertools.chain(first, table_rows)), warnings))
        except JobError as error:
            if is_named and not has_captions and self._options.default_caption is None:
                raise
            is_serious = is_named_for_captions(table)
            warnings.add("tables that cannot be read", text.redact(str(error)), about_captions=True, serious=is_serious)
            return None
        return found

    def _add(self, metadata: Metadata, table: str, content: Table, warnings: ListingWarnings) -> Iterator[str]:
        """Yields each image that it has added."""
        (names, table_rows), options, where = content, self._options, str(self._locate(table))
        if not names:
            warnings.add("empty metadata files", table)
            return
        metadata.columns += [name for name in names if name not in metadata.columns]
        first = list(itertools.islice(table_rows := iter(table_rows), _FIRST_ROWS))
        image, still = self._video_columns(table, names, first) or (
            self._image_column(table, names, first, where),
            None,
        )
        caption, named = columns.captions_in(names, options, where), columns.of_pairs(names, options)
        for name in columns.fields_in(named):
            metadata.named.setdefault(name, Matches())
        single = options.paired_images
        paired = {name: column for name, wanted in single.items() if (column := columns.named(names, wanted))}
        others = [name for name in names if name != image and columns.plain(name).endswith(("filename", "image"))]

        def own(row: rows.Row) -> object:
            cell = _cell(row, image)
            return _cell(row, still) if still and columns.is_empty(cell) else cell

        partners = [(metadata.paired.setdefault(name, {}), column) for name, column in paired.items()]
        if moved := self._moved(table, list(map(own, first))):
            first += table_rows  # the first rows may be those of another split
            moved = self._moved(table, list(map(own, first)))
        if moved:
            example = f"{table}: '{moved[0]}' is read as '{moved[1]}'"
            warnings.add("metadata files whose images are found in another folder", example)

        is_csv = self._selection and compressed.plain_name(table).endswith((".csv", ".tsv"))
        text_columns = values.text_columns(row.cells for row in first) if is_csv else None

        def find(cell: object) -> Sequence[str]:
            return self._find(cell, table, moved)

        for row in itertools.chain(first, table_rows):
            described = find(own(row))
            if named:  # a row far down may have a further numbered reference
                late = sorted(row.cells.keys() - names)
                used = columns.of_pairs([*names, *late], options) if late else named
                self._add_pairs(metadata, table, moved, row, used, described)
            if not described:
                warnings.add("metadata rows that match no file", f"{table}: {_shown(own(row))}", True)
                continue
            found = columns.captions_of(_cell(row, caption), table, options.encoding, row.recoded)
            if found.skipped:
                raise JobError(f"{where} describes {described[0]}, but {found.skipped}.")
            metadata.companions.update(path for name in others for path in find(_cell(row, name)))
            rest = [cell for name, cell in row.cells.items() if name != image and name != caption]
            metadata.mentioned.update(path for cell in _file_names(rest, self._is_sample) for path in find(cell))
            for path in described:
                if self._selection:
                    cells = self._selection.narrowed(row.cells)
                    metadata.rows.setdefault(path, []).append(Described(table, cells, found.texts, text_columns))
                if found.recoded:
                    metadata.recoded[path] = found.recoded
                known = metadata.captions.setdefault(path, [])
                known += [one for one in found.texts if one not in known]
                for images, column in partners:
                    for partner in find(_cell(row, column))[:1]:
                        metadata.companions.add(partner)
                        images[path] = self._files[partner]
                yield path

    def _add_pairs(
        self,
        metadata: Metadata,
        table: str,
        moved: tuple[str, str] | None,
        row: rows.Row,
        paired: Mapping[str, str],
        described: Sequence[str],
    ) -> None:
        """The references and the mask that a row gives its images."""

        def files_of(cell: object) -> Sequence[str]:
            if not isinstance(name := paths.name_in(cell), str) or is_inline(name):
                raise Unusable("a cell for its references or its mask names no one file")
            found = self._find(name, table) or [one for one in self._find(name, table, moved) if one not in described]
            path = columns.path_of(name, table)
            if not found and (path.lower().startswith(("http://", "https://")) or text.redact(path) != path):
                raise Unusable("its row has a URL for a reference or a mask. For those, give the table as data.path")
            return found or [path]

        cells = {column: _cell(row, column) for column in paired.values()}
        for name in columns.fields_in(paired):
            matches, noun = metadata.named.setdefault(name, Matches()), pairs.noun_of(name)
            try:
                found = [files_of(cell) for cell in columns.references_in(cells, paired, name)]
                if len(found) > 1 and not pairs.is_reference(name):
                    raise Unusable("its row names several masks")
            except Unusable as error:
                matches.faults |= dict.fromkeys(described, error)
                continue
            metadata.partners.update(files := [path for alike in found for path in alike])
            if not described:
                matches.remarks[pairs.UNMATCHED].update(path for path in files if path in self._files)
            elif alike := next((alike for alike in found if len(alike) > 1), None):
                matches.refuse(described, alike, noun, f"it could be {' or '.join(alike[:3])}")
            for path in described:
                if (earlier := matches.files.setdefault(path, files)) != files:
                    why = "its rows name different ones. To train on each row, give the table as data.path"
                    matches.refuse([path], [_shown(one) for one in (*earlier, *files)], noun, why)

    def _video_columns(
        self, table: str, names: Sequence[str], first: Sequence[rows.Row]
    ) -> video_columns.Choice | None:
        if self._options.image_column or not self._options.reads_videos:
            return None

        def has_video(column: str) -> bool:
            return any(map(paths.is_video, self._files_in(table, column, first)))

        cells = [row.cells for row in first]
        return video_columns.choose(names, cells, self._options, str(self._locate(table)), has_video)

    def _image_column(self, table: str, names: Sequence[str], first: Sequence[rows.Row], where: str) -> str:
        if not self._options.image_column and (paired := columns.of_pairs(names, self._options).values()):
            names = [name for name in names if name not in paired]
        try:
            return columns.image_column(names, self._options.image_column, where)
        except JobError:
            # Data sets of pairs call the picture `target` or `edited_image`.
            pictures = [name for name in names if companions.names_a_picture(name)]
            if self._options.image_column or not columns.FOR_IMAGES.isdisjoint(map(columns.plain, names)):
                raise
            # Catalogues have an `id` or a `name`, which only its cells show to be the file's.
            free = (name for name in names if not companions.is_for_companions(name))
            likely = (name for name in free if _FOR_NAMES.search(columns.plain(name)))
            if len(found := pictures or [name for name in likely if self._names_images(table, name, first)]) != 1:
                raise
            return found[0]

    def _moved(self, table: str, cells: Sequence[object]) -> tuple[str, str] | None:
        if any(self._find(cell, table) for cell in cells):
            return None
        return self._find.moved_folder(
            cells,
            table,
            lambda path: path not in self._claimed and not companions.is_for_companions(path.rpartition("/")[0]),
        )

    def _describes_images(self, table: str, names: Sequence[str], first: Sequence[rows.Row]) -> bool:
        with suppress(JobError):
            chosen = self._video_columns(table, names, first) or [self._image_column(table, names, first, table)]
            return any(self._names_images(table, column, first) for column in chosen if column)
        return False

    def _names_images(self, table: str, column: str, first: Sequence[rows.Row]) -> bool:
        return any(map(self._is_sample, self._files_in(table, column, first)))

    def _files_in(self, table: str, column: str, first: Sequence[rows.Row]) -> Iterator[str]:
        moved = self._moved(table, cells := [_cell(row, column) for row in first])
        return (path for cell in cells for path in self._find(cell, table, moved))

    def _table(self, table: str) -> Table:
        """JSON that describes no listed image has no columns."""
        file = self._locate(table)
        if self._options.reads_videos and (lists := line_lists.partners(table, self._files)):
            return ["video", "prompt"], line_lists.read([table, *lists], self._locate, self._options.encoding)
        if compressed.plain_name(table).endswith(".parquet"):
            return _parquet(file, self._options)
        if not _is_json(table):
            layout = rows.layout_of(file, self._options)
            return [name for name in layout.names if name], rows.read(file, layout, self._options.encoding, 8 << 20)
        document, recoded = documents.load(file, self._options.encoding)
        for reading in documents.readings(document, self._options.image_column or "file_name"):
            bare = self._bare_column(table, [row.get(documents.BARE_TEXT) for row in reading[:_FIRST_ROWS]])
            for row in reading:
                if documents.BARE_TEXT in row:
                    row[bare] = row.pop(documents.BARE_TEXT)
            found = [rows.Row(row, recoded) for row in reading]
            names = list({name: None for row in reading[:_FIRST_ROWS] for name in row})
            # The folder may hold a few of the images that a file of captions describes.
            step = 1 if is_named_for_captions(table) else len(found) // _FIRST_ROWS + 1
            if self._describes_images(table, names, found[::step]):
                return names, found
        return [], []

    def _bare_column(self, table: str, cells: Sequence[object]) -> str:
        """Texts without a name may as well be hashes or addresses, which are single words."""
        texts = [one for cell in cells for one in columns.captions_of(cell, table, None).texts]
        prose = sum(" " in one or not one.isascii() for one in texts)
        is_caption = 2 * prose > len(texts) or (is_named_for_captions(table) and "://" not in "".join(texts[:1]))
        return self._options.caption_column or ("caption" if is_caption else "value")


def _is_json(table: str) -> bool:
    return compressed.plain_name(table).endswith(".json")


def _remoteness(table: str) -> int:
    """How far a name is from saying that its file holds captions."""
    if compressed.plain_name(table.rpartition("/")[2]) == "metadata.json":
        return 0
    return 1 if is_named_for_captions(table) else 2


def _cell(row: rows.Row, name: str | None) -> object:
    return row.cells.get(name if name in row.cells else columns.named(row.cells, name) or "") if name else None


def _file_names(cells: Iterable[object], is_sample: Callable[[str], bool], depth: int = 3) -> Iterator[str]:
    for cell in cells:
        if isinstance(cell, str) and is_sample(cell.strip()):
            yield cell
        elif isinstance(cell, list | dict) and depth:
            yield from _file_names(cell.values() if isinstance(cell, dict) else cell, is_sample, depth - 1)


def _shown(cell: object) -> str:
    """A listing is stored, so of an address it gets neither the password nor the query."""
    shown = whole = str(cell)
    if "//" in whole or "=" in whole:
        shown = re.split(r"[?#;]", whole, maxsplit=1)[0]
    if "//" in shown and "@" in whole:  # with the @ after the cut, all that is left may be a password
        shown = f"{shown.partition('//')[0]}//***" + "".join(shown.rpartition("@")[1:] if "@" in shown else ())
    return text.redact(shown[:1000])[:200]


def _parquet(file: compressed.File, options: DataSet) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from orchestrator.sources.formats.arrow_types import PlainSchema, refuse_pickles

    try:
        with file.open() if file.name.lower().endswith(".parquet") else io.BytesIO(documents.content(file)) as stream:
            footer = pq.read_metadata(PlainSchema(stream))  # so that no column is unpickled
            table = pq.ParquetFile(stream, metadata=footer).read(use_threads=False)
    except pa.ArrowException as error:
        raise JobError(f"{file} is not a readable Parquet file ({error}). Write it again or remove it.") from None
    chosen = {columns.plain(name) for name in (options.image_column, options.caption_column) if name}
    for_samples = columns.FOR_IMAGES.union(columns.FOR_VIDEOS if options.reads_videos else ())
    unset = (() if options.image_column else for_samples, () if options.caption_column else columns.FOR_CAPTIONS)
    used = chosen.union(*unset)
    refuse_pickles(table.schema, [name for name in table.column_names if columns.plain(name) in used], str(file))
    return table.column_names, (rows.Row(row) for batch in table.to_batches(4096) for row in batch.to_pylist())
