"""Which of `registry.FORMATS` a list of files is in."""

import itertools
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from orchestrator import registry
from orchestrator.errors import JobError, Unusable
from orchestrator.job import DataSet, Stage
from orchestrator.sources import videos
from orchestrator.sources.base import ListingWarnings, Source
from orchestrator.sources.files import is_junk
from orchestrator.sources.formats import caption_files, cells, choice, columns, compressed, line_lists, metadata, rows
from orchestrator.sources.formats.paths import Finder, is_image, is_video, sample_test, stem_of, suffix_of
from orchestrator.sources.formats.unread_videos import ONLY_VIDEOS
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry, Location, is_uri

_PREVIEWS = 3


def source_for(name: str, options: DataSet, root: Location, stages: Sequence[Stage] = ()) -> Source:
    source: Source = registry.load(registry.FORMATS[name].source)(name, options, root)
    source.stages = [stage for stage in stages if stage.columns]
    return source


def of_one_file(root: Location, entry: Entry, options: DataSet) -> tuple[str, list[Entry]]:
    """A file that the job names itself is known by its content."""
    head = (root / entry.path).read(0, 512)
    if options.format not in ("auto", "hub", "folder"):
        return options.format, [entry]
    is_clip = videos.looks_like_video(head) or is_video(entry.path)
    if decoding.looks_like_image(head) or is_image(entry.path) or (is_clip and options.reads_videos):
        beside = [stem + suffix for stem in {stem_of(entry.path), entry.path} for suffix in caption_files.SUFFIXES]
        found = [(name, (root / name).stat()) for name in sorted(beside) if (root / name).exists()]
        return "folder", [entry, *(file._replace(path=name) for name, file in found if file)]
    if head.startswith(b"PAR1"):
        return "parquet", [entry]
    if head[257:262] == b"ustar":
        return "webdataset", [entry]
    if b"\xde\xc0\xef\xbe" in head[:32]:
        return "lmdb", [entry]
    if is_clip:
        raise JobError(f"{root / entry.path} is no image; {ONLY_VIDEOS}.")
    if options.reads_videos and not root.is_web and (lists := _line_lists(root, entry)):
        return "folder", [metadata.Chosen(*entry), *lists, *_images_under(root, options)]
    # Only the reader of metadata files takes whole documents, and matches names to files.
    plain = compressed.plain_name(entry.path)
    if not root.is_web and plain.endswith((".json", ".parquet")) and not entry.path.lower().endswith(".parquet"):
        return "folder", [metadata.Chosen(*entry), *_images_under(root, options)]
    if not root.is_web and plain.endswith(registry.TABLES) and (images := _images_without_suffix(root, entry, options)):
        return "folder", [metadata.Chosen(*entry), *images]
    for name, (_, endings) in reversed(registry.FORMATS.items()):
        if entry.path.lower().endswith(endings):
            return name, [entry]
    if plain.endswith(".txt"):
        return "table", [entry]
    advice = "Unpack it and give the folder" if head.startswith((b"PK", b"7z", b"Rar!")) else "Give a folder of images"
    raise JobError(
        f"{root / entry.path} is in no known format. {advice}, or Parquet, tar, LMDB, CSV or JSON Lines files."
    )


def _line_lists(root: Location, entry: Entry) -> list[Entry]:
    """Those that go with a list of videos."""
    beside = [name for name in line_lists.NAMES if entry.path in line_lists.NAMES and (root / name).exists()]
    found = ((name, (root / name).stat()) for name in line_lists.partners(entry.path, beside))
    return [file._replace(path=name) for name, file in found if file]


def _images_under(root: Location, options: DataSet) -> list[Entry]:
    is_sample = sample_test(options)
    return sorted(entry for entry in root.walk() if is_sample(entry.path) and not is_junk(entry.path))


def _images_without_suffix(root: Location, entry: Entry, options: DataSet) -> list[Entry]:
    """The folder's images, if a text table's first rows say `fox` for `fox.jpg`."""
    names = [cell.strip() for cell in _first_cells(root, entry, options) if isinstance(cell, str) and cell.strip()]
    is_sample = sample_test(options)
    if not names or any(is_uri(name) or name[0] == "/" or is_sample(name) or cells.is_inline(name) for name in names):
        return []
    with suppress(OSError, ValueError):  # of a cell that cannot be a path
        if not any((root / columns.path_of(name, "")).exists() for name in names):
            images = _images_under(root, options)
            find = Finder(root.uri, {one.path for one in images}, options)
            return images if any(find(name, "") for name in names) else []
    return []


def _first_cells(root: Location, entry: Entry, options: DataSet) -> list[object]:
    """Of a text table's image column. A fault is left for the format to report."""
    with suppress(JobError):
        layout = rows.layout_of(root / entry.path, options)
        column = choice.by_name([name for name in layout.names if name], options)
        first = itertools.islice(rows.read(root / entry.path, layout, options.encoding), choice.FIRST_ROWS)
        return [row.cells.get(column) for row in first]
    return []


