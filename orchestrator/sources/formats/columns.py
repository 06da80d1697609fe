"""Which column of a table holds what, and how its cells become a record."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator import text
from orchestrator.errors import JobError, Unusable
from orchestrator.job import DataSet
from orchestrator.job.data import MASK
from orchestrator.sources import pairs
from orchestrator.sources.base import ImageRef, Record, by_name, by_position
from orchestrator.sources.formats.unread_videos import ONLY_VIDEOS
from orchestrator.storage import is_uri

# Within a group the names are equally likely, so two of them in one table are ambiguous.
_CAPTIONS = (("text", "caption", "prompt", "txt", "captions", "texts", "prompts"), ("description", "tags"))
_FILES = (
    ("filename",),
    ("image", "img", "jpg", "jpeg", "png", "webp", "imagebytes"),
    ("imagefilename", "imagepath", "imagefile", "imagename", "filepath", "file", "path"),
    ("imageurl", "imgurl"),
    ("url", "uri"),
)
_LISTS_OF_FILES = (("images", "imgs"), ("filenames", "imagepaths", "imagefiles", "imageurls"))
_VIDEOS = (
    ("video", "clip", "media", "mp4", "webm", "mov", "mkv", "gif", "videobytes"),
    ("videofilename", "videopath", "videofile", "videoname", "clippath", "mediapath", "mediafile"),
    ("videourl", "clipurl", "mediaurl", "contenturl"),
    ("videos",),
)
_INSTRUCTIONS = (("instruction", "editinstruction", "editprompt"),)
FOR_CAPTIONS = frozenset(name for group in _CAPTIONS for name in group)
FOR_IMAGES = frozenset(name for group in _FILES for name in group)
FOR_VIDEOS = frozenset(name for group in _VIDEOS for name in group)
KNOWN = FOR_CAPTIONS | FOR_IMAGES


def plain(name: str) -> str:
    """`File_Name`, `file name` and `fileName` are one column."""
    return re.sub(r"[\W_]+", "", name).lower()


def named(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((name for name in names if plain(name) == plain(wanted)), None)


def _require(names: Sequence[str], chosen: str, setting: str, where: str) -> str:
    if (found := named(names, chosen)) is None:
        raise JobError(f"{setting} is '{chosen}', but {where} has the columns {listed(names)}. Name one of them.")
    return found


def listed(names: Sequence[str]) -> str:
    """A table without a header has cells for names, and those may be whole images."""
    return ", ".join(name if len(name) <= 80 else f"{name[:20]}..." for name in names)


def _guess(names: Sequence[str], groups: Sequence[Sequence[str]], setting: str, where: str) -> str | None:
    for group in groups:
        matches = [name for name in names if plain(name) in group]
        if len(matches) > len(set(matches)):
            raise JobError(f"{where} has two columns called {matches[0]}. Rename one.")
        if len(matches) > 1:
            raise JobError(
                f"{where} has the columns {listed(names)}, and any of {', '.join(matches)} could be meant. "
                f"Choose with {setting}={matches[0]}."
            )
        if matches:
            return matches[0]
    return None


def caption_column(names: Sequence[str], chosen: str | None, where: str) -> str | None:
    setting = "data.caption_column"
    return _guess(names, _CAPTIONS, setting, where) if chosen is None else _require(names, chosen, setting, where)


def captions_in(names: Sequence[str], options: DataSet, where: str) -> str | None:
    """The caption column. Data sets of edits call it the instruction."""
    found = caption_column(names, options.caption_column, where)
    return found or (_guess(names, _INSTRUCTIONS, "data.caption_column", where) if options.references else None)


def of_pairs(names: Sequence[str], options: DataSet) -> dict[str, str]:
    """The columns that `data.references` and `data.mask` name, by field.

    For `control_path` they include `control_path_0`, `control_path_1` and so on, under `reference_0/0` and the like.
    """
    located, found = pairs.located(options), {}
    for field, wanted in located.items():
        # Hugging Face's imagefolder makes the feature `source` of the column `source_file_name`.
        spellings = (named(names, wanted + ending) for ending in ("", "_file_name", "_file_names"))
        if column := next(filter(None, spellings), None):
            found[field] = column
    taken = {*found.values(), *(named(names, one) for one in (options.image_column, options.caption_column) if one)}
    for field, wanted in located.items():
        if pairs.is_reference(field) and plain(wanted)[-1:].isalpha():
            pattern = re.compile(rf"{re.escape(plain(wanted))}([0-9]{{1,9}})(filename)?")
            ends = {name: pattern.fullmatch(plain(name)) for name in names if name not in taken}
            numbered = {int(match[1]): name for name, match in ends.items() if match}
            if min(numbered, default=0) <= 1:  # source_512 is no 512th
                found |= {f"{field}/{number}": numbered[number] for number in sorted(numbered)}
    return found


def fields_in(paired: Collection[str]) -> list[str]:
    """Of what `of_pairs` gave."""
    return list(dict.fromkeys(name.partition("/")[0] for name in paired))


def is_blank(cell: object) -> bool:
    return (
        cell is None or (isinstance(cell, str | bytes) and not cell.strip()) or (type(cell) is float and cell != cell)
    )


def is_empty(cell: object) -> bool:
    """Also of a struct or a list with nothing in it."""
    if isinstance(cell, Mapping | list):
        return all(map(is_empty, cell.values() if isinstance(cell, Mapping) else cell))
    return is_blank(cell)


def references_in(row: Mapping[str, object], paired: Mapping[str, str], field: str) -> list[object]:
    """The pictures that one item of `data.references` gives a row, from a list or from numbered columns."""
    places = ((name.partition("/"), column) for name, column in paired.items())
    numbered = {int(number or pairs.UNNUMBERED): column for (own, _, number), column in places if own == field}
    found: dict[int, list[object]] = {}
    for number, column in sorted(numbered.items()):
        items = list(cell) if isinstance(cell := row.get(column), list) else [cell]
        while items and is_blank(items[-1]):
            items.pop()
        if any(map(is_blank, items)):
            raise Unusable(f"the list in the row's '{column}' has an empty place")
        found |= {number: items} if items else {}
    pairs.check_numbers(found, first=0 if 0 in numbered else 1)
    return [one for items in found.values() for one in items]


def image_column(names: Sequence[str], chosen: str | None, where: str, embedded: Sequence[str] = ()) -> str:
    """`embedded` are the columns whose type can hold an image's bytes; they come before names and addresses."""
    setting = "data.image_column"
    if chosen is not None:
        return _require(names, chosen, setting, where)
    found = _guess(embedded, _FILES, setting, where) or _guess(names, _FILES, setting, where)
    found = found or _guess(embedded, [[plain(name) for name in embedded]], setting, where)
    found = found or _guess(names, _LISTS_OF_FILES, setting, where)
    if found is None and any(re.search(r"://|\.(jpe?g|png|webp|mp4|mov)$", name, re.IGNORECASE) for name in names):
        raise JobError(f"{where} starts with data, not with column names. Add a first line such as file_name,text.")
    if found is None:
        seen = "" if FOR_VIDEOS.isdisjoint(map(plain, names)) else f"; {ONLY_VIDEOS}"
        raise JobError(
            f"{where} has the columns {listed(names)}, and none is named like file_name, image or url{seen}. "
            f"Name the one with the images in {setting}."
        )
    return found


