"""Which column of a table holds what, and how its cells become captions and pictures."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.job import DataSet
from orchestrator.sources.base import ImageRef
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
KNOWN = frozenset(name for group in _CAPTIONS + _FILES for name in group)


def plain(name: str) -> str:
    """`File_Name`, `file name` and `fileName` are one column."""
    return re.sub(r"[\W_]+", "", name).lower()


def named(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    return wanted if wanted in names else next((name for name in names if plain(name) == plain(wanted)), None)


def _pick(
    names: Sequence[str], chosen: str | None, groups: Sequence[Sequence[str]], setting: str, where: str
) -> str | None:
    if chosen is not None:
        if (found := named(names, chosen)) is None:
            raise JobError(
                f"{setting} is '{chosen}', but {where} has the columns {', '.join(names)}. Name one of them."
            )
        return found
    for group in groups:
        matches = [name for name in names if plain(name) in group]
        if len(matches) > len(set(matches)):
            raise JobError(f"{where} has two columns called {matches[0]}. Rename one.")
        if len(matches) > 1:
            raise JobError(
                f"{where} has the columns {', '.join(names)}, and any of {', '.join(matches)} could be meant. "
                f"Choose with {setting}={matches[0]}."
            )
        if matches:
            return matches[0]
    return None


def caption_column(names: Sequence[str], chosen: str | None, where: str) -> str | None:
    return _pick(names, chosen, _CAPTIONS, "data.caption_column", where)


def image_column(names: Sequence[str], chosen: str | None, where: str, embedded: Sequence[str] = ()) -> str:
    """`embedded` are the columns whose type can hold an image's bytes; they come before names and addresses."""
    setting = "data.image_column"
    found = _pick(embedded, None, _FILES, setting, where) if chosen is None else None
    found = found or _pick(names, chosen, _FILES, setting, where)
    found = found or _pick(embedded, None, [[plain(name) for name in embedded]], setting, where)
    if found is None and any(re.search(r"://|\.(jpe?g|png|webp)$", name, re.IGNORECASE) for name in names):
        raise JobError(f"{where} starts with data, not with column names. Add a first line such as file_name,text.")
    if found is None:
        raise JobError(
            f"{where} has the columns {', '.join(names)}, and none is named like file_name, image or url. "
            f"Name the one with the images in {setting}."
        )
    return found


class Columns(NamedTuple):
    """The columns in use. Absent ones are None."""

    image: str
    caption: str | None
    control: str | None
    width: str | None
    height: str | None

    @staticmethod
    def choose(names: Sequence[str], options: DataSet, where: str, embedded: Sequence[str] = ()) -> "Columns":
        control = _pick(names, options.control, (), "data.control", where)
        return Columns(
            image_column(names, options.image_column, where, [name for name in embedded if name != control]),
            caption_column(names, options.caption_column, where),
            control,
            named(names, "width"),
            named(names, "height"),
        )

    @property
    def images(self) -> dict[str, str]:
        return {"image": self.image} | ({"control": self.control} if self.control else {})

    def __str__(self) -> str:
        captions = f"captions from '{self.caption}'" if self.caption else "no caption column"
        return f"images from '{self.image}' (data.image_column), {captions} (data.caption_column)"

    def size(self, row: Mapping[str, Any]) -> tuple[int, int]:
        """The row's stated width and height, or zeros."""
        try:
            width, height = int(float(row[self.width or ""])), int(float(row[self.height or ""]))
        except (KeyError, TypeError, ValueError, OverflowError):
            return 0, 0
        return (width, height) if width > 0 and height > 0 else (0, 0)


def captions_of(cell: Any) -> tuple[str, ...]:
    """A cell's captions: none for a blank one, several for a list."""
    if isinstance(cell, list | tuple):
        return tuple(caption for item in cell for caption in captions_of(item))
    if isinstance(cell, Mapping):
        return next((captions_of(cell[key]) for key in cell if plain(key) in (*_CAPTIONS[0], "raw")), ())
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    if cell is None or cell != cell:  # NaN is how pandas writes a blank
        return ()
    caption = str(cell).replace("\r\n", "\n").replace("\r", "\n").strip()
    return (caption,) if caption else ()


def path_of(cell: str, table: str) -> str:
    """A path in a table, made relative to the data set's root. `table` is the table's own path."""
    cell = cell.strip()
    return (
        cell if is_uri(cell) else posixpath.normpath(posixpath.join(posixpath.dirname(table), cell.replace("\\", "/")))
    )


def linked(cell: str, table: str, size: tuple[int, int]) -> ImageRef:
    """The picture that a cell names. A URL is its own identity; a file's version is read when it is indexed."""
    path = path_of(cell, table)
    return ImageRef(
        path, "url" if path.lower().startswith(("http://", "https://")) else "", width=size[0], height=size[1]
    )