def of_files(
    root: Location, files: Sequence[Entry], options: DataSet, warnings: ListingWarnings
) -> tuple[str, list[Entry]]:
    """The format of a folder's files, and those of them that belong to it."""
    endings = {name: one.endings for name, one in registry.FORMATS.items() if one.endings}
    last_letters = {ending[-2:] for one in endings.values() for ending in one}  # quick, for a million images
    containers = [entry for entry in files if entry.path[-2:].lower() in last_letters]
    by_format = {name: [one for one in containers if one.path.lower().endswith(endings[name])] for name in endings}
    plain = {entry.path.lower() for entry in by_format["table"] if entry.path.lower().endswith(registry.TABLES)}
    by_format["table"] = [one for one in by_format["table"] if stem_of(one.path.lower()) not in plain]  # no row twice
    name = _detect(root, files, by_format, options) if options.format in ("auto", "hub") else options.format
    if name == "folder":
        return name, list(files)
    if not (chosen := set(by_format[name])):
        wanted = " or ".join(registry.TABLES if name == "table" else endings[name])
        raise JobError(f"data.format is {name}, but no file in {root} ends in {wanted}. Correct it.")
    for entry in files:
        if name == "webdataset" and (metadata.is_metadata(entry) or metadata.is_named_for_captions(entry.path)):
            warnings.add(metadata.BESIDE_TARS, entry.path, about_captions=True)
        elif entry not in chosen and not entry.path.endswith("lock.mdb"):
            warnings.add(f"files not read as {name} shards", entry.path)
    return name, by_format[name]


def _detect(root: Location, files: Sequence[Entry], by_format: dict[str, list[Entry]], options: DataSet) -> str:
    is_sample = sample_test(options)
    samples = [entry for entry in files if is_sample(entry.path)]
    loose = len(samples)
    # A folder of images may hold an archive of itself, and a folder of shards a preview.
    for name, shards in reversed(by_format.items()):
        if name not in ("parquet", "table") and shards and (len(shards) > loose or _outweigh(shards, samples)):
            return name
    # Images in a table's cells outrank a few previews. A metadata file that has them describes no loose file.
    for name in ("parquet", "table"):
        for entry in by_format[name][:1]:
            may_be_data = metadata.is_metadata(entry) or (0 < loose <= _PREVIEWS and not _is_captioned(samples, files))
            if may_be_data and _holds_images(name, root, entry, options):
                return name
    tables = [entry for entry in by_format["parquet"] if not (loose and metadata.is_metadata(entry))]
    captioned = bool(tables) and any(suffix_of(entry.path) in caption_files.TEXT_SUFFIXES for entry in files)
    if tables and (not loose or _describes_images(root, tables[0], captioned, options)):
        return "parquet"
    # A metadata file among files with odd suffixes describes those files.
    others = len(files) > len(by_format["table"]) + 1 and any(map(metadata.is_metadata, files))
    return "table" if by_format["table"] and not loose and not others else "folder"


def _is_captioned(images: Sequence[Entry], files: Sequence[Entry]) -> bool:
    others = [entry for entry in files if suffix_of(entry.path) in caption_files.SUFFIXES]
    return any(map(metadata.is_metadata, files)) or bool(caption_files.beside(images, others))


def _holds_images(name: str, root: Location, entry: Entry, options: DataSet) -> bool:
    """Whether the column that a metadata file would have its names in has the images themselves."""
    if name == "table":
        return any(choice.holds_sample(cell, {}, options) for cell in _first_cells(root, entry, options))
    from orchestrator.sources.formats import parquet

    with suppress(JobError):
        return parquet.Parquet(name, options, root).holds_images(entry)
    return False


def _outweigh(shards: Sequence[Entry], loose: Sequence[Entry]) -> bool:
    """A few previews, far smaller than the shards."""
    image_bytes = sum(entry.size for entry in loose)
    return len(loose) <= _PREVIEWS and sum(entry.size for entry in shards) > 20 * image_bytes + 20_000


def _describes_images(root: Location, entry: Entry, captioned: bool, options: DataSet) -> bool:
    """Whether a Parquet file among loose images is the data, and not scores or the addresses that they came from."""
    from orchestrator.sources.formats import parquet

    try:
        schema = parquet.footer(root / entry.path, entry.size, entry.version).schema.to_arrow_schema()
        unset = options.model_copy(update={"image_column": None})
        image = choice.by_name(schema.names, unset, parquet.embedded(schema)[:1])
    except (Unusable, JobError):
        return False
    has_captions = any(columns.plain(name) in ("text", "caption", "prompt") for name in schema.names)
    return image in parquet.embedded(schema) or (has_captions and not captioned and "url" not in columns.plain(image))


def with_captions(root: Location, chosen: Sequence[Entry], options: DataSet) -> list[Entry]:
    """A pattern names only images, so this adds the caption and metadata files that go with them."""
    stems, found = {stem for entry in chosen for stem in caption_files.stems_for(entry.path)}, set(chosen)
    folders = {
        str(above)
        for folder in {posixpath.dirname(stem) for stem in stems}
        for above in PurePosixPath(folder, "_").parents
    }
    for entry in root.walk():
        beside = suffix_of(entry.path) in caption_files.SUFFIXES and stem_of(entry.path) in stems
        is_above = not beside and (posixpath.dirname(entry.path) or ".") in folders
        is_list = options.reads_videos and posixpath.basename(entry.path) in line_lists.NAMES
        if beside or (
            is_above
            and (metadata.is_metadata(entry) or metadata.is_named_for_captions(entry.path) or is_list)
            and not is_junk(entry.path)
        ):
            found.add(entry)
    return sorted(found)