def video_column(names: Sequence[str], where: str) -> str:
    """Among those that have videos. Files come before addresses."""
    groups = (_VIDEOS[0], _FILES[0], _VIDEOS[1], *_FILES[1:3], *_VIDEOS[2:], *_FILES[3:], list(map(plain, names)))
    return _guess(names, groups, "data.image_column", where) or names[0]


class Captions(NamedTuple):
    """What a cell or a file says. The last two are as in `Record`."""

    texts: tuple[str, ...] = ()
    recoded: str | None = None
    skipped: str | None = None

    def add_to(self, record: Record) -> Record:
        return record._replace(captions=self.texts, recoded=self.recoded, skipped=self.skipped or record.skipped)


def captions_of(cell: object, file: str, encoding: str | None, recoded: bool = False) -> Captions:
    """None for a blank cell, and several for a list. `recoded` is for a cell whose `file` is already decoded."""
    try:
        found = [text.read(one, encoding) if isinstance(one, bytes) else (str(one), recoded) for one in _values(cell)]
    except UnicodeError as error:
        return Captions(skipped=f"its caption is {error}")
    texts = tuple(caption for one, _ in found if (caption := text.with_plain_newlines(one).strip()))
    return Captions(texts, file if texts and any(recoded for _, recoded in found) else None)


def file_captions(data: bytes, file: str, options: DataSet) -> Captions:
    whole = captions_of(data, file, options.encoding)
    if options.caption_lines and whole.texts:
        return captions_of(whole.texts[0].split("\n"), file, None, bool(whole.recoded))
    return whole


def _values(cell: object) -> Iterator[object]:
    if isinstance(cell, list | tuple):
        for item in cell:
            yield from _values(item)
    elif isinstance(cell, Mapping):
        yield from _values(next((cell[key] for key in cell if plain(key) in (*_CAPTIONS[0], "raw")), None))
    elif cell is not None and cell == cell:  # NaN is how pandas writes a blank
        yield cell


