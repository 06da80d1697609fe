"""Choosing a table's image column by its first rows, where the names alone would choose paths that lead nowhere."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from orchestrator.errors import JobError, Outage, Unusable
from orchestrator.job import DataSet
from orchestrator.sources import videos
from orchestrator.sources.base import ListingWarnings, Source
from orchestrator.sources.formats import cells, columns, companions, paths, unread_videos, video_columns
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
    if options.reads_videos and not options.image_column and (clips := _of_videos(source, table, names, first_rows())):
        chosen = Columns.choose(names, options.model_copy(update={"image_column": clips.video}), where)
        return chosen._replace(still=clips.still)
    try:
        named = Columns.choose(names, options, where, embedded)
    except JobError:
        if options.image_column or not (
            found := _with_images(source, names, first_rows()) or _targets(source, names, names)
        ):
            raise
    else:
        if options.image_column or named.image in embedded:
            return named
        rows = first_rows()
        if named.image in (found := _with_images(source, names, rows)):
            return named
        found = [name for name in found if not all(_is_linked(source, table, row, named.image, name) for row in rows)]
        if not found:
            return named
    found = [name for name in found if _OWN.fullmatch(columns.plain(name))] or _targets(source, names, found) or found
    image = columns.image_column(found, None, where, found)
    return Columns.choose(names, options.model_copy(update={"image_column": image}), where)


def by_name(names: Sequence[str], options: DataSet, embedded: Sequence[str] = ()) -> str:
    """The column of the samples, as far as the names tell."""
    named = [name for name in names if columns.plain(name) in columns.FOR_VIDEOS]
    if named and options.reads_videos and not options.image_column:
        return columns.video_column([*named, *(name for name in names if columns.plain(name) == "filename")], "")
    return columns.image_column(names, options.image_column, "", embedded)


def holds_sample(cell: object, row: Row, options: DataSet) -> bool:
    """Whether it has an image or a video itself, and no link."""
    return bool(cells.image_in(cell, row)) or (options.reads_videos and _video_in(cell, row) is True)


def remark_on_videos(source: Source, table: str, column: str, rows: Sequence[Row], warnings: ListingWarnings) -> None:
    """For a data set that reads none, going by the first rows."""
    if source.options.reads_videos:
        return
    if rows and all(_video_in(row.get(column), row) for row in rows):
        warnings.add(unread_videos.ONLY_VIDEOS, f"'{column}' of {table}")
    elif name := next((name for row in rows for name, cell in row.items() if _video_in(cell, row)), None):
        warnings.add(unread_videos.PASSED_OVER, f"'{name}' of {table}")


def _of_videos(source: Source, table: str, names: Sequence[str], rows: Sequence[Row]) -> video_columns.Choice | None:
    """The videos themselves come before links. A path that leads nowhere is only where a sample came from."""

    def has_video(column: str, held: bool) -> bool:
        found = (_video_in(row.get(column), row) for row in rows)
        return any(one is True if held else isinstance(one, str) and _leads_on(source, table, one) for one in found)

    held = any(has_video(name, True) for name in names if not _COMPANION.search(columns.plain(name)))
    return video_columns.choose(names, rows, source.options, str(source.root / table), partial(has_video, held=held))


def _video_in(cell: object, row: Row) -> str | bool:
    """The link to a video, or whether the cell holds one."""
    try:
        found = cells.content(cell, row)
    except Unusable:
        return False
    if isinstance(found, str):
        return paths.is_video(found.strip().partition("?")[0]) and found
    return found is not None and videos.looks_like_video(found[:16])


def _leads_on(source: Source, table: str, link: str) -> bool:
    with suppress(OSError, ValueError, JobError, Outage):
        return (location := source.locate(columns.path_of(link, table))).is_web or location.exists()
    return False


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
