"""Choosing a table's image column by its first rows, where the names alone would choose paths that lead nowhere."""

import re
from collections.abc import Callable, Sequence

from orchestrator.errors import JobError, Outage, Unusable
from orchestrator.sources.base import Source
from orchestrator.sources.formats import cells, columns, companions
from orchestrator.sources.formats.cells import Row
from orchestrator.sources.formats.columns import Columns
from orchestrator.sources.images import as_text, decoding

FIRST_ROWS = 8
_OWN = re.compile(
    r"(image|img|picture|photo|file|raw|encoded|jpe?g|png|webp|bytes|data|content|blob|binary|b(ase)?64|s)+"
)
_COMPANION = re.compile(r"mask|depth|thumb|preview|control|cond|canny|edge|pose|seg|hint|latent|embed|box|source|^ref")
_LEAST_SIDE = 8  # lists of boxes and points are arrays too


def choose(
    source: Source,
    table: str,
    names: Sequence[str],
    first_rows: Callable[[], Sequence[Row]],
    embedded: Sequence[str] = (),
) -> Columns:
    """As `Columns.choose`, but the images themselves come before the paths that they once had."""
    options, where = source.options, str(source.root / table)
    if any(map(as_text.holds_image, names)):
        raise JobError(f"{where} starts with data, not with column names. Add a first line such as image,text.")
    try:
        by_name = Columns.choose(names, options, where, embedded)
    except JobError:
        if options.image_column or not (
            found := _with_images(source, names, first_rows()) or _targets(source, names, names)
        ):
            raise
    else:
        if options.image_column or by_name.image in embedded:
            return by_name
        rows = first_rows()
        if by_name.image in (found := _with_images(source, names, rows)):
            return by_name
        found = [name for name in found if not all(_is_linked(source, table, row, by_name.image, name) for row in rows)]
        if not found:
            return by_name
    found = [name for name in found if _OWN.fullmatch(columns.plain(name))] or _targets(source, names, found) or found
    image = columns.image_column(found, None, where, found)
    return Columns.choose(names, options.model_copy(update={"image_column": image}), where)


def _targets(source: Source, names: Sequence[str], among: Sequence[str]) -> list[str]:
    """Data sets of edits call the picture `target` or `edited_image`."""
    paired = columns.of_pairs(names, source.options).values()
    return [name for name in among if paired and name not in paired and companions.names_a_picture(name)]


def _with_images(source: Source, names: Sequence[str], rows: Sequence[Row]) -> list[str]:
    paired = {columns.named(names, column) for column in source.options.paired.values()}
    paired.update(columns.of_pairs(names, source.options).values())
    free = [name for name in names if name not in paired and not _COMPANION.search(columns.plain(name))]
    return [name for name in free if any(_is_picture(cells.image_in(row.get(name), row)) for row in rows)]


def _is_picture(data: bytes | None) -> bool:
    if data is None or not data.startswith(b"II*"):  # as pixels come
        return data is not None
    try:
        return min(decoding.upright_size(data)) >= _LEAST_SIDE
    except Unusable:
        return False


def _is_linked(source: Source, table: str, row: Row, links: str, images: str) -> bool:
    """Whether the row's link will do. A column named as the image's own bytes yields only to the same file."""
    own, image = _OWN.fullmatch(columns.plain(images)), cells.image_in(row.get(images), row)
    try:
        link = cells.content(row.get(links), row)
        if image is None or not link or isinstance(link, bytes):
            return image is None or bool(link)
        if (location := source.locate(columns.path_of(link, table))).is_web:
            return not own
        entry = location.stat()
    except (OSError, ValueError, JobError, Outage, Unusable):
        return False
    return entry is not None and (not own or entry.size == len(image))