class Columns(NamedTuple):
    """The columns in use. Absent ones are None."""

    image: str
    caption: str | None
    paired: dict[str, str]
    width: str | None
    height: str | None
    still: str | None = None
    """Where `image` has videos, the column for the rows without one."""

    @staticmethod
    def choose(names: Sequence[str], options: DataSet, where: str, embedded: Sequence[str] = ()) -> "Columns":
        found = of_pairs(names, options)
        paired = found | {
            field: _require(names, column, pairs.setting_of(field), where)
            for field, column in options.paired.items()
            if field not in fields_in(found)
        }
        unpaired = [name for name in embedded if name not in paired.values()]
        free = names if options.image_column else [name for name in names if name not in found.values()]
        image = image_column(free, options.image_column, where, unpaired)
        return Columns(image, captions_in(names, options, where), paired, named(names, "width"), named(names, "height"))

    def to_spec(self) -> list[Any]:
        first, *further = by_position(self.paired)
        image = [self.image, self.still] if self.still else self.image
        return [image, self.caption, first, self.width, self.height, *further]

    @staticmethod
    def from_spec(spec: Sequence[Any]) -> "Columns":
        image, caption, first, width, height, *further = spec
        image, still = image if isinstance(image, list) else (image, None)
        return Columns(str(image), caption, by_name([first, *further]), width, height, still)

    @property
    def images(self) -> dict[str, str]:
        return {"image": self.image} | ({"still": self.still} if self.still else {}) | self.paired

    def for_row(self, row: Mapping[str, object]) -> "Columns":
        """With the one column that has this row's video or still."""
        if not self.still:
            return self
        has_still = is_empty(row.get(self.image)) and not is_empty(row.get(self.still))
        return self._replace(image=self.still if has_still else self.image, still=None)

    @property
    def names(self) -> list[str]:
        return list(
            filter(None, [self.image, self.still, self.caption, *self.paired.values(), self.width, self.height])
        )

    @property
    def lists(self) -> set[str]:
        """The columns whose cells may hold several pictures."""
        single = {column for name, column in self.images.items() if not pairs.is_reference(name)}
        return set(self.paired.values()) - single

    def __str__(self) -> str:
        captions = f"captions from '{self.caption}'" if self.caption else "no caption column"
        references = ", ".join(f"'{column}'" for name, column in self.paired.items() if pairs.is_reference(name))
        references = references and f", references from {references}"
        images = f"'{self.image}', or else '{self.still}'" if self.still else f"'{self.image}'"
        return f"images from {images} (data.image_column), {captions} (data.caption_column){references}"

    def record(self, table: str, index: int, row: Mapping[str, object], captions: Captions) -> Record:
        """A row's cells of images hold paths, URLs, an `ImageRef`, or why they cannot be used."""
        fields, skipped = {}, captions.skipped
        cells = {
            name: (column, row.get(column)) for name, column in self.images.items() if not pairs.is_reference(name)
        }
        for field in filter(pairs.is_reference, fields_in(self.paired)):
            column = next(column for name, column in self.paired.items() if name.startswith(field))
            try:
                cells |= pairs.as_fields(field, [(column, one) for one in references_in(row, self.paired, field)])
            except Unusable as error:
                skipped = str(error)
        for name, (column, cell) in cells.items():
            if isinstance(cell, ImageRef):
                fields[name] = cell
            elif isinstance(cell, Unusable):
                skipped = f"the row's '{column}' {cell}"
            elif isinstance(cell, str) and cell.strip():
                path, (width, height) = path_of(cell, table), self._size(row) if name == "image" else (0, 0)
                # A URL is its own identity; a file's version is read when it is indexed.
                version = "url" if path.lower().startswith(("http://", "https://")) else ""
                fields[name] = ImageRef(path, version, width=width, height=height)
            elif name != MASK:  # `data.missing_masks` decides
                skipped = f"the row's '{column}' holds no image"
        return Record(f"{table}:{index}", captions.texts, fields, None, skipped, captions.recoded)

    def _size(self, row: Mapping[str, Any]) -> tuple[int, int]:
        """The row's stated width and height, or zeros."""
        try:
            width, height = int(float(row[self.width or ""])), int(float(row[self.height or ""]))
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0, 0
        return (width, height) if width > 0 and height > 0 else (0, 0)


def path_of(cell: str, table: str) -> str:
    """A path in a table, made relative to the data set's root. `table` is the table's own path."""
    if is_uri(cell := cell.strip()):
        return cell
    return posixpath.normpath(posixpath.join(posixpath.dirname(table), cell.replace("\\", "/")))
